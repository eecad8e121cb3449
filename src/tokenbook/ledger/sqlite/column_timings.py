"""Exact percentiles, from how many calls of each group took each number of milliseconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenbook.ledger.query import NOT_SUMMARIES, Timings
from tokenbook.ledger.sqlite.column_cache import Table
from tokenbook.ledger.sqlite.column_groups import ROWS, joined, number_groups
from tokenbook.ledger.sqlite.column_reading import Numbers
from tokenbook.ledger.sqlite.column_selection import CallSelection
from tokenbook.ledger.sqlite.column_summaries import Summary
from tokenbook.model.errors import LedgerError

_TIMED = {"latency_ms": "latency_known", "first_token_ms": "first_token_known"}


def timing_counts(by: Sequence[str]) -> Summary:
    """For each field the table has each group's number of values, those in order, and counts."""

    def of_calls(calls: CallSelection) -> Table:
        groups, table = number_groups(calls.column, by)
        is_call = calls.column(NOT_SUMMARIES.dimension) == 0
        for name, known in _TIMED.items():
            timed = np.flatnonzero((calls.column(known) != 0) & is_call)
            values = calls.column(name).take(timed)
            table |= _counted(name, len(table[ROWS]), groups.take(timed), values)
        return table

    def of_tables(tables: Sequence[Table]) -> Table:
        column = joined(tables)
        groups, table = number_groups(column, by)
        for name in _TIMED:
            owners = np.repeat(groups, column(f"{name}.lengths"))
            table |= _counted(
                name, len(table[ROWS]), owners, column(name), column(f"{name}.counts")
            )
        return table

    columns = *_TIMED, *_TIMED.values(), NOT_SUMMARIES.dimension
    return Summary(("timings",), columns, of_calls, of_tables)


def _counted(
    name: str, size: int, groups: Numbers, values: Numbers, counts: Numbers | None = None
) -> Table:
    # Sort once, by a key that combines group and value.
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    width = high - low + 1
    if size * width >= 2**63:
        raise LedgerError(f"A call's time of {high:,} ms is too long to rank among the others.")
    kind: Any = np.uint32 if size * width < 2**32 else np.int64
    keys = groups.astype(kind) * kind(width) + (values - low).astype(kind)
    if counts is None:
        keys.sort()
    else:
        order = keys.argsort(kind="stable")  # This merges the sorted parts.
        keys, counts = keys.take(order), counts.take(order)
    is_last = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_last[:-1])
    ends = np.flatnonzero(is_last)
    so_far = ends + 1 if counts is None else counts.cumsum(dtype=np.int64).take(ends)
    keys, bases = keys.take(ends), np.arange(size, dtype=kind) * kind(width)
    lengths = np.diff(np.searchsorted(keys, bases), append=len(keys))
    keys -= np.repeat(bases, lengths)
    return {
        name: keys.astype(np.int64) + low if low else keys,
        f"{name}.lengths": lengths,
        f"{name}.counts": np.diff(so_far, prepend=0),
    }


def percentiles(table: Table, ranks: Sequence[int]) -> list[Timings]:
    """Return each group's percentiles, by nearest rank."""
    by_field = []
    for name in _TIMED:
        so_far = np.zeros(len(table[name]) + 1, np.int64)
        table[f"{name}.counts"].cumsum(out=so_far[1:], dtype=np.int64)
        through = so_far.take(table[f"{name}.lengths"].cumsum(dtype=np.int64))
        calls = np.diff(through, prepend=0)
        timed = np.flatnonzero(calls)
        places = (through - calls + np.maximum(-(-calls * rank // 100), 1) for rank in ranks)
        values = [table[name].take(so_far.searchsorted(at[timed]) - 1).tolist() for at in places]
        by_group: list[dict[int, int]] = [{} for _ in calls]
        for group, *row in zip(timed.tolist(), *values, strict=True):
            by_group[group] = dict(zip(ranks, row, strict=True))
        by_field.append(by_group)
    return list(map(Timings, *by_field))
