-- Summaries of pruned calls: the number of calls, and their tombstones.
ALTER TABLE call_rows ADD COLUMN summarizes INTEGER;
ALTER TABLE call_rows ADD COLUMN marks BLOB;
CREATE INDEX call_rows_marked ON call_rows (time_ms) WHERE marks IS NOT NULL;

-- Every tombstone that any row has carried, indexed for checking new records.
CREATE TABLE pruned_marks (
    mark INTEGER NOT NULL,
    detail INTEGER NOT NULL,
    PRIMARY KEY (mark, detail)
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
    list_status, retold, summarizes
FROM call_rows
WHERE usage_status != 'settled';

-- The rows of daily_user_totals from before `open_day`, summed by month. A day is added only once
-- it is over, so that storing a call costs no more. `day` is the first of the month.
ALTER TABLE rollup_zone ADD COLUMN open_day TEXT NOT NULL DEFAULT '';
CREATE TABLE monthly_user_totals (
    day, user, billing,
    calls, priced, estimated, partial, unknown, errors, cost_nanos, assumed_nanos,
    free_calls, free_nanos, subscription_calls, subscription_nanos,
    subscription_estimated, subscription_partial, subscription_unknown,
    input_tokens, cache_read_tokens, cache_write_tokens, input_known,
    output_tokens, output_known, reasoning_tokens, reasoning_known,
    latency_ms, latency_known, first_token_ms, first_token_known,
    PRIMARY KEY (day, user, billing)
) WITHOUT ROWID;

UPDATE rollup_zone SET open_day = ifnull(min(date('now'), (SELECT max(day) FROM daily_totals)), '');
INSERT INTO monthly_user_totals
SELECT
    substr(day, 1, 8) || '01', user, billing,
    sum(calls), sum(priced), sum(estimated), sum(partial), sum(unknown), sum(errors),
    sum(cost_nanos), sum(assumed_nanos), sum(free_calls), sum(free_nanos), sum(subscription_calls),
    sum(subscription_nanos), sum(subscription_estimated), sum(subscription_partial),
    sum(subscription_unknown), sum(input_tokens), sum(cache_read_tokens), sum(cache_write_tokens),
    sum(input_known), sum(output_tokens), sum(output_known), sum(reasoning_tokens),
    sum(reasoning_known), sum(latency_ms), sum(latency_known), sum(first_token_ms),
    sum(first_token_known)
FROM daily_user_totals WHERE day < (SELECT open_day FROM rollup_zone) GROUP BY 1, 2, 3;
