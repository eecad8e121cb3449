"""Overwrites journal lines that are in the store already, while their writers go on appending."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenbook.ledger.ingest import UNREADABLE_FILE
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.ledger.store import Store


def blank_journals(home: Path, store: Store, is_unwanted: Callable[[str], bool]) -> None:
    folder = home / JOURNAL_FOLDER
    for segment in folder.glob("*.*.jsonl"):
        _blank(segment, store.journal_offset(segment.name), is_unwanted)
    _blank(folder / UNREADABLE_FILE, 2**63, is_unwanted)


def _blank(path: Path, end: int, is_unwanted: Callable[[str], bool]) -> None:
    """Empty lines take a line's place, so that every offset holds."""
    with suppress(FileNotFoundError), path.open("rb") as lines, path.open("r+b") as file:
        offset = 0
        for line in lines:
            if offset + len(line) > end:
                return
            if len(line) > 1 and is_unwanted(line.decode(errors="replace")):
                file.seek(offset)
                file.write(b"\n" * len(line))
            offset += len(line)
