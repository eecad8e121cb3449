-- The quarter hours that have rows. `stamp` is drawn anew whenever one of those rows comes or goes,
-- which is how the column cache knows what it may still use. A migration that changes what a row
-- means must draw them all again.
CREATE TABLE call_slots (slot INTEGER PRIMARY KEY, calls INTEGER NOT NULL, stamp INTEGER NOT NULL);
INSERT INTO call_slots SELECT time_ms / 900000, count(*), random() >> 8 FROM call_rows GROUP BY 1;
