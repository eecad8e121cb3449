"""The keys that tokenbook issues, and what each may do."""
