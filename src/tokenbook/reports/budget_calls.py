"""The calls that a budget counts, as a query."""

from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.status import BudgetStatus
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.store import Store

# A budget also counts a model's snapshots, and takes no tier for the standard one.
_LOOSE = ("model", "tier")


def counted_calls(store: Store, scope: BudgetScope, standing: BudgetStatus) -> Query | None:
    """None if no filters can part them from the others, as with a model that was renamed."""
    conditions, days = scope.budget.conditions(), (standing.first_day, standing.last_day)
    where = [Filter(*condition) for condition in conditions if condition[0] not in _LOOSE]
    if loose := [name for name in _LOOSE if name in scope.dimensions]:
        by = tuple(name for name in scope.dimensions if name != scope.budget.per or where)
        groups = store.sums(Query(by, tuple(where), *days, scope.zone), ("calls",))
        seen = [dict(zip(by, group, strict=True)) for group in groups]
        counted = [group for group in seen if scope.allowance(group.get) is not None]
        values = {name: {group[name] for group in counted} for name in loose}
        if len(counted) != sum(all(g[name] in values[name] for name in loose) for g in seen):
            return None
        for name, found in values.items():
            named = sorted(str(value or "") for value in found)
            where += (
                [Filter(name, tuple(named))]
                if named
                else [Filter(*condition) for condition in conditions if condition[0] == name]
            )
    return Query((), tuple(where), *days, scope.zone)
