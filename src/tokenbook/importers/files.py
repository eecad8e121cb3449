"""Imports files a batch at a time. Each file's bookmark is committed with its rows."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import filelock
import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE
from tokenbook.importers import inputs
from tokenbook.importers.agents.gemini_cli import GeminiCliLog
from tokenbook.importers.agents.log import has_counts, meter_logged_calls
from tokenbook.importers.batch import ImportBatch, ImportOutcome
from tokenbook.importers.bookmark import Bookmark, ImportOptions, file_version, usable_bookmark
from tokenbook.importers.exchanges import ExchangeMeter
from tokenbook.importers.inputs import InputPath
from tokenbook.importers.lines import AgentLogState, LineReader, has_usage, is_unfinished
from tokenbook.importers.responses import ResponseImporter
from tokenbook.ledger.bookmarks import OccurrenceCounter, find_bookmark, save_bookmark
from tokenbook.ledger.store import Store
from tokenbook.model.call import BILLED, SUBSCRIPTION
from tokenbook.model.errors import InputError
from tokenbook.pricing.book import PriceBook

_MAX_UNSAVED_FILES = 1000


class ImportListener(Protocol):
    def tell(self, message: str) -> None:
        """A rejection, or something else that the user should know at once."""

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        """The total is None where a pipe is among the sources."""


class _OpenFile(msgspec.Struct):
    name: str
    # The file's real path; None for a pipe, which cannot be read again.
    key: bytes | None
    bookmark: Bookmark
    occurrences: OccurrenceCounter
    has_batch_results: bool = False


class FileImporter:
    def __init__(
        self,
        home: Path,
        store: Store,
        book: PriceBook,
        options: ImportOptions,
        listener: ImportListener,
    ) -> None:
        self.outcome = ImportOutcome()
        self._home, self._store, self._options, self._listener = home, store, options, listener
        self._exchanges = ExchangeMeter(book, home=home)
        self._replies = ResponseImporter(
            book,
            provider=options.provider,
            model=options.model,
            batch=options.batch,
            pages=options.pages,
        )
        billing = BILLED if options.billed else SUBSCRIPTION
        self._batch = ImportBatch(
            store,
            partial(meter_logged_calls, book, billing),
            self.outcome,
            options.describe_replies,
        )
        self._unsaved: dict[bytes | None, _OpenFile] = {}
        self._done_bytes = self._passed_over = 0
        self._total_bytes: int | None = None

    def import_paths(
        self, paths: Sequence[Path], agent_folders: Sequence[Path] = (), again: bool = False
    ) -> None:
        """`again` ignores the bookmarks."""
        groups = {
            path: inputs.find_inputs(path, self._home, self._reject_folder)
            for path in (*paths, *agent_folders)
        }
        sizes = [source.size for group in groups.values() for source in group]
        self._total_bytes = None if None in sizes else sum(filter(None, sizes))
        with self._turn() if any(sizes) else nullcontext():
            for path, group in groups.items():
                passed_over = self._passed_over
                for source in group:
                    self._import(source, again, only_logs=path not in paths)
                    self._done_bytes += source.size or 0
                    self._listener.advance(self._done_bytes, self._total_bytes)
                if path in paths and self._passed_over - passed_over == len(group):
                    self._reject(f"{path}: no file in this folder is of a kind to import")
            self._commit()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Two imports of one file at once would each number its lines after the other's."""
        lock = filelock.FileLock(self._home / "import.lock", mode=OWNER_ONLY_FILE)
        try:
            held = lock.acquire(timeout=1)
        except filelock.Timeout:
            self._listener.tell("Waiting for another import into this ledger to end.")
            held = lock.acquire()
        with held:
            yield

    def _import(self, source: InputPath, again: bool, only_logs: bool) -> None:
        path, name = source.path, str(source.path)
        key = known = version = reading = None
        try:
            if source.size is not None:
                key, version = os.fsencode(os.path.realpath(path)), file_version(path)
                known = None if again else self._known(key)
            if known and known.version == version:
                self._recall(name, known)
                self._warn_if_unread(name, known)
                return
            piped = nullcontext(cast(io.BufferedReader, sys.stdin.buffer))
            with (
                piped if path == inputs.STANDARD_INPUT else path.open("rb") as file,
                inputs.decompressed(file) as text,
            ):
                if known and inputs.skip_if_same(text, known.size, known.checksum):
                    self._recall(name, known)
                    head, blocks = b"", inputs.blocks(text)
                else:
                    known, (head, blocks) = None, inputs.read_head(text)
                    if not _is_wanted(source, head, only_logs):
                        self._pass_over(path, head, only_logs)
                        return
                reading = self._begin(name, key, known)
                blocks = self._followed(blocks, file)
                if self._read_blocks(reading, blocks, inputs.is_document(head)):
                    reading.bookmark.version = version
        except (OSError, InputError) as error:
            lines = reading.bookmark.lines if reading else 0
            where = f" past line {lines}" if lines else ""
            cause = getattr(error, "strerror", None) or error
            self._reject(f"{name} cannot be read{where}: {cause}")
        if reading:
            self._warn_if_unread(name, reading.bookmark)
        if reading and reading.has_batch_results:
            self._commit(reading)
        elif len(self._unsaved) >= _MAX_UNSAVED_FILES or not key:
            self._commit()

    def _pass_over(self, path: Path, head: bytes, only_logs: bool) -> None:
        self._passed_over += 1
        is_unread = (not only_logs or ".jsonl" in path.suffixes) and has_counts(head)
        (self.outcome.unread if is_unread else self.outcome.passed_over).add(str(path))

    def _warn_if_unread(self, name: str, bookmark: Bookmark) -> None:
        if bookmark.hides_calls:
            self.outcome.unread.add(name)

    def _known(self, key: bytes) -> Bookmark | None:
        if key in self._unsaved:  # It has been named twice.
            self._commit()
        return usable_bookmark(find_bookmark(self._store, key), self._options)

    def _recall(self, name: str, known: Bookmark) -> None:
        """Counts the part that was read before as a second reading of it would."""
        outcome = self.outcome
        outcome.duplicate += known.calls
        outcome.read_before += known.calls
        outcome.free += known.free
        outcome.rejected += known.rejected
        outcome.has_agent_calls |= known.has_agent_calls
        for rejection in known.rejections:
            self._listener.tell(f"{name}{rejection}")

    def _begin(self, name: str, key: bytes | None, known: Bookmark | None) -> _OpenFile:
        logs = AgentLogState(gemini_cli=GeminiCliLog.at(os.fsdecode(key or b"")))
        bookmark = known or Bookmark(self._options, logs)
        bookmark.version = None
        return _OpenFile(
            name, key, bookmark, OccurrenceCounter(self._store, key, known is not None)
        )

    def _followed(self, blocks: Iterable[bytes], file: io.BufferedReader) -> Iterator[bytes]:
        position = 0
        for block in blocks:
            yield block
            position = file.tell() if self._total_bytes else position + len(block)
            self._listener.advance(self._done_bytes + position, self._total_bytes)

    def _read_blocks(
        self, reading: _OpenFile, blocks: Iterable[bytes], is_document: bool = False
    ) -> bool:
        """Whether the file ended with a whole line."""
        bookmark = reading.bookmark
        reader = LineReader(self._exchanges, self._replies, bookmark.logs, reading.occurrences)
        for block in blocks:
            if self._batch.is_full:
                self._commit()
            self._unsaved[reading.key] = reading
            if is_document and is_unfinished(block):
                raise InputError("it is not one whole JSON object, nor one on each line")
            lines = [block] if is_document else io.BytesIO(block).readlines()
            is_open = bool(block) and not block.endswith(b"\n")
            ended_lines = len(lines) - is_open
            # It may still be being written, so the bookmark stays before it.
            cut = lines.pop() if is_open and is_unfinished(lines[-1]) else b""
            self._read_lines(reading, reader, lines)
            bookmark.move_past(memoryview(block)[: len(block) - len(cut)], ended_lines)
            if cut:
                if not bookmark.logs.are_open:
                    where = f"{reading.name}, line {bookmark.lines + 1}"
                    self._reject(f"{where}: this is not one whole JSON object")
                return False
        return True

    def _read_lines(self, reading: _OpenFile, reader: LineReader, lines: list[bytes]) -> None:
        bookmark, outcome = reading.bookmark, self.outcome
        for number, line in enumerate(lines, bookmark.lines + 1):
            try:
                found = reader.read(line)
            except InputError as error:
                outcome.rejected += 1
                if rejection := bookmark.reject(number, error):
                    self._listener.tell(f"{reading.name}{rejection}")
                continue
            if found:
                bookmark.calls += self._batch.add(found)
                if type(found) is tuple:
                    bookmark.has_agent_calls = outcome.has_agent_calls = True
                elif type(found) is list and found[0].tier == "batch":
                    reading.has_batch_results = True
            elif type(found) is list:
                bookmark.free += 1
                outcome.free += 1
            elif not (bookmark.calls or bookmark.has_counts):
                bookmark.has_counts = has_counts(line)

    def _commit(self, finished: _OpenFile | None = None) -> None:
        """A `finished` file of results ends the jobs that it is named after."""

        def alongside() -> None:
            for reading in self._unsaved.values():
                if reading.key:
                    save_bookmark(self._store, reading.key, msgspec.json.encode(reading.bookmark))
                reading.occurrences.save()
            if finished:
                settled = self._replies.settled_jobs(self._store, Path(finished.name).name)
                if finished.bookmark.version and not finished.bookmark.rejected:
                    self._store.add(settled)

        if self._unsaved:
            self._batch.store(alongside)
            self._unsaved.clear()

    def _reject(self, message: str) -> None:
        self.outcome.rejected += 1
        self._listener.tell(message)

    def _reject_folder(self, error: OSError) -> None:
        self._reject(f"{error.filename} cannot be read: {error.strerror}")


def _is_wanted(source: InputPath, head: bytes, only_logs: bool) -> bool:
    """A file that the user named is never passed over: it is read, or refused with the cause."""
    wide = inputs.utf16_start(head)
    if wide and (source.is_named or (wide.startswith("{") and not only_logs)):
        raise InputError("it is UTF-16 text; save it again as UTF-8")
    if not source.is_named:
        # Beside its logs an agent keeps what its tools printed, which may be anyone's replies.
        return has_usage([head] if inputs.is_document(head) else head.split(b"\n"), only_logs)
    if inputs.is_array(head):
        raise InputError("it is a JSON array; put one exchange on each line, as jq -c '.[]' does")
    if not inputs.may_hold_objects(head):
        raise InputError("it is not JSON Lines, since no line begins with {")
    return True
