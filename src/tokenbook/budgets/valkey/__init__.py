"""Counters in Valkey or Redis, for several machines to share. Start with `counters.lua`."""
