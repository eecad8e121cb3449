-- Fields of record format 2. ledger/upgrade.py fills them in for the existing rows.
ALTER TABLE call_rows ADD COLUMN client_reported INTEGER NOT NULL DEFAULT 0;
ALTER TABLE call_rows ADD COLUMN reported_nanos INTEGER;
ALTER TABLE call_rows ADD COLUMN corrections INTEGER NOT NULL DEFAULT 0;
ALTER TABLE call_rows ADD COLUMN rejected_by TEXT;
ALTER TABLE call_rows ADD COLUMN rejected_limit_nanos INTEGER;
ALTER TABLE call_rows ADD COLUMN unpriced_model TEXT;

-- Charge lines gain a field too, so the column cache has to be rebuilt.
UPDATE call_slots SET stamp = random() >> 8;

-- A running process of an earlier version then fails to store any journal, so the records wait. It
-- would otherwise write rows without these fields, and set aside the records that it cannot read.
ALTER TABLE journal_offsets RENAME TO journal_bookmarks;
