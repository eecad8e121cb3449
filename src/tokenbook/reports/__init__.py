"""Reports that are computed from the ledger and the price book.

Start with `report.py`, which totals calls by any grouping, and `queries.py`, which builds its
query. `explain.py` says why spend changed, from `activity.py` and `change_causes.py`. `savings/`
finds ways to spend less. `whatif/` prices calls again after a change. `prices.py` lists rates, and
`pricing_problems.py` finds the calls that lack one.
"""
