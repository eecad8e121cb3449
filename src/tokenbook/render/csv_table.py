"""CSV in which users' text stays text in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TextIO

import msgspec

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_RISKY_STARTS = frozenset((" ", *_FORMULA_STARTS))


def write_csv(columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    # Most cells need nothing done, and a call for each would take a third of the time.
    writer.writerows(
        [
            value
            if value is None
            or type(value) is int
            or (type(value) is str and value[:1] not in _RISKY_STARTS and "\r" not in value)
            else _cell(value)
            for value in row
        ]
        for row in rows
    )


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run a tag that looks like a formula.
        text = f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
        return text.replace("\r", "\n") if "\r" in text else text
    if isinstance(value, datetime):
        return msgspec.to_builtins(value)
    return msgspec.json.encode(value).decode() if isinstance(value, dict | bool) else value
