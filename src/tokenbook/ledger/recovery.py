"""Moves journals into the store, and closes the books of processes that have died.

A file's offset is committed with its rows, so each line counts once whoever reads it and
whenever they are interrupted.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import filelock
import msgspec

from tokenbook.core.call import Call
from tokenbook.core.merge import lost
from tokenbook.ledger.journal import liveness_lock
from tokenbook.ledger.leases import lapsed
from tokenbook.ledger.store import Store

BATCH_BYTES = 4 * 2**20
UNREADABLE_FILE = "unreadable.txt"
_RECORD = msgspec.json.Decoder(Call)

log = logging.getLogger(__name__)


def fold_journals(folder: Path, store: Store) -> None:
    """Store all that the journals held when this was called."""
    # Asked first, so that the files have all that these writers sent.
    gone = lapsed(folder)
    files = sorted(folder.glob("*.*.jsonl"))
    for writer, segments in groupby(files, key=lambda file: file.name.partition(".")[0]):
        _fold_writer(folder, writer, list(segments), store)
    for lease in gone:
        _close_calls(lease.stem, store)
        lease.unlink(missing_ok=True)


def _close_calls(writer: str, store: Store) -> None:
    with store.writing():
        store.add(lost(call) for call in store.in_flight(writer))


def _fold_writer(folder: Path, writer: str, segments: list[Path], store: Store) -> None:
    # Asked first: only if it was dead before the files are read is their end its last word.
    dead = _is_dead(folder, writer, store)
    if dead:
        segments = sorted(folder.glob(f"{writer}.*.jsonl"))
    for segment in segments:
        _fold_segment(segment, store)
    finished = segments if dead else segments[:-1]
    if dead:
        _close_calls(writer, store)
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


def _fold_segment(segment: Path, store: Store) -> None:
    with suppress(FileNotFoundError):  # Another reader has finished it.
        size = segment.stat().st_size
        while store.journal_offset(segment.name) < size:
            with store.writing(), segment.open("rb") as file:
                offset = file.seek(store.journal_offset(segment.name))
                block = file.read(BATCH_BYTES) + file.readline()
                # A last line with no newline is still being written, or never will be. Then its
                # request was not sent, or its reply not passed on.
                block = block[: block.rfind(b"\n") + 1]
                if not block:
                    return
                store.add(_decode(block, segment))
                store.set_journal_offset(segment.name, offset + len(block))


def _decode(block: bytes, segment: Path) -> Iterable[Call]:
    try:
        return _RECORD.decode_lines(block)
    except (msgspec.DecodeError, UnicodeError):
        return _readable(filter(None, block.split(b"\n")), segment)


def _readable(lines: Iterable[bytes], segment: Path) -> Iterable[Call]:
    for line in lines:
        try:
            yield _RECORD.decode(line)
        except (msgspec.DecodeError, UnicodeError) as error:
            kept = segment.with_name(UNREADABLE_FILE)
            with kept.open("ab") as file:
                file.write(line + b"\n")
            log.warning("A journal line cannot be read (%s). It is kept in %s.", error, kept)
