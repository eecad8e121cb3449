"""The use cases that the command line, the dashboard and the Python API share.

A use case is a function that takes an `AppContext` (or just the home folder) and parsed arguments,
and returns one msgspec struct. That struct is the public JSON: `model.money.encode_json` encodes it
as it is, with amounts as `Decimal` fields named `*_usd`. Callers only parse input and render
results. Start with context.py, then read keys.py as a small example.
"""
