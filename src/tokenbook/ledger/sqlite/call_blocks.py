"""Reads a block of calls as a few long texts, which is far faster than reading row by row."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tokenbook.ledger.blocks import BLOCK_ROWS, NUMBERS, CallBlock, terms_sql
from tokenbook.ledger.query import Query
from tokenbook.ledger.sqlite.sql import SqliteBuilder, period_label
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.periods import SLOT_MS

# Blocks follow the order of the index, by time and then by rowid. So they stay small even where
# an import has given all its calls one time.
_ROWS = "call_rows INDEXED BY call_rows_by_time"
_FROM_START = "time_ms >= :start AND (time_ms > :start OR rowid >= :start_row)"
_BEFORE_END = "time_ms <= :end AND (time_ms < :end OR rowid < :end_row)"


def read_blocks(db: sqlite3.Connection, query: Query, with_key: bool) -> Iterator[CallBlock]:
    builder = SqliteBuilder(query.zone)
    labels = (_source(builder, by) for by in query.by)
    columns = [
        f"group_concat(json_array({', '.join(terms_sql(with_key))}), char(10))",
        "'[' || group_concat(charges) || ']'",
        *(f"json_group_array({value})" for value in (*NUMBERS, *labels)),
    ]
    # The period is left to the edges of the blocks, or SQLite might search the index by it.
    where = f"{_FROM_START} AND {_BEFORE_END} AND {builder.where(Query(where=query.where))}"
    sql = f"SELECT {', '.join(columns)} FROM {_ROWS} WHERE {where}"
    for edges in _edges(db, query):
        terms, charges, *arrays = db.execute(sql, builder.parameters | edges).fetchone()
        if terms is None:
            continue
        times, weights, costs, *values = map(msgspec.json.decode, arrays)
        values = [_labels(by, own, query) for by, own in zip(query.by, values, strict=True)]
        groups = list(zip(*values, strict=True)) or [()] * len(times)
        yield CallBlock(groups, terms.split("\n"), charges, times, weights, costs)


def _edges(db: sqlite3.Connection, query: Query) -> Iterator[dict[str, int]]:
    start_ms, end_ms = query.span_ms
    sql = (
        f"SELECT time_ms, rowid FROM {_ROWS} WHERE {_FROM_START} AND time_ms < :end "
        f"ORDER BY time_ms, rowid LIMIT 1 OFFSET {BLOCK_ROWS}"
    )
    edges = {"start": start_ms, "start_row": 0, "end": end_ms, "end_row": 0}
    while following := db.execute(sql, edges).fetchone():
        yield edges | {"end": following[0], "end_row": following[1]}
        edges["start"], edges["start_row"] = following
    yield edges


def _source(builder: SqliteBuilder, dimension: str) -> str:
    """Periods and tags are found faster in Python, once for each distinct slot or set of tags."""
    if dimension in PERIOD_DIMENSIONS:
        return builder.quotient("time_ms", SLOT_MS)
    return "tags" if dimension.startswith(TAG_PREFIX) else builder.group(dimension)[0]


def _labels(dimension: str, values: list[Any], query: Query) -> Sequence[Any]:
    labels: dict[Any, Any]
    if dimension in PERIOD_DIMENSIONS:
        labels = {slot: period_label(dimension, slot, str(query.zone)) for slot in set(values)}
    elif (tag := dimension.removeprefix(TAG_PREFIX)) != dimension:
        labels = {text: msgspec.json.decode(text or "{}").get(tag) or None for text in set(values)}
    else:
        return values
    return list(map(labels.__getitem__, values))
