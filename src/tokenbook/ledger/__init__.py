"""The journal, the SQLite store and the one query type."""
