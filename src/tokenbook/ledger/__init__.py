"""The ledger: where calls are stored, and how they are queried.

A process appends records to its journal (`journal.py`). `ingest.py` moves them into a store, which
merges them into one row for each call. Questions are asked with a `Query` (`query.py`).

Start with `store.py`, which lists the roles of a store, and `opening.py`, which opens one. The two
stores are in `sqlite/` and `clickhouse/`. `retention/` prunes old calls and erases users.
"""
