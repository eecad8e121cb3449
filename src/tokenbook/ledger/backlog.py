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
    statement = store.statement()
    source = statement.few_rows("writer IS NOT NULL", "call_rows_in_flight")
    ((count,),) = store.ask(f"SELECT count(*) FROM {source}", statement)
    return int(count)
