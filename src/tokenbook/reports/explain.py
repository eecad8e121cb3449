"""Why spend changed between two periods, in parts that add up to the change."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta
from fractions import Fraction
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Group, Query, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.model.money import usd_text
from tokenbook.model.periods import from_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.comparison import PeriodComparison
from tokenbook.reports.explain_causes import PRICE_DIMENSIONS, ActivityReader, causes
from tokenbook.reports.report import ReportLine, pruning_notes, sum_totals

DRIVERS = 5
# Each part's title, and its causes with theirs.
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
    "not_priced": ("Use that lost or got a price", {"not_priced": ""}),
}
_SPEND = ("cost_nanos", "calls", "priced", "unknown", "subscription_calls")
_NO_SPEND = (0,) * len(_SPEND)


class ExplainedPeriod(msgspec.Struct, frozen=True):
    query: Query
    line: ReportLine

    def to_json(self) -> dict[str, Any]:
        query = self.query
        cut = None if query.end_ms is None else from_ms(query.end_ms)
        return {"since": query.since, "until": query.until, "cut_at": cut} | self.line.figures()


class ChangeComponent(msgspec.Struct, frozen=True):
    name: str
    title: str
    nanos: int
    # What it is made of, where there is more to say than its title.
    details: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        named = {"name": self.name, "title": self.title, "change_usd": usd_text(self.nanos)}
        return named | {"details": _in_usd(self.details)}


class ChangeDriver(msgspec.Struct, frozen=True):
    """A feature, user or model. A cost is None where that of no call is known."""

    name: str | None
    before_nanos: int | None
    after_nanos: int | None
    change_nanos: int
    # Of its calls in both periods.
    not_priced: int
    # For a feature, its change by part.
    parts: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        amounts = {"before_usd": self.before_nanos, "after_usd": self.after_nanos}
        fields = _in_usd(amounts | {"change_usd": self.change_nanos})
        parts = {"parts": _in_usd(self.parts)} if self.parts else {}
        return {"name": self.name, **fields, "not_priced_calls": self.not_priced, **parts}


class Explanation(msgspec.Struct, frozen=True):
    before: ExplainedPeriod
    after: ExplainedPeriod
    # Of the cost that is known.
    change_nanos: int
    parts: list[ChangeComponent]
    # Those that changed most, either way.
    features: list[ChangeDriver]
    users: list[ChangeDriver]
    models: list[ChangeDriver]
    notes: list[str]

    @property
    def drivers(self) -> dict[str, list[ChangeDriver]]:
        return {"feature": self.features, "user": self.users, "model": self.models}

    def rest_nanos(self, drivers: list[ChangeDriver]) -> int:
        return self.change_nanos - sum(driver.change_nanos for driver in drivers)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "before": self.before.to_json(),
            "after": self.after.to_json(),
            "change_usd": usd_text(self.change_nanos),
            "parts": [part.to_json() for part in self.parts],
        }
        for name, drivers in self.drivers.items():
            fields[f"{name}s"] = [driver.to_json() for driver in drivers]
            fields[f"other_{name}s_change_usd"] = usd_text(self.rest_nanos(drivers))
        return fields | {"timezone": str(self.after.query.zone), "notes": self.notes}


def _in_usd(amounts: Mapping[str, int | None]) -> dict[str, str | None]:
    return {name: None if nanos is None else usd_text(nanos) for name, nanos in amounts.items()}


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
    before, after = (
        ExplainedPeriod(query, sum_totals(totals.values()))
        for query, totals in zip(queries, used, strict=True)
    )
    earlier, later = (max(length // timedelta(seconds=1), 1) for length in comparison.lengths)
    # With nothing to stretch, or nothing left of it, the lengths explain nothing.
    stretch = Fraction(later, earlier) if after.line.totals.calls else Fraction(1)
    by_feature: dict[object, Counter[str]] = defaultdict(Counter)
    total: Counter[str] = Counter()
    for work in {*old, *new}:
        found = causes(old[work], new[work], stretch)
        by_feature[work[0]].update(found)
        total.update(found)
    return Explanation(
        before,
        after,
        after.line.totals.cost_nanos - before.line.totals.cost_nanos,
        _parts(total),
        _drivers(spends["feature"], drivers, by_feature),
        _drivers(spends["user"], drivers, {}),
        _drivers(spends["model"], drivers, {}),
        list(filter(None, [comparison.note, *_notes(before, after, first_ms), *pruned])),
    )


def _parts(by_cause: Mapping[str, int]) -> list[ChangeComponent]:
    parts = []
    for name, (title, details) in COMPONENTS.items():
        amounts = {detail: by_cause[cause] for cause, detail in details.items() if by_cause[cause]}
        is_plain = list(amounts) in ([""], ["rates"], ["calls a day"])
        if amounts or name != "not_priced":
            parts.append(
                ChangeComponent(name, title, sum(amounts.values()), {} if is_plain else amounts)
            )
    return parts


def _drivers(
    spends: list[dict[Group, tuple[int, ...]]], limit: int, by_name: Mapping[object, Counter[str]]
) -> list[ChangeDriver]:
    old, new = spends
    changes = {
        group: change
        for group in {*old, *new}
        if (change := new.get(group, _NO_SPEND)[0] - old.get(group, _NO_SPEND)[0])
    }
    found = []
    for group in heapq.nsmallest(limit, changes, lambda key: (-abs(changes[key]), str(key[0]))):
        (name,) = group
        lines = [
            ReportLine(group, Totals(**dict(zip(_SPEND, each.get(group, _NO_SPEND), strict=True))))
            for each in spends
        ]
        not_priced = sum(line.totals.calls - line.totals.priced for line in lines)
        parts = {part.name: part.nanos for part in _parts(by_name[name])} if by_name else {}
        costs = lines[0].cost_nanos, lines[1].cost_nanos, changes[group]
        found.append(ChangeDriver(None if name is None else str(name), *costs, not_priced, parts))
    return found


def _notes(before: ExplainedPeriod, after: ExplainedPeriod, first_ms: int) -> Iterator[str]:
    for word, period in (("earlier", before), ("later", after)):
        totals, query = period.line.totals, period.query
        began = from_ms(first_ms).astimezone(query.zone).date()
        if not totals.calls:
            yield f"The {word} period has no calls."
        elif query.since and query.since < began:
            yield f"The ledger begins on {began}, after the {word} period does."
    old, new = before.line.totals, after.line.totals
    if old.unknown + old.partial + new.unknown + new.partial:
        yield (
            f"The cost is unknown or partial for {old.unknown + old.partial:,} calls of the "
            f"earlier period and {new.unknown + new.partial:,} of the later. "
            "Only known cost is explained."
        )
    if calls := old.subscription_calls + new.subscription_calls:
        yield f"On a subscription, and left out: {calls:,} calls."
