"""A file as rows of text, whether it is delimited text or a workbook."""

import codecs
import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import msgspec

from tokenbook.model.errors import InputError
from tokenbook.reconcile.currencies import currencies_in
from tokenbook.reconcile.tables.values import plain_text

MAX_BYTES = 50 * 2**20
MAX_ROWS = 200_000
_MOST_COLUMNS = 200
# Far more than true bills have. Each takes many times its size in memory.
_MOST_VALUES, _MOST_TAGS_IN_A_ROW = 8_000_000, 500_000
_DELIMITERS = ",;\t|"
_SHORTER = "Export a shorter period, or group by fewer fields."
_SAVE_AS = "Save it as CSV UTF-8 or as an Excel workbook (.xlsx)."


class Figure(str):
    """A workbook's number. Its point is a decimal one, and its format may name a currency."""

    currency: str | None = None


class Row(msgspec.Struct, frozen=True, gc=False):
    number: int
    cells: list[str]

    def at(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


class Grid(msgspec.Struct, frozen=True):
    """One way to see the file: a sheet of it, or its text cut at one delimiter."""

    rows: Iterator[Row]
    sheet: str | None = None
    delimiter: str | None = None


def file_content(path: Path) -> str | bytes:
    """A workbook's bytes, or any other file's text."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from error
    _check_size(len(data))
    if data.startswith(b"PK\x03\x04"):
        return data
    if data.startswith(b"%PDF"):
        raise InputError("A PDF cannot be read. Type the invoice's total with --total.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_utf16 else ("utf-8-sig", "cp949"):
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            cells, containers = (sum(map(text.count, marks)) for marks in (_DELIMITERS, "{["))
            if cells + 2 * containers > _MOST_VALUES:
                raise InputError(f"It has too many values. {_SHORTER}")
            return text.removesuffix("\x1a")
    raise InputError(f"It is not text in UTF-8, UTF-16 or CP949, nor an .xlsx file. {_SAVE_AS}")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"It holds more than {MAX_BYTES >> 20} MB. {_SHORTER}")


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"It has more than {MAX_ROWS:,} rows. {_SHORTER}")


def grids(content: str | bytes) -> list[Grid]:
    if isinstance(content, bytes):
        return _sheets(content)
    return [Grid(_filled(_text_rows(content, mark)), delimiter=mark) for mark in _DELIMITERS]


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        check_row_count(row.number)
        if any(row.cells):
            yield row


def _text_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            # Such a cell has swallowed the rows after it.
            if reader.line_num > number and any(
                cell.partition("\n")[2].count(delimiter) > 1 and re.search(r"\n\d", cell)
                for cell in cells
            ):
                raise InputError(f"Line {number} opens a quotation mark and does not close it.")
            yield Row(number, list(map(plain_text, cells)))
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {number} is not CSV: {error}.") from error


def _sheets(data: bytes) -> list[Grid]:
    import openpyxl  # Slow to import.

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings(action="ignore"):
            _check_size(sum(member.file_size for member in archive.infolist()))
            for name in archive.namelist():
                if "worksheets/" in name:
                    _check_tags(archive.read(name))
            book = openpyxl.load_workbook(archive.fp, read_only=True, data_only=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file.
        raise InputError(f"It is not a workbook that can be opened. {_SAVE_AS}") from error
    return [Grid(_filled(_sheet_rows(sheet)), sheet=sheet.title) for sheet in book.worksheets]


def _check_tags(sheet: bytes) -> None:
    """A sheet is read a row at a time, but each row, and what lies around them, is held whole."""
    ends = chain([0], (found.end() for found in re.finditer(b"row>", sheet)), [len(sheet)])
    if any(sheet.count(b"<", *part) > _MOST_TAGS_IN_A_ROW for part in pairwise(ends)):
        raise InputError(f"A row of it has too many cells or tags. {_SAVE_AS}")


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state too small a size, which would drop rows.
    try:
        for number, cells in enumerate(sheet.iter_rows(), 1):
            yield Row(number, [_cell_text(cell) for cell in cells[:_MOST_COLUMNS]])
    except Exception as error:  # As when it is opened.
        raise InputError(f"The sheet {sheet.title!r} is damaged. {_SAVE_AS}") from error


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, date):
        # A cell that shows a month holds its first day.
        shown = re.sub(r'\[.*?]|".*?"', "", cell.number_format.lower())
        return f"{value:%Y-%m}" if "d" not in shown and value.day == 1 else value.isoformat()
    if type(value) not in (int, float):
        return "" if value is None else plain_text(str(value))
    if re.search(r"[0#]%", cell.number_format):
        return f"{value * 100:g}%"  # A rate, which must not pass for an amount.
    # Excel keeps 15 digits. Whatever a float has beyond them is error.
    figure = Figure(f"{Decimal(f'{value:.15g}'):f}")
    # In [$€-407] the dollar sign only introduces the symbol.
    named = currencies_in(re.sub(r"\[\$([^\]-]*)[^\]]*]", r" \1 ", plain_text(cell.number_format)))
    figure.currency = max(named, default=None)
    return figure
