"""Finds savings, by working out what the same calls would have cost if they were made differently.

Start with `analysis.py`, which passes each call through the saving rules in turn. The rules are in
`caching_rules.py` and `usage_rules.py`, and a new one is added to `analysis.RULES`. `build.py`
turns the sums into the report.
"""
