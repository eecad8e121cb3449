-- The source of truth, which is append-only. entries.py describes each kind. Granules and blocks
-- are small, because it is read by random keys.
CREATE TABLE IF NOT EXISTS entries (
    kind Enum8('record' = 1, 'reply' = 2, 'mark' = 3, 'unfinished' = 4),
    key String CODEC(ZSTD(1)),
    digest Int64 CODEC(ZSTD(1)),
    is_void UInt8,
    value String CODEC(ZSTD(1)),
    stored_at DateTime DEFAULT now() CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree(is_void)
ORDER BY (kind, key, digest)
SETTINGS index_granularity = 256, min_compress_block_size = 8192,
    fsync_after_insert = 1, fsync_part_directory = 1;

-- The merge of the records: one row for each call, once FINAL has chosen its highest version.
-- The columns up to `lineage` are those of SQLite's table.
CREATE TABLE IF NOT EXISTS call_rows (
    id String CODEC(ZSTD(1)),
    time_ms Int64 CODEC(Delta, ZSTD(1)),
    recorded_ms Int64 CODEC(Delta, ZSTD(1)),
    source LowCardinality(String),
    provider LowCardinality(String),
    account LowCardinality(String),
    api LowCardinality(String),
    endpoint LowCardinality(String),
    client LowCardinality(Nullable(String)),
    key LowCardinality(Nullable(String)),
    attempt Nullable(Int64) CODEC(ZSTD(1)),
    feature LowCardinality(Nullable(String)),
    user Nullable(String) CODEC(ZSTD(1)),
    session Nullable(String) CODEC(ZSTD(1)),
    tags String CODEC(ZSTD(1)),
    model LowCardinality(Nullable(String)),
    response_id Nullable(String) CODEC(ZSTD(1)),
    request_id Nullable(String) CODEC(ZSTD(1)),
    status Nullable(Int64) CODEC(ZSTD(1)),
    error LowCardinality(Nullable(String)),
    finish_reason LowCardinality(Nullable(String)),
    tier LowCardinality(Nullable(String)),
    region LowCardinality(Nullable(String)),
    latency_ms Nullable(Int64) CODEC(T64, LZ4),
    first_token_ms Nullable(Int64) CODEC(T64, LZ4),
    input_tokens Nullable(Int64) CODEC(T64, LZ4),
    cache_read_tokens Nullable(Int64) CODEC(T64, LZ4),
    cache_write_tokens Nullable(Int64) CODEC(T64, LZ4),
    output_tokens Nullable(Int64) CODEC(T64, LZ4),
    reasoning_tokens Nullable(Int64) CODEC(T64, LZ4),
    usage_status LowCardinality(String),
    usage_note Nullable(String) CODEC(ZSTD(1)),
    raw_usage_json Nullable(String) CODEC(ZSTD(1)),
    retold UInt8,
    assumption LowCardinality(Nullable(String)),
    stated_nanos Nullable(Int64),
    expires_ms Nullable(Int64),
    cost_nanos Nullable(Int64) CODEC(T64, LZ4),
    cost_status LowCardinality(String),
    cost_note LowCardinality(Nullable(String)),
    charges String CODEC(ZSTD(1)),
    billing LowCardinality(String),
    list_nanos Nullable(Int64) CODEC(T64, LZ4),
    list_status LowCardinality(Nullable(String)),
    held_nanos Nullable(Int64) CODEC(T64, LZ4),
    asked_model LowCardinality(Nullable(String)),
    prefixes Nullable(String) CODEC(ZSTD(1)),
    revision Int64 CODEC(T64, LZ4),
    creates UInt8,
    price_time_ms Nullable(Int64) CODEC(Delta, ZSTD(1)),
    completion_window LowCardinality(Nullable(String)),
    mode LowCardinality(Nullable(String)),
    repriced Int64 CODEC(T64, LZ4),
    writer LowCardinality(Nullable(String)),
    summarizes Nullable(Int64) CODEC(T64, LZ4),
    marks Nullable(String),
    assumed_nanos Nullable(Int64) CODEC(T64, LZ4),
    lineage UInt8,
    -- The row's records as a JSON array, if it has more than one.
    records String CODEC(ZSTD(1)),
    version UInt64 CODEC(T64, LZ4),
    is_deleted UInt8,
    -- A parsed copy of `charges`, so that sums do not have to parse JSON.
    charge_lines Array(Tuple(
        model LowCardinality(Nullable(String)), kind LowCardinality(String), quantity Int64,
        context_tokens Int64, rate LowCardinality(Nullable(String)),
        source LowCardinality(Nullable(String)), cost_nanos Nullable(Int64)
    )) MATERIALIZED JSONExtract(
        charges,
        'Array(Tuple(Nullable(String), String, Int64, Int64, Nullable(String), Nullable(String), Nullable(Int64)))'
    ) CODEC(ZSTD(1)),
    INDEX in_flight writer TYPE set(100) GRANULARITY 1,
    INDEX by_request request_id TYPE bloom_filter(0.001) GRANULARITY 1,
    -- Each hour's version. It is written atomically with the rows, so it always matches them.
    PROJECTION hour_marks (
        SELECT intDiv(time_ms, 3600000), sum(cityHash64(id, time_ms, version))
        GROUP BY intDiv(time_ms, 3600000)
    )
)
ENGINE = ReplacingMergeTree(version, is_deleted)
PARTITION BY toYYYYMM(toDateTime64(intDiv(time_ms, 1000), 0, 'UTC'))
ORDER BY (time_ms, id)
SETTINGS deduplicate_merge_projection_mode = 'rebuild', enable_block_number_column = 1,
    fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS cost_changes (
    changed_ms Int64,
    call_id String,
    old_cost_nanos Nullable(Int64),
    new_cost_nanos Nullable(Int64),
    old_cost_status LowCardinality(String),
    new_cost_status LowCardinality(String),
    old_charges String CODEC(ZSTD(1)),
    is_deleted UInt8
)
ENGINE = ReplacingMergeTree(is_deleted)
ORDER BY (call_id, changed_ms)
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1;

-- Each bill as it was submitted, in JSON. A bill that later ones have fully replaced is deleted.
CREATE TABLE IF NOT EXISTS bills (
    number UInt64,
    -- A random tie-breaker for two bills that were given the same number at the same time.
    lot UInt64,
    provider String,
    account String,
    start_ms Int64,
    end_ms Int64,
    bill String CODEC(ZSTD(1)),
    is_deleted UInt8
)
ENGINE = ReplacingMergeTree(is_deleted)
ORDER BY (number, lot)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The pruning leases: which home folders are replacing calls with summaries.
CREATE TABLE IF NOT EXISTS turns (
    holder String,
    is_held UInt8,
    stored_at DateTime64(6) DEFAULT now64(6)
)
ENGINE = ReplacingMergeTree
ORDER BY holder;

-- For users' own SQL.
CREATE VIEW IF NOT EXISTS calls AS
SELECT
    id, fromUnixTimestamp64Milli(time_ms, 'UTC') AS time, time_ms,
    provider, account, api, model, response_id, request_id, attempt, source, key, billing,
    fromUnixTimestamp64Milli(recorded_ms, 'UTC') AS recorded_at,
    endpoint, client, status, error, finish_reason, tier, region, completion_window, mode,
    latency_ms, first_token_ms, feature, user, session, tags,
    input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, reasoning_tokens,
    cost_nanos, toDecimal128(cost_nanos, 9) / 1000000000 AS cost_usd,
    list_nanos, usage_status, usage_note, cost_status, cost_note, raw_usage_json AS raw_usage,
    list_status, retold, summarizes, charge_lines AS charges
FROM call_rows FINAL
WHERE usage_status != 'settled'
