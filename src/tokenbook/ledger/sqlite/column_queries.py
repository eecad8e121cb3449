"""Answers from the column cache the queries that no rollup or index can serve."""

import sqlite3
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from functools import wraps
from operator import add
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from msgspec.structs import replace

from tokenbook.ledger.orders import ORDER_FIELDS, CallSort, SessionOrder
from tokenbook.ledger.query import TOTALS, Filter, Group, Query, Timings, Totals
from tokenbook.ledger.reader import ChargeSum, Sums
from tokenbook.ledger.sql import TAG_NAMES
from tokenbook.ledger.sqlite import column_timings
from tokenbook.ledger.sqlite.column_cache import ColumnCache, Table
from tokenbook.ledger.sqlite.column_groups import (
    FIRST,
    LAST,
    ROWS,
    ColumnOf,
    grouped,
    joined,
    leaders,
    number_groups,
    ranked,
)
from tokenbook.ledger.sqlite.column_reading import (
    ID_ORDER,
    LINE_NAME,
    LINE_NUMBERS,
    LINE_PRICE,
    TIME,
    Numbers,
)
from tokenbook.ledger.sqlite.column_selection import CallSelection, meets, select, stored_columns
from tokenbook.ledger.sqlite.column_summaries import Summarizer, Summary
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.ledger.sqlite.sql import snapshot
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.money import EXACT_JSON
from tokenbook.model.usage import STANDARD_TIER

T = TypeVar("T")
P = ParamSpec("P")
_Method = Callable[Concatenate["ColumnQueries", P], T]
_BAND, _OWNER = "line.band", "line.owner"
_USUAL_COLUMNS = (
    TIME, ID_ORDER, *TOTALS, LINE_NAME, LINE_PRICE, *LINE_NUMBERS, TAG_NAMES, "provider", "account",
    "api", "model", "feature", "user", "session", "key", "tier", "billing", "error", "usage_status",
    "cost_status", "summarizes",
)  # fmt: skip
_STEP_CALLS, _MAX_TAGS = 100_000, 30
_MANY_VALUES, _FEW_WORDS = 20, 20_000
_LINE_SUMS = ("lines", "line.quantity", "line.cost")


def _consistent(method: _Method[P, T]) -> _Method[P, T]:
    """Run a query on one snapshot of the ledger, and with one set of codes."""

    @wraps(method)
    def run(self: "ColumnQueries", /, *arguments: P.args, **options: P.kwargs) -> T:
        is_outside_snapshot = not self.ledger.in_transaction
        try:
            with snapshot(self.ledger):
                return self.cache.run(
                    lambda: method(self, *arguments, **options), self.clear_frames
                )
        finally:
            if is_outside_snapshot:
                self.clear_frames()

    return run


def _reduction(
    name: tuple[object, ...], columns: Collection[str], reduce: Callable[[ColumnOf], Table]
) -> Summary:
    """A summary that treats the rows of other summaries as it treats calls."""
    return Summary(name, columns, lambda calls: reduce(calls.column), lambda t: reduce(joined(t)))


class ColumnQueries:
    """Implements the `CallReader` methods of the same names on the column cache."""

    def __init__(
        self, path: Path, ledger: sqlite3.Connection, blocks_of: Callable[[Query], list[TimeBlock]]
    ) -> None:
        self.cache, self.ledger, self._blocks_of = ColumnCache(path, ledger), ledger, blocks_of
        self._summarizer = Summarizer(self.cache, blocks_of)

    def clear_frames(self) -> None:
        self._summarizer.clear_frames()

    def _grouped(self, query: Query, measures: Sequence[str]) -> Table:
        summary = _reduction(
            ("sums", *measures), measures, lambda c: grouped(c, query.by, measures)
        )
        return self._summarizer.summarize(query, summary)

    def _labels(
        self, table: Table, by: Sequence[str], chosen: Numbers | slice = slice(None)
    ) -> list[Group]:
        columns = [self.cache.words(name, table[name][chosen]) for name in by]
        return list(zip(*columns, strict=True)) if by else [()] * len(table[ROWS][chosen])

    def _rows(
        self,
        table: Table,
        by: Sequence[str],
        measures: Sequence[str],
        chosen: Numbers | slice = slice(None),
    ) -> Sums:
        if not table:
            return {}
        rows = zip(*(table[name][chosen].tolist() for name in measures), strict=True)
        return dict(zip(self._labels(table, by, chosen), rows, strict=True))

    def _ranked(self, table: Table, by: Sequence[str], keys: list[Numbers], limit: int) -> Numbers:
        return ranked(keys, limit, lambda chosen: map(str, self._labels(table, by, chosen)))

    @_consistent
    def calls_to_build(self, query: Query, measures: Sequence[str]) -> int:
        """Return how many calls would have to be read to fill the cache for this query."""
        names = stored_columns([*query.dimensions, *measures])
        return sum(block.calls for block in self.cache.missing(self._blocks_of(query), names))

    @_consistent
    def will_read(self, query: Query, measures: Sequence[str], with_prices: bool) -> None:
        lines = ["tier", "calls", LINE_PRICE, *LINE_NUMBERS] if with_prices else []
        names = [*query.dimensions, *measures, *lines]
        for frame in self._summarizer.frames(query):
            if frame.missing(names):
                select(frame, query, names)

    @_consistent
    def prepare(self, end_ms: int) -> int | None:
        """Build the columns that pages and statements use, for the latest blocks that lack any."""
        blocks = [block for block in self._blocks_of(Query()) if block.end_ms <= end_ms]
        missing, step = self.cache.missing(blocks, _USUAL_COLUMNS), list[TimeBlock]()
        for block in sorted(missing, reverse=True):
            if sum(each.calls for each in step) < _STEP_CALLS:
                step.insert(0, block)
                self.cache.build({block: missing[block]})
        if not step:
            return None
        lists = self.cache.words(TAG_NAMES, np.unique(self.cache.column(TAG_NAMES, step)[0]))
        tags = sorted({TAG_PREFIX + name for text in lists for name in EXACT_JSON.decode(text)})
        self.cache.build(self.cache.missing(step, tags[:_MAX_TAGS]))
        return step[0].start_ms

    @_consistent
    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        # A list of the leading groups changes often. Applied afterwards, it spoils no summary.
        later = [each for each in query.where if self._is_better_later(each, query)]
        where = tuple(each for each in query.where if each not in later)
        table = self._grouped(replace(query, where=where), measures)
        for condition in later if table else ():
            kept = meets(self.cache, table[condition.dimension], condition)
            table = {name: numbers[kept] for name, numbers in table.items()}
        return self._rows(table, query.by, measures)

    def _is_better_later(self, condition: Filter, query: Query) -> bool:
        name, is_long = condition.dimension, len(condition.values) > _MANY_VALUES
        return is_long and name in query.by and 0 < self.cache.count_words(name) <= _FEW_WORDS

    @_consistent
    def top(self, query: Query, limit: int, order: str) -> dict[Group, Totals]:
        if not (table := self._grouped(query, TOTALS)):
            return {}
        chosen = self._ranked(table, query.by, [table[order], table["subscription_nanos"]], limit)
        return {g: Totals(*row) for g, row in self._rows(table, query.by, TOTALS, chosen).items()}

    @_consistent
    def percentiles(self, query: Query, ranks: Sequence[int]) -> dict[Group, Timings]:
        if not (table := self._summarizer.summarize(query, column_timings.timing_counts(query.by))):
            return {}
        timings = column_timings.percentiles(table, ranks)
        return dict(zip(self._labels(table, query.by), timings, strict=True))

    @_consistent
    def nearest_times(self, query: Query, count: int, backwards: bool) -> list[int]:
        """Return the times of the first calls, or of the last ones with the latest first."""
        found: list[int] = []
        for frame in self._summarizer.nearest_frames(query, backwards):
            if (selection := select(frame, query, ())).calls:
                times = selection.column(LAST)
                found += (times[::-1] if backwards else times)[: count - len(found)].tolist()
            if len(found) >= count:
                break
        return found

    @_consistent
    def matches(self, query: Query, where: Sequence[Filter]) -> bytes:
        narrower, parts = replace(query, where=tuple(where)), []
        for frame in self._summarizer.frames(query):
            self.cache.build(frame.missing([ID_ORDER, *query.dimensions, *narrower.dimensions]))
            order = frame.column(ID_ORDER) + np.arange(len(frame.times))
            among, wanted = (CallSelection(frame, q).mask().take(order) for q in (query, narrower))
            parts.append(wanted[among].tobytes())
        return b"".join(parts)

    @_consistent
    def distinct(self, query: Query, dimension: str) -> list[Any]:
        table = self._grouped(replace(query, by=(dimension,)), ())
        return self.cache.words(dimension, table[dimension]) if table else []

    @_consistent
    def leading_times(self, query: Query, sort: CallSort, count: int) -> list[int]:
        """Return the times of the calls that come first in this order."""
        names = [sort.order] if sort.is_text else [sort.missing_if[0], *ORDER_FIELDS[sort.order]]

        def leading(column: ColumnOf) -> Table:
            table = {name: column(name) for name in (*names, LAST)}
            first, *values = map(table.__getitem__, names)
            if sort.is_text:
                has_value, values = first != 0, [self.cache.ranks(sort.order).take(first)]
            else:
                has_value = (first != 0) == sort.missing_if[1]
            if not sort.is_descending:
                values = [-value.astype(np.int64) for value in values]
            chosen = leaders([has_value.view(np.uint8), *values, table[LAST]], count)
            return {name: numbers[chosen] for name, numbers in table.items()}

        summary = _reduction(("leading", sort.order, sort.reverse, count), names, leading)
        table = self._summarizer.summarize(replace(query, by=()), summary)
        return sorted(set(table[LAST].tolist())) if table else []

    @_consistent
    def search(self, query: Query, dimension: str, text: str, limit: int) -> list[str]:
        table = self._grouped(replace(query, by=(dimension,)), [LAST])
        containing, equal = self.cache.codes_containing(dimension, text)
        if not (table and len(containing)):
            return []
        rows = np.flatnonzero(np.isin(table[dimension], containing))
        codes = table[dimension][rows]
        keys = [np.isin(codes, equal).view(np.uint8), table[LAST][rows]]
        chosen = ranked(keys, limit, lambda places: self.cache.words(dimension, codes[places]))
        return self.cache.words(dimension, codes[chosen])

    @_consistent
    def session_spans(self, query: Query, limit: int, order: SessionOrder, sign: int) -> Sums:
        """Return the times of the first and the last call of each leading session, in order."""
        fields = ORDER_FIELDS.get(order, ())
        if not (table := self._grouped(query, [*fields, FIRST, LAST])):
            return {}
        keys = [sign * table[name].astype(np.int64) for name in (*fields, LAST)]
        return self._rows(
            table, query.by, (FIRST, LAST), self._ranked(table, query.by, keys, limit)
        )

    @_consistent
    def charge_sums(
        self, query: Query, thresholds: Sequence[int], by_price: bool
    ) -> list[ChargeSum]:
        edges, naming = sorted({0, *thresholds}), LINE_PRICE if by_price else LINE_NAME
        by = *query.by, "tier"
        summary = Summary(
            (naming, *edges),
            ["tier", "calls", naming, *LINE_NUMBERS],
            lambda calls: _line_sums(calls, by, naming, edges),
            lambda tables: grouped(joined(tables), (*by, naming, _BAND), _LINE_SUMS),
        )
        if not (table := self._summarizer.summarize(query, summary)):
            return []
        words = self.cache.words(naming, table[naming])
        parsed = {word: _parse_line_word(word) for word in set(words)}
        sums: dict[tuple[Any, ...], list[Any]] = {}
        columns = (table[name].tolist() for name in (_BAND, *_LINE_SUMS))
        for labels, word, band, *amounts in zip(
            self._labels(table, by), words, *columns, strict=True
        ):
            model, kind, basis, rate, source = parsed[word]
            # A call that names no tier is on the standard one.
            tier = str(labels[-1] or STANDARD_TIER)
            key = labels[:-1], model, tier, kind, basis, edges[band], rate, source
            sums[key] = list(map(add, sums[key], amounts)) if key in sums else amounts
        return [ChargeSum(*key[:-2], *amounts, *key[-2:]) for key, amounts in sums.items()]


def _line_sums(calls: CallSelection, by: Sequence[str], naming: str, edges: list[int]) -> Table:
    """Sum the calls' charge lines by their call's group, their name and their prompt's band."""
    groups, labels = number_groups(calls.column, by)
    frame, span, size = calls.frame, calls.span, len(labels[ROWS])
    counts, *by_line = map(frame.column, (*LINE_NUMBERS, naming))
    lines = slice(int(counts[: span.start].sum()), int(counts[: span.stop].sum()))
    quantities, contexts, costs, names = (column[lines] for column in by_line)
    # Calls that do not match go into one extra group, which is cheaper than copying.
    owners = np.full(span.stop - span.start, size, np.int32)
    owners[slice(None) if calls.kept is None else calls.kept] = groups
    bands = np.zeros(len(names), np.min_scalar_type(len(edges)))
    for edge in edges[1:]:
        bands += contexts > edge
    weights = np.repeat(frame.column("calls")[span], counts[span])
    keys = {_OWNER: np.repeat(owners, counts[span]), naming: names, _BAND: bands}
    columns = keys | dict(zip(_LINE_SUMS, (weights, quantities, costs), strict=True))
    cells = grouped(columns.__getitem__, list(keys), _LINE_SUMS)
    wanted = np.flatnonzero((owner := cells.pop(_OWNER)) < size)
    table = {name: numbers.take(wanted) for name, numbers in cells.items()}
    return table | {name: labels[name].take(owner.take(wanted)) for name in by}


def _parse_line_word(word: str) -> tuple[Any, ...]:
    model, kind, basis, rate, source = (*EXACT_JSON.decode(word), None, None)[:5]
    return model, kind, basis, None if rate is None else Decimal(rate), source
