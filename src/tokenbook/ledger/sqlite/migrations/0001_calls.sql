-- One row for each call. The columns are the fields of `Call`; tags and charges hold JSON.
CREATE TABLE call_rows (
    id TEXT NOT NULL UNIQUE,
    time_ms INTEGER NOT NULL,
    recorded_ms INTEGER NOT NULL,
    source TEXT NOT NULL,
    provider TEXT NOT NULL,
    account TEXT NOT NULL,
    api TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    client TEXT,
    key TEXT,
    attempt INTEGER,
    feature TEXT,
    user TEXT,
    session TEXT,
    tags TEXT NOT NULL DEFAULT '{}',
    model TEXT,
    response_id TEXT,
    request_id TEXT,
    status INTEGER,
    error TEXT,
    finish_reason TEXT,
    tier TEXT,
    region TEXT,
    latency_ms INTEGER,
    first_token_ms INTEGER,
    input_tokens INTEGER,
    cache_read_tokens INTEGER,
    cache_write_tokens INTEGER,
    output_tokens INTEGER,
    reasoning_tokens INTEGER,
    usage_status TEXT NOT NULL,
    usage_note TEXT,
    raw_usage_json TEXT,
    assumption TEXT,
    stated_nanos INTEGER,
    expires_ms INTEGER,
    cost_nanos INTEGER,
    cost_status TEXT NOT NULL,
    cost_note TEXT,
    charges TEXT NOT NULL DEFAULT '[]',
    billing TEXT NOT NULL,
    list_nanos INTEGER,
    revision INTEGER NOT NULL,
    creates INTEGER NOT NULL,
    price_time_ms INTEGER,
    completion_window TEXT,
    mode TEXT,
    repriced INTEGER NOT NULL,
    writer TEXT,
    -- 0: the row is its own record. 1: the same, but the record did not know its account.
    -- 2: its records are in merged_records.
    lineage INTEGER NOT NULL
);
CREATE INDEX call_rows_by_time ON call_rows (time_ms);
CREATE INDEX call_rows_by_reply ON call_rows (response_id) WHERE response_id IS NOT NULL;
CREATE INDEX call_rows_in_flight ON call_rows (writer) WHERE writer IS NOT NULL;

CREATE TABLE merged_records (
    id TEXT PRIMARY KEY,
    call_id TEXT NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX merged_records_by_call ON merged_records (call_id);

-- What each run of `reprice` changed.
CREATE TABLE cost_changes (
    changed_ms INTEGER NOT NULL,
    call_id TEXT NOT NULL,
    old_cost_nanos INTEGER,
    new_cost_nanos INTEGER,
    old_cost_status TEXT NOT NULL,
    new_cost_status TEXT NOT NULL,
    old_charges TEXT NOT NULL
);
CREATE INDEX cost_changes_by_call ON cost_changes (call_id);

-- How many bytes of each journal file have been stored in the tables above.
CREATE TABLE journal_offsets (file TEXT PRIMARY KEY, bytes_read INTEGER NOT NULL) WITHOUT ROWID;

-- The zone that `day` is in, in the two daily rollups.
CREATE TABLE rollup_zone (name TEXT NOT NULL);
INSERT INTO rollup_zone VALUES ('UTC');

-- A rollup's key holds '' for null.
CREATE TABLE daily_totals (
    day, provider, account, api, model, feature, tier, status, finish_reason, billing, source,
    calls, priced, estimated, partial, unknown, errors, cost_nanos, free_calls, free_nanos,
    input_tokens, cache_read_tokens, cache_write_tokens, input_known,
    output_tokens, output_known, reasoning_tokens, reasoning_known,
    latency_ms, latency_known, first_token_ms, first_token_known,
    PRIMARY KEY (
        day, provider, account, api, model, feature, tier, status, finish_reason, billing, source
    )
) WITHOUT ROWID;

CREATE TABLE daily_user_totals (
    user, day, billing,
    calls, priced, estimated, partial, unknown, errors, cost_nanos, free_calls, free_nanos,
    input_tokens, cache_read_tokens, cache_write_tokens, input_known,
    output_tokens, output_known, reasoning_tokens, reasoning_known,
    latency_ms, latency_known, first_token_ms, first_token_known,
    PRIMARY KEY (day, user, billing)
) WITHOUT ROWID;

-- Summed by the hour, so that it adds up to any provider's billing day.
CREATE TABLE hourly_charge_totals (
    hour, provider, account, billing, tier, model, kind,
    lines, unpriced_lines, quantity, cost_nanos,
    PRIMARY KEY (hour, provider, account, billing, tier, model, kind)
) WITHOUT ROWID;

-- The views are for users' own SQL. Their columns stay the same even if the tables change.
CREATE VIEW calls AS
SELECT
    id, strftime('%Y-%m-%dT%H:%M:%fZ', time_ms / 1000.0, 'unixepoch') AS time, time_ms,
    provider, account, api, model, response_id, request_id, attempt, source, key, billing,
    strftime('%Y-%m-%dT%H:%M:%fZ', recorded_ms / 1000.0, 'unixepoch') AS recorded_at,
    endpoint, client, status, error, finish_reason, tier, region, completion_window, mode,
    latency_ms, first_token_ms, feature, user, session, tags,
    input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, reasoning_tokens,
    cost_nanos, (cost_nanos / 1000000000) || printf('.%09d', cost_nanos % 1000000000) AS cost_usd,
    list_nanos, usage_status, usage_note, cost_status, cost_note, raw_usage_json AS raw_usage
FROM call_rows
WHERE usage_status != 'settled';

CREATE VIEW reprices AS
SELECT
    strftime('%Y-%m-%dT%H:%M:%fZ', changed_ms / 1000.0, 'unixepoch') AS time,
    call_id, old_cost_nanos, new_cost_nanos, old_cost_status, new_cost_status
FROM cost_changes;

CREATE VIEW charges AS
SELECT
    call_rows.id AS call_id,
    json_extract(line.value, '$[0]') AS model,
    json_extract(line.value, '$[1]') AS kind,
    json_extract(line.value, '$[2]') AS quantity,
    json_extract(line.value, '$[4]') AS rate,
    json_extract(line.value, '$[5]') AS source,
    json_extract(line.value, '$[6]') AS cost_nanos
FROM call_rows, json_each(call_rows.charges) AS line;

CREATE VIEW hourly_charges AS
SELECT
    strftime('%Y-%m-%dT%H:00:00Z', hour * 3600, 'unixepoch') AS hour,
    provider, account, billing, nullif(tier, '') AS tier, nullif(model, '') AS model, kind,
    quantity, unpriced_lines, cost_nanos
FROM hourly_charge_totals
WHERE lines > 0;
