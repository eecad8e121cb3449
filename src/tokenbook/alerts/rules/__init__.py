"""The rules. Each looks at the ledger as of a moment, and yields what it finds."""
