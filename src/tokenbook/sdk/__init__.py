"""Meters the calls that a Python program makes itself: `track`, `tags`, `record` and `run`.

Start with `instrument.py`, which installs the hooks in `hooks/`. A hook turns each outgoing request
into an `Attempt` (`attempt.py`), whose records go through `process.py` to a journal or a server.
"""
