"""What the ledger is still waiting for."""

from contextlib import suppress
from pathlib import Path

from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.ledger.store import Store


def unstored_bytes(home: Path, store: Store) -> int:
    waiting = 0
    for segment in (home / JOURNAL_FOLDER).glob("*.*.jsonl"):
        # The offset first: it is forgotten only after its file has gone.
        stored = store.journal_offset(segment.name)
        with suppress(FileNotFoundError):
            waiting += segment.stat().st_size - stored
    return waiting


def calls_in_flight(store: Store) -> int:
    sql = "SELECT count(*) FROM call_rows WHERE writer IS NOT NULL"
    return int(store.db.execute(sql).fetchone()[0])
