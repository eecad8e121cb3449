"""Moves journals into the store, and closes the books of processes that have died.

A file's offset is committed with its rows or after them, and a record that comes twice counts
once. So each line counts once, whoever reads it and whenever they are interrupted.
"""

import logging
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path

import filelock
import msgspec

from tokenbook.ledger.journal import JOURNAL_FOLDER, liveness_lock
from tokenbook.ledger.leases import expired_leases
from tokenbook.ledger.store import Store
from tokenbook.ledger.upgrade import decode_record
from tokenbook.model.call import Call
from tokenbook.model.merge import lost_record


def unstored_bytes(home: Path, store: Store) -> int:
    waiting = 0
    for segment in (home / JOURNAL_FOLDER).glob("*.*.jsonl"):
        # The offset first: it is forgotten only after its file has gone.
        stored = store.journal_offset(segment.name)
        with suppress(FileNotFoundError):
            waiting += segment.stat().st_size - stored
    return waiting


def calls_in_flight(store: Store) -> int:
    statement = store.sql_builder()
    source = statement.sparse_rows("writer IS NOT NULL", "call_rows_in_flight")
    ((count,),) = store.fetch(f"SELECT count(*) FROM {source}", statement)
    return int(count)


BATCH_BYTES = 4 * 2**20
UNREADABLE_FILE = "unreadable.txt"
_RECORD = msgspec.json.Decoder(Call)

log = logging.getLogger(__name__)


def ingest_journals(folder: Path, store: Store) -> None:
    """Store all that the journals held when this was called."""
    # Asked first, so that the files have all that these writers sent.
    gone = expired_leases(folder)
    # So is this: only if a writer was dead before its files are read is their end its last word.
    dead = {writer for writer in _segments(folder) if _is_dead(folder, writer, store)}
    segments = _segments(folder)
    _fold_segments(chain.from_iterable(segments.values()), store)
    for writer in dead.union(segments):
        _tidy(folder, writer, segments.get(writer, []), writer in dead, store)
    for lease in gone:
        mark_calls_lost(lease.stem, store)
        lease.unlink(missing_ok=True)


def mark_calls_lost(writer: str | None, store: Store) -> None:
    with store.writing():
        store.add(lost_record(call) for call in store.in_flight(writer))


def _segments(folder: Path) -> dict[str, list[Path]]:
    """By writer."""
    files = sorted(folder.glob("*.*.jsonl"))
    return {name: list(own) for name, own in groupby(files, lambda f: f.name.partition(".")[0])}


def _tidy(folder: Path, writer: str, segments: list[Path], dead: bool, store: Store) -> None:
    finished = segments if dead else segments[:-1]
    if dead:
        mark_calls_lost(writer, store)
    for segment in finished:
        with suppress(OSError):  # Windows refuses while another reader has it open.
            segment.unlink(missing_ok=True)
            with store.writing():
                store.set_journal_offset(segment.name, None)
    if dead:
        with suppress(OSError):
            Path(liveness_lock(folder, writer).lock_file).unlink(missing_ok=True)


def _is_dead(folder: Path, writer: str, store: Store) -> bool:
    # Under the write lock, or another reader's test of the lock would pass for the writer's hold.
    with store.writing(), suppress(filelock.Timeout), liveness_lock(folder, writer):
        return True
    return False


def _fold_segments(segments: Iterable[Path], store: Store) -> None:
    """All writers' lines go into one batch, since a store would rather have few and large ones."""
    waiting: deque[tuple[Path, int]] = deque()
    for segment in segments:
        with suppress(FileNotFoundError):  # Another reader has finished it.
            if store.journal_offset(segment.name) < (size := segment.stat().st_size):
                waiting.append((segment, size))
    while waiting:
        with store.writing():
            records: list[Call] = []
            unreadable: list[tuple[bytes, Exception]] = []
            room = BATCH_BYTES
            while waiting and room > 0:
                segment, size = waiting[0]
                offset = store.journal_offset(segment.name)
                lines = _whole_lines(segment, offset, room)
                taken = len(lines)
                if not lines or offset + taken >= size:
                    waiting.popleft()
                if lines:
                    records += _decode(lines, unreadable)
                    store.set_journal_offset(segment.name, offset + taken)
                    room -= taken
            store.add(records)
            for line, error in unreadable:  # Only now, or each failed try would keep it again.
                _set_aside(line, error, segment.with_name(UNREADABLE_FILE))


def _whole_lines(segment: Path, offset: int, about_bytes: int) -> bytes:
    with suppress(FileNotFoundError), segment.open("rb") as file:
        file.seek(offset)
        block = file.read(about_bytes) + file.readline()
        # A last line with no newline is still being written, or never will be. Then its request
        # was not sent, or its reply not passed on.
        return block[: block.rfind(b"\n") + 1]
    return b""


def _decode(block: bytes, unreadable: list[tuple[bytes, Exception]]) -> list[Call]:
    with suppress(msgspec.DecodeError, UnicodeError):
        return _RECORD.decode_lines(block)  # Fails if any line is damaged or in an older format.
    records = []
    for line in filter(None, block.split(b"\n")):
        try:
            records.append(decode_record(line))
        except (msgspec.DecodeError, UnicodeError) as error:
            unreadable.append((line, error))
    return records


def _set_aside(line: bytes, error: Exception, kept: Path) -> None:
    with kept.open("ab") as file:
        file.write(line + b"\n")
    log.warning("A journal line cannot be read (%s). It is kept in %s.", error, kept)
