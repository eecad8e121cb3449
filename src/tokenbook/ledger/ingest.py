"""Moves records from the journals into the store, and ends the calls of writers that have died.

A file's offset is committed with its rows or after them, and a record that arrives twice counts
once. So each line counts exactly once, whoever reads it and whenever they are interrupted.
"""

import logging
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE
from tokenbook.ledger.journal import (
    JOURNAL_FOLDER,
    UNREADABLE_FILE,
    delete_liveness_lock,
    expired_leases,
    liveness_lock,
    read_whole_lines,
    segments_by_writer,
)
from tokenbook.ledger.query import Query
from tokenbook.ledger.records import RecordStore
from tokenbook.ledger.upgrade import decode_record
from tokenbook.model.call import STARTED, Call
from tokenbook.model.merge import lost_record, without_ended_starts

BATCH_BYTES = 8 * 2**20
# Within one transaction, records are read and stored in pieces that fit in the processor's cache.
_BLOCK_BYTES, _RECORDS_IN_CACHE = 2**17, 300
_MAX_WRITERS_LEFT = 8
_TURN_SECONDS = 2
_RECORD = msgspec.json.Decoder(Call)

log = logging.getLogger(__name__)


def unstored_bytes(home: Path, store: RecordStore) -> int:
    """Return how many bytes of the journals are not in the store yet."""
    waiting = 0
    for segment in (home / JOURNAL_FOLDER).glob("*.*.jsonl"):
        # Read the offset first, because it is deleted only after its file is.
        stored = store.journal_offset(segment.name)
        with suppress(FileNotFoundError):
            waiting += segment.stat().st_size - stored
    return waiting


def ingest_journals(folder: Path, store: RecordStore) -> None:
    """Store everything that the journals held when this was called."""
    # Find the dead writers before reading. Only then is a dead writer's file known to be complete.
    expired = expired_leases(folder)
    dead = {writer for writer in segments_by_writer(folder) if _is_dead(folder, writer)}
    segments = segments_by_writer(folder)
    _ingest_segments(chain.from_iterable(segments.values()), store)
    for writer in dead.union(segments):
        own = segments.get(writer, [])
        if writer in dead:
            mark_calls_lost(writer, store)
            _delete_segments(own, store)
            delete_liveness_lock(folder, writer)
        else:
            _delete_segments(own[:-1], store)  # The writer still appends to its last one.
    for lease in expired:
        mark_calls_lost(lease.stem, store)
        lease.unlink(missing_ok=True)


def ingest_briefly(folder: Path, store: RecordStore) -> None:
    """Like `ingest_journals`, but look for dead writers only if that matters or files pile up."""
    segments = segments_by_writer(folder)
    _ingest_segments(chain.from_iterable(segments.values()), store)
    if len(segments) > _MAX_WRITERS_LEFT or store.count_in_flight(Query()):
        ingest_journals(folder, store)


def mark_calls_lost(writer: str | None, store: RecordStore) -> None:
    """End the calls that a writer left in flight. With None, end those of every writer."""
    with store.writing():
        store.add(lost_record(call) for call in store.in_flight(writer))


def _delete_segments(segments: list[Path], store: RecordStore) -> None:
    for segment in segments:
        with suppress(OSError):  # Windows refuses while another reader has it open.
            segment.unlink(missing_ok=True)
            with store.writing():
                store.set_journal_offset(segment.name, None)


def _is_dead(folder: Path, writer: str) -> bool:
    import filelock

    # Readers take turns, or another one testing the same lock would look like a live writer.
    turn = filelock.FileLock(folder.with_suffix(".lock"), _TURN_SECONDS, OWNER_ONLY_FILE)
    with (
        suppress(filelock.Timeout),
        turn.acquire(poll_interval=0.002),
        liveness_lock(folder, writer),
    ):
        return True
    return False


def _ingest_segments(segments: Iterable[Path], store: RecordStore) -> None:
    """Put all writers' lines into shared batches, since a few large writes are cheapest."""
    waiting: deque[tuple[Path, int]] = deque()
    for segment in segments:
        with suppress(FileNotFoundError):  # Another reader has finished it.
            if store.journal_offset(segment.name) < (size := segment.stat().st_size):
                waiting.append((segment, size))
    while waiting:
        with store.writing():
            records: list[Call] = []
            unreadable: list[tuple[bytes, Exception]] = []
            room, carried = BATCH_BYTES, 0
            while waiting and room > 0:
                segment, size = waiting[0]
                offset = store.journal_offset(segment.name)
                lines = read_whole_lines(segment, offset, min(room, _BLOCK_BYTES))
                if not lines or offset + len(lines) >= size:
                    waiting.popleft()
                if lines:
                    records += without_ended_starts(_decode(lines, unreadable))
                    store.set_journal_offset(segment.name, offset + len(lines))
                    room -= len(lines)
                if waiting and len(records) >= carried + _RECORDS_IN_CACHE and not store.is_shared:
                    records = _add_ended(records, store)
                    carried = len(records)
            store.add(records)
            # Do this after the write, or every failed attempt would save the lines again.
            for line, error in unreadable:
                with (path := segment.with_name(UNREADABLE_FILE)).open("ab") as file:
                    file.write(line + b"\n")
                log.warning("A journal line cannot be read (%s). It is kept in %s.", error, path)


def _add_ended(records: list[Call], store: RecordStore) -> list[Call]:
    """Store all but the start records, and return those whose results may be in the next lines."""
    records = without_ended_starts(records)
    store.add([record for record in records if record.revision != STARTED])
    return [record for record in records if record.revision == STARTED]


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
