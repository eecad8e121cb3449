-- The state that a home folder keeps locally when its ledger is on a server.

-- Has one row, from the first time that the server answers until the ledger is moved away.
CREATE TABLE location (address TEXT NOT NULL, ledger_id TEXT NOT NULL);

-- The other tables are the same as in ledger.db.
CREATE TABLE journal_offsets (file TEXT PRIMARY KEY, bytes_read INTEGER NOT NULL) WITHOUT ROWID;

CREATE TABLE import_files (id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, bookmark BLOB NOT NULL);

CREATE TABLE import_occurrences (
    file INTEGER NOT NULL,
    content TEXT NOT NULL,
    times INTEGER NOT NULL,
    PRIMARY KEY (file, content)
) WITHOUT ROWID;
