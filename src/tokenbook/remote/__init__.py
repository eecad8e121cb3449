"""Lets tracked programs record their calls in the ledger of a shared `tokenbook serve`.

Start with `messages`, the protocol. `client` runs in the program, and `ingest` in the server.
"""
