"""What a virtual key's holder may learn about itself: its spend, and what its limits have left."""

from datetime import datetime
from typing import Literal

import msgspec

from tokenbook.budgets.amounts import Amounts
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.shared_sums import with_shared_sums
from tokenbook.budgets.status import budget_status
from tokenbook.config.settings import Settings
from tokenbook.keys.key import VirtualKey
from tokenbook.ledger.store import Store
from tokenbook.model.call import TAG_PREFIX, parse_dimension
from tokenbook.model.periods import from_ms
from tokenbook.reports.status import PeriodSpend, day_and_month_spend


class OwnAllowance(msgspec.Struct, frozen=True):
    """An allowance that belongs to the key, or to the customer or team that its tags name."""

    budget: str
    action: Literal["alert", "block"]
    period: str
    per: str | None
    value: str | None
    resets_at: datetime | None
    amounts: Amounts


class KeyStanding(msgspec.Struct, frozen=True):
    """The key's own calls, and its own allowances."""

    key: str
    tags: dict[str, str]
    today: PeriodSpend
    this_month: PeriodSpend
    allowances: list[OwnAllowance]


def key_standing(store: Store, settings: Settings, key: VirtualKey, now_ms: int) -> KeyStanding:
    store, allowances = with_shared_sums(store), []
    with store.reading():
        for budget in settings.budgets:
            scope = BudgetScope(budget, settings.zone)
            if (value := _own_value(scope, key)) is not None:
                (own,) = budget_status(store, scope, now_ms, {}, False, [value]).allowances
                resets_at = from_ms(own.period.resets_ms) if own.period.resets_ms else None
                terms = budget.name, budget.action, budget.period, budget.per, own.value
                allowances.append(OwnAllowance(*terms, resets_at, Amounts.of(own, scope.unit)))
        day, month = day_and_month_spend(store, settings.zone, now_ms, key)
    return KeyStanding(key.name, key.tags, day, month, allowances)


def _own_value(scope: BudgetScope, key: VirtualKey) -> str | None:
    """Only what the key itself fixes counts, since a caller can put any tag in a request."""
    known = {parse_dimension(TAG_PREFIX + name): value for name, value in key.tags.items()}
    known["key"] = key.name
    fixed = {name: known.get(name) for name in scope.dimensions}
    budget, unknown = scope.budget, [name for name, value in fixed.items() if not value]
    if budget.per:
        is_own = budget.per not in unknown
    else:
        is_own = any(values == (fixed[name],) for name, values in budget.where.items())
    return scope.allowance(fixed.get, unknown) if is_own else None
