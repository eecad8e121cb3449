"""The difference between a bill and the ledger, and where it comes from."""
