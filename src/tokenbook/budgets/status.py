"""Reports how much of each budget is used and forecast, and which calls count at their hold."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import date
from itertools import accumulate
from math import inf

import msgspec
from msgspec.structs import replace

from tokenbook.budgets.counters import allowance_value
from tokenbook.budgets.own_spend import credit_uses, queries_for
from tokenbook.budgets.pace import RecentDays
from tokenbook.budgets.scope import SHARED, BudgetScope, PeriodRange
from tokenbook.budgets.terms import LoggedTerms
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.retention.erasure import ERASED
from tokenbook.ledger.store import Store
from tokenbook.model.merge import Row
from tokenbook.model.periods import forecast_nanos
from tokenbook.model.units import USD


class Allowance(msgspec.Struct, gc=False):
    """What one `per` value has used of a budget in one period, in the budget's unit."""

    # The `per` value. None for the calls without one, and in a budget with no `per`.
    value: str | None
    limit_nanos: int
    # The most that it may use in this period: the limit, and the credit that is used or left.
    total_nanos: int
    period: PeriodRange
    anchor: date | None = None
    has_own_limit: bool = False
    credit_nanos: int = 0
    spent_nanos: int = 0
    assumed_nanos: int = 0
    held_nanos: int = 0
    forecast_nanos: int | None = None
    not_priced: int = 0
    # Set by `with_rejections`.
    rejected_calls: int = 0

    @property
    def used_nanos(self) -> int:
        return self.spent_nanos + self.assumed_nanos

    @property
    def remaining_nanos(self) -> int:
        """Negative when the allowance is overspent."""
        return self.total_nanos - self.used_nanos - self.held_nanos


class BudgetStatus(msgspec.Struct, frozen=True):
    """A budget's allowances at one time. One with an anchor has a period of its own."""

    budget: Budget
    period: str
    first_day: date | None
    last_day: date | None
    resets_ms: int | None
    # The most used comes first. There is always at least one.
    allowances: list[Allowance]
    # The number of less used ones that are not listed.
    left_out: int = 0


def budget_status(
    store: Store,
    scope: BudgetScope,
    now_ms: int,
    held: Mapping[str, int],
    with_forecast: bool = True,
    values: Collection[str] | None = None,
    is_past: bool = False,
    recent: RecentDays | None = None,
) -> BudgetStatus:
    """Report on the allowances of these `values`, or on all that are used or have own terms.

    `held` comes from `Counters.held_amounts`.
    """
    period = scope.period_at(now_ms)
    allowances = _with_own_terms(store, scope, now_ms, values, is_past)

    def allowance(value: str) -> Allowance:
        if value not in allowances:
            allowances[value] = default_allowance(scope, value, period)
        return allowances[value]

    anchored = defaultdict[PeriodRange, list[str]](list)
    for value, own in allowances.items():
        if own.period != period:
            anchored[own.period].append(value)
    for each, named in [(period, values), *anchored.items()]:
        for query in queries_for(scope, named):
            sums = store.budget_use(scope.during(query, each), scope.unit).items()
            for value, _, (spent, assumed, not_priced) in scope.allowances_in(sums):
                if (used := allowance(value)).period == each:
                    used.spent_nanos += spent
                    used.assumed_nanos += assumed
                    used.not_priced += not_priced
    prefixes = scope.key(period.name, ""), scope.own_key("")
    for key, nanos in held.items():
        if key.startswith(prefixes) and (values is None or allowance_value(key) in values):
            used = allowance(allowance_value(key))
            used.held_nanos = max(used.held_nanos, nanos)  # A hold may be on both keys.
    if values is None:  # Erased users' spend is no one's, so no limit applies to it.
        allowances.pop(ERASED, None)
    for value in values or ([] if allowances else [SHARED]):
        allowance(value)
    # A session, a minute or an hour is too short to forecast.
    is_short = scope.window_ms or scope.budget.per == "session"
    if with_forecast and period.resets_ms and not is_short:
        recent = recent or RecentDays(store, scope.zone, now_ms)
        _add_forecasts(store, scope, now_ms, allowances, values, recent)
    ordered = sorted(allowances.values(), key=fullest_first)
    return BudgetStatus(
        scope.budget, period.name, period.first_day, period.last_day, period.resets_ms, ordered
    )


def default_allowance(scope: BudgetScope, value: str, period: PeriodRange) -> Allowance:
    return Allowance(value or None, scope.limit_nanos, scope.limit_nanos, period)


def _with_own_terms(
    store: Store, scope: BudgetScope, now_ms: int, values: Collection[str] | None, is_past: bool
) -> dict[str, Allowance]:
    if not scope.budget.per:
        return {}
    store.changes.refresh()
    allowances, histories = {}, {}
    for value, own, history in LoggedTerms(store.changes, scope, now_ms, is_past).read(values):
        limit, period = own.limit_in(scope), scope.period_at(now_ms, own.anchor)
        has_own_limit = own.limit_nanos is not None
        allowances[value] = Allowance(value, limit, limit, period, own.anchor, has_own_limit)
        if history and any(credit.end_ms > period.span_ms[0] for credit in history.credits):
            histories[value] = history
    for value, use in credit_uses(store, scope, histories):
        allowance = allowances[value]
        allowance.total_nanos = use.balance.total_nanos(allowance.limit_nanos)
        allowance.credit_nanos = use.balance.credit_nanos
    return allowances


def _add_forecasts(
    store: CallReader,
    scope: BudgetScope,
    now_ms: int,
    allowances: Mapping[str, Allowance],
    values: Collection[str] | None,
    days: RecentDays,
) -> None:
    incidents = [each for each in days.incidents if each.adds_calls or scope.unit == USD]
    recent = Counter[str]()

    def spent_in(query: Query) -> Iterator[tuple[str, int]]:
        uses = store.budget_use(query, scope.unit).items()
        return ((value, spent) for value, _, (spent, _, _) in scope.allowances_in(uses))

    for query in queries_for(scope, values):
        paced = replace(days.query, by=scope.dimensions, where=query.where)
        for value, spent in spent_in(paced):
            recent[value] += spent
        for incident in incidents:
            for value, spent in spent_in(incident.within(paced)):
                recent[value] -= incident.extra(spent)
    for value, used in allowances.items():
        left_ms = used.period.span_ms[1] - now_ms
        used.forecast_nanos = forecast_nanos(
            used.used_nanos, left_ms, recent[value], days.length_ms
        )


def used_share(allowance: Allowance) -> float:
    taken, total = allowance.used_nanos + allowance.held_nanos, allowance.total_nanos
    return taken / total if total else inf if taken else 0


def fullest_first(allowance: Allowance) -> tuple[float, int, str]:
    return -used_share(allowance), allowance.remaining_nanos, allowance.value or ""


def burn_down(
    store: CallReader, scope: BudgetScope, allowance: Allowance
) -> list[tuple[date, int]]:
    """An allowance's cumulative use at the end of each day of this period that had any."""
    period, per = allowance.period, scope.budget.per
    where = (Filter(per, (allowance.value or SHARED,)),) if per else ()
    query = Query((*scope.dimensions, "day"), where, period.first_day, period.last_day, scope.zone)
    by_day: Counter[date] = Counter()
    for _, (day,), used in scope.allowances_in(store.spend(query, unit=scope.unit).items()):
        by_day[date.fromisoformat(str(day))] += used
    days = sorted(by_day)
    return list(zip(days, accumulate(by_day[day] for day in days), strict=True))


def rows_counted_at_hold(
    store: Store, scope: BudgetScope, value: str | None, now_ms: int
) -> list[Row]:
    """This period's calls that count at their hold, in one allowance or, with None, in all."""
    default = scope.period_at(now_ms).span_ms[0]
    terms = LoggedTerms(store.changes, scope, now_ms).read(None if value is None else [value])
    starts = {each: scope.period_at(now_ms, own.anchor).span_ms[0] for each, own, _ in terms}
    rows = store.rows_with_assumed_spend(Query(start_ms=min([default, *starts.values()])))
    covered = ((row, scope.allowance_of(row.call)) for row in rows)
    return [
        row
        for row, each in covered
        if each is not None
        and value in (None, each)
        and row.call.time_ms >= starts.get(each, default)
    ]
