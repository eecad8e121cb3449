"""Output for other programs: JSON, JSON Lines and CSV."""

import io
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

import msgspec

from tokenbook.model.money import encode_json
from tokenbook.render.tables import write_csv

# Without this at the start of a CSV file, Excel assumes the system's legacy encoding.
BYTE_ORDER_MARK = "\ufeff"
# Characters that can control a terminal or reorder its text. The line feed is not one of them.
_UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _json_text(encoded: bytes) -> str:
    """Escaping leaves a JSON value unchanged. The encoder has escaped ASCII controls already."""
    text = encoded.decode()
    return text if text.isascii() else _escape(text)


def print_json(result: object) -> None:
    print(_json_text(msgspec.json.format(encode_json(result), indent=2)))


def print_json_lines(documents: Iterable[object], file: TextIO | None = None) -> None:
    lines = (f"{_json_text(encode_json(document))}\n" for document in documents)
    (file or sys.stdout).writelines(lines)


def print_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], file: TextIO | None = None
) -> None:
    print_csv_values(columns, (map(row.get, columns) for row in rows), file)


def print_csv_values(
    columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    file = file or sys.stdout
    # CSV has no escapes, so a file or a pipe gets the text unchanged.
    write_csv(columns, rows, _EscapingWriter(file) if file.isatty() else file)


class _EscapingWriter(io.StringIO):
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, text: str) -> int:
        return self._file.write(_escape(text))
