"""Removes detail from the ledger without changing its totals.

Start with `pruning.py`, which replaces old calls with summaries. `erasure.py` removes one user's
name. Both leave tombstones (`tombstones.py`), which `screening.py` checks new records against.
"""
