"""Bytes to usage, with no I/O."""
