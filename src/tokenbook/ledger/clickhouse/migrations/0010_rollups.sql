-- A random number for each insert, so that an hour's version changes even if a row is written again
-- under the same version.
ALTER TABLE call_rows ADD COLUMN IF NOT EXISTS stamp UInt64 CODEC(ZSTD(1));

ALTER TABLE call_rows DROP PROJECTION IF EXISTS hour_marks;

-- Each hour's version and size. It is written atomically with the rows, so it always matches them.
ALTER TABLE call_rows ADD PROJECTION IF NOT EXISTS hour_versions (
    SELECT intDiv(time_ms, 3600000), sum(cityHash64(id, time_ms, version, stamp)), count()
    GROUP BY intDiv(time_ms, 3600000)
);

-- This runs in the background. Until it ends, the versions are computed from the rows.
ALTER TABLE call_rows MATERIALIZE PROJECTION hour_versions;

-- The sums of one day or hour are one row, so they appear and vanish as a whole. Each array has an
-- element for each group, or is empty if the layout lacks that dimension. rollups.py explains more.
CREATE TABLE IF NOT EXISTS rollups (
    layout LowCardinality(String),
    length_ms Int64,
    start_ms Int64,
    version UInt64,
    id UInt64,
    expires DateTime,
    provider Array(LowCardinality(Nullable(String))),
    account Array(LowCardinality(Nullable(String))),
    api Array(LowCardinality(Nullable(String))),
    model Array(LowCardinality(Nullable(String))),
    feature Array(LowCardinality(Nullable(String))),
    tier Array(LowCardinality(Nullable(String))),
    key Array(LowCardinality(Nullable(String))),
    finish_reason Array(LowCardinality(Nullable(String))),
    error Array(LowCardinality(Nullable(String))),
    source Array(LowCardinality(Nullable(String))),
    billing Array(LowCardinality(Nullable(String))),
    usage_status Array(LowCardinality(Nullable(String))),
    cost_status Array(LowCardinality(Nullable(String))),
    list_status Array(LowCardinality(Nullable(String))),
    status Array(Nullable(Int64)),
    user Array(Nullable(String)),
    -- Those of any one call of the group.
    tags Array(String),
    calls Array(Int64) CODEC(T64, LZ4),
    priced Array(Int64) CODEC(T64, LZ4),
    estimated Array(Int64) CODEC(T64, LZ4),
    partial Array(Int64) CODEC(T64, LZ4),
    unknown Array(Int64) CODEC(T64, LZ4),
    errors Array(Int64) CODEC(T64, LZ4),
    cost_nanos Array(Int64) CODEC(T64, LZ4),
    assumed_nanos Array(Int64) CODEC(T64, LZ4),
    likely_calls Array(Int64) CODEC(T64, LZ4),
    likely_extra_nanos Array(Int64) CODEC(T64, LZ4),
    free_calls Array(Int64) CODEC(T64, LZ4),
    free_nanos Array(Int64) CODEC(T64, LZ4),
    subscription_calls Array(Int64) CODEC(T64, LZ4),
    subscription_nanos Array(Int64) CODEC(T64, LZ4),
    subscription_estimated Array(Int64) CODEC(T64, LZ4),
    subscription_partial Array(Int64) CODEC(T64, LZ4),
    subscription_unknown Array(Int64) CODEC(T64, LZ4),
    input_tokens Array(Int64) CODEC(T64, LZ4),
    cache_read_tokens Array(Int64) CODEC(T64, LZ4),
    cache_write_tokens Array(Int64) CODEC(T64, LZ4),
    input_known Array(Int64) CODEC(T64, LZ4),
    output_tokens Array(Int64) CODEC(T64, LZ4),
    output_known Array(Int64) CODEC(T64, LZ4),
    reasoning_tokens Array(Int64) CODEC(T64, LZ4),
    reasoning_known Array(Int64) CODEC(T64, LZ4),
    latency_ms Array(Int64) CODEC(T64, LZ4),
    latency_known Array(Int64) CODEC(T64, LZ4),
    first_token_ms Array(Int64) CODEC(T64, LZ4),
    first_token_known Array(Int64) CODEC(T64, LZ4),
    undated_nanos Array(Int64) CODEC(T64, LZ4),
    tokens Array(Int64) CODEC(T64, LZ4),
    assumed_tokens Array(Int64) CODEC(T64, LZ4),
    requests Array(Int64) CODEC(T64, LZ4)
)
ENGINE = ReplacingMergeTree
ORDER BY (layout, length_ms, start_ms)
TTL expires
SETTINGS index_granularity = 16, fsync_after_insert = 1, fsync_part_directory = 1
