"""What each column of the column cache holds, read from the calls."""

import sqlite3
from collections.abc import Collection
from typing import Any

import msgspec

from tokenbook.ledger.query import UNRATED_BASES
from tokenbook.ledger.sql import COUNTED, PER_CALL
from tokenbook.ledger.sqlite.slots import Block
from tokenbook.ledger.sqlite.statement import SqliteStatement

# Milliseconds since the block's start.
TIME = "time"
# How many lines each call has. The other four have an entry for each line, in the same order.
LINE_COUNT = "line.count"
# The line's model, kind and basis, as JSON.
LINE_NAME = "line.name"
LINE_COLUMNS = (LINE_COUNT, LINE_NAME, "line.quantity", "line.context", "line.cost")

_NUMBERS = {TIME: "time_ms - :start", **PER_CALL}
# Charges as plain tuples, whose rates are not parsed.
_LINES = msgspec.json.Decoder(list[list[tuple[str | None, str, int, int, Any, Any, int | None]]])


def holds_words(name: str) -> bool:
    return name == LINE_NAME or not (name in _NUMBERS or name in LINE_COLUMNS)


def read_block(
    connection: sqlite3.Connection, block: Block, names: Collection[str]
) -> dict[str, list[Any]]:
    """In the order of the time index. The columns of lines come all together or not at all."""
    statement = SqliteStatement("")
    plain = [name for name in names if name not in LINE_COLUMNS]
    values = [_NUMBERS.get(name) or f"nullif({statement.column(name)}, '')" for name in plain]
    arrays = [f"json_group_array({value})" for value in values]
    has_lines = len(plain) < len(names)
    if has_lines:
        arrays.append("'[' || ifnull(group_concat(charges), '') || ']'")
    if not arrays:
        return {}
    found = connection.execute(
        f"SELECT {', '.join(arrays)} FROM call_rows INDEXED BY call_rows_by_time "
        f"WHERE time_ms >= :start AND time_ms < :end AND {COUNTED}",
        statement.parameters | {"start": block.start_ms, "end": block.end_ms},
    ).fetchone()
    columns = {name: msgspec.json.decode(text) for name, text in zip(plain, found, strict=False)}
    return columns | _line_columns(found[-1]) if has_lines else columns


def _line_columns(charges: str) -> dict[str, list[Any]]:
    calls = _LINES.decode(charges)
    lines = [line for call in calls for line in call]
    keys = [(line[0], line[1], line[5], line[6] is None) for line in lines]
    names = {
        key: msgspec.json.encode(
            (key[0], key[1], "unpriced" if key[3] else UNRATED_BASES.get(key[2], "rate"))
        ).decode()
        for key in set(keys)
    }
    columns: tuple[list[Any], ...] = (
        list(map(len, calls)),
        list(map(names.__getitem__, keys)),
        [line[2] for line in lines],
        [line[3] for line in lines],
        [line[6] or 0 for line in lines],
    )
    return dict(zip(LINE_COLUMNS, columns, strict=True))
