"""Writes JSON, JSON Lines and CSV, in which users' text is safe for terminals and spreadsheets."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import chain, islice
from typing import Any, TextIO

import msgspec

from tokenbook.model.money import JSON_ENCODER, decimal_text, encode_json

# Without this at the start of a CSV file, Excel assumes the system's legacy encoding.
BYTE_ORDER_MARK = "\ufeff"
# Characters that can control a terminal or reorder its text. The line feed is not one of them.
_UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
LINES_AT_ONCE = 8
_CSV_ROWS_AT_ONCE = 64
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_RISKY_STARTS = frozenset((" ", *_FORMULA_STARTS))


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _json_text(encoded: bytes) -> str:
    """Escaping leaves a JSON value unchanged. The encoder has escaped ASCII controls already."""
    text = encoded.decode()
    return text if text.isascii() else _escape(text)


def print_json(result: object, file: TextIO | None = None) -> None:
    print(_json_text(msgspec.json.format(encode_json(result), indent=2)), file=file)


def print_json_lines(documents: Iterable[object], file: TextIO | None = None) -> None:
    file, documents = file or sys.stdout, iter(documents)
    while batch := list(islice(documents, LINES_AT_ONCE)):
        file.write(json_lines(batch))


def json_lines(documents: Sequence[object]) -> str:
    text = JSON_ENCODER.encode_lines(documents).decode()
    if text.isascii():
        return text
    return "".join([f"{_json_text(encode_json(document))}\n" for document in documents])


def print_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], file: TextIO | None = None
) -> None:
    print_csv_values(columns, (map(row.get, columns) for row in rows), file)


def print_csv_values(
    columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    print_csv_texts(columns, csv_texts(rows), file)


def print_csv_texts(
    columns: Sequence[str], texts: Iterable[str], file: TextIO | None = None
) -> None:
    """Print a header, and then what `csv_texts` has made of the rows."""
    file, texts = file or sys.stdout, chain(csv_texts([columns]), texts)
    # CSV has no escapes, so a file or a pipe gets the text unchanged.
    for text in map(_escape, texts) if file.isatty() else texts:
        file.write(text)


def csv_texts(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """Yield the rows' lines, several at a time."""
    # Most cells need no escaping, and calling a function for each would take a third of the time.
    cells = (
        [
            value
            if value is None
            or type(value) is int
            or (type(value) is str and value[:1] not in _RISKY_STARTS and "\r" not in value)
            else _csv_cell(value)
            for value in row
        ]
        for row in rows
    )
    while batch := list(islice(cells, _CSV_ROWS_AT_ONCE)):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(batch)
        yield text.getvalue()


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would evaluate a tag that looks like a formula.
        text = f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
        return text.replace("\r", "\n") if "\r" in text else text
    if isinstance(value, Decimal):
        return decimal_text(value)
    if isinstance(value, datetime):
        return msgspec.to_builtins(value)
    return msgspec.json.encode(value).decode() if isinstance(value, dict | bool) else value
