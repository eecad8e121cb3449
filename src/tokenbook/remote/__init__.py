"""One ledger for a team: what `track(server=...)` and a shared `serve` say to each other."""
