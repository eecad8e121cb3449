"""The door for live HTTP traffic."""
