-- Few calls have incomplete usage, and every reconciliation looks for them.
CREATE INDEX call_rows_incomplete ON call_rows (time_ms)
WHERE usage_status IN ('partial', 'pending', 'missing', 'invalid');
