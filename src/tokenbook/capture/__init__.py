"""The life of one call, and the doors that calls come in by."""
