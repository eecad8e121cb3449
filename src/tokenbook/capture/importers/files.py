"""Imports files a batch at a time. Each file's bookmark is committed with its rows."""

import io
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol, cast

import filelock
import msgspec

from tokenbook.capture.importers import sources
from tokenbook.capture.importers.agents.gemini_cli import GeminiCliLog
from tokenbook.capture.importers.batch import Batch, Outcome
from tokenbook.capture.importers.exchange import ExchangeMeter
from tokenbook.capture.importers.lines import LineReader, Logs, has_usage, shape_of, without_mark
from tokenbook.capture.importers.replies import ReplyMeter
from tokenbook.core.call import BILLED, SUBSCRIPTION
from tokenbook.core.errors import InputError
from tokenbook.core.home import OWNER_ONLY_FILE
from tokenbook.ledger.bookmarks import Occurrences, find_bookmark, save_bookmark
from tokenbook.ledger.store import Store
from tokenbook.pricing.book import PriceBook
from tokenbook.wire.shape import EMPTY

NAMED_REJECTIONS = 100
_EXAMPLES = 3
_MOST_UNSAVED_FILES = 1000


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user says of the files. Under other options a file is read again."""

    billed: bool = False
    provider: str | None = None
    model: str | None = None
    batch: bool = False
    pages: int | None = None


class Listener(Protocol):
    """Hears how an import goes."""

    def tell(self, message: str) -> None:
        """A rejection, or something else that the user should know at once."""

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        """The total is None where a pipe is among the sources."""


class _Bookmark(msgspec.Struct, omit_defaults=True):
    """How much of a file's text has been read, and what that held."""

    options: Options
    logs: Logs
    # What the system said of the file before it was read, if it was then read to its end.
    version: list[int] | None = None
    size: int = 0
    checksum: int = 0
    lines: int = 0
    calls: int = 0
    free: int = 0
    rejected: int = 0
    rejections: list[str] = []
    has_agent_calls: bool = False


class _Source(msgspec.Struct):
    path: Path
    size: int | None
    # The folder that it was found in, unless the user named it.
    folder: Path | None = None


class _Reading(msgspec.Struct):
    name: str
    # None for a pipe, which cannot be read again.
    key: bytes | None
    bookmark: _Bookmark
    occurrences: Occurrences
    has_batch_results: bool = False


_BOOKMARK = msgspec.json.Decoder(_Bookmark)


class FileImporter:
    def __init__(
        self, home: Path, store: Store, book: PriceBook, options: Options, listener: Listener
    ) -> None:
        self.outcome = Outcome()
        self._home, self._store, self._options, self._listener = home, store, options, listener
        self._exchanges = ExchangeMeter(book)
        self._replies = ReplyMeter(
            book,
            provider=options.provider,
            model=options.model,
            batch=options.batch,
            pages=options.pages,
        )
        billing = BILLED if options.billed else SUBSCRIPTION
        self._batch = Batch(store, lambda logged: logged.record(book, billing), self.outcome)
        self._unsaved: dict[bytes | None, _Reading] = {}
        self._done_bytes = 0
        self._total_bytes: int | None = None

    def import_paths(self, paths: Iterable[Path], again: bool = False) -> list[Path]:
        """Returns the folders among them that hold no usage. `again` ignores the bookmarks."""
        paths = list(paths)
        found = list(self._sources(paths))
        sizes = [source.size for source in found if source.size is not None]
        self._total_bytes = sum(sizes) if len(sizes) == len(found) else None
        idle = {path for path in paths if path != sources.STANDARD_INPUT and path.is_dir()}
        with self._turn() if sizes else nullcontext():
            for source in found:
                if self._import(source, again) and source.folder:
                    idle.discard(source.folder)
                self._done_bytes += source.size or 0
                self._listener.advance(self._done_bytes, self._total_bytes)
            self._commit()
        return sorted(idle)

    def import_lines(self, lines: Iterable[bytes], name: str) -> None:
        reading = self._begin(name, None, None)
        self._read_blocks(reading, [b"\n".join([*lines, b""])])
        self._commit()

    def reject(self, message: str) -> None:
        self.outcome.rejected += 1
        self._listener.tell(message)

    def _reject_file(self, error: OSError) -> None:
        self.reject(f"{error.filename} cannot be read: {error.strerror}")

    def _sources(self, paths: list[Path]) -> Iterator[_Source]:
        for path in paths:
            is_folder = path != sources.STANDARD_INPUT and path.is_dir()
            files = sources.files_in(path, self._home, self._reject_file) if is_folder else [path]
            for file in files:
                yield _Source(file, sources.size_of(file), path if is_folder else None)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Two imports of one file at once would each number its lines after the other's."""
        lock = filelock.FileLock(self._home / "import.lock", mode=OWNER_ONLY_FILE)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            self._listener.tell("Waiting for another import into this ledger to end.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _import(self, source: _Source, again: bool) -> bool:
        """Whether it was a file to import."""
        path, reading = source.path, None
        try:
            with ExitStack() as files:
                key = known = version = None
                if source.size is not None:
                    key, version = os.fsencode(os.path.realpath(path)), _version(path)
                    known = None if again else self._known(key)
                    if known and known.version == version:
                        self._recall(str(path), known)
                        return True
                is_piped = path == sources.STANDARD_INPUT
                file = sys.stdin.buffer if is_piped else files.enter_context(path.open("rb"))
                raw = cast(io.BufferedReader, file)
                text = files.enter_context(sources.decompressed(raw))
                if known and not sources.begins_with(text, known.size, known.checksum):
                    known = None
                    text.seek(0)
                if known:
                    self._recall(str(path), known)
                    blocks = sources.blocks(text)
                else:
                    head, blocks = sources.opening(text)
                    if not self._is_wanted(source, head):
                        return False
                reading = self._begin(str(path), key, known)
                is_document = not known and sources.is_document(head)
                if self._read_blocks(reading, self._followed(blocks, raw), is_document):
                    reading.bookmark.version = version
        except (OSError, InputError) as error:
            lines = reading.bookmark.lines if reading else 0
            where = f" past line {lines}" if lines else ""
            self.reject(
                f"{path} cannot be read{where}: {getattr(error, 'strerror', None) or error}"
            )
            return True
        if reading.has_batch_results:
            self._commit(reading)
        elif len(self._unsaved) >= _MOST_UNSAVED_FILES or not key:
            self._commit()
        return True

    def _known(self, key: bytes) -> _Bookmark | None:
        if key in self._unsaved:
            self._commit()  # It has been named twice.
        stored = find_bookmark(self._store, key)
        try:
            known = _BOOKMARK.decode(stored) if stored else None
        except msgspec.ValidationError:  # Another version's. Reading again adds nothing twice.
            return None
        return known if known and known.options == self._options else None

    def _recall(self, name: str, known: _Bookmark) -> None:
        """Counts the part that was read before as a second reading of it would."""
        outcome = self.outcome
        outcome.duplicate += known.calls
        outcome.read_before += known.calls
        outcome.free += known.free
        outcome.rejected += known.rejected
        outcome.has_agent_calls |= known.has_agent_calls
        for rejection in known.rejections:
            self._listener.tell(f"{name}{rejection}")

    def _is_wanted(self, source: _Source, head: bytes) -> bool:
        """A file that the user named is never passed over in silence."""
        wide = sources.utf16_start(head)
        if wide and (wide.startswith("{") or not source.folder):
            raise InputError("it is UTF-16 text; save it again as UTF-8")
        if not source.folder and sources.is_array(head):
            raise InputError(
                "it is a JSON array; put one exchange on each line, as jq -c '.[]' does"
            )
        if not source.folder or has_usage(
            [head] if sources.is_document(head) else head.split(b"\n")
        ):
            return True
        self.outcome.passed_over += 1
        if self.outcome.passed_over <= _EXAMPLES:
            self.outcome.passed_examples.append(str(source.path))
        return False

    def _begin(self, name: str, key: bytes | None, known: _Bookmark | None) -> _Reading:
        logs = Logs(gemini_cli=GeminiCliLog.at(os.fsdecode(key or b"")))
        bookmark = known or _Bookmark(self._options, logs)
        bookmark.version = None
        return _Reading(name, key, bookmark, Occurrences(self._store, key, known is not None))

    def _followed(self, blocks: Iterable[bytes], file: io.BufferedReader) -> Iterator[bytes]:
        position = 0
        for block in blocks:
            yield block
            position = file.tell() if self._total_bytes else position + len(block)
            self._listener.advance(self._done_bytes + position, self._total_bytes)

    def _read_blocks(
        self, reading: _Reading, blocks: Iterable[bytes], is_document: bool = False
    ) -> bool:
        """Whether the file ended with a whole line."""
        bookmark = reading.bookmark
        reader = LineReader(self._exchanges, self._replies, bookmark.logs, reading.occurrences)
        self._unsaved[reading.key] = reading
        for block in blocks:
            if self._batch.is_full:
                self._commit()
                self._unsaved[reading.key] = reading
            lines = [b"", block] if is_document else block.split(b"\n")
            last = without_mark(lines.pop()).strip()
            is_cut = bool(last) and shape_of(last) is EMPTY
            size = block.rfind(b"\n") + 1 if is_cut and not is_document else len(block)
            if is_cut and is_document:
                raise InputError("it is not one whole JSON object, nor one on each line")
            self._read_lines(reading, reader, lines if is_cut else [*lines, last])
            bookmark.lines += len(lines)
            bookmark.size += size
            bookmark.checksum = zlib.crc32(memoryview(block)[:size], bookmark.checksum)
            if is_cut:
                # It may still be being written, so the bookmark stays before it.
                if not bookmark.logs.are_open:
                    where = f"{reading.name}, line {bookmark.lines + 1}"
                    self.reject(f"{where}: this is not one whole JSON object")
                return False
        return True

    def _read_lines(self, reading: _Reading, reader: LineReader, lines: list[bytes]) -> None:
        bookmark, add = reading.bookmark, self._batch.add
        for number, line in enumerate(lines, bookmark.lines + 1):
            if not line:
                continue
            try:
                found = reader.read(line)
            except InputError as error:
                self._reject_line(reading, number, error)
                continue
            if found:
                bookmark.calls += add(found)
                if type(found) is tuple:
                    bookmark.has_agent_calls = self.outcome.has_agent_calls = True
                elif type(found) is list and found[0].tier == "batch":
                    reading.has_batch_results = True
            elif type(found) is list:
                bookmark.free += 1
                self.outcome.free += 1

    def _reject_line(self, reading: _Reading, number: int, error: InputError) -> None:
        bookmark = reading.bookmark
        bookmark.rejected += 1
        self.outcome.rejected += 1
        if bookmark.rejected <= NAMED_REJECTIONS:
            rejection = f", line {number}: {error}"
        elif bookmark.rejected == NAMED_REJECTIONS + 1:
            rejection = f": from line {number} on, rejected lines are only counted"
        else:
            return
        bookmark.rejections.append(rejection)
        self._listener.tell(f"{reading.name}{rejection}")

    def _commit(self, finished: _Reading | None = None) -> None:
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


def _version(path: Path) -> list[int]:
    facts = path.stat()
    return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino]
