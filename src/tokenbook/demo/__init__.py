"""Generates the ledger of a made-up company, with cost problems for the user to find.

Start with `home.py`. `features.py` describes the company's calls, `traffic.py` schedules them, and
`providers.py` answers and bills them. Every random choice is seeded, so the data is repeatable.
"""
