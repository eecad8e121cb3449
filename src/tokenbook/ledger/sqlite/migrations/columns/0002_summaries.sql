-- What a query found in the finished part of its period. `key` and `version` are hashes, and `data`
-- has only numbers and codes.
CREATE TABLE summaries (key UNIQUE, version, bytes, data);
CREATE INDEX summaries_by_size ON summaries (bytes);

-- It changes when the cache is emptied, after which the same codes mean other words.
CREATE TABLE generation (number);
INSERT INTO generation VALUES (random());
