"""The ledger in ClickHouse, shared by any number of machines with no lock between them.

Records are the source of truth, and rows are derived from them. Start with `entries.py`, which
explains how, and then `store.py`.
"""
