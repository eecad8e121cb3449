"""The counters that several machines share, in Valkey or Redis."""
