-- Request ids are random, so in one large index each new call would rewrite a page of its own.
-- Rows that were stored at about the same time share a generation, and so a few pages.
ALTER TABLE call_rows ADD COLUMN generation INTEGER NOT NULL DEFAULT 0;
DROP INDEX call_rows_by_request;
CREATE INDEX call_rows_by_request ON call_rows (generation, request_id) WHERE request_id IS NOT NULL;
