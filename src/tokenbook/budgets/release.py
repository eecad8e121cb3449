"""Takes back assumed spend, once someone knows that the calls did not cost that much."""

from collections.abc import Iterable

from tokenbook.budgets.scope import Scope
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import Call
from tokenbook.model.merge import Row, release


def assumed_under(store: Store, scope: Scope, value: str | None, now_ms: int) -> list[Row]:
    """The calls that count at their hold in this period: one allowance's, or with None all."""
    period = scope.period_at(now_ms)
    rows = store.with_assumed_spend(Query(since=period.first_day, zone=scope.zone))
    found = ((row, scope.allowance_of(row.call)) for row in rows)
    return [row for row, own in found if own is not None and value in (None, own)]


def release_holds(store: Store, rows: Iterable[Row]) -> list[Call]:
    """Call it inside `store.writing`. Each then counts at its known cost, in every budget."""
    rows = list(rows)
    store.add(map(release, rows))
    return [row.call for row in rows]
