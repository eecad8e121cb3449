"""Ranks the values of a dimension, and crosses two rankings, for the dashboard's breakdowns."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from itertools import product
from operator import sub
from typing import get_args

import msgspec
from msgspec.structs import astuple, replace

from tokenbook.ledger.query import TOTALS, Filter, Query, Timings, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.model.periods import from_ms, period_days
from tokenbook.model.usage import CostStatus
from tokenbook.reports.report import ReportLine, sum_totals

# The fields of Totals that a line's cost and its certainty depend on.
COST_MEASURES = ("calls", "cost_nanos", "subscription_calls", *get_args(CostStatus))
MAX_PERIODS = 1100
# The group for everything that is not among the largest values.
REST = ()


class Ranking(msgspec.Struct, frozen=True):
    """The largest values of one dimension. Each line's group is a single value, or REST."""

    dimension: str
    lines: list[ReportLine]

    @property
    def values(self) -> tuple[str, ...]:
        """The ranked values, in the form that a Filter takes."""
        named = (line.group[0] for line in self.lines if line.group != REST)
        return tuple("" if value is None else str(value) for value in named)

    @property
    def has_rest(self) -> bool:
        return bool(self.lines) and self.lines[-1].group == REST

    def part(self, query: Query, is_rest: bool = False) -> Query:
        """Group the query by the ranked values, or with `is_rest`, narrow it to all the others."""
        where = (Filter(self.dimension, self.values, is_rest),) if self.has_rest else ()
        by = () if is_rest else (self.dimension,)
        return replace(query, by=query.by + by, where=query.where + where)


def total_line(store: CallReader, query: Query, measures: Sequence[str] = TOTALS) -> ReportLine:
    """Total the query's calls. Fields that are not in `measures` stay 0, and must not be shown."""
    sums = store.sums(replace(query, by=()), measures).get((), ())
    return ReportLine((), Totals(**dict(zip(measures, sums, strict=False))))


def _subtract(whole: Totals, parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sub, astuple(whole), astuple(sum_totals(parts).totals)))


def rank_by(
    store: CallReader,
    query: Query,
    dimension: str,
    total: ReportLine,
    limit: int,
    order: str = "cost_nanos",
) -> Ranking:
    """Rank the values by a field of Totals. Periods are all listed, in order of time."""
    grouped = replace(query, by=(dimension,))
    if dimension in PERIOD_DIMENSIONS:
        totals = store.totals(grouped)
        names = _period_labels(store, query, dimension) or sorted(str(name) for (name,) in totals)
        if len(names) > MAX_PERIODS:
            raise InputError(
                f"That period has more than {MAX_PERIODS:,} {dimension}s. "
                "Choose a shorter one, or group by something longer."
            )
        return Ranking(
            dimension, [ReportLine((name,), totals.get((name,), Totals())) for name in names]
        )
    top = store.top(grouped, limit, order)
    rest = _subtract(total.totals, top.values())
    lines = [ReportLine(*totals) for totals in top.items()]
    return Ranking(dimension, [*lines, ReportLine(REST, rest)] if rest.calls else lines)


def days_spanned(store: CallReader, query: Query) -> tuple[date, date]:
    """Return the query's first and last day. An open end is set by the calls, or by today."""
    today = datetime.now(query.zone).date()
    days = [from_ms(ms).astimezone(query.zone).date() for ms in store.time_span(query) or ()]
    last = query.until or max(today, *days, query.since or today)
    return query.since or min([*days, last]), last


def _period_labels(store: CallReader, query: Query, period: str) -> list[str]:
    """List the periods, including those with no calls. Return none if there are too many."""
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
    store: CallReader, query: Query, rows: Ranking, columns: Ranking
) -> list[list[ReportLine]]:
    """Return the cells of each row. They add up to their row and to their column."""
    totals = store.totals(columns.part(rows.part(replace(query, by=()))))
    named = [line for line in columns.lines if line.group != REST]
    table: list[list[Totals]] = []
    for row in rows.lines:
        if row.group == REST:
            cells = [_subtract(c.totals, (r[n] for r in table)) for n, c in enumerate(named)]
        else:
            cells = [totals.get(row.group + column.group, Totals()) for column in named]
        table.append([*cells, _subtract(row.totals, cells)] if columns.has_rest else cells)
    return [
        [ReportLine(column.group, cell) for column, cell in zip(columns.lines, cells, strict=True)]
        for cells in table
    ]


def percentiles_by_line(
    store: CallReader, query: Query, *rankings: Ranking
) -> dict[tuple[object, ...], Timings]:
    """Return the percentiles for each combination of one line from each ranking.

    REST needs queries of its own, because percentiles cannot be subtracted.
    """
    by_line: dict[tuple[object, ...], Timings] = {}
    for are_rest in product(
        *((False, True) if ranking.has_rest else (False,) for ranking in rankings)
    ):
        part = replace(query, by=())
        for ranking, is_rest in zip(rankings, are_rest, strict=True):
            part = ranking.part(part, is_rest)
        for group, timed in store.percentiles(part).items():
            values = iter(group)
            by_line[tuple(REST if is_rest else (next(values),) for is_rest in are_rest)] = timed
    return by_line
