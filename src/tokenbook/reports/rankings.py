"""One dimension against another: the largest values of each, and the rest together."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from itertools import product
from operator import sub
from typing import get_args

import msgspec
from msgspec.structs import astuple, replace

from tokenbook.ledger.query import TOTALS, Filter, Query, Timings, Totals
from tokenbook.ledger.store import Store
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.model.periods import from_ms, period_days
from tokenbook.model.usage import CostStatus
from tokenbook.reports.report import ReportLine, sum_totals

# All that a line's cost and its certainty rest on.
COST_MEASURES = ("calls", "cost_nanos", "subscription_calls", *get_args(CostStatus))
MAX_PERIODS = 1100
# The group of all that is not among the largest.
REST = ()


class Ranking(msgspec.Struct, frozen=True):
    """A line's group is one value, or REST."""

    dimension: str
    lines: list[ReportLine]

    @property
    def values(self) -> tuple[str, ...]:
        """As a filter takes them."""
        named = (line.group[0] for line in self.lines if line.group != REST)
        return tuple("" if value is None else str(value) for value in named)

    @property
    def has_rest(self) -> bool:
        return bool(self.lines) and self.lines[-1].group == REST

    def part(self, query: Query, is_rest: bool = False) -> Query:
        """The query grouped by the named values, or else narrowed to the rest."""
        where = (Filter(self.dimension, self.values, is_rest),) if self.has_rest else ()
        by = () if is_rest else (self.dimension,)
        return replace(query, by=query.by + by, where=query.where + where)


def total_line(store: Store, query: Query, measures: Sequence[str] = TOTALS) -> ReportLine:
    """The fields that are not among `measures` stay 0, and must not be shown."""
    sums = store.sums(replace(query, by=()), measures).get((), ())
    return ReportLine((), Totals(**dict(zip(measures, sums, strict=False))))


def _less(whole: Totals, parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sub, astuple(whole), astuple(sum_totals(parts).totals)))


def rank_by(
    store: Store,
    query: Query,
    dimension: str,
    total: ReportLine,
    most: int,
    order: str = "cost_nanos",
) -> Ranking:
    """Every period in order of time, or the values with the most of a field of Totals."""
    grouped = replace(query, by=(dimension,))
    if dimension in PERIOD_DIMENSIONS:
        found = store.totals(grouped)
        names = _periods(store, query, dimension) or sorted(str(name) for (name,) in found)
        if len(names) > MAX_PERIODS:
            raise InputError(
                f"That period has more than {MAX_PERIODS:,} {dimension}s. "
                "Choose a shorter one, or group by something longer."
            )
        return Ranking(
            dimension, [ReportLine((name,), found.get((name,), Totals())) for name in names]
        )
    top = store.top(grouped, most, order)
    rest = _less(total.totals, top.values())
    lines = [ReportLine(*found) for found in top.items()]
    return Ranking(dimension, [*lines, ReportLine(REST, rest)] if rest.calls else lines)


def days_spanned(store: Store, query: Query) -> tuple[date, date]:
    """An open end is that of the calls, or today."""
    today = datetime.now(query.zone).date()
    days = [from_ms(ms).astimezone(query.zone).date() for ms in store.time_span(query) or ()]
    last = query.until or max(today, *days, query.since or today)
    return query.since or min([*days, last]), last


def _periods(store: Store, query: Query, period: str) -> list[str]:
    """With the quiet ones, which a chart leaves room for. Empty if that makes too many."""
    day, last = days_spanned(store, query)
    names: list[str] = []
    while day <= last:
        first, end = period_days(period, day)
        hours = [f"{day} {hour:02d}:00" for hour in range(24)] if period == "hour" else None
        names += hours or [f"{first:%Y-%m}" if period == "month" else str(first)]
        if len(names) > MAX_PERIODS:
            return []
        day = end + timedelta(1)
    return names


def cross_tabulate(
    store: Store, query: Query, rows: Ranking, columns: Ranking
) -> list[list[ReportLine]]:
    """The cells of each row. They add up to their row and to their column."""
    found = store.totals(columns.part(rows.part(replace(query, by=()))))
    named = [line for line in columns.lines if line.group != REST]
    table: list[list[Totals]] = []
    for row in rows.lines:
        if row.group == REST:
            cells = [_less(c.totals, (r[n] for r in table)) for n, c in enumerate(named)]
        else:
            cells = [found.get(row.group + column.group, Totals()) for column in named]
        table.append([*cells, _less(row.totals, cells)] if columns.has_rest else cells)
    return [
        [ReportLine(column.group, cell) for column, cell in zip(columns.lines, cells, strict=True)]
        for cells in table
    ]


def percentiles_by_line(
    store: Store, query: Query, *sides: Ranking
) -> dict[tuple[object, ...], Timings]:
    """By the group of a line from each side. Percentiles cannot be had by subtraction."""
    found: dict[tuple[object, ...], Timings] = {}
    for are_rest in product(*((False, True) if side.has_rest else (False,) for side in sides)):
        part = replace(query, by=())
        for side, is_rest in zip(sides, are_rest, strict=True):
            part = side.part(part, is_rest)
        for group, timed in store.percentiles(part).items():
            values = iter(group)
            found[tuple(REST if is_rest else (next(values),) for is_rest in are_rest)] = timed
    return found
