-- Keyed hashes of the prompt's prefixes.
ALTER TABLE call_rows ADD COLUMN prefixes BLOB;
