"""A made-up company's ledger, with things to find in it."""
