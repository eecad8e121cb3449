"""Loads the columns of some blocks, and selects the calls that a query asks for."""

from collections.abc import Collection, Sequence
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite.column_cache import ColumnCache, Table
from tokenbook.ledger.sqlite.column_groups import FIRST, LAST, ROWS
from tokenbook.ledger.sqlite.column_reading import TIME, Coded, Numbers
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.ledger.sqlite.sql import period_label
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.periods import SLOT_MS

# Up to this many values, comparing with each one is faster than a lookup table.
_FEW_VALUES = 8
_SIDES: tuple[Literal["left"], Literal["right"]] = "left", "right"
# Reading one call by its time costs as much as building a column for this many calls, and as
# loading one value for this many.
_CALLS_BUILT, _VALUES_LOADED = 50, 20_000


def stored_columns(names: Collection[str]) -> set[str]:
    """Return the columns of the cache that these ones are, or come from."""
    return {TIME, *names}.difference((*PERIOD_DIMENSIONS, FIRST, LAST))


class ColumnFrame:
    """The columns of some blocks, in time order. Each is loaded once."""

    def __init__(
        self, cache: ColumnCache, blocks: Sequence[TimeBlock], only: Table | None = None
    ) -> None:
        """With `only`, the frame has just these columns of just some of the blocks' calls."""
        self.cache, self.blocks, self._loaded = cache, blocks, dict(only or {})
        self._periods: dict[tuple[str, str], Numbers] = {}
        if only:
            self.times = only[TIME]

    def unloaded(self, names: Collection[str]) -> set[str]:
        return stored_columns(names) - self._loaded.keys()

    def missing(self, names: Collection[str]) -> dict[TimeBlock, list[str]]:
        return self.cache.missing(self.blocks, self.unloaded(names))

    def column(self, name: str) -> Numbers:
        if name not in self._loaded:
            self._loaded[name] = self.cache.column(name, self.blocks)[0]
        return self._loaded[name]

    @cached_property
    def times(self) -> Numbers:
        self._loaded[TIME], lengths = self.cache.column(TIME, self.blocks)
        times = np.repeat(np.array([block.start_ms for block in self.blocks], np.int64), lengths)
        times += self._loaded[TIME]
        return times

    def periods(self, name: str, zone: str) -> Numbers:
        """Return the code of each call's period in this time zone."""
        if (name, zone) not in self._periods:
            edges = np.concatenate([np.arange(*block[:2], SLOT_MS) for block in self.blocks])
            counts = np.diff(np.searchsorted(self.times, edges), append=len(self.times))
            busy = np.flatnonzero(counts)
            labels = [period_label(name, slot, zone) for slot in (edges[busy] // SLOT_MS).tolist()]
            codes = self.cache.encode(name, Coded(np.arange(len(busy)), labels))
            self._periods[name, zone] = np.repeat(codes.astype(np.uint32), counts[busy])
        return self._periods[name, zone]


class CallSelection:
    """The calls of a frame that match a query's period and filters."""

    def __init__(self, frame: ColumnFrame, query: Query) -> None:
        self.frame, self._zone = frame, str(query.zone)
        start_ms, end_ms = query.span_ms
        if (
            query.where
            and start_ms <= frame.blocks[0].start_ms <= frame.blocks[-1].end_ms <= end_ms
        ):
            self.span = slice(0, len(self._whole(query.where[0].dimension)))  # Without the times.
        else:
            self.span = slice(*np.searchsorted(frame.times, (start_ms, end_ms)).tolist())
        # The indexes, within the span, of the calls that match. None means all of them.
        self.kept: Numbers | None = None
        if query.where:
            tests = (
                meets(frame.cache, self._whole(f.dimension)[self.span], f) for f in query.where
            )
            kept = reduce(np.logical_and, tests)
            self.kept = None if kept.all() else np.flatnonzero(kept)
        self.calls = self.span.stop - self.span.start if self.kept is None else len(self.kept)

    def column(self, name: str) -> Numbers:
        if name == ROWS:
            return np.zeros(self.calls, np.uint8)
        whole = self._whole(name)[self.span]
        if self.kept is None:
            return whole
        return whole.take(self.kept) if np.count_nonzero(whole) else whole[: self.calls]

    def mask(self) -> Numbers:
        """Return whether each call of the frame is selected."""
        mask = np.zeros(len(self.frame.times), bool)
        mask[self.span][slice(None) if self.kept is None else self.kept] = True
        return mask

    def _whole(self, name: str) -> Numbers:
        if name in PERIOD_DIMENSIONS:
            return self.frame.periods(name, self._zone)
        return self.frame.times if name in (FIRST, LAST) else self.frame.column(name)


def meets(cache: ColumnCache, column: Numbers, condition: Filter) -> Numbers:
    """Return whether each code of the column meets the condition."""
    values = condition.values
    # A filter's values are text, and a status is a number.
    numbers = [int(v) for v in values if v.isdecimal() and len(v) < 10 and str(int(v)) == v]
    wanted = [0] * ("" in values)
    wanted += cache.codes(condition.dimension, [*values, *numbers]).values()
    if len(wanted) > _FEW_VALUES:
        is_wanted = np.zeros(max(int(column.max(initial=0)), *wanted) + 1, bool)
        is_wanted[wanted] = True
        matches = is_wanted.take(column)
    else:
        matches = np.zeros(len(column), bool)
        for code in wanted:
            matches |= column == code
    return ~matches if condition.exclude else matches


def select(frame: ColumnFrame, query: Query, names: Collection[str]) -> CallSelection:
    """Select calls, with these columns ready. If few calls match, they are read from the ledger."""
    filters = [each.dimension for each in query.where]
    frame.cache.build(frame.missing(filters or names))
    selection = CallSelection(frame, query)
    if not (filters and selection.calls and (unloaded := frame.unloaded(names) - {TIME})):
        return selection
    missing = frame.missing(unloaded)
    to_build, to_load = (sum(b.calls for b in blocks) for blocks in (missing, frame.blocks))
    affordable = to_build // _CALLS_BUILT + to_load * len(unloaded) // _VALUES_LOADED
    if selection.calls <= affordable:
        times = np.unique(selection.column(LAST))
        # Other calls may have begun at the same moments.
        first, end = (np.searchsorted(frame.times, times, side) for side in _SIDES)
        if (end - first).sum() <= 2 * affordable:
            few = frame.cache.calls_at(times.tolist(), stored_columns([*names, *filters]))
            return CallSelection(ColumnFrame(frame.cache, frame.blocks, few), query)
    frame.cache.build(missing)
    return selection
