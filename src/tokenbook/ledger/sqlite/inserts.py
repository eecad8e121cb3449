"""Writes many rows at once. Python takes longer to bind values than SQLite takes to store them."""

import sqlite3
from collections.abc import Mapping, Sequence
from itertools import chain
from math import nan
from typing import Any, Literal

_ROWS_PER_STATEMENT = 16
# With fewer rows, compiling a longer statement would cost more than it saves.
_MANY_ROWS = 8 * _ROWS_PER_STATEMENT


def insert_columns(
    db: sqlite3.Connection,
    table: str,
    columns: Mapping[str, Sequence[Any]],
    on_conflict: Literal["FAIL", "IGNORE"] = "FAIL",
) -> dict[str, Any]:
    """Insert rows that are given by column, and return the values that all of them share.

    Such a value is bound once for many rows. If an insert fails, the caller must roll back.
    """
    count = len(next(iter(columns.values())))
    shared = {
        name: values[0]
        for name, values in columns.items()
        if values[0] == values[-1] == values[count // 2] and values.count(values[0]) == count
    }
    own = {name: _bindable(values) for name, values in columns.items() if name not in shared}
    once = {name: value for name, value in shared.items() if value is not None}
    row = ", ".join([f"?{number + 1}" for number in range(len(once))] + ["?"] * len(own))
    # Unlike the default, neither needs a journal with which to take back half of a statement.
    sql = f"INSERT OR {on_conflict} INTO {table} ({', '.join([*once, *own])}) VALUES ({row})"
    first, rest = [*once.values()], [*chain.from_iterable(zip(*own.values(), strict=True))]
    done = 0
    for size in (_ROWS_PER_STATEMENT, 1) if count >= _MANY_ROWS else (1,):
        starts, width = range(done, count - size + 1, size), len(own)
        db.executemany(
            sql + f", ({row})" * (size - 1),
            (first + rest[start * width : (start + size) * width] for start in starts),
        )
        done += len(starts) * size
    return shared


def update_columns(
    db: sqlite3.Connection, table: str, columns: Mapping[str, Sequence[Any]], rowids: Sequence[int]
) -> None:
    sql = f"UPDATE {table} SET {', '.join(f'{name} = ?' for name in columns)} WHERE rowid = ?"
    db.executemany(sql, zip(*map(_bindable, columns.values()), rowids, strict=True))


def _bindable(values: Sequence[Any]) -> Sequence[Any]:
    """SQLite takes NaN as null, and Python binds it faster than None."""
    return [nan if value is None else value for value in values]
