"""The ledger in one SQLite file. Start with `store.py` for writes and `reader.py` for queries.

Rollups (`daily_rollups.py`, `hourly_rollups.py`) are updated in the same transaction as the calls.
Queries that no rollup can answer use the column cache, which is built on demand. For that, start
with `column_queries.py`, and then `column_summaries.py`.
"""
