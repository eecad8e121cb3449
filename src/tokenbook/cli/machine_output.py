"""Output for other programs: JSON, JSON Lines and CSV."""

import io
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

import msgspec

from tokenbook.render.csv_table import write_csv

# What can steer a terminal or reorder its text: controls but the line feed, and bidi marks.
_STEERING = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def _spelled_out(text: str) -> str:
    return _STEERING.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _json_text(encoded: bytes) -> str:
    """The same value, since JSON reads these escapes. It has escaped ASCII's controls itself."""
    text = encoded.decode()
    return text if text.isascii() else _spelled_out(text)


def print_json(document: object) -> None:
    print(_json_text(msgspec.json.format(msgspec.json.encode(document), indent=2)))


def print_json_lines(documents: Iterable[object], file: TextIO | None = None) -> None:
    encode = msgspec.json.Encoder().encode
    (file or sys.stdout).writelines(f"{_json_text(encode(document))}\n" for document in documents)


def print_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], file: TextIO | None = None
) -> None:
    print_csv_values(columns, (map(row.get, columns) for row in rows), file)


def print_csv_values(
    columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    file = file or sys.stdout
    write_csv(columns, rows, _Terminal(file) if file.isatty() else file)


class _Terminal(io.StringIO):
    """CSV has no escapes, so a file or a pipe gets the text as it is."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, text: str) -> int:
        return self._file.write(_spelled_out(text))
