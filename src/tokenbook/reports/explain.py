"""Explains why spend changed between two periods, in components that add up to the change."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.incidents.incident import IncidentCost, incident_costs
from tokenbook.incidents.search import find_incidents
from tokenbook.ledger.query import Group, Query, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.reported_usage import NO_HISTORY, ReportedHistory
from tokenbook.model.errors import count_text
from tokenbook.model.money import optional_usd, usd
from tokenbook.model.periods import from_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.activity import PRICE_DIMENSIONS, ActivityReader, with_history
from tokenbook.reports.change_causes import causes
from tokenbook.reports.comparison import PeriodComparison
from tokenbook.reports.incidents import ListedIncident
from tokenbook.reports.period_reader import PeriodReader
from tokenbook.reports.report import ReportFigures, ReportLine, pruning_notes, sum_totals

DRIVERS = 5
PERIOD_LENGTH = "length of the period"
_TOKEN_CAUSES = {
    "input": "input",
    "output": "output",
    "long_context": "long-context rates",
    "media": "audio, images and other kinds",
    "fees": "fees, as for searches",
}
# Each component's title, and the label of each cause within it.
COMPONENTS = {
    "volume": ("Call volume", {"days": PERIOD_LENGTH, "calls": "calls a day"}),
    "tokens_per_call": ("Tokens per call", _TOKEN_CAUSES),
    "model_mix": ("Model mix", {"model_mix": ""}),
    "cache_hit_rate": ("Cache hit rate", {"cache": ""}),
    "tier": ("Tier", {"tier": ""}),
    "price": ("Price", {"rates": "rates", "free_use": "free use"}),
    # These two are shown only where they are not 0.
    "incidents": ("Incidents", {"incidents": ""}),
    "not_priced": ("Calls priced in only one of the two periods", {"not_priced": ""}),
}
_SPEND = ("cost_nanos", "calls", "priced", "unknown", "subscription_calls")
_NO_FEATURES = "Features and users are not compared, since a provider's report has none."
_NO_CALLS = "Call volume stands for all growth in usage here, from more calls or from larger ones."
_NO_SPEND = (0,) * len(_SPEND)


class ExplainedPeriod(ReportFigures, frozen=True):
    """One of the two periods. `cut_at` is set if it ends within its last day."""

    since: date
    until: date
    cut_at: datetime | None


class ChangeComponent(msgspec.Struct, frozen=True):
    """The part of a change that has one kind of cause, such as call volume."""

    name: str
    title: str
    change_usd: Decimal
    # The amount for each cause, unless the title already says it all.
    details: dict[str, Decimal]


class ChangeDriver(msgspec.Struct, frozen=True, omit_defaults=True):
    """A feature, user or model whose cost changed. A cost is None if no call's cost is known."""

    name: str | None
    before_usd: Decimal | None
    after_usd: Decimal | None
    change_usd: Decimal
    # The total for both periods.
    not_priced_calls: int
    # Only a feature has this: its change, split by component.
    parts: dict[str, Decimal] = {}


class ExplainedIncident(ListedIncident, frozen=True, kw_only=True):
    """An incident of one of the two periods."""

    period: Literal["before", "after"]


class Explanation(msgspec.Struct, frozen=True):
    """The result of `explain`, which is also its JSON. Only known cost is explained."""

    before: ExplainedPeriod
    after: ExplainedPeriod
    change_usd: Decimal
    # The extra cost of the one-off incidents is a part of its own. The others are the trend.
    parts: list[ChangeComponent]
    incidents: list[ExplainedIncident]
    # Set if the ledger begins after the earlier period does, which makes that period look cheap.
    ledger_begins: date | None
    # For each dimension: the largest changes in either direction, and the sum of the others.
    features: list[ChangeDriver]
    other_features_change_usd: Decimal
    users: list[ChangeDriver]
    other_users_change_usd: Decimal
    models: list[ChangeDriver]
    other_models_change_usd: Decimal
    timezone: str
    notes: list[str]

    @property
    def drivers(self) -> dict[str, tuple[list[ChangeDriver], Decimal]]:
        return {
            "feature": (self.features, self.other_features_change_usd),
            "user": (self.users, self.other_users_change_usd),
            "model": (self.models, self.other_models_change_usd),
        }


def explain(
    store: CallReader,
    prices: PriceBook,
    comparison: PeriodComparison,
    drivers: int = DRIVERS,
    history: ReportedHistory = NO_HISTORY,
) -> Explanation:
    queries = comparison.before, comparison.after
    with store.reading():
        readers = {query: PeriodReader(store, query, comparison.now_ms) for query in queries}
        by_price = [(readers[query], replace(query, by=PRICE_DIMENSIONS)) for query in queries]
        used = [history.added_to(period.totals(query), query) for period, query in by_price]
        if comparison.fallback and not any(used):
            return explain(store, prices, comparison.fallback, drivers, history)
        reader = ActivityReader(store, prices, {*used[0], *used[1]}, queries[1].span_ms[0])
        incidents = _incidents(store, comparison)
        old, new = map(reader.read, map(readers.__getitem__, queries), queries, incidents)
        spends = {
            name: [_spend(readers[query], history, replace(query, by=(name,))) for query in queries]
            for name in ("feature", "user", "model")
        }
        first_ms = (store.time_span(Query()) or (0,))[0]
        pruned = dict.fromkeys(note for query in queries for note in pruning_notes(store, query))
    before, after = (sum_totals(totals.values()) for totals in used)
    reported = [note for query in queries for note in history.notes(query)]
    if reported:
        reported.append(_NO_FEATURES)
        if any(map(history.lacks_requests, queries)):
            reported.append(_NO_CALLS)
        old, new = with_history(old, new, history, queries)
    earlier, later = (max(length // timedelta(seconds=1), 1) for length in comparison.lengths)
    # If the later period has no calls, the lengths of the periods explain nothing.
    stretch = Fraction(later, earlier) if after.totals.calls or reported else Fraction(1)
    by_feature: dict[object, Counter[str]] = defaultdict(Counter)
    total: Counter[str] = Counter()
    for key in {*old, *new}:
        by_feature[key[0]].update(causes(old[key], new[key], stretch))
    for by_cause in by_feature.values():
        total.update(by_cause)
    periods = _period(queries[0], before), _period(queries[1], after)
    first_day = date.min if reported else comparison.after.day_of(first_ms)
    notes = _notes(*periods, first_day)
    if reported:
        spends["feature"] = spends["user"] = [{}, {}]
    return Explanation(
        *periods,
        usd(after.totals.cost_nanos - before.totals.cost_nanos),
        _parts(total),
        [
            ExplainedIncident.build(cost, period=period)
            for period, costs in (("after", incidents[1]), ("before", incidents[0]))
            for cost in costs
        ],
        first_day if first_day > periods[0].since else None,
        *_drivers(spends["feature"], drivers, by_feature),
        *_drivers(spends["user"], drivers, {}),
        *_drivers(spends["model"], drivers, {}),
        str(queries[1].zone),
        list(filter(None, [comparison.note, *notes, *dict.fromkeys(reported), *pruned])),
    )


def _incidents(store: CallReader, comparison: PeriodComparison) -> list[list[IncidentCost]]:
    """Return each period's incidents. One that lasts is listed once, in the later one if it can."""
    before, after = comparison.before, comparison.after
    edges = *before.span_ms, *after.span_ms
    found = find_incidents(store, min(edges), max(edges), comparison.now_ms)
    earlier = (each for each in found if each.is_one_off or not each.overlaps(*after.span_ms))
    return [incident_costs(store, earlier, before), incident_costs(store, found, after)]


def _spend(
    store: PeriodReader, history: ReportedHistory, query: Query
) -> dict[Group, tuple[int, ...]]:
    sums = store.sums(query, _SPEND)
    for group, totals in history.totals(query).items():
        recorded = zip(_SPEND, sums.get(group, _NO_SPEND), strict=True)
        sums = sums | {group: tuple(own + getattr(totals, name) for name, own in recorded)}
    return sums


def _period(query: Query, total: ReportLine) -> ExplainedPeriod:
    assert query.since and query.until  # `choose_periods` fills in both.
    cut_at = None if query.end_ms is None else from_ms(query.end_ms)
    return ExplainedPeriod(query.since, query.until, cut_at, **asdict(total.figures()))


def _parts(by_cause: Mapping[str, int]) -> list[ChangeComponent]:
    parts = []
    for name, (title, details) in COMPONENTS.items():
        amounts = {detail: by_cause[cause] for cause, detail in details.items() if by_cause[cause]}
        is_plain = list(amounts) in ([""], ["rates"], ["calls a day"])
        if amounts or name not in ("incidents", "not_priced"):
            shown = {} if is_plain else {detail: usd(nanos) for detail, nanos in amounts.items()}
            parts.append(ChangeComponent(name, title, usd(sum(amounts.values())), shown))
    return parts


def _drivers(
    spends: list[dict[Group, tuple[int, ...]]], limit: int, by_name: Mapping[object, Counter[str]]
) -> tuple[list[ChangeDriver], Decimal]:
    """Return the largest changes, and the sum of all the others."""
    old, new = spends
    changes = {
        group: change
        for group in {*old, *new}
        if (change := new.get(group, _NO_SPEND)[0] - old.get(group, _NO_SPEND)[0])
    }
    drivers = []
    for group in heapq.nsmallest(limit, changes, lambda key: (-abs(changes[key]), str(key[0]))):
        (name,) = group
        sums = (dict(zip(_SPEND, each.get(group, _NO_SPEND), strict=True)) for each in spends)
        lines = [ReportLine(group, Totals(**fields)) for fields in sums]
        not_priced = sum(line.totals.calls - line.totals.priced for line in lines)
        parts = {part.name: part.change_usd for part in _parts(by_name[name])} if by_name else {}
        before, after = (optional_usd(line.cost_nanos) for line in lines)
        costs = before, after, usd(changes.pop(group))
        drivers.append(ChangeDriver(None if name is None else str(name), *costs, not_priced, parts))
    return drivers, usd(sum(changes.values()))


def _notes(before: ExplainedPeriod, after: ExplainedPeriod, first_day: date) -> Iterator[str]:
    for word, period in (("earlier", before), ("later", after)):
        if not (period.calls or period.cost_usd):
            yield f"The {word} period has no calls."
        elif period.since < first_day:
            yield f"The ledger begins on {first_day}, after the {word} period does."
    old, new = before.cost_status.incomplete, after.cost_status.incomplete
    if old or new:
        yield (
            f"The cost is unknown or partial for {count_text(old)} of the earlier period and "
            f"{new:,} of the later. Only known cost is explained."
        )
    if calls := before.subscription_calls + after.subscription_calls:
        yield f"On a subscription, and left out: {count_text(calls)}."
