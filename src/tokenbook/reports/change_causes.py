"""Divides the change between two periods' activity among its causes.

A feature's cost is moved from the earlier period to the later one in steps. A step takes one more
factor from the later period and keeps the rest. The change at that step is the factor's share.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

from tokenbook.reports.activity import SIDES, Activity, Amount, LinePath, PathSum

# The cause that each further element of a LinePath stands for, after the first.
_PATH_CAUSES = ("not_priced", "model_mix", "tier", "free_use", "long_context", "media", "cache")


def causes(before: Activity, after: Activity, stretch: Fraction) -> Counter[str]:
    """Return nano-dollars by cause. `stretch` is the later period's length over the earlier's."""
    by_cause: Counter[str] = Counter()
    for side in ("input", "output", "fees"):
        order = ("days", "calls", "not_priced", side, *_PATH_CAUSES, "rates")
        costs = map(round, _step_costs(before, after, stretch, side))
        for cause, (earlier, later) in zip(order, pairwise(costs), strict=True):
            by_cause[cause] += later - earlier
    # Every call's cost is the sum of its lines, so this is at most the rounding of an incident.
    rest = after.cost_nanos - before.cost_nanos - by_cause.total()
    by_cause["calls" if before.incident_nanos or after.incident_nanos else "rates"] += rest
    by_cause["incidents"] += after.incident_nanos - before.incident_nanos
    for cause, nanos in after.raised_nanos.items():
        by_cause.update({cause: -nanos, "incidents": nanos})
    for cause, nanos in before.raised_nanos.items():
        # The steps have carried the earlier period's higher price over to the later volume.
        longer = round(nanos * stretch)
        grown = nanos * after.calls // (before.calls or 1)
        by_cause.update({"incidents": -nanos, "days": nanos - longer, "calls": longer - grown})
        by_cause[cause] += grown
    return by_cause


def _step_costs(
    before: Activity, after: Activity, stretch: Fraction, side: str
) -> Iterator[Amount]:
    """Yield the cost of input, output or fees before the first step and after each one."""
    old, new = (
        [line for line in period.lines if SIDES.get(line[0][0], "fees") == side]
        for period in (before, after)
    )
    old_cost, new_cost = (sum(cost for _, _, cost in lines) for lines in (old, new))
    # Something new has no earlier cost per call, so it enters at its own.
    cost, calls = (old_cost, before.calls) if before.calls else (new_cost, after.calls)
    each_call = Fraction(cost, calls) if calls else Fraction()
    yield old_cost
    yield old_cost * stretch
    yield each_call * (after.calls - _newly_known(before, after, stretch))
    yield each_call * after.calls
    for depth in range(1, len(_PATH_CAUSES) + 2):
        earlier = _sums_by_path(old, depth)
        yield sum(
            Fraction(quantity * earlier[path][1], earlier[path][0]) if earlier[path][0] else cost
            for path, (quantity, cost) in _sums_by_path(new, depth).items()
        )
    yield new_cost


def _newly_known(before: Activity, after: Activity, stretch: Fraction) -> Amount:
    """Estimate the calls that only gained or lost a price, which is not a change in volume."""
    more_known = after.calls - before.calls * stretch
    fewer_unknown = before.unknown * stretch - after.unknown
    return min(more_known, fewer_unknown, key=abs) if more_known * fewer_unknown > 0 else 0


def _sums_by_path(lines: list[PathSum], depth: int) -> dict[LinePath, tuple[Amount, Amount]]:
    sums: dict[LinePath, tuple[Amount, Amount]] = defaultdict(lambda: (0, 0))
    for path, quantity, cost in lines:
        known = sums[path[:depth]]
        sums[path[:depth]] = known[0] + quantity, known[1] + cost
    return sums
