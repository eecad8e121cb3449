"""Imports calls that were recorded elsewhere: files, agent logs and OpenTelemetry spans.

Start with `FileImporter` in `files.py`. `lines.py` works out what each line is and passes it to the
module for that kind: `exchanges.py`, `responses.py`, `exports.py`, `agents/` or `history/`.
`batch.py` collects the records, `writer.py` stores them, and `ledger/undo.py` makes it possible to
undo an import. `log_workers.py` reads new agent logs on the other cores.
"""
