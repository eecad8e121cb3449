"""Filters, groups and sums calls as arrays from the column cache."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property, reduce
from itertools import compress
from typing import Any

import numpy as np

from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.reader import TOTAL_TOO_LARGE
from tokenbook.ledger.sqlite.column_cache import TIME, ColumnCache, Numbers
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.ledger.sqlite.sql import period_label
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import SLOT_MS

# Up to this many possible keys, a lookup table is faster than a sort.
_DENSE_KEYS = 2**22
# Up to this many values, comparing with each one is faster than `np.isin`.
_FEW_VALUES = 32


class ColumnFrame:
    """The columns of some blocks, in time order and read once. Use it in `ColumnCache.ensure`."""

    def __init__(self, cache: ColumnCache, blocks: list[TimeBlock]) -> None:
        self.cache, self._blocks = cache, blocks
        self._loaded: dict[str, Numbers] = {}
        self._zeros: dict[str, bool] = {}
        self._periods: dict[tuple[str, str], tuple[Numbers, dict[str, int]]] = {}

    def column(self, name: str) -> Numbers:
        if name not in self._loaded:
            self._loaded[name] = self.cache.column(name, self._blocks)[0]
        return self._loaded[name]

    def is_all_zeros(self, name: str) -> bool:
        if name not in self._zeros:
            self._zeros[name] = not np.count_nonzero(self.column(name))
        return self._zeros[name]

    @cached_property
    def times(self) -> Numbers:
        offsets, lengths = self.cache.column(TIME, self._blocks)
        times = np.repeat(np.array([block.start_ms for block in self._blocks], np.int64), lengths)
        times += offsets
        return times

    def periods(self, name: str, zone: str) -> tuple[Numbers, dict[str, int]]:
        """Return each call's period in this time zone as a code, and the codes by label."""
        if (name, zone) not in self._periods:
            edges = [ms for b in self._blocks for ms in range(b.start_ms, b.end_ms, SLOT_MS)]
            counts = np.diff(np.searchsorted(self.times, edges), append=len(self.times))
            busy = compress(edges, counts.tolist())
            labels = [period_label(name, ms // SLOT_MS, zone) for ms in busy]
            codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
            slot_codes = np.array([codes[each] for each in labels], np.min_scalar_type(len(codes)))
            self._periods[name, zone] = np.repeat(slot_codes, counts[counts > 0]), codes
        return self._periods[name, zone]


def columns_for(query: Query, more: Iterable[str]) -> set[str]:
    return {TIME, *more, *query.dimensions.difference(PERIOD_DIMENSIONS)}


def _number_keys(keys: Numbers) -> tuple[Numbers, Numbers]:
    """Return the distinct keys in order, and the index of each key among them."""
    size = int(keys.max(initial=0)) + 1
    if size > _DENSE_KEYS:
        return np.unique(keys, return_inverse=True)
    seen = np.zeros(size, bool)
    seen[keys] = True
    distinct = np.flatnonzero(seen)
    if len(distinct) == size:
        return distinct, keys
    indexes = np.empty(size, np.intp)
    indexes[distinct] = np.arange(len(distinct))
    return distinct, indexes.take(keys)


def group_by(columns: Sequence[Numbers]) -> tuple[Numbers, list[Numbers]]:
    """Return each row's group number, and for each column, its value in each group."""
    distinct, groups = _number_keys(columns[0].astype(np.intp))
    values = [distinct]
    for column in columns[1:]:
        size = int(column.max(initial=0)) + 1
        groups *= size
        groups += column
        distinct, groups = _number_keys(groups)
        values = [*(earlier[distinct // size] for earlier in values), distinct % size]
    return groups, values


def sum_by_group(values: Numbers, groups: Numbers, size: int) -> Numbers:
    if values.dtype == np.int64 and np.abs(values).sum(dtype=float) >= 2**63 * 0.99:
        raise LedgerError(TOTAL_TOO_LARGE)
    sums = np.zeros(size, np.int64)
    filled = np.count_nonzero(values)
    if filled and size == 1:
        sums[0] = values.sum(dtype=np.int64)
    elif filled:
        if filled < len(values) // 8:
            indexes = np.flatnonzero(values != 0)
            values, groups = values[indexes], groups[indexes]
        # Work in chunks, so that the widened copy stays in the processor's cache.
        for start in range(0, len(values), 2**15):
            chunk = slice(start, start + 2**15)
            np.add.at(sums, groups[chunk], values[chunk].astype(np.int64))
    return sums


class CallSelection:
    """The calls of a frame that match a query's period and filters."""

    def __init__(self, frame: ColumnFrame, query: Query) -> None:
        self.frame, self._zone = frame, str(query.zone)
        self.span = slice(*np.searchsorted(frame.times, query.span_ms).tolist())
        # The indexes, within the span, of the calls that match. None means all of them.
        self.kept: Numbers | None = None
        if query.where:
            kept = reduce(np.logical_and, map(self._matches, query.where))
            self.kept = None if kept.all() else np.flatnonzero(kept)
        self.calls = self.span.stop - self.span.start if self.kept is None else len(self.kept)

    def column(self, name: str) -> Numbers:
        return self._select(self._whole(name))

    @property
    def times(self) -> Numbers:
        return self._select(self.frame.times)

    def _select(self, whole: Numbers) -> Numbers:
        return whole[self.span] if self.kept is None else whole[self.span].take(self.kept)

    def only(self, indexes: Numbers) -> "CallSelection":
        narrower = copy(self)
        narrower.kept = indexes if self.kept is None else self.kept.take(indexes)
        narrower.calls = len(indexes)
        return narrower

    def _whole(self, name: str) -> Numbers:
        if name in PERIOD_DIMENSIONS:
            return self.frame.periods(name, self._zone)[0]
        return self.frame.column(name)

    def _matches(self, condition: Filter) -> Numbers:
        name, values = condition.dimension, condition.values
        if name in PERIOD_DIMENSIONS:
            codes = self.frame.periods(name, self._zone)[1]
            wanted = [codes[value] for value in values if value in codes]
        else:
            # A filter's values are text, and a status is a number.
            numbers = [int(v) for v in values if v.isdecimal() and len(v) < 10 and str(int(v)) == v]
            wanted = [0] * ("" in values)
            wanted += self.frame.cache.codes(name, [*values, *numbers]).values()
        column = self._whole(name)[self.span]
        if len(wanted) > _FEW_VALUES:
            return np.isin(column, wanted, invert=condition.exclude)
        matches = np.zeros(len(column), bool)
        for code in wanted:
            matches |= column == code
        return ~matches if condition.exclude else matches

    def words(self, name: str, codes: Numbers) -> list[Any]:
        if name not in PERIOD_DIMENSIONS:
            return self.frame.cache.words(name, codes.tolist())
        return list(map(list(self.frame.periods(name, self._zone)[1]).__getitem__, codes.tolist()))

    def sum(self, name: str, groups: Numbers, size: int) -> Numbers:
        if self.frame.is_all_zeros(name):
            return np.zeros(size, np.int64)
        return sum_by_group(self.column(name), groups, size)


class CallGrouping:
    """A selection divided into groups, none of them empty. `group_ids` has each call's group."""

    def __init__(self, selection: CallSelection, by: Sequence[str]) -> None:
        self._selection, self._by = selection, by
        self._codes: list[Numbers] = []
        if by:
            self.group_ids, self._codes = group_by(list(map(selection.column, by)))
            self.size = len(self._codes[0])
        else:
            self.group_ids, self.size = np.zeros(selection.calls, np.intp), min(selection.calls, 1)

    def sum(self, name: str) -> Numbers:
        return self._selection.sum(name, self.group_ids, self.size)

    def sums(self, names: Sequence[str], chosen: Numbers | None = None) -> list[tuple[int, ...]]:
        """Sum the named columns for every group, or only for the chosen groups."""
        if chosen is None or len(chosen) > self.size // 4:
            sums = [self.sum(name)[slice(None) if chosen is None else chosen] for name in names]
        else:
            indexes = np.full(self.size, -1, np.intp)
            indexes[chosen] = np.arange(len(chosen))
            calls = np.flatnonzero((indexes >= 0).take(self.group_ids))
            subset, groups = self._selection.only(calls), indexes.take(self.group_ids.take(calls))
            sums = [subset.sum(name, groups, len(chosen)) for name in names]
        return list(zip(*(column.tolist() for column in sums), strict=True))

    def labels(self, chosen: Numbers | slice = slice(None)) -> list[Group]:
        if not self._by:
            return [()] * len(np.arange(self.size)[chosen])
        named = zip(self._by, self._codes, strict=True)
        columns = (self._selection.words(name, codes[chosen]) for name, codes in named)
        return list(zip(*columns, strict=True))
