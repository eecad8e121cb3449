"""Imports files of exchanges, a batch at a time."""

import codecs
import gzip
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import msgspec

from tokenbook.capture.importers.exchange import ExchangeMeter, parse_exchange
from tokenbook.core.call import Call
from tokenbook.core.errors import InputError
from tokenbook.core.usage import SETTLED
from tokenbook.ledger.store import Store

BATCH_RECORDS = 5000
MAX_LINE_BYTES = 256 * 2**20
STANDARD_INPUT = Path("-")


class Outcome(msgspec.Struct):
    """Counts of calls by what became of them, and of lines that gave none."""

    added: int = 0
    updated: int = 0
    duplicate: int = 0
    free: int = 0
    rejected: int = 0


class FileImporter:
    def __init__(self, store: Store, meter: ExchangeMeter, reject: Callable[[str], None]) -> None:
        self.outcome = Outcome()
        self._store = store
        self._meter = meter
        self._report = reject

    def import_path(self, path: Path) -> None:
        if path != STANDARD_INPUT and path.is_dir():
            files = sorted(file for file in path.rglob("*.jsonl*") if file.is_file())
            if not files:
                self._reject(f"{path}: there is no .jsonl file in this folder")
            for file in files:
                self.import_path(file)
        else:
            self.import_lines(self._lines(path), str(path))

    def import_lines(self, lines: Iterable[bytes], name: str) -> None:
        occurrences: Counter[str] = Counter()
        batch: list[Call] = []
        for number, line in enumerate(lines, 1):
            # Files that were joined have a mark at the start of each.
            line = line.removeprefix(codecs.BOM_UTF8)  # noqa: PLW2901
            if not line or line.isspace():
                continue
            try:
                if len(line) >= MAX_LINE_BYTES:
                    raise InputError(f"it is longer than {MAX_LINE_BYTES // 2**20} MB")
                records = self._meter.records(parse_exchange(line), occurrences)
            except InputError as error:
                self._reject(f"{name}, line {number}: {error}")
                continue
            self.outcome.free += not records
            batch += records
            if len(batch) >= BATCH_RECORDS:
                self._store_batch(batch)
        self._store_batch(batch)

    def _lines(self, path: Path) -> Iterator[bytes]:
        opener = gzip.open if path.suffix == ".gz" else open
        try:
            with (
                nullcontext(sys.stdin.buffer)
                if path == STANDARD_INPUT
                else opener(path, "rb") as file
            ):
                yield from _bounded_lines(file)
        except (OSError, EOFError, zlib.error) as error:
            self._reject(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}")

    def _store_batch(self, batch: list[Call]) -> None:
        with self._store.writing():
            changes = self._store.add(batch)
        self.outcome.added += changes.added
        self.outcome.updated += changes.updated
        calls = sum(record.usage_status != SETTLED for record in batch)
        self.outcome.duplicate += max(calls - changes.added - changes.updated, 0)
        batch.clear()

    def _reject(self, message: str) -> None:
        self.outcome.rejected += 1
        self._report(message)


def _bounded_lines(file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    """Of a line past the limit only the start is given, so that it can be refused by number."""
    is_first = True
    while line := file.readline(MAX_LINE_BYTES):
        if is_first and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise OSError("it is UTF-16 text; save it again as UTF-8")
        if is_first and line.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise OSError("it is a JSON array; put one exchange on each line, as jq -c '.[]' does")
        is_first = False
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(2**20)
