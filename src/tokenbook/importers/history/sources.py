"""Finds the rows of a log that is not JSON Lines: a table, a JSON array, or pages of an API."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tokenbook.importers.history.json_lines import decode_object
from tokenbook.importers.history.reader import LogReader
from tokenbook.importers.history.row import LogFormat, LogRow
from tokenbook.model.errors import InputError
from tokenbook.tables.files import open_tables
from tokenbook.tables.stream import TableStream
from tokenbook.tables.text import text_table

# A row's line or its place in an array, its format, and the row or why it cannot be read.
NumberedRow = tuple[int, LogFormat, LogRow | InputError]
_PACKED = (b"PK\x03\x04", b"PAR1")
_MAX_ROW_CHARACTERS = 8 * 2**20
_PIECE = 2**18
# The start of an array of rows, alone or as the `data` of a page.
_ARRAY = re.compile(r'\s*(?:\[|\{[^\[]{0,400}?"data"\s*:\s*\[)')
_END_OF_PAGE = re.compile(r"\][^\[]{0,4000}(?:\[|\Z)")
_SEPARATOR = re.compile(r"[\s,]*")
_scan = json.JSONDecoder().raw_decode


class LogPart(NamedTuple):
    """The rows of a file, of a member of an archive, or of a sheet."""

    rows: Iterator[NumberedRow]
    sheet: str | None = None


def find_parts(
    reader: LogReader,
    path: Path,
    head: bytes,
    blocks: Iterator[bytes],
    leave_out: Callable[[str], None],
) -> Iterator[LogPart] | None:
    """Return None if the file is no such log. `blocks` is all of it, from the `head` on.

    `leave_out` is told of each sheet or member of a log that is not read.
    """
    start = head[:2048].decode("utf-8-sig", "replace")
    if _ARRAY.match(start):
        rows = _array_rows(reader, _array_items(blocks))
        return iter([LogPart(rows)]) if rows else None
    if start.lstrip()[:1] in ("{", ""):
        return None

    def is_header(keys: set[str]) -> bool:
        try:
            return reader.format_of(list(keys)) is not None
        except InputError:  # It is raised again, with the titles as they are written.
            return True

    others: list[str] = []
    if not head.startswith(_PACKED):
        tables = filter(None, [text_table(_stream(blocks), path.name, is_header)])
    elif path.is_file():
        tables = filter(None, open_tables(path, is_header, on_other=others.append))
    else:
        return None
    if not (first := next(tables, None)):
        return None
    found = [first]
    if first.sheet:  # A sheet with no times, beside one that has them, is a summary.
        sheets = [first, *tables]
        found = [sheet for sheet in sheets if reader.has_times(sheet.titles)] or sheets
        others += [f"the sheet {sheet.sheet!r}" for sheet in sheets if sheet not in found]

    def parts() -> Iterator[LogPart]:
        for table in chain(found, tables):
            yield LogPart(_table_rows(reader, table), table.sheet)
        for name in others:
            leave_out(name)

    return parts()


def _table_rows(reader: LogReader, table: TableStream) -> Iterator[NumberedRow]:
    form, rows = reader.table_rows(table)
    for row in rows:
        yield table.line, form, row


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _stream(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(blocks))


def _array_rows(reader: LogReader, items: Iterator[dict[str, Any]]) -> Iterator[NumberedRow] | None:
    try:
        first = next(items, None)
    except InputError:
        return None
    if not (first and (known := reader.layout_of(tuple(first)))):
        return None

    def read(item: dict[str, Any]) -> tuple[LogFormat, LogRow | InputError]:
        try:
            if layout := reader.layout_of(tuple(item)):
                return layout.format, layout.read(item)
        except InputError as error:
            return known.format, error
        return known.format, InputError("it lacks the fields of a call")

    return ((number, *read(item)) for number, item in enumerate(chain([first], items), 1))


def _array_items(blocks: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the objects in one array or in a series of pages, with only a few in memory."""
    stream = codecs.getreader("utf-8-sig")(_stream(blocks), "replace")
    text = stream.read(_PIECE, _PIECE)
    at, has_ended = match.end() if (match := _ARRAY.match(text)) else 0, False
    while True:
        at = match.end() if (match := _SEPARATOR.match(text, at)) else at
        if has_ended or len(text) - at > _PIECE // 2:
            if match := _END_OF_PAGE.match(text, at):
                if not match[0].endswith("["):
                    return
                at = match.end()
                continue
            if found := _object_at(text, at):
                item, at = found
                yield item
                continue
        if has_ended or len(text) - at > _MAX_ROW_CHARACTERS:
            raise InputError("its JSON is damaged or cut off, or has a row of over 8 MB")
        size = max(len(text) - at, _PIECE)
        more = stream.read(size, size)
        text, at, has_ended = text[at:] + more, 0, not more


def _object_at(text: str, at: int) -> tuple[dict[str, Any], int] | None:
    try:
        end = _scan(text, at)[1] if text.startswith("{", at) else at
    except (ValueError, RecursionError):
        return None
    # The standard library can find the end of a value, but lets through text that cannot be stored.
    item = decode_object(text[at:end].encode())
    return None if item is None else (item, end)
