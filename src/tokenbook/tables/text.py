"""Reads delimited text, and the sheets of a workbook, row by row."""

import csv
import gzip
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from tokenbook.model.errors import InputError
from tokenbook.tables import grid
from tokenbook.tables.hints import TableHints
from tokenbook.tables.stream import Columns, IsHeader, TableStream
from tokenbook.tables.values import (
    column_key,
)

_HEAD_BYTES = 2**18
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 2**22
_MAX_HEADER_CHARACTERS = 2**16
# A shorter row than this is a note or a total, and not a row that was cut off.
_MAX_NOTE_CELLS = 3
# A cell may hold a whole prompt.
_MAX_LINE_CHARACTERS = 32 * 2**20
NO_HINTS = TableHints()


class _TextTable(TableStream):
    """Delimited text, or a sheet of a workbook. `cells` yields each row with its line number."""

    def __init__(
        self,
        name: str,
        header: list[str],
        cells: Iterator[tuple[int, list[str]]],
        delimiter: str | None,
        hints: TableHints,
    ) -> None:
        width = max(index for index, title in enumerate(header) if title.strip()) + 1
        super().__init__(name, [title.strip() for title in header[:width]], hints)
        self._first_rows, size = [], 0
        for number, row in islice(cells, _SAMPLE_ROWS):
            self._first_rows.append((number, row))
            if (size := size + len(row) + sum(map(len, row))) > _SAMPLE_CHARACTERS:
                break
        self._cells = chain(self._first_rows, cells)
        self._is_workbook = delimiter is None
        if delimiter not in (",", None):
            self._default_decimal_mark = None

    def sample(self, column: int | None) -> list[str]:
        rows = (cells for _, cells in self._first_rows)
        return [row[column].strip() for row in rows if column is not None and column < len(row)]

    def rows(
        self, columns: Columns, map_keys: Mapping[int, str] | None = None
    ) -> Iterator[tuple[str, ...]]:
        width, strip = len(self.titles), str.strip
        titles = {prefix + title for title in self.titles if title for prefix in ("", "\ufeff")}
        # Every row gets one more, empty cell. Asking for it twice makes the result a tuple.
        pick = itemgetter(*(-1 if column is None else column for column in columns), -1)
        count = len(columns)
        # Some programs drop a row's last cells if they are empty, but not from one row only.
        has_short_rows = self._is_workbook or any(
            _MAX_NOTE_CELLS < len(cells) < width for _, cells in self._first_rows[:-1]
        )
        for self.line, cells in self._cells:  # noqa: B020
            if not any(cells):
                continue
            if cells[0] in titles and (moved := self._repeated_header(cells, columns)):
                pick, width = itemgetter(*moved, -1), len(cells)
                self.joined_files += 1
                continue
            if len(cells) != width:
                if any(map(strip, cells[width:])):
                    raise self.error(f"it has more cells than the header's {width}.")
                if _MAX_NOTE_CELLS < len(cells) < width and not has_short_rows:
                    problem = f"it has only {len(cells)} of the header's {width} cells."
                    raise self.error(f"{problem} If the file was cut off, download it again.")
                cells.extend([""] * (width - len(cells)))
            cells.append("")
            yield tuple(map(strip, pick(cells)[:count]))

    def _repeated_header(self, cells: list[str], columns: Columns) -> list[int] | None:
        """Return where the columns are under the header of a file that was joined to this one."""
        keys = [column_key(cell) for cell in cells]
        if len(set(keys).intersection(self.keys)) * 2 <= len(keys):
            return None
        wanted = [None if column is None else self.keys[column] for column in columns]
        if missing := [key for key in wanted if key is not None and key not in keys]:
            raise self.error(f"a header without {missing[0]!r} begins. Give the files separately.")
        return [-1 if key is None else keys.index(key) for key in wanted]


def text_table(
    file: IO[bytes] | io.BufferedIOBase,
    name: str,
    is_header: IsHeader,
    hints: TableHints = NO_HINTS,
) -> TableStream | None:
    """Return the delimited table in a stream of bytes, or None if it has no such header."""
    buffered = io.BufferedReader(_Borrowed(file), _HEAD_BYTES)
    with read_errors():
        head = buffered.peek(_HEAD_BYTES)
    # Whole lines, so that the sample does not end inside a character.
    head = head if len(head) < _HEAD_BYTES else head.rpartition(b"\n")[0]
    if not (encoding := grid.text_encoding(head)):
        return None
    text = io.TextIOWrapper(buffered, encoding, newline="")
    top = iter(partial(text.readline, _MAX_HEADER_CHARACTERS), "")
    with read_errors():
        for number, line in enumerate(islice(top, grid.MAX_ROWS_ABOVE_HEADER), 1):
            if len(line) == _MAX_HEADER_CHARACTERS:
                break
            for delimiter in grid.DELIMITERS:
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if len(header) > 1 and is_header(set(map(column_key, header))):
                    cells = _csv_cells(_lines(text), delimiter, number)
                    return _TextTable(name, header, cells, delimiter, hints)
    return None


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(_MAX_LINE_CHARACTERS):
        if len(line) == _MAX_LINE_CHARACTERS:
            raise InputError(f"It has a line of over {_MAX_LINE_CHARACTERS >> 20} MB.")
        yield line


class _Borrowed(io.RawIOBase):
    """Lets a buffer read a file that it does not own, so that the file is not closed with it."""

    def __init__(self, file: IO[bytes] | io.BufferedIOBase) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _csv_cells(lines: Iterator[str], delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(_MAX_LINE_CHARACTERS)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 1
    with read_errors():
        try:
            for cells in reader:
                yield number, cells
                number = above + reader.line_num + 1
        except csv.Error as error:
            cause = f"{error}. Look for a quotation mark that is not closed"
            raise InputError(f"Line {number} is not CSV: {cause}.") from None


def sheet_tables(
    path: Path, is_header: IsHeader, hints: TableHints, on_other: Callable[[str], None]
) -> Iterator[TableStream]:
    for sheet in grid.candidate_grids(grid.read_content(path)):
        row, is_wanted = None, hints.sheet in (None, sheet.sheet)
        for row in islice(sheet.rows, grid.MAX_ROWS_ABOVE_HEADER if is_wanted else 0):
            if is_header(set(map(column_key, row.cells))):
                cells = ((each.number, each.cells) for each in sheet.rows)
                table = _TextTable(path.name, row.cells, cells, None, hints)
                table.sheet = sheet.sheet
                yield table
                break
        else:
            if row:
                on_other(f"the sheet {sheet.sheet!r}")


@contextmanager
def read_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        problem = f"Part of it is not text in {error.encoding.upper()}."
        raise InputError(f"{problem} Save it as CSV UTF-8.") from None
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile) as error:
        raise InputError(f"It is damaged or incomplete ({error}). Download it again.") from None
    except (OSError, RuntimeError) as error:  # zipfile raises the second for an encrypted member.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"It cannot be read: {cause}.") from None
