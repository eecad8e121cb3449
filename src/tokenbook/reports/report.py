"""Totals by any grouping, as a report with notes on its certainty, or ranked for a chart."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import islice, product
from operator import sub
from typing import Any, get_args

import msgspec
from msgspec.structs import asdict, astuple, replace

from tokenbook.ledger.query import TOTALS, Filter, Group, Query, Timings, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.reported_usage import NO_HISTORY, ReportedHistory
from tokenbook.ledger.retention.pruning import PRUNED
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.errors import InputError, count_text
from tokenbook.model.money import divide_half_even, format_usd, optional_usd, to_nanos, usd
from tokenbook.model.periods import SLOT_MS, period_days
from tokenbook.model.usage import CostStatus
from tokenbook.pricing.catalog import Catalog
from tokenbook.providers.registry import PROVIDERS
from tokenbook.reports.scores import Score, SumsScore, best_groups

SUMMARIES_NOTE = (
    "Some calls of this period are pruned. They are in every total, but not in percentiles, and "
    "lists show their summaries."
)
# Columns are summed over as many rows as stay in the processor's cache.
_ROWS_AT_ONCE = 256
REPORTED_COST = "provider_report_usd"
# The start of the note that some of the subscription use is only assumed to be that.
UNANSWERED_NOTE = "Some of the subscription use may be spend"


def pruning_notes(store: CallReader, query: Query) -> Iterator[str]:
    """Yield a note for each way in which pruning may have changed the query's totals."""
    named = [c for c in query.where if c.dimension.startswith(("user", "session", TAG_PREFIX))]
    splits_a_slot = any(ms % SLOT_MS for ms in (query.start_ms, query.end_ms or 0))
    if not (named or splits_a_slot) or not store.has_summaries(query):
        return
    others = [condition for condition in query.where if condition not in named]
    for condition in named:
        name = condition.dimension
        forgotten = replace(query, by=(), where=(*others, Filter(name, (PRUNED,))))
        if PRUNED not in condition.values and (sums := store.sums(forgotten, ("calls",))):
            effect = "counted here, and some may not belong"
            effect = effect if condition.exclude else "left out here, and some may belong"
            (calls,) = sums[()]
            yield f"The {name} of {calls:,} pruned calls is no longer known. They are {effect}."
    if splits_a_slot and query.end_ms:
        edge = query.end_ms - query.end_ms % SLOT_MS
        if store.has_summaries(Query(start_ms=edge, end_ms=query.end_ms)):
            yield (
                "Pruned calls are dated to the quarter hour, so a period may count some that "
                "came up to 15 minutes after its end."
            )


class StatusCounts(msgspec.Struct, frozen=True, gc=False):
    """The number of calls with each cost status."""

    priced: int
    estimated: int
    partial: int
    unknown: int

    @property
    def incomplete(self) -> int:
        """The calls that make a sum a lower bound."""
        return self.partial + self.unknown


# With kw_only, the fields that a subclass adds come before these in its JSON.
class ReportFigures(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The public totals of a group of calls. A figure that no call has is None, never 0."""

    calls: int
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    cost_usd: Decimal | None
    cost_per_call_usd: Decimal | None
    # The known cost with estimates in place, and the number of calls that have an estimate.
    likely_usd: Decimal | None
    likely_calls: int
    free_list_usd: Decimal
    cost_status: StatusCounts
    subscription_calls: int
    subscription_list_usd: Decimal | None
    subscription_status: StatusCounts
    errors: int
    mean_latency_ms: int | None
    mean_first_token_ms: int | None

    @property
    def not_priced(self) -> int:
        return self.calls - self.cost_status.priced

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


class ReportLine(msgspec.Struct, frozen=True, gc=False):
    """A group's values, and the raw sums that the store returned for it."""

    group: Group
    totals: Totals

    @property
    def cost_nanos(self) -> int | None:
        """The known cost, or None if no call's cost is known."""
        totals = self.totals
        others = totals.calls - totals.subscription_calls
        is_unknown = others and totals.unknown == others and not totals.cost_nanos
        return None if is_unknown else totals.cost_nanos

    @property
    def nanos_per_call(self) -> int | None:
        """The mean leaves out calls of unknown cost and subscription use, which would lower it."""
        totals = self.totals
        calls = totals.calls - totals.unknown - totals.subscription_calls
        return divide_half_even(totals.cost_nanos, calls) if calls > 0 else None

    @property
    def likely_nanos(self) -> int | None:
        return self.totals.likely_nanos if self.totals.likely_calls else self.cost_nanos

    def figures(self) -> ReportFigures:
        totals, subscribed = self.totals, self.totals.subscription_calls
        has_input, has_output = (
            totals.input_known or not totals.calls,
            totals.output_known or not totals.calls,
        )
        cost_usd = optional_usd(self.cost_nanos)
        statuses = totals.priced, totals.estimated, totals.partial, totals.unknown
        unknown = totals.subscription_unknown
        uncertain = totals.subscription_estimated, totals.subscription_partial, unknown
        lacks_list_value = 0 < subscribed == unknown
        return ReportFigures(
            calls=totals.calls,
            input_tokens=totals.input_tokens if has_input else None,
            cache_read_tokens=totals.cache_read_tokens if has_input else None,
            cache_write_tokens=totals.cache_write_tokens if has_input else None,
            output_tokens=totals.output_tokens if has_output else None,
            reasoning_tokens=totals.reasoning_tokens if totals.reasoning_known else None,
            cost_usd=cost_usd,
            cost_per_call_usd=optional_usd(self.nanos_per_call),
            likely_usd=usd(totals.likely_nanos) if totals.likely_calls else cost_usd,
            likely_calls=totals.likely_calls,
            free_list_usd=usd(totals.free_nanos),
            cost_status=StatusCounts(*statuses),
            subscription_calls=subscribed,
            subscription_list_usd=None if lacks_list_value else usd(totals.subscription_nanos),
            subscription_status=StatusCounts(subscribed - sum(uncertain), *uncertain),
            errors=totals.errors,
            mean_latency_ms=_mean(totals.latency_ms, totals.latency_known),
            mean_first_token_ms=_mean(totals.first_token_ms, totals.first_token_known),
        )


def _mean(total: int, count: int) -> int | None:
    return round(total / count) if count else None


class ReportRow(dict[str, Any]):
    """A group's values followed by its figures. It is a dict because its keys depend on `--by`."""

    __slots__ = ("figures", "group")

    def __init__(self, by: tuple[str, ...], group: Group, figures: ReportFigures) -> None:
        self.group, self.figures = group, figures
        self.update(zip(by, group, strict=True))
        self.update(asdict(figures))
        if "cost_status" in by:  # That key then holds the group's value instead of the counts.
            self["cost_status"] = group[by.index("cost_status")]


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    """The result of `report`, which is also its JSON."""

    rows: list[ReportRow]
    total: ReportFigures
    timezone: str
    notes: list[str]
    # The part of the cost that is from providers' reports. If there is any, each row has it too.
    provider_report_usd: Decimal | None = None


def sum_totals(parts: Iterable[Totals]) -> ReportLine:
    rows, sums = map(astuple, parts), astuple(Totals())
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        sums = tuple(map(sum, zip(sums, *batch, strict=True)))
    return ReportLine((), Totals(*sums))


def sorted_lines(
    store: CallReader, query: Query, history: ReportedHistory = NO_HISTORY
) -> list[ReportLine]:
    """Return the groups with periods in time order, and otherwise the most expensive first."""
    periods = [index for index, name in enumerate(query.by) if name in PERIOD_DIMENSIONS]

    def order(line: ReportLine) -> tuple[object, ...]:
        when = [line.group[index] for index in periods]
        totals = line.totals
        return when, -totals.cost_nanos, -totals.subscription_nanos, -totals.calls, str(line.group)

    groups = history.added_to(store.totals(query), query)
    return sorted((ReportLine(*item) for item in groups.items()), key=order)


def build_report(
    store: CallReader, query: Query, catalog: Catalog, history: ReportedHistory = NO_HISTORY
) -> Report:
    lines = sorted_lines(store, query, history)
    total = sum_totals(line.totals for line in lines)
    notes = [*_free_notes(store, query, total.totals), *_subscription_notes(total.figures())]
    notes += [*history.notes(query), *pruning_notes(store, query)]
    notes += filter(None, [catalog.age_warning])
    rows = [ReportRow(query.by, line.group, line.figures()) for line in lines]
    reported = {group: totals.cost_nanos for group, totals in history.totals(query).items()}
    for row in rows if reported else ():
        row[REPORTED_COST] = usd(reported.get(row.group, 0))
    reported_usd = usd(sum(reported.values())) if reported else None
    return Report(rows, total.figures(), str(query.zone), notes, reported_usd)


def _subscription_notes(total: ReportFigures) -> Iterator[str]:
    calls, amount = total.subscription_calls, total.subscription_list_usd
    if not calls:
        return
    bound = "at least " if total.subscription_status.incomplete else ""
    listed = format_usd(to_nanos(amount)) if amount is not None else ""
    value = "an unknown list value" if amount is None else f"a list value of {bound}{listed}"
    yield f"On a subscription, and not in the cost: {count_text(calls)}, with {value}."
    by_status = asdict(total.subscription_status).items()
    uncertain = [f"{n:,} {status}" for status, n in by_status if n and status != "priced"]
    if counts := ", ".join(uncertain):
        yield f"Some list values are uncertain ({counts}). `tokenbook doctor` gives the reasons."


def _free_notes(store: CallReader, query: Query, total: Totals) -> Iterator[str]:
    if not total.free_calls:
        return
    value = f", with a list value of {format_usd(total.free_nanos)}" if total.free_nanos else ""
    yield f"Free, and not in the cost: {count_text(total.free_calls)}{value}."
    by_provider = store.totals(replace(query, by=("provider",)))
    for provider in PROVIDERS.values():
        if provider.free_tier_warning and by_provider.get((provider.name,), Totals()).free_calls:
            yield provider.free_tier_warning


# The fields of Totals that a line's cost and its certainty depend on.
COST_MEASURES = (
    "calls", "cost_nanos", "likely_calls", "likely_extra_nanos", "subscription_calls",
    *get_args(CostStatus),
)  # fmt: skip
BY_COST_PER_CALL = SumsScore(
    COST_MEASURES,
    lambda *sums: (
        ReportLine((), Totals(**dict(zip(COST_MEASURES, sums, strict=True)))).nanos_per_call
    ),
)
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


def total_line(store: CallReader, query: Query) -> ReportLine:
    sums = store.sums(replace(query, by=()), TOTALS).get((), ())
    return ReportLine((), Totals(**dict(zip(TOTALS, sums, strict=False))))


def _subtract(whole: Totals, parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sub, astuple(whole), astuple(sum_totals(parts).totals)))


def rank_by(
    store: CallReader,
    query: Query,
    dimension: str,
    total: ReportLine,
    limit: int,
    order: str | Score = "cost_nanos",
) -> Ranking:
    """Rank the values by a field of Totals or a score. Periods are all listed, in order of time."""
    grouped = replace(query, by=(dimension,))
    if dimension in PERIOD_DIMENSIONS:
        totals = store.totals(grouped)
        names = _period_labels(store, query, dimension)
        # A wrong clock can stretch an open period. Then only the periods with calls are listed.
        if len(names) > MAX_PERIODS and (dimension == "month" or not (query.since and query.until)):
            names = sorted(str(name) for (name,) in totals)
        if len(names) > MAX_PERIODS:
            raise InputError(
                f"That period has more than {MAX_PERIODS:,} {dimension}s. "
                "Choose a shorter one, or group by something longer."
            )
        lines = [ReportLine((name,), totals.get((name,), Totals())) for name in names]
        return Ranking(dimension, lines)
    top = _top(store, grouped, limit, order)
    rest = _subtract(total.totals, top.values())
    lines = [ReportLine(*totals) for totals in top.items()]
    return Ranking(dimension, [*lines, ReportLine(REST, rest)] if rest.calls else lines)


def _top(store: CallReader, query: Query, limit: int, order: str | Score) -> dict[Group, Totals]:
    if isinstance(order, str):
        return store.top(query, limit, order)
    if not (best := best_groups(store, query, order, limit)):
        return {}
    chosen = Filter(query.by[0], tuple("" if value is None else str(value) for (value,) in best))
    totals = store.totals(replace(query, where=(*query.where, chosen)))
    return {group: totals[group] for group in best if group in totals}


def days_spanned(store: CallReader, query: Query) -> tuple[date, date]:
    """Return the query's first and last day. An open end is set by the calls, or by today."""
    if query.since and query.until:
        return query.since, query.until
    today = datetime.now(query.zone).date()
    days = list(map(query.day_of, store.time_span(query) or ()))
    last = query.until or max(today, *days, query.since or today)
    return query.since or min([*days, last]), last


def _period_labels(store: CallReader, query: Query, period: str) -> list[str]:
    """List the periods, including those with no calls. Stop once there are too many."""
    day, last = days_spanned(store, query)
    names: list[str] = []
    while day <= last and len(names) <= MAX_PERIODS:
        first, end = period_days(period, day)
        hours = [f"{day} {hour:02d}:00" for hour in range(24)] if period == "hour" else None
        names += hours or [f"{first:%Y-%m}" if period == "month" else str(first)]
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
    """Return percentiles for each combination of lines. REST needs queries of its own."""
    by_line: dict[tuple[object, ...], Timings] = {}
    choices = [(False, True) if ranking.has_rest else (False,) for ranking in rankings]
    for are_rest in product(*choices):
        part = replace(query, by=())
        for ranking, is_rest in zip(rankings, are_rest, strict=True):
            part = ranking.part(part, is_rest)
        for group, timed in store.percentiles(part).items():
            values = iter(group)
            by_line[tuple(REST if is_rest else (next(values),) for is_rest in are_rest)] = timed
    return by_line
