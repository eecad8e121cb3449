-- Keyed marks of the prompt's beginnings; core/prefixes.py has the layout.
ALTER TABLE call_rows ADD COLUMN prefixes BLOB;
