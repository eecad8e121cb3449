"""Alert rules, and their delivery."""
