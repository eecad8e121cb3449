"""Limits on spend: what each has used, and the holds that keep calls within it."""
