-- The same name as in the SQLite ledger.
ALTER TABLE journal_offsets RENAME TO journal_bookmarks;
