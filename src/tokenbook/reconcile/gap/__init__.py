"""Splits the gap between a bill and the ledger into causes that add up to it exactly.

Start with `compare.py`, which runs the steps in order. Both sides are sorted into cells, one for
each period and bill heading (`periods.py`, `model_matching.py`, `cells.py`). Calls near midnight
move to the day that billed them (`midnight.py`), the provider's rates are derived (`rates.py`), and
each cell's gap is attributed to causes (`causes.py`). What the ledger lacks is then divided between
incomplete calls and untracked traffic (`incomplete.py`), and the latter among keys (`origins.py`).
`price_entries.py` writes the settings that would remove a difference in price.
"""
