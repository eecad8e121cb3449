-- The quarter hours that have rows. `stamp` is a random version that changes whenever one of those
-- rows is added or removed, which tells the column cache what it may still use. A migration that
-- changes the meaning of a row must renew every version.
CREATE TABLE call_slots (slot INTEGER PRIMARY KEY, calls INTEGER NOT NULL, stamp INTEGER NOT NULL);
INSERT INTO call_slots SELECT time_ms / 900000, count(*), random() >> 8 FROM call_rows GROUP BY 1;
