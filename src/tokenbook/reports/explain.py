"""Explains why spend changed between two periods, in components that add up to the change."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.ledger.query import Group, Query, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.model.money import optional_usd, usd
from tokenbook.model.periods import from_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.comparison import PeriodComparison
from tokenbook.reports.explain_causes import PRICE_DIMENSIONS, ActivityReader, causes
from tokenbook.reports.report import ReportFigures, ReportLine, pruning_notes, sum_totals

DRIVERS = 5
# Each component's title, and the label of each cause within it.
COMPONENTS = {
    "volume": ("Call volume", {"days": "length of the period", "calls": "calls a day"}),
    "tokens_per_call": (
        "Tokens per call",
        {
            "input": "input",
            "output": "output",
            "long_context": "long-context rates",
            "media": "audio, images and other kinds",
            "fees": "fees, as for searches",
        },
    ),
    "model_mix": ("Model mix", {"model_mix": ""}),
    "cache_hit_rate": ("Cache hit rate", {"cache": ""}),
    "tier": ("Tier", {"tier": ""}),
    "price": ("Price", {"rates": "rates", "free_use": "free use"}),
    # Shown only where it is not 0.
    "not_priced": ("Calls priced in only one of the two periods", {"not_priced": ""}),
}
_SPEND = ("cost_nanos", "calls", "priced", "unknown", "subscription_calls")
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


class Explanation(msgspec.Struct, frozen=True):
    """The result of `explain`, which is also its JSON. Only known cost is explained."""

    before: ExplainedPeriod
    after: ExplainedPeriod
    change_usd: Decimal
    parts: list[ChangeComponent]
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
    store: CallReader, prices: PriceBook, comparison: PeriodComparison, drivers: int = DRIVERS
) -> Explanation:
    queries = comparison.before, comparison.after
    with store.reading():
        used = [store.totals(replace(query, by=PRICE_DIMENSIONS)) for query in queries]
        if comparison.fallback and not any(used):
            return explain(store, prices, comparison.fallback, drivers)
        reader = ActivityReader(store, prices, {*used[0], *used[1]}, queries[1].span_ms[0])
        old, new = map(reader.read, queries)
        spends = {
            name: [store.sums(replace(query, by=(name,)), _SPEND) for query in queries]
            for name in ("feature", "user", "model")
        }
        first_ms = (store.time_span(Query()) or (0,))[0]
        pruned = dict.fromkeys(note for query in queries for note in pruning_notes(store, query))
    before, after = (sum_totals(totals.values()) for totals in used)
    earlier, later = (max(length // timedelta(seconds=1), 1) for length in comparison.lengths)
    # If the later period has no calls, the lengths of the periods explain nothing.
    stretch = Fraction(later, earlier) if after.totals.calls else Fraction(1)
    by_feature: dict[object, Counter[str]] = defaultdict(Counter)
    total: Counter[str] = Counter()
    for key in {*old, *new}:
        by_cause = causes(old[key], new[key], stretch)
        by_feature[key[0]].update(by_cause)
        total.update(by_cause)
    periods = _period(queries[0], before), _period(queries[1], after)
    notes = _notes(*periods, from_ms(first_ms).astimezone(queries[1].zone).date())
    return Explanation(
        *periods,
        usd(after.totals.cost_nanos - before.totals.cost_nanos),
        _parts(total),
        *_drivers(spends["feature"], drivers, by_feature),
        *_drivers(spends["user"], drivers, {}),
        *_drivers(spends["model"], drivers, {}),
        str(queries[1].zone),
        list(filter(None, [comparison.note, *notes, *pruned])),
    )


def _period(query: Query, total: ReportLine) -> ExplainedPeriod:
    assert query.since and query.until  # `choose_periods` fills in both.
    cut_at = None if query.end_ms is None else from_ms(query.end_ms)
    return ExplainedPeriod(query.since, query.until, cut_at, **asdict(total.figures()))


def _parts(by_cause: Mapping[str, int]) -> list[ChangeComponent]:
    parts = []
    for name, (title, details) in COMPONENTS.items():
        amounts = {detail: by_cause[cause] for cause, detail in details.items() if by_cause[cause]}
        is_plain = list(amounts) in ([""], ["rates"], ["calls a day"])
        if amounts or name != "not_priced":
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
        lines = [
            ReportLine(group, Totals(**dict(zip(_SPEND, each.get(group, _NO_SPEND), strict=True))))
            for each in spends
        ]
        not_priced = sum(line.totals.calls - line.totals.priced for line in lines)
        parts = {part.name: part.change_usd for part in _parts(by_name[name])} if by_name else {}
        before, after = (optional_usd(line.cost_nanos) for line in lines)
        costs = before, after, usd(changes.pop(group))
        drivers.append(ChangeDriver(None if name is None else str(name), *costs, not_priced, parts))
    return drivers, usd(sum(changes.values()))


def _notes(before: ExplainedPeriod, after: ExplainedPeriod, first_day: date) -> Iterator[str]:
    for word, period in (("earlier", before), ("later", after)):
        if not period.calls:
            yield f"The {word} period has no calls."
        elif period.since < first_day:
            yield f"The ledger begins on {first_day}, after the {word} period does."
    old, new = before.cost_status.incomplete, after.cost_status.incomplete
    if old or new:
        yield (
            f"The cost is unknown or partial for {old:,} calls of the earlier period and "
            f"{new:,} of the later. Only known cost is explained."
        )
    if calls := before.subscription_calls + after.subscription_calls:
        yield f"On a subscription, and left out: {calls:,} calls."
