"""Reads what each feature did in a period: its calls and its charges, with incidents set apart."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction

import msgspec
from msgspec.structs import replace

from tokenbook.incidents.incident import Incident, IncidentCost
from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.reader import CallReader, ChargeSum
from tokenbook.ledger.reported_usage import AMOUNT_KIND, ReportedHistory
from tokenbook.model.call import SUBSCRIPTION
from tokenbook.model.usage import is_token_kind
from tokenbook.pricing.book import STATED, PriceBook, PricingInput
from tokenbook.pricing.tariff import PricingTerms, find_rate
from tokenbook.reports.period_reader import PeriodReader
from tokenbook.reports.report import sum_totals
from tokenbook.wire.routes import api_named

# By the first element of a LinePath. Every other line is a fee.
SIDES: dict[object, str] = {"input": "input", "output": "output"}
# The cause under which each of these kinds of incident would otherwise show.
_RAISED_CAUSES = {"cache_misses": "cache", "model_change": "model_mix"}
_PLAIN_KIND = re.compile(r"input|output|cache_read|cache_write(_\d+[mh])?")

LinePath = tuple[object, ...]
Amount = int | Fraction
# The path, quantity and cost of a sum of charge lines.
PathSum = tuple[LinePath, Amount, Amount]


class Activity(msgspec.Struct):
    """The calls and charges of one feature in one period."""

    # Calls with usage: those whose cost is at least partly known, and those whose cost is not.
    calls: int = 0
    unknown: int = 0
    cost_nanos: int = 0
    lines: list[PathSum] = []
    # The extra cost of the incidents whose calls are not counted above.
    incident_nanos: int = 0
    # By cause, the extra cost of the incidents that raised the price of calls counted above.
    raised_nanos: dict[str, int] = {}

    def add(self, other: "Activity") -> None:
        self.calls += other.calls
        self.unknown += other.unknown
        self.cost_nanos += other.cost_nanos
        self.lines += other.lines
        self.incident_nanos += other.incident_nanos
        for cause, nanos in other.raised_nanos.items():
            self.raised_nanos[cause] = self.raised_nanos.get(cause, 0) + nanos

    def set_apart(self, calls: "Activity", incident: Incident) -> None:
        """Take out what an incident added to the cost of `calls`, which are some of these."""
        extra, share = incident.extra(calls.cost_nanos), incident.extra_share
        if not incident.adds_calls:
            self.add(Activity(raised_nanos={_RAISED_CAUSES[incident.kind]: extra}))
            return
        lines: list[PathSum] = [(path, -n * share, -cost * share) for path, n, cost in calls.lines]
        counts = -incident.extra(calls.calls), -incident.extra(calls.unknown)
        self.add(Activity(*counts, -extra, lines, extra))


def _line_path(line: ChargeSum, provider: object, band: int) -> LinePath:
    """Classify a sum of charge lines, from the most general property to the most specific."""
    kind, is_token = line.kind, is_token_kind(line.kind)
    family = kind if not is_token else "output" if kind.startswith("output") else "input"
    medium = _PLAIN_KIND.sub("", kind, count=1) if is_token else ""
    is_unpriced, is_free = line.basis == "unpriced", line.basis == "free"
    return family, is_unpriced, (provider, line.model), line.tier, is_free, band, medium, kind


# The dimensions that identify a model in the price book.
PRICE_DIMENSIONS = ("provider", "account", "api", "model")
_NO_SUBSCRIPTION = Filter("billing", (SUBSCRIPTION,), exclude=True)
_COST_KNOWN = Filter("cost_status", ("unknown",), exclude=True)

# A feature, and its API if that does not generate text.
ActivityKey = tuple[object, object]


def _activity_key(feature: object, api: object) -> ActivityKey:
    return feature, api if api_named(str(api)).is_separate_work else None


class ActivityReader:
    """Reads each feature's activity in a period from the ledger."""

    def __init__(
        self, store: CallReader, prices: PriceBook, used: Iterable[Group], at_ms: int
    ) -> None:
        """`used` has every call's PRICE_DIMENSIONS. Both periods use the list prices at `at_ms`."""
        self._store, self._prices, self._at_ms = store, prices, at_ms
        self._thresholds: dict[Group, set[int]] = defaultdict(lambda: {0})
        for provider, account, api, model in used:
            names = str(provider), str(account), str(api), str(model)
            for offer in prices.lookup.matches(*names) if model else ():
                self._thresholds[provider, model].update(band.above for band in offer.card.bands)

    def read(
        self, source: PeriodReader, period: Query, incidents: Iterable[IncidentCost]
    ) -> dict[ActivityKey, Activity]:
        """Read the period's activity, with its one-off incidents set apart."""
        activities = self._read(source, period)
        for cost in incidents:
            if cost.incident.is_one_off and cost.extra_nanos:
                for key, calls in self._read(self._store, cost.query).items():
                    activities[key].set_apart(calls, cost.incident)
        return activities

    def _read(
        self, source: PeriodReader | CallReader, period: Query
    ) -> dict[ActivityKey, Activity]:
        activities: dict[ActivityKey, Activity] = defaultdict(Activity)
        where = *period.where, _NO_SUBSCRIPTION
        spend = replace(period, by=("feature", "api", "usage_status"), where=where)
        counts = source.sums(spend, ("calls", "unknown", "cost_nanos"))
        for (feature, api, status), (calls, unknown, nanos) in counts.items():
            activity = activities[_activity_key(feature, api)]
            activity.cost_nanos += nanos
            # Skip rejected calls, which would otherwise look like very short ones.
            if status != "none":
                activity.calls += calls - unknown
                activity.unknown += unknown
        priced = replace(period, by=("feature", "provider", "api"), where=(*where, _COST_KNOWN))
        thresholds = set().union(*self._thresholds.values())
        grouped: dict[tuple[Group, str | None, str], list[ChargeSum]] = defaultdict(list)
        for line in source.charge_sums(priced, sorted(thresholds)):
            grouped[line.group, line.model, line.tier].append(line)
        for ((feature, provider, api), model, _), lines in grouped.items():
            activity = activities[_activity_key(feature, api)]
            for line, cost in self._spread_stated_costs(lines):
                band = max(edge for edge in self._thresholds[provider, model] if edge <= line.above)
                activity.lines.append((_line_path(line, provider, band), line.quantity, cost))
        return activities

    def _spread_stated_costs(self, lines: list[ChargeSum]) -> Iterator[tuple[ChargeSum, Amount]]:
        """Spread a stated cost over a call's lines, or more tokens would look like a new price."""
        covered = [line for line in lines if line.basis == "stated"]
        weights = self._weights(covered)
        stated = sum(line.cost_nanos for line in lines if line.kind == STATED)
        for line in lines:
            if not any(weights) or (line.basis != "stated" and line.kind != STATED):
                yield line, line.cost_nanos
        for line, weight in zip(covered, weights, strict=True) if any(weights) else ():
            yield line, Fraction(stated * weight, sum(weights))

    def _weights(self, lines: list[ChargeSum]) -> list[Amount]:
        """Weight the lines by their list value, or by their tokens if that is not known."""
        listed: list[Amount] = []
        for line in lines:
            terms = PricingTerms(str(line.group[1]), line.tier)
            pricing = PricingInput((), "final", line.model, self._at_ms, terms)
            tariffs = self._prices.tariffs(line.model, pricing)
            if rate := find_rate(tariffs, line.kind, line.above + 1):
                listed.append(Fraction(line.quantity * rate.numerator, rate.denominator))
        if len(listed) == len(lines) and any(listed):
            return listed
        return [line.quantity * is_token_kind(line.kind) for line in lines]


_Activities = dict[ActivityKey, Activity]


def with_history(
    old: _Activities, new: _Activities, history: ReportedHistory, queries: Iterable[Query]
) -> tuple[_Activities, _Activities]:
    """Add reported usage. It has no features, so each period becomes a single activity."""
    wholes, lacks_calls = [], False
    for activities, query in zip((old, new), queries, strict=True):
        reported = sum_totals(history.totals(query).values()).totals
        whole = Activity(reported.calls - reported.unknown, reported.unknown, reported.cost_nanos)
        for line in history.charge_sums(replace(query, by=("provider",))):
            whole.lines.append((_line_path(line, line.group[0], 0), line.quantity, line.cost_nanos))
        for activity in activities.values():
            whole.add(activity)
        wholes.append(whole)
        lacks_calls |= history.lacks_requests(query)
    if lacks_calls:
        # Volume is then measured in tokens, or in cost if some usage has no counts at all.
        has_counts = all(path[0] != AMOUNT_KIND for w in wholes for path, _, _ in w.lines)
        for whole in wholes:
            tokens = sum(quantity for path, quantity, _ in whole.lines if path[0] in SIDES)
            whole.calls, whole.unknown = round(tokens) if has_counts else whole.cost_nanos, 0
    return {(None, None): wholes[0]}, {(None, None): wholes[1]}
