-- `data` is `length` integers of a NumPy `type`, or empty if they are all 0.
CREATE TABLE blocks (name, start_ms, stamp, length, type, data);
CREATE UNIQUE INDEX blocks_by_name ON blocks (name, start_ms, stamp);

-- The text that each code in a text column represents. The code 0 is null.
CREATE TABLE words (name, code, word, PRIMARY KEY (name, code)) WITHOUT ROWID;
CREATE UNIQUE INDEX words_by_word ON words (name, word);
