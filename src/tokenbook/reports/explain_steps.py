"""The arithmetic of `explain`: from one feature's earlier cost to its later one, step by step.

Each step takes one more thing from the later period and keeps the rest as it was. What the cost
moves by is that step's share, so the shares add up to the change.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

import msgspec

from tokenbook.ledger.query import ChargeSum
from tokenbook.model.usage import is_token_kind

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
