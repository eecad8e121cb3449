"""Writes JSON, JSON Lines and CSV, in which users' text is safe for terminals and spreadsheets."""

import csv
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import Any, TextIO

import msgspec

from tokenbook.model.money import JSON_ENCODER, encode_json

# Without this at the start of a CSV file, Excel assumes the system's legacy encoding.
BYTE_ORDER_MARK = "\ufeff"
# Characters that can control a terminal or reorder its text. The line feed is not one of them.
_UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_LINES_AT_ONCE = 8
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
    while batch := list(islice(documents, _LINES_AT_ONCE)):
        text = JSON_ENCODER.encode_lines(batch).decode()
        if not text.isascii():
            text = "".join([f"{_json_text(encode_json(document))}\n" for document in batch])
        file.write(text)


def print_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], file: TextIO | None = None
) -> None:
    print_csv_values(columns, (map(row.get, columns) for row in rows), file)


def print_csv_values(
    columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    file = file or sys.stdout
    # CSV has no escapes, so a file or a pipe gets the text unchanged.
    writer = csv.writer(_EscapingWriter(file) if file.isatty() else file, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    # Most cells need no escaping, and calling a function for each would take a third of the time.
    writer.writerows(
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


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would evaluate a tag that looks like a formula.
        text = f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
        return text.replace("\r", "\n") if "\r" in text else text
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime):
        return msgspec.to_builtins(value)
    return msgspec.json.encode(value).decode() if isinstance(value, dict | bool) else value


class _EscapingWriter(msgspec.Struct):
    file: TextIO

    def write(self, text: str) -> int:
        return self.file.write(_escape(text))
