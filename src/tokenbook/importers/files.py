"""Imports files in batches. Each file's bookmark is committed together with its records."""

import codecs
import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import filelock
import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE
from tokenbook.importers import inputs
from tokenbook.importers.agents.billing import LogBilling, load_answers
from tokenbook.importers.agents.log import SUBAGENT_FILE_SUFFIX, has_counts
from tokenbook.importers.batch import ImportBatch
from tokenbook.importers.bookmark import (
    Bookmark,
    decode_bookmark,
    file_version,
    new_bookmark,
    usable_bookmark,
)
from tokenbook.importers.corrections import ReadAgain
from tokenbook.importers.history.reader import LogReader
from tokenbook.importers.history.sources import LogPart, find_parts
from tokenbook.importers.inputs import InputPath
from tokenbook.importers.lines import (
    LineMeters,
    LineReader,
    ParsedLine,
    has_usage,
    is_unfinished,
)
from tokenbook.importers.options import ImportOptions
from tokenbook.importers.preview import PreviewStore
from tokenbook.importers.responses import OwnRecords
from tokenbook.importers.writer_process import writer_lock
from tokenbook.ledger.bookmarks import OccurrenceCounter, bookmarked_paths, find_bookmark
from tokenbook.ledger.imports import ImportEntry, ImportStore
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.periods import now_ms
from tokenbook.pricing.book import PriceBook

if TYPE_CHECKING:
    from tokenbook.importers.log_workers import LogWorkers, ReadLog

# Fewer bytes of new logs would not regain the time that it takes to start workers.
WORKERS_ABOVE_BYTES = 2**24
_MAX_UNSAVED_FILES = 1000


class ImportListener(Protocol):
    """Receives an import's messages and progress."""

    def notify(self, message: str) -> None:
        """Show a message at once, such as why a line was rejected."""

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        """Report progress. The total is None if one of the inputs is a pipe."""


@contextmanager
def import_lock(home: Path, notify: Callable[[str], None]) -> Iterator[None]:
    """Run one import at a time, or two imports of a file would each count the other's lines."""
    lock = filelock.FileLock(home / "import.lock", mode=OWNER_ONLY_FILE)
    try:
        held = lock.acquire(timeout=1)
    except filelock.Timeout:
        notify("Waiting for another import into this ledger to end.")
        held = lock.acquire()
    with held:
        with writer_lock(home):  # A killed import may still be storing its last batch.
            pass
        yield


class _OpenFile(msgspec.Struct):
    name: str
    # The file's real path, or None for a pipe, which cannot be read again.
    key: bytes | None
    bookmark: Bookmark
    occurrences: OccurrenceCounter
    has_batch_results: bool = False
    has_new_calls: bool = False


class FileImporter:
    """Imports files and folders into the ledger, and counts the results in `outcome`."""

    def __init__(
        self,
        home: Path,
        store: ImportStore,
        book: PriceBook,
        options: ImportOptions,
        listener: ImportListener,
    ) -> None:
        self._home, self._store, self._options, self._listener = home, store, options, listener
        self._is_preview = isinstance(store, PreviewStore)
        self._meters = LineMeters(book, options, None if self._is_preview else home)
        self._rows, self._row_meter = self._meters.rows, self._meters.row_meter
        self.entry = ImportEntry(os.urandom(4).hex(), now_ms(), [])
        self.read_again = ReadAgain()
        self._import_ids: set[str] = set()
        billing = LogBilling(load_answers(home), options.billing)
        self._job = home, book.settings, options, billing
        self._workers: LogWorkers | None = None
        self._batch = ImportBatch(home, store, book, options, billing, self.entry)
        self.outcome = self._batch.outcome
        self._unsaved: dict[bytes | None, _OpenFile] = {}
        # The files of the last batch, which may still be being stored.
        self._last_saved: set[bytes | None] = set()
        self._done_bytes = self._skipped = 0
        self._total_bytes: int | None = None

    def import_paths(
        self, paths: Sequence[Path], agent_folders: Sequence[Path] = (), again: bool = False
    ) -> None:
        """Import the paths, and the logs in `agent_folders`. `again` ignores bookmarks."""
        groups = {
            path: inputs.find_inputs(path, self._home, self._reject_folder)
            for path in (*paths, *agent_folders)
        }
        sizes = [item.size for group in groups.values() for item in group]
        self._total_bytes = None if None in sizes else sum(filter(None, sizes))
        self.entry.paths = list(map(path_text, groups))
        needs_lock = any(sizes) and not self._is_preview
        lock = import_lock(self._home, self._listener.notify) if needs_lock else nullcontext()
        with lock, closing(self._batch), self._start_workers(groups.values(), again):
            self._import_ids = {self.entry.id, *(each.id for each in self._store.imports())}
            for path, group in groups.items():
                skipped = self._skipped
                for item in group:
                    self._import(item, again, only_logs=path not in paths)
                    self._done_bytes += item.size or 0
                    self._listener.advance(self._done_bytes, self._total_bytes)
                if path in paths and self._skipped - skipped == len(group):
                    self._reject(f"{path}: no file in this folder can be imported")
            self._commit()

    def _start_workers(
        self, groups: Iterable[list[InputPath]], again: bool
    ) -> AbstractContextManager[object]:
        """Let other processes read the files in folders that no import has read yet."""
        known = set() if again or self._is_preview else bookmarked_paths(self._store)
        found = (item for group in groups for item in group if not item.is_named)
        new = {item.path: item.size or 0 for item in found if item.key not in known}
        if len(new) < 2 or sum(new.values()) <= WORKERS_ABOVE_BYTES:
            return nullcontext()
        from tokenbook.importers.log_workers import LogWorkers

        self._workers = LogWorkers(self._job, list(new))
        return closing(self._workers)

    def complete_outcome(self) -> None:
        """Call this when the import has ended, or has been interrupted."""
        outcome = self.outcome
        outcome.cost_nanos = self.entry.cost_nanos
        if not outcome.interrupted:  # These would include rows that were read and not stored.
            outcome.comparisons = self._row_meter.comparisons()
            outcome.unclear_cache = self._row_meter.unclear_rows
        if outcome.calls_read and not self._is_preview:
            outcome.import_id = self.entry.id
        if self._rows.has_used_zone and not self._options.zone:
            outcome.assumed_zone = str(self._meters.zone)

    def _import(self, item: InputPath, again: bool, only_logs: bool) -> None:
        path, name = item.path, str(item.path)
        key = item.key
        log = self._workers.take(path) if self._workers and not item.is_named else None
        saved = version = current = rows = None
        try:
            if key:
                version = file_version(path)
                saved = self._load_bookmark(key, version)
                saved = None if again or self._is_preview else saved
            if saved and saved.version == version:
                self._count_already_read(name, saved)
                self._count_if_unread(name, saved)
                return
            if log and key and not saved:
                self._add_log(name, key, log)
                return
            piped = nullcontext(cast(io.BufferedReader, sys.stdin.buffer))
            with (
                piped if path == inputs.STANDARD_INPUT else path.open("rb") as file,
                inputs.decompressed(file) as text,
            ):
                if saved and inputs.skip_if_same(text, saved.size, saved.checksum):
                    self._count_already_read(name, saved)
                    head, blocks = b"", self._with_progress(inputs.blocks(text), file)
                else:
                    saved, (head, blocks) = None, inputs.read_head(text)
                    blocks = self._with_progress(blocks, file)
                    if not only_logs:
                        rows, blocks = self._find_rows(item, head, blocks)
                    if not (rows or _should_import(item, head, only_logs, self._rows)):
                        self._skip(path, head, only_logs)
                        return
                current = self._open(name, key, saved)
                if rows:
                    for part in rows:
                        self._read_rows(current, part)
                    # No checksum is -1, so the file is read from its start if it ever changes.
                    current.bookmark.size, current.bookmark.checksum = 1, -1
                if rows or self._read_blocks(current, blocks, inputs.is_document(head)):
                    current.bookmark.version = version
        except (OSError, InputError) as error:
            lines = current.bookmark.lines if current else 0
            where = f" past line {lines}" if lines else ""
            cause = getattr(error, "strerror", None) or error
            self._reject(f"{name} cannot be read{where}: {cause}")
        if current:
            self._count_if_unread(name, current.bookmark)
        if current and current.has_batch_results:
            self._commit(current)
        elif len(self._unsaved) >= _MAX_UNSAVED_FILES or not key:
            self._commit()

    def _find_rows(
        self, item: InputPath, head: bytes, blocks: Iterator[bytes]
    ) -> tuple[Iterator[LogPart] | None, Iterator[bytes]]:
        """Return the rows of a table or an array, or else the file's blocks from its start."""
        searched, unread = tee(blocks)

        def leave_out(part: str) -> None:
            self._listener.notify(f"{item.path}: {part} is not a log of calls, and was left out.")

        try:
            rows = find_parts(self._rows, item.path, head, searched, leave_out)
        except InputError:
            if item.is_named:
                raise
            rows = None
        return rows, iter(()) if rows else unread

    def _skip(self, path: Path, head: bytes, only_logs: bool) -> None:
        self._skipped += 1
        if path.name.endswith(SUBAGENT_FILE_SUFFIX):  # It is read with its log.
            return
        is_unread = (not only_logs or ".jsonl" in path.suffixes) and has_counts(head)
        (self.outcome.unread if is_unread else self.outcome.skipped).add(str(path))

    def _count_if_unread(self, name: str, bookmark: Bookmark) -> None:
        """Count a file that has token counts but no calls, as when an agent changes its format."""
        if bookmark.has_counts and not bookmark.calls:
            self.outcome.unread.add(name)

    def _load_bookmark(self, key: bytes, version: list[int]) -> Bookmark | None:
        if key in self._unsaved or key in self._last_saved:  # The file was listed twice.
            self._commit()
        store = self._store.real if isinstance(self._store, PreviewStore) else self._store
        saved = decode_bookmark(find_bookmark(store, key))
        if saved and saved.version == version and saved.options != self._options:
            self.read_again.imports.update(saved.imports)
        return usable_bookmark(saved, self._options, self._import_ids)

    def _count_already_read(self, name: str, saved: Bookmark) -> None:
        """Count the part that an earlier import read, as if it had been read again."""
        outcome = self.outcome
        self.read_again.continued.update(saved.imports)
        outcome.duplicate += saved.calls
        outcome.read_before += saved.calls
        outcome.free += saved.free
        outcome.rejected += saved.rejected
        outcome.has_agent_calls |= saved.has_agent_calls
        for rejection in saved.rejections:
            self._listener.notify(f"{name}{rejection}")

    def _open(
        self, name: str, key: bytes | None, saved: Bookmark | None, read: Bookmark | None = None
    ) -> _OpenFile:
        bookmark = saved or read or new_bookmark(self._options, os.fsdecode(key or b""))
        if saved:
            saved.version = None
        elif key:
            self.read_again.files.add(key.decode(errors="replace"))
        occurrences = OccurrenceCounter(self._store, key, saved is not None)
        return _OpenFile(name, key, bookmark, occurrences)

    def _add_log(self, name: str, key: bytes, log: "ReadLog") -> None:
        if self._batch.is_full:
            self._commit()
        current = self._unsaved[key] = self._open(name, key, None, log.bookmark)
        self._batch.add_priced(log.calls, log.bookmark.calls)
        current.has_new_calls = log.bookmark.has_agent_calls
        self.outcome.has_agent_calls |= current.has_new_calls
        self._count_if_unread(name, log.bookmark)
        if len(self._unsaved) >= _MAX_UNSAVED_FILES:
            self._commit()

    def _with_progress(self, blocks: Iterable[bytes], file: io.BufferedReader) -> Iterator[bytes]:
        position = 0
        for block in blocks:
            yield block
            position = file.tell() if self._total_bytes else position + len(block)
            self._listener.advance(self._done_bytes + position, self._total_bytes)

    def _read_blocks(self, current: _OpenFile, blocks: Iterable[bytes], is_document: bool) -> bool:
        """Read a file's blocks, and return whether it ended with a complete line."""
        bookmark = current.bookmark
        reader = LineReader(self._meters, bookmark.logs, current.occurrences)
        for block in blocks:
            if self._batch.is_full:
                self._commit(in_background=True)
            self._unsaved[current.key] = current
            if is_document and is_unfinished(block):
                raise InputError("it is not one whole JSON object, nor one on each line")
            lines = [block] if is_document else io.BytesIO(block).readlines()
            is_unterminated = bool(block) and not block.endswith(b"\n")
            ended_lines = len(lines) - is_unterminated
            # An incomplete last line may still be being written, so the bookmark stops before it.
            cut = lines.pop() if is_unterminated and is_unfinished(lines[-1]) else b""
            self._read_lines(current, reader, lines)
            bookmark.move_past(memoryview(block)[: len(block) - len(cut)], ended_lines)
            if cut:
                if not bookmark.logs.is_in_agent_log:
                    where = f"{current.name}, line {bookmark.lines + 1}"
                    self._reject(f"{where}: this is not one whole JSON object")
                return False
        return True

    def _read_lines(self, current: _OpenFile, reader: LineReader, lines: list[bytes]) -> None:
        bookmark = current.bookmark
        for number, line in enumerate(lines, bookmark.lines + 1):
            try:
                parsed = reader.read(line)
            except InputError as error:
                self._reject_line(current, number, error)
                continue
            if parsed or isinstance(parsed, list):
                self._add(current, parsed)
            else:
                bookmark.note_line_without_calls(line)

    def _read_rows(self, current: _OpenFile, part: LogPart) -> None:
        # As with two files, equal rows in two sheets are one call.
        occurrences = Counter[str]() if part.sheet else current.occurrences
        where = f"in the sheet {part.sheet!r}, " if part.sheet else ""
        for number, form, row in part.rows:
            if self._batch.is_full:
                self._commit(in_background=True)
            self._unsaved[current.key], current.bookmark.lines = current, number
            if isinstance(row, InputError):
                self._reject_line(current, number, f"{where}{row}")
                continue
            try:
                records = self._row_meter.records(form, row, occurrences)
            except InputError as error:
                self._reject_line(current, number, f"{where}{error}")
            else:
                self._add(current, OwnRecords(records))

    def _reject_line(self, current: _OpenFile, number: int, cause: object) -> None:
        self.outcome.rejected += 1
        if rejection := current.bookmark.reject(number, cause):
            self._listener.notify(f"{current.name}{rejection}")

    def _add(self, current: _OpenFile, parsed: ParsedLine) -> None:
        bookmark = current.bookmark
        if not parsed:
            bookmark.free += 1
            self.outcome.free += 1
            return
        bookmark.calls += self._batch.add(parsed)
        current.has_new_calls = True
        if type(parsed) is tuple:
            bookmark.has_agent_calls = self.outcome.has_agent_calls = True
        elif isinstance(parsed, list) and parsed[0].tier == "batch" and not parsed[0].retold:
            current.has_batch_results = True

    def _commit(self, finished: _OpenFile | None = None, in_background: bool = False) -> None:
        """Store the batch. A `finished` file of batch results also settles the jobs in its name."""
        if not (files := self._unsaved.values()):
            self._batch.wait()
            return
        for current in files:
            if current.has_new_calls and self.entry.id not in current.bookmark.imports:
                current.bookmark.imports.append(self.entry.id)
        self._batch.store(
            {each.key: msgspec.json.encode(each.bookmark) for each in files if each.key},
            [each.occurrences.take() for each in files],
            # A pipe's counts are in a temporary table, which no other process can see.
            in_background and None not in self._unsaved,
            partial(self._settled_jobs, finished) if finished else None,
        )
        self._last_saved, self._unsaved = set(self._unsaved), {}

    def _settled_jobs(self, finished: _OpenFile) -> list[Call]:
        settled = self._meters.responses.settled_jobs(self._store, Path(finished.name).name)
        return settled if finished.bookmark.version and not finished.bookmark.rejected else []

    def _reject(self, message: str) -> None:
        self.outcome.rejected += 1
        self._listener.notify(message)

    def _reject_folder(self, error: OSError) -> None:
        self._reject(f"{error.filename} cannot be read: {error.strerror}")


def path_text(path: Path) -> str:
    real = str(path) if path == inputs.STANDARD_INPUT else os.path.realpath(path)
    return os.fsencode(real).decode(errors="replace")


def _should_import(item: InputPath, head: bytes, only_logs: bool, rows: LogReader) -> bool:
    """A file that the user named is never skipped: it is read, or rejected with the reason."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = head[:64].decode("utf-16", "replace").lstrip()
        if text and (item.is_named or (text.startswith("{") and not only_logs)):
            raise InputError("it is UTF-16 text; save it again as UTF-8")
    if not item.is_named:
        # Agents also save tool output beside their logs, which may contain unrelated responses.
        return has_usage(inputs.first_lines(head), only_logs, rows)
    inputs.check_json_lines(head)
    return True
