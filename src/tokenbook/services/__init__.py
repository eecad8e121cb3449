"""The use cases that the command line, the dashboard and the Python API share.

A use case is a function that takes an `AppContext` (or just the home folder) and parsed arguments,
and returns a msgspec struct. Where a command or route has JSON output, the struct is that JSON:
`model.money.encode_json` encodes it as it is, and amounts are `Decimal` fields named `*_usd`.
Callers only parse input and render results. Start with context.py, then keys.py as an example.
"""
