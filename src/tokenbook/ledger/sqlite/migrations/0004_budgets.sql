ALTER TABLE call_rows ADD COLUMN held_nanos INTEGER;
ALTER TABLE call_rows ADD COLUMN asked_model TEXT;
ALTER TABLE call_rows ADD COLUMN assumed_nanos INTEGER;
CREATE INDEX call_rows_assumed ON call_rows (time_ms) WHERE assumed_nanos IS NOT NULL;

ALTER TABLE daily_totals ADD COLUMN assumed_nanos DEFAULT 0;
ALTER TABLE daily_user_totals ADD COLUMN assumed_nanos DEFAULT 0;

-- Has a row while limits follow the ledger. `mark` is drawn anew each time they have caught up.
CREATE TABLE spend_follower (mark TEXT NOT NULL);

-- The spend that has come, or with a negative amount gone, since that mark.
CREATE TABLE spend_changes (
    time_ms, provider, account, api, model, asked_model, tier, source, key,
    feature, user, session, tags, nanos
);
