-- What counts against each allowance. `spent` is the ledger's spend plus the settled holds.
CREATE TABLE allowances (
    key TEXT PRIMARY KEY,
    spent INTEGER NOT NULL,
    held INTEGER NOT NULL,
    expires_ms INTEGER
) WITHOUT ROWID;

-- A call's claim on an allowance, from before it is sent until the ledger has its result.
CREATE TABLE holds (
    call_id TEXT NOT NULL,
    key TEXT NOT NULL,
    spent INTEGER NOT NULL,
    held INTEGER NOT NULL,
    taken_ms INTEGER NOT NULL,
    expires_ms INTEGER,
    PRIMARY KEY (call_id, key)
) WITHOUT ROWID;

CREATE TRIGGER take AFTER INSERT ON holds BEGIN
    INSERT INTO allowances VALUES (new.key, 0, new.held, new.expires_ms)
    ON CONFLICT DO UPDATE SET held = held + new.held, expires_ms = new.expires_ms; END;

CREATE TRIGGER settle AFTER UPDATE ON holds BEGIN
    UPDATE allowances SET spent = spent + new.spent - old.spent, held = held + new.held - old.held
    WHERE key = new.key; END;

-- The `SyncState`, as JSON.
CREATE TABLE progress (json BLOB NOT NULL);
INSERT INTO progress VALUES ('{}');
