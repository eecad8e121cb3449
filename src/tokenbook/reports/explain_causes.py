"""Reads what each feature did in a period, in the terms that `explain` compares."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import ChargeSum, Filter, Group, Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import SUBSCRIPTION
from tokenbook.model.usage import is_token_kind
from tokenbook.pricing.book import STATED, PriceBook, PricingInput
from tokenbook.pricing.tariff import PricingTerms, find_rate
from tokenbook.wire.routes import api_named

# After the calls and the quantities, what each further place in a Path decides.
_SHARES = ("not_priced", "model_mix", "tier", "free_use", "long_context", "media", "cache")
_TOKENS = ("input", "output")
_PLAIN_KIND = re.compile(r"input|output|cache_read|cache_write(_\d+[mh])?")

Path = tuple[object, ...]
Amount = int | Fraction


class Activity(msgspec.Struct):
    """What one feature did in one period."""

    # Calls that used something: those whose cost is known at least in part, and the others.
    calls: int = 0
    unknown: int = 0
    cost_nanos: int = 0
    lines: list[tuple[Path, int, Amount]] = []


def path_of(line: ChargeSum, provider: object, band: int) -> Path:
    kind, is_token = line.kind, is_token_kind(line.kind)
    family = kind if not is_token else "output" if kind.startswith("output") else "input"
    medium = _PLAIN_KIND.sub("", kind, count=1) if is_token else ""
    is_unpriced, is_free = line.basis == "unpriced", line.basis == "free"
    return family, is_unpriced, (provider, line.model), line.tier, is_free, band, medium, kind


def causes(before: Activity, after: Activity, stretch: Fraction) -> Counter[str]:
    """Nano-dollars by cause. `stretch` is the later period's length over the earlier one's."""
    found: Counter[str] = Counter()
    for side in ("input", "output", "fees"):
        order = ("days", "calls", "not_priced", side, *_SHARES, "rates")
        costs = map(round, _costs(before, after, stretch, side))
        for cause, (earlier, later) in zip(order, pairwise(costs), strict=True):
            found[cause] += later - earlier
    # Nothing, as long as every call's cost is the sum of its lines.
    found["rates"] += after.cost_nanos - before.cost_nanos - found.total()
    return found


def _costs(before: Activity, after: Activity, stretch: Fraction, side: str) -> Iterator[Amount]:
    old, new = (
        [line for line in each.lines if (line[0][0] if line[0][0] in _TOKENS else "fees") == side]
        for each in (before, after)
    )
    old_cost, new_cost = (sum(cost for _, _, cost in lines) for lines in (old, new))
    # What is new has no earlier cost, and enters at its own.
    cost, calls = (old_cost, before.calls) if before.calls else (new_cost, after.calls)
    each_call = Fraction(cost, calls) if calls else Fraction()
    yield old_cost
    yield old_cost * stretch
    yield each_call * (after.calls - _newly_known(before, after, stretch))
    yield each_call * after.calls
    for depth in range(1, len(_SHARES) + 2):
        earlier = _sums(old, depth)
        yield sum(
            Fraction(quantity * earlier[path][1], earlier[path][0]) if earlier[path][0] else cost
            for path, (quantity, cost) in _sums(new, depth).items()
        )
    yield new_cost


def _newly_known(before: Activity, after: Activity, stretch: Fraction) -> Amount:
    """Calls that only lost their price are no fall in volume, nor those that got one a rise."""
    more_known = after.calls - before.calls * stretch
    fewer_unknown = before.unknown * stretch - after.unknown
    return min(more_known, fewer_unknown, key=abs) if more_known * fewer_unknown > 0 else 0


def _sums(lines: list[tuple[Path, int, Amount]], depth: int) -> dict[Path, tuple[int, Amount]]:
    sums: dict[Path, tuple[int, Amount]] = defaultdict(lambda: (0, 0))
    for path, quantity, cost in lines:
        known = sums[path[:depth]]
        sums[path[:depth]] = known[0] + quantity, known[1] + cost
    return sums


# What finds a model in the price book.
OFFER = ("provider", "account", "api", "model")
_NO_SUBSCRIPTION = Filter("billing", (SUBSCRIPTION,), exclude=True)
_COST_KNOWN = Filter("cost_status", ("unknown",), exclude=True)

# A feature, and its API if that is one of the other kinds of work.
Work = tuple[object, object]


def _work(feature: object, api: object) -> Work:
    return feature, api if api_named(str(api)).is_separate_work else None


class ActivityReader:
    def __init__(self, store: Store, prices: PriceBook, used: Iterable[Group], at_ms: int) -> None:
        """`used` has the OFFER of every call. List prices are taken at `at_ms` for both periods."""
        self._store, self._prices, self._at_ms = store, prices, at_ms
        self._thresholds: dict[Group, set[int]] = defaultdict(lambda: {0})
        for provider, account, api, model in used:
            names = str(provider), str(account), str(api), str(model)
            for offer in prices.lookup.offers(*names) if model else ():
                self._thresholds[provider, model].update(band.above for band in offer.card.bands)

    def read(self, period: Query) -> dict[Work, Activity]:
        found: dict[Work, Activity] = defaultdict(Activity)
        spend = replace(period, by=("feature", "api", "usage_status"))
        spend = replace(spend, where=(*period.where, _NO_SUBSCRIPTION))
        counts = self._store.sums(spend, ("calls", "unknown", "cost_nanos"))
        for (feature, api, status), (calls, unknown, nanos) in counts.items():
            activity = found[_work(feature, api)]
            activity.cost_nanos += nanos
            # A call that was turned down would otherwise pass for a very short one.
            if status != "none":
                activity.calls += calls - unknown
                activity.unknown += unknown
        priced = replace(
            spend, by=("feature", "provider", "api"), where=(*spend.where, _COST_KNOWN)
        )
        thresholds = set().union(*self._thresholds.values())
        alike: dict[tuple[Group, str | None, str], list[ChargeSum]] = defaultdict(list)
        for line in self._store.charge_sums(priced, sorted(thresholds)):
            alike[line.group, line.model, line.tier].append(line)
        for ((feature, provider, api), model, _), lines in alike.items():
            activity = found[_work(feature, api)]
            for line, cost in self._with_stated_prices_spread(lines):
                band = max(edge for edge in self._thresholds[provider, model] if edge <= line.above)
                activity.lines.append((path_of(line, provider, band), line.quantity, cost))
        return found

    def _with_stated_prices_spread(
        self, lines: list[ChargeSum]
    ) -> Iterator[tuple[ChargeSum, Amount]]:
        """A host states one price for a call. Left so, more tokens would look like a new price."""
        covered = [line for line in lines if line.basis == "stated"]
        weights = self._weights(covered)
        stated = sum(line.cost_nanos for line in lines if line.kind == STATED)
        for line in lines:
            if not any(weights) or (line.basis != "stated" and line.kind != STATED):
                yield line, line.cost_nanos
        for line, weight in zip(covered, weights, strict=True) if any(weights) else ():
            yield line, Fraction(stated * weight, sum(weights))

    def _weights(self, lines: list[ChargeSum]) -> list[Amount]:
        """What the lines cost at list prices; without those, their tokens."""
        listed: list[Amount] = []
        for line in lines:
            bill = PricingInput(
                (), "final", line.model, self._at_ms, PricingTerms(str(line.group[1]), line.tier)
            )
            if rate := find_rate(self._prices.tariffs(line.model, bill), line.kind, line.above + 1):
                listed.append(Fraction(line.quantity * rate.numerator, rate.denominator))
        if len(listed) == len(lines) and any(listed):
            return listed
        return [line.quantity * is_token_kind(line.kind) for line in lines]
