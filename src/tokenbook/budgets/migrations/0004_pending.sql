-- The position in `pending_holds.PendingLog` up to which its entries are in these tables.
ALTER TABLE progress ADD COLUMN applied INTEGER NOT NULL DEFAULT 0;
