"""What the same calls would have cost, had something been done differently."""
