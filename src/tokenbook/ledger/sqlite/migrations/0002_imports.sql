ALTER TABLE call_rows ADD COLUMN retold INTEGER NOT NULL DEFAULT 0;
ALTER TABLE call_rows ADD COLUMN list_status TEXT;

ALTER TABLE daily_totals ADD COLUMN subscription_calls DEFAULT 0;
ALTER TABLE daily_totals ADD COLUMN subscription_nanos DEFAULT 0;
ALTER TABLE daily_totals ADD COLUMN subscription_estimated DEFAULT 0;
ALTER TABLE daily_totals ADD COLUMN subscription_partial DEFAULT 0;
ALTER TABLE daily_totals ADD COLUMN subscription_unknown DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN subscription_calls DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN subscription_nanos DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN subscription_estimated DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN subscription_partial DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN subscription_unknown DEFAULT 0;

-- How far each imported file has been read. The importer decides the format of `bookmark`.
CREATE TABLE import_files (id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, bookmark BLOB NOT NULL);

-- How often each line with no response id has occurred in a file, up to its bookmark.
CREATE TABLE import_occurrences (
    file INTEGER NOT NULL,
    content TEXT NOT NULL,
    times INTEGER NOT NULL,
    PRIMARY KEY (file, content)
) WITHOUT ROWID;

DROP VIEW calls;
CREATE VIEW calls AS
SELECT
    id, strftime('%Y-%m-%dT%H:%M:%fZ', time_ms / 1000.0, 'unixepoch') AS time, time_ms,
    provider, account, api, model, response_id, request_id, attempt, source, key, billing,
    strftime('%Y-%m-%dT%H:%M:%fZ', recorded_ms / 1000.0, 'unixepoch') AS recorded_at,
    endpoint, client, status, error, finish_reason, tier, region, completion_window, mode,
    latency_ms, first_token_ms, feature, user, session, tags,
    input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, reasoning_tokens,
    cost_nanos, (cost_nanos / 1000000000) || printf('.%09d', cost_nanos % 1000000000) AS cost_usd,
    list_nanos, usage_status, usage_note, cost_status, cost_note, raw_usage_json AS raw_usage,
    list_status, retold
FROM call_rows
WHERE usage_status != 'settled';
