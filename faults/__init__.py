"""Runs mixed load through tokenbook while breaking things, then audits the ledger."""
