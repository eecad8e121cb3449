-- Reconciliation looks for the calls that were still in flight at each midnight.
CREATE INDEX call_rows_slow ON call_rows (time_ms) WHERE latency_ms > 300000;
