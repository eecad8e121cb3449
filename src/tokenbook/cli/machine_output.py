"""Output for other programs: JSON, JSON Lines and CSV."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

import msgspec

from tokenbook.views.csv_table import write_csv


def print_json(document: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(document), indent=2).decode())


def print_json_lines(documents: Iterable[object], file: TextIO | None = None) -> None:
    encode = msgspec.json.Encoder().encode
    (file or sys.stdout).writelines(f"{encode(document).decode()}\n" for document in documents)


def print_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], file: TextIO | None = None
) -> None:
    print_csv_values(columns, (map(row.get, columns) for row in rows), file)


def print_csv_values(
    columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    write_csv(columns, rows, file or sys.stdout)
