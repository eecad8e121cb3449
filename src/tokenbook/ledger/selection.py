"""The calls that a query keeps, as arrays from the column cache, and their groups."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tokenbook.core.dimensions import PERIODS
from tokenbook.core.errors import LedgerError
from tokenbook.core.periods import SLOT_MS
from tokenbook.ledger.column_cache import ColumnCache, Numbers
from tokenbook.ledger.column_source import TIME
from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.slots import Block
from tokenbook.ledger.sql import period_label

# Up to this many possible keys, a table of them all is quicker than a sort.
_DENSE_KEYS = 2**22


def columns_for(query: Query, more: Iterable[str]) -> set[str]:
    return {TIME, *more, *query.dimensions.difference(PERIODS)}


def numbered(keys: Numbers) -> tuple[Numbers, Numbers]:
    """The distinct keys in order, and the place of each key among them."""
    size = int(keys.max(initial=0)) + 1
    if size > _DENSE_KEYS:
        return np.unique(keys, return_inverse=True)
    seen = np.zeros(size, bool)
    seen[keys] = True
    distinct = np.flatnonzero(seen)
    if len(distinct) == size:
        return distinct, keys
    places = np.empty(size, np.intp)
    places[distinct] = np.arange(len(distinct))
    return distinct, places.take(keys)


def combined(columns: Sequence[Numbers]) -> tuple[Numbers, list[Numbers]]:
    """Each row's group, counted from 0, and for each column its value in each group."""
    distinct, groups = numbered(columns[0].astype(np.intp))
    values = [distinct]
    for column in columns[1:]:
        size = int(column.max(initial=0)) + 1
        groups *= size
        groups += column
        distinct, groups = numbered(groups)
        values = [*(earlier[distinct // size] for earlier in values), distinct % size]
    return groups, values


def summed(values: Numbers, groups: Numbers, size: int) -> Numbers:
    if values.dtype == np.int64 and np.abs(values).sum(dtype=float) >= 2**63 * 0.99:
        raise LedgerError("A total is too large for the ledger's 64-bit integers.")
    sums = np.zeros(size, np.int64)
    filled = np.count_nonzero(values)
    if filled and size == 1:
        sums[0] = values.sum(dtype=np.int64)
    elif filled:
        if filled < len(values) // 8:
            places = np.flatnonzero(values != 0)
            values, groups = values[places], groups[places]
        # In pieces, so that the widened copy stays in the processor's cache.
        for start in range(0, len(values), 2**15):
            piece = slice(start, start + 2**15)
            np.add.at(sums, groups[piece], values[piece].astype(np.int64))
    return sums


class Selection:
    """Every array is in order of time. Use it inside `ColumnCache.holding`."""

    def __init__(self, cache: ColumnCache, blocks: list[Block], query: Query) -> None:
        self.cache, self.query, self._blocks = cache, query, blocks
        offsets = cache.parts(TIME, blocks)
        times = np.concatenate([np.zeros(0, np.int64), *offsets], dtype=np.int64)
        start = 0
        for block, part in zip(blocks, offsets, strict=True):
            times[start : start + len(part)] += block.start_ms
            start += len(part)
        self.span = slice(*np.searchsorted(times, query.span_ms).tolist())
        self._times = times[self.span]
        # Which calls of the span are kept: all of them, or those at these places.
        self.kept: slice | Numbers = slice(None)
        if query.where:
            self.kept = np.flatnonzero(np.logical_and.reduce(list(map(self._meet, query.where))))

    def whole(self, name: str) -> Numbers:
        """A column of all the blocks, unfiltered."""
        return np.concatenate([np.zeros(0, np.uint8), *self.cache.parts(name, self._blocks)])

    def column(self, name: str) -> Numbers:
        return self._in_span(name)[self.kept]

    @cached_property
    def times(self) -> Numbers:
        return self._times[self.kept]

    def _in_span(self, name: str) -> Numbers:
        return self._periods(name)[0] if name in PERIODS else self.whole(name)[self.span]

    def _periods(self, name: str) -> tuple[Numbers, dict[str, int]]:
        """Codes for a period of the query's zone, which the cache knows nothing of."""
        edges = [ms for b in self._blocks for ms in range(b.start_ms, b.end_ms, SLOT_MS)]
        counts = np.diff(np.searchsorted(self._times, edges), append=len(self._times))
        zone = str(self.query.zone)
        labels = [period_label(name, ms // SLOT_MS, zone) for ms in edges]
        codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        return np.repeat(np.array([codes[label] for label in labels], np.int32), counts), codes

    def _meet(self, condition: Filter) -> Numbers:
        name, values = condition.dimension, condition.values
        if name in PERIODS:
            column, codes = self._periods(name)
            wanted = [codes[value] for value in values if value in codes]
        else:
            # A filter's values are text, and a status is a number.
            numbers = [int(v) for v in values if v.isdecimal() and len(v) < 10 and str(int(v)) == v]
            column = self._in_span(name)
            wanted = [*self.cache.codes(name, [*values, *numbers]).values(), *[0] * ("" in values)]
        if len(wanted) == 1:
            return np.asarray((column == wanted[0]) != condition.exclude)
        return np.isin(column, wanted, invert=condition.exclude)

    def words(self, name: str, codes: Numbers) -> list[Any]:
        if name not in PERIODS:
            return self.cache.words(name, codes.tolist())
        return list(map(list(self._periods(name)[1]).__getitem__, codes.tolist()))


class Grouping:
    """`of_calls` has each call's group, counted from 0. No group is empty."""

    def __init__(self, selection: Selection, by: Sequence[str]) -> None:
        self._selection, self._by = selection, by
        calls = len(selection.times)
        self.of_calls, self.size = np.zeros(calls, np.intp), min(calls, 1)
        self._codes: list[Numbers] = []
        if by:
            self.of_calls, self._codes = combined(list(map(selection.column, by)))
            self.size = len(self._codes[0])

    def sum(self, name: str) -> Numbers:
        return summed(self._selection.column(name), self.of_calls, self.size)

    def sums(self, names: Sequence[str], chosen: Numbers | None = None) -> list[tuple[int, ...]]:
        """For every group, or for the chosen ones alone, which is quicker."""
        if chosen is None:
            return list(zip(*(self.sum(name).tolist() for name in names), strict=True))
        places = np.full(self.size, -1, np.intp)
        places[chosen] = np.arange(len(chosen))
        calls = np.flatnonzero((places >= 0).take(self.of_calls))
        groups = places[self.of_calls[calls]]
        columns = (self._selection.column(name)[calls] for name in names)
        return list(zip(*(summed(c, groups, len(chosen)).tolist() for c in columns), strict=True))

    def labels(self, chosen: Numbers | slice = slice(None)) -> list[Group]:
        if not self._by:
            return [()] * len(np.arange(self.size)[chosen])
        named = zip(self._by, self._codes, strict=True)
        return list(
            zip(*(self._selection.words(n, codes[chosen]) for n, codes in named), strict=True)
        )
