"""What has been spent today and this month, and how near each budget is to its limit.

`tokenbook status` must start quickly, so this imports neither prices nor the other reports.
"""

from datetime import date, timedelta, tzinfo
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from tokenbook.budgets.ranking import fullest_status
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.shared_sums import MatchingCalls, with_shared_sums
from tokenbook.budgets.status import Allowance, default_allowance
from tokenbook.budgets.terms import has_logged_terms
from tokenbook.config.settings import Settings
from tokenbook.keys.key import VirtualKey
from tokenbook.ledger.query import Filter, Query, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.store import Store
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.money import optional_usd, usd
from tokenbook.model.periods import day_start_ms, from_ms
from tokenbook.model.units import USD, Unit

# A budget is near its limit from this percentage on.
NEAR_PERCENT = 80
_NO_PRICE = (Filter("usage_status", ("final",)), Filter("cost_status", ("unknown",)))
# Each day of the month, and so each weekday.
_EVERY_ANCHOR = [date(2000, 1, day) for day in range(1, 32)]
_MEASURES = (
    "calls", "cost_nanos", "estimated", "partial", "unknown", "subscription_calls",
    "subscription_nanos", "subscription_partial", "subscription_unknown",
)  # fmt: skip


class PeriodSpend(msgspec.Struct, frozen=True):
    """The calls of a day or a month. An amount is None if no call's amount is known."""

    calls: int
    cost_usd: Decimal | None
    # The calls that make the cost a lower bound, and those that make it an estimate.
    incomplete_calls: int
    estimated_calls: int
    subscription_calls: int
    subscription_list_usd: Decimal | None
    subscription_incomplete_calls: int


class BudgetUse(msgspec.Struct, frozen=True):
    """A budget's most used allowance. It does not say whose that is, so that it can be saved."""

    name: str
    action: str
    period: str
    per: str | None
    # The allowance's own, with any credit.
    limit_usd: Decimal | None
    # As budgets count it: with assumed spend.
    used_usd: Decimal | None
    # Rounded down, so that 100 means that nothing is left.
    used_percent: int
    not_priced: int
    is_near_limit: bool
    # The calls that count as nothing in any of its allowances, because their model has no price.
    uncounted_calls: int = 0
    # In tokens or requests, these two replace the amounts in dollars.
    unit: Unit = USD
    limit_count: int | None = None
    used_count: int | None = None


class SpendStatus(msgspec.Struct, frozen=True):
    """The result of `status`."""

    today: PeriodSpend
    this_month: PeriodSpend
    # The nearest to its limit comes first.
    budgets: list[BudgetUse]
    timezone: str
    day_ends_ms: int
    # For a client of a shared server: the key whose calls these are, and those not sent yet.
    key: str | None = None
    unsent_calls: int = 0


def spend_status(
    store: Store, settings: Settings, now_ms: int, key: VirtualKey | None = None
) -> SpendStatus:
    """With a `key`, this shows only its calls, and the allowances that they count against."""
    zone = settings.zone
    today = from_ms(now_ms).astimezone(zone).date()
    with store.reading():
        day, month = day_and_month_spend(store, zone, now_ms, key)
        budgets = budget_uses(store, settings, now_ms, key)
    day_ends_ms = day_start_ms(today + timedelta(1), zone)
    return SpendStatus(day, month, budgets, str(zone), day_ends_ms, key.name if key else None)


def day_and_month_spend(
    store: CallReader, zone: tzinfo, now_ms: int, key: VirtualKey | None
) -> list[PeriodSpend]:
    today = from_ms(now_ms).astimezone(zone).date()
    where = (Filter("key", (key.name,)),) if key else ()
    starts = today, today.replace(day=1)
    return [_period_spend(store, Query((), where, since, today, zone)) for since in starts]


def _period_spend(store: CallReader, query: Query) -> PeriodSpend:
    sums = Totals(**dict(zip(_MEASURES, store.sums(query, _MEASURES).get((), ()), strict=False)))
    subscribed = sums.subscription_calls
    is_unknown = 0 < sums.calls - subscribed == sums.unknown
    lacks_list_value = 0 < subscribed == sums.subscription_unknown
    return PeriodSpend(
        sums.calls,
        optional_usd(None if is_unknown else sums.cost_nanos),
        sums.partial + sums.unknown,
        sums.estimated,
        subscribed,
        optional_usd(None if lacks_list_value else sums.subscription_nanos),
        sums.subscription_partial + sums.subscription_unknown,
    )


def budget_uses(
    store: Store, settings: Settings, now_ms: int, key: VirtualKey | None = None
) -> list[BudgetUse]:
    """Return each budget's most used allowance, the nearest to its limit first."""
    store, uses = with_shared_sums(store), []
    for budget in settings.budgets:
        scope = BudgetScope(budget, settings.zone)
        if key:
            allowances = _allowances_of(key, store, scope, now_ms)
        else:
            allowances = fullest_status(store, scope, now_ms, {}, 1, with_forecast=False).allowances
        if not allowances:
            continue
        most = max(allowances, key=_used_percent)
        percent = _used_percent(most)
        amounts = usd(most.total_nanos), usd(most.used_nanos), percent, most.not_priced
        described = budget.name, budget.action, budget.period, budget.per
        uncounted = _uncounted_calls(store, scope, allowances)
        use = BudgetUse(*described, *amounts, percent >= NEAR_PERCENT, uncounted, budget.unit)
        if budget.unit != USD:
            counts = {"limit_count": most.total_nanos, "used_count": most.used_nanos}
            use = replace(use, limit_usd=None, used_usd=None, **counts)
        uses.append(use)
    return sorted(uses, key=lambda use: -use.used_percent)


def _uncounted_calls(store: Store, scope: BudgetScope, allowances: list[Allowance]) -> int:
    if not (unpriced := [each for each in allowances if each.not_priced]):
        return 0
    calls = MatchingCalls(store, scope, _NO_PRICE, {each.period for each in unpriced})
    return sum(map(calls.count, unpriced))


def _used_percent(allowance: Allowance) -> int:
    """A limit of zero forbids some calls, and is not near while there are none."""
    used, limit = allowance.used_nanos, allowance.total_nanos
    return used * 100 // limit if limit else 100 * (used > 0)


def _allowances_of(
    key: VirtualKey, store: Store, scope: BudgetScope, now_ms: int
) -> list[Allowance]:
    """The fullest that the key has used in this period, and the one that its tags lead to."""
    fixed = {"key": key.name} | key.tags

    def read(dimension: str) -> str | None:
        return fixed.get(dimension.removeprefix(TAG_PREFIX))

    value = scope.allowance(read) if all(map(read, scope.dimensions)) else None
    tagged = [] if value is None else [value]
    store.changes.refresh()
    anchors = _EVERY_ANCHOR if has_logged_terms(store.changes, scope) else ()
    periods = {scope.period_at(now_ms, anchor) for anchor in (None, *anchors)}
    own = MatchingCalls(store, scope, (Filter("key", (key.name,)),), periods)
    if not (own.values or tagged):
        return []
    status = fullest_status(store, scope, now_ms, {}, 1, False, also=tagged, among=own)
    found = {each.value or "": each for each in status.allowances}
    default = scope.period_at(now_ms)
    used = [each for value, each in found.items() if value not in tagged and own.count(each)]
    return used + [found.get(each) or default_allowance(scope, each, default) for each in tagged]
