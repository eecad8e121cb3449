ALTER TABLE call_rows ADD COLUMN held_nanos INTEGER;
ALTER TABLE call_rows ADD COLUMN asked_model TEXT;
ALTER TABLE call_rows ADD COLUMN assumed_nanos INTEGER;
CREATE INDEX call_rows_assumed ON call_rows (time_ms) WHERE assumed_nanos IS NOT NULL;

ALTER TABLE daily_totals ADD COLUMN assumed_nanos DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN assumed_nanos DEFAULT 0;

-- Has a row while budget counters are synced with the ledger. `mark` is the sync cursor.
CREATE TABLE spend_follower (mark TEXT NOT NULL);

-- The spend that has been added since that cursor. A negative amount has been removed.
CREATE TABLE spend_changes (
    time_ms, provider, account, api, model, asked_model, tier, source, key,
    feature, user, session, tags, nanos
);
