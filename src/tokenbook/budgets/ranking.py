"""Finds a budget's most used allowances without working out every one of them.

An allowance has used no more than it spent in the longest period that any anchor gives, and may use
no less than its limit. That bounds its share, and most bounds are too low to matter.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from heapq import nlargest
from math import inf

from msgspec.structs import replace

from tokenbook.budgets.counters import allowance_value
from tokenbook.budgets.pace import RecentDays
from tokenbook.budgets.scope import BudgetScope, PeriodRange
from tokenbook.budgets.shared_sums import MatchingCalls, spanning
from tokenbook.budgets.status import BudgetStatus, budget_status, used_share
from tokenbook.budgets.terms import LoggedTerms
from tokenbook.ledger.query import Query
from tokenbook.ledger.retention.erasure import ERASED
from tokenbook.ledger.store import Store

# Beyond this many, it is faster to read all the allowances than to look each one up.
_MAX_LOOKUPS = 10_000
# The highest bounds need not be the highest shares, so this many more are tried first.
_EXTRA_LOOKUPS = 50
# Up to this many, it is faster to look each one up than to rank them among all the others.
_FEW = 500


def fullest_status(
    store: Store,
    scope: BudgetScope,
    now_ms: int,
    held: Mapping[str, int],
    count: int,
    with_forecast: bool = True,
    also: Collection[str] = (),
    recent: RecentDays | None = None,
    from_share: float = inf,
    among: MatchingCalls | None = None,
) -> BudgetStatus:
    """Like `budget_status`, but it may leave out allowances beyond the `count` most used.

    It keeps those in `also`, those that have calls with no price, and those that have used
    `from_share` of their limit or have none to use.
    With `among`, only allowances that have those calls compete.
    """

    def status_of(values: Collection[str] | None, forecasts: bool = with_forecast) -> BudgetStatus:
        return budget_status(store, scope, now_ms, held, forecasts, values, recent=recent)

    if not scope.budget.per:
        return status_of(None)
    if among and len(among.values) <= _FEW:
        return status_of({*among.values, *also} - {ERASED})
    listed, bounds, not_priced, limits = _share_bounds(store, scope, now_ms, held)
    if len(listed) <= count + _EXTRA_LOOKUPS:
        return status_of(None)
    if among:
        bounds = {value: bound for value, bound in bounds.items() if value in among.values}
    values = listed.intersection([*also, *not_priced])
    if from_share < inf:
        values.update(value for value, bound in bounds.items() if bound >= from_share)
        values.update(listed.intersection(value for value, limit in limits.items() if not limit))
    if len(values) > _MAX_LOOKUPS:
        return status_of(None)
    likely = values.union(nlargest(count + _EXTRA_LOOKUPS, bounds, key=bounds.__getitem__))
    status = status_of(likely, forecasts=False)
    known = (each for each in status.allowances if not among or among.count(each))
    # A limit of zero gives an infinite share, which must not hide one that is far over its limit.
    shares = [share for share in map(used_share, known) if share < inf]
    least = shares[count - 1] if len(shares) >= count else 0
    values.update(value for value, bound in bounds.items() if bound >= least)
    if not least or len(values) > _MAX_LOOKUPS:
        return status_of(None)
    if with_forecast or not values <= likely:
        status = status_of(values)
    return replace(status, left_out=len(listed) - len(status.allowances))


def _share_bounds(
    store: Store, scope: BudgetScope, now_ms: int, held: Mapping[str, int]
) -> tuple[set[str], dict[str, float], list[str], dict[str, int]]:
    """All the allowances, the highest share of each, those with unpriced calls, and own limits."""
    store.changes.refresh()
    limits, anchors = LoggedTerms(store.changes, scope, now_ms).limits_and_anchors()
    period = scope.period_at(now_ms)
    taken, not_priced = _use_in(store, scope, period)
    listed = limits.keys() | taken.keys()
    if anchors and period.resets_ms:
        periods = [period, *(scope.period_at(now_ms, anchor) for anchor in anchors)]
        longest, unknown = _use_in(store, scope, spanning(periods))
        for value in limits.keys() & longest.keys():  # Only these can have an anchor.
            taken[value] = longest[value]
        not_priced += filter(limits.__contains__, unknown)
    for key, nanos in held.items():
        if key.startswith((scope.key(period.name, ""), scope.own_key(""))):
            taken[allowance_value(key)] += nanos
            listed.add(allowance_value(key))
    listed.discard(ERASED)
    default = scope.limit_nanos
    bounds = {
        value: nanos / limit if (limit := limits.get(value, default)) else inf
        for value, nanos in taken.items()
        if value in listed
    }
    return listed, bounds, not_priced, limits


def _use_in(
    store: Store, scope: BudgetScope, period: PeriodRange
) -> tuple[Counter[str], list[str]]:
    """What each allowance has used, and those that have calls with no price."""
    query = scope.during(Query(scope.dimensions, zone=scope.zone), period)
    used, not_priced = Counter[str](), []
    sums = store.budget_use(query, scope.unit).items()
    for value, _, (spent, assumed, unknown) in scope.allowances_in(sums):
        used[value] = used.get(value, 0) + spent + assumed
        if unknown:
            not_priced.append(value)
    return used, not_priced
