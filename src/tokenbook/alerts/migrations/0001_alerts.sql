CREATE TABLE alerts (
    id INTEGER PRIMARY KEY,
    time_ms INTEGER NOT NULL,
    rule TEXT NOT NULL,
    level TEXT NOT NULL,
    title TEXT NOT NULL,
    body TEXT NOT NULL,
    subject TEXT
);
CREATE INDEX alerts_by_time ON alerts (time_ms);

-- The deduplication keys of raised alerts, and when each may be raised again.
CREATE TABLE told (fact TEXT PRIMARY KEY, until_ms INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX told_by_end ON told (until_ms);

-- `channel` is a fingerprint of the URL.
CREATE TABLE deliveries (
    alert INTEGER NOT NULL,
    channel TEXT NOT NULL,
    label TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    claimed_until_ms INTEGER NOT NULL DEFAULT 0,
    delivered_ms INTEGER,
    failure TEXT,
    PRIMARY KEY (alert, channel)
) WITHOUT ROWID;
CREATE INDEX deliveries_owed ON deliveries (channel) WHERE delivered_ms IS NULL;

CREATE TABLE last_check (time_ms INTEGER);
INSERT INTO last_check VALUES (NULL);
