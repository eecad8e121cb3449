"""Providers' bills, and how the ledger differs from them."""
