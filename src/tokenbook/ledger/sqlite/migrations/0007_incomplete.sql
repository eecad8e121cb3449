-- Few calls are like this, and every comparison with a bill asks for them.
CREATE INDEX call_rows_incomplete ON call_rows (time_ms)
WHERE usage_status IN ('partial', 'pending', 'missing', 'invalid');
