"""Shows how much of each budget is used, and releases assumed spend."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from typing import Literal

import msgspec

from tokenbook.budgets.amounts import Amounts
from tokenbook.budgets.counters import call_of
from tokenbook.budgets.pace import RecentDays
from tokenbook.budgets.ranking import fullest_status
from tokenbook.budgets.rejected_calls import rejected_values, with_rejections
from tokenbook.budgets.scope import SHARED, BudgetScope, blocking_scopes
from tokenbook.budgets.selection import selected_values
from tokenbook.budgets.shared_sums import with_shared_sums
from tokenbook.budgets.status import (
    Allowance,
    BudgetStatus,
    budget_status,
    rows_counted_at_hold,
)
from tokenbook.budgets.sync import have_ended, holds_in_flight, holds_of, open_counters
from tokenbook.config.conditions import model_names, values_pattern
from tokenbook.ledger.query import Filter, Query
from tokenbook.model.call import UNTAGGED_LABEL
from tokenbook.model.errors import InputError, LedgerError, suggest
from tokenbook.model.merge import release_record
from tokenbook.model.money import usd
from tokenbook.model.periods import from_ms, now_ms, period_days
from tokenbook.model.units import USD, Unit, in_unit
from tokenbook.pricing.lookup import bundled_prices
from tokenbook.services.context import AppContext


class AllowanceUsage(msgspec.Struct, frozen=True):
    """How much of one allowance is used in the current period."""

    value: str | None
    spent_usd: Decimal | None
    assumed_usd: Decimal | None
    held_usd: Decimal | None
    remaining_usd: Decimal | None
    forecast_usd: Decimal | None
    not_priced: int
    # Its own limit or the budget's, the credit that is left, and the most for this period.
    limit_usd: Decimal | None
    credit_usd: Decimal | None
    total_usd: Decimal | None
    since: date | None
    resets_at: datetime | None
    # In the last hour, under its present limit and credit.
    rejected_calls: int
    amounts: Amounts

    @property
    def used_usd(self) -> Decimal | None:
        return self.amounts.dollars("used")["used_usd"]


class BudgetUsage(msgspec.Struct, frozen=True):
    """A budget's settings and at least one allowance: rejected ones first, then the most used."""

    name: str
    action: Literal["alert", "block"]
    limit_usd: Decimal | None
    unit: Unit
    limit: Decimal
    period: str
    per: str | None
    where: Mapping[str, object]
    unless: Mapping[str, object]
    since: date | None
    resets_at: datetime | None
    allowances: list[AllowanceUsage]
    # Including any that are not listed.
    allowance_count: int

    @property
    def until(self) -> date | None:
        """The last day of the period, or None for a budget that never resets."""
        return period_days(self.period, self.since)[1] if self.since and self.resets_at else None


class BudgetList(msgspec.Struct, frozen=True):
    """Every budget, in the order of the settings."""

    budgets: list[BudgetUsage]


class ReleasedSpend(msgspec.Struct, frozen=True):
    """The assumed spend that no longer counts against any budget."""

    calls: int
    assumed_usd: Decimal


def list_budgets(
    context: AppContext, where: Sequence[Filter] = (), first: int | None = None
) -> BudgetList:
    """With filters, list only the allowances that such calls count against, each of them whole.

    With `first`, those beyond that many may be left out, unless they have rejected calls.
    """
    usages = []
    for status in statuses_with_rejections(context, where, first):
        rejecting = sum(bool(each.rejected_calls) for each in status.allowances)
        usages.append(budget_usage(status, first and max(first, rejecting)))
    return BudgetList(usages)


def statuses_with_rejections(
    context: AppContext, where: Sequence[Filter] = (), first: int | None = None
) -> Iterator[BudgetStatus]:
    """In each budget, the allowances that have rejected calls come first."""
    store, time_ms, held = with_shared_sums(context.store), now_ms(), held_nanos(context)
    recent = RecentDays(store, context.settings.zone, time_ms)
    for budget in context.settings.budgets:
        scope = BudgetScope(budget, context.settings.zone)
        values = selected_values(store, scope, where, time_ms) if where else None
        if values is None and first:
            rejected = rejected_values(store, scope, time_ms)
            status = fullest_status(
                store, scope, time_ms, held, first, also=rejected, recent=recent
            )
        elif values is None or values:
            status = budget_status(store, scope, time_ms, held, values=values, recent=recent)
        else:
            continue
        yield with_rejections(store, scope, status, time_ms, values)


def unknown_model_notes(context: AppContext) -> list[str]:
    """Point out each model in a condition that may be misspelt: it has no price and no calls."""
    book = context.prices
    named = [
        (budget.name, value)
        for budget in book.settings.budgets
        for name, values, _ in budget.conditions()
        for value in values
        if name == "model"
    ]
    if not named:
        return []
    used = context.store.sums(Query(("model",)), ("calls",))
    known = {str(model) for (model,) in used} | {*book.settings.aliases}
    known |= {entry.model for entry in (*book.settings.prices, *bundled_prices())}
    known |= {name for each in book.settings.accounts() for name in each.settings.deployments}
    known |= {
        each.model for name in book.catalog.table_names for each in book.catalog.listings(name)
    }
    known |= {
        model
        for name in book.catalog.litellm.prices
        for model in book.catalog.litellm.models_at(name)
    }
    spellings = {spelling for model in known for spelling in model_names(model)}
    return [
        f"Budget {budget!r} names the model {value!r}, which has no price and no calls so far. "
        "Check its spelling."
        for budget, value in named
        if not any(map(values_pattern("model", [value.rpartition("/")[2]]).fullmatch, spellings))
    ]


def _allowance_usage(allowance: Allowance, unit: Unit) -> AllowanceUsage:
    amounts, resets_ms = Amounts.of(allowance, unit), allowance.period.resets_ms
    names = "spent", "assumed", "held", "remaining", "forecast", "limit", "credit", "total"
    return AllowanceUsage(
        value=allowance.value,
        not_priced=allowance.not_priced,
        since=allowance.period.first_day,
        resets_at=from_ms(resets_ms) if resets_ms else None,
        rejected_calls=allowance.rejected_calls,
        amounts=amounts,
        **amounts.dollars(*names),
    )


def budget_usage(status: BudgetStatus, max_allowances: int | None = None) -> BudgetUsage:
    budget, unit = status.budget, status.budget.unit
    allowances = [_allowance_usage(each, unit) for each in status.allowances[:max_allowances]]
    return BudgetUsage(
        budget.name,
        budget.action,
        usd(budget.limit_nanos) if unit == USD else None,
        unit,
        in_unit(budget.limit_nanos, unit),
        budget.period,
        budget.per,
        budget.where,
        budget.unless,
        status.first_day,
        from_ms(status.resets_ms) if status.resets_ms else None,
        allowances,
        len(status.allowances) + status.left_out,
    )


def current_statuses(context: AppContext) -> list[BudgetStatus]:
    """Return each budget's most used allowance, with its holds, and all that may be used up."""
    store, time_ms, held = with_shared_sums(context.store), now_ms(), held_nanos(context)
    zone = context.settings.zone
    scopes = (BudgetScope(budget, zone) for budget in context.settings.budgets)
    recent = RecentDays(store, zone, time_ms)
    return [fullest_status(store, s, time_ms, held, 1, recent=recent, from_share=1) for s in scopes]


def held_nanos(context: AppContext) -> Mapping[str, int]:
    settings, store = context.settings, context.store
    if not (scopes := blocking_scopes(settings.budgets, settings.zone)):
        return {}
    try:
        with closing(open_counters(context.home, settings)) as counters:
            holds = counters.hold_times() if counters.exist else {}
            # The ledger already counts these calls, at their cost or at their hold.
            stored = have_ended(store, set(map(call_of, holds)))
            ended = holds_of([call for call, has_ended in stored.items() if has_ended], holds)
            return counters.held_amounts(excluding=ended) if holds else {}
    except LedgerError:  # The counters are unreachable. The ledger has the holds, slightly later.
        held = Counter[str]()
        for change in holds_in_flight(store, scopes, now_ms()):
            held.update({c.claim.key: change.hold_on(c.claim)[1] for c in change.conditions})
        return held


def release_assumed_spend(
    context: AppContext, name: str, value: str | None, call_id: str | None
) -> ReleasedSpend:
    """Release a budget's assumed spend in this period: all, or one allowance's or one call's."""
    budgets = {budget.name: budget for budget in context.settings.budgets}
    if name not in budgets:
        hint = suggest(name, budgets) if budgets else ""
        raise InputError(f"There is no budget {name!r}. {hint}")
    if value is not None and not budgets[name].per:
        raise InputError(f"The budget {name!r} has no `per`. Leave out --for.")
    scope, store = BudgetScope(budgets[name], context.settings.zone), context.store
    allowance = SHARED if value == UNTAGGED_LABEL else value
    with store.writing():
        rows = rows_counted_at_hold(store, scope, allowance, now_ms())
        rows = [row for row in rows if call_id in (None, row.call.id)]
        store.add(map(release_record, rows))
    return ReleasedSpend(len(rows), usd(sum(row.call.assumed_nanos for row in rows)))
