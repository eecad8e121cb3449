"""What counts against budgets, leaving out the calls that are counted elsewhere."""

from collections.abc import Collection

from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.store import Store

USED = ("cost_nanos", "assumed_nanos")


def spend_without(store: Store, query: Query, call_ids: Collection[str]) -> dict[Group, int]:
    if not call_ids:
        return {group: sum(used) for group, used in store.sums(query, USED).items()}
    statement, width = store.statement(query.zone), len(query.by)
    sql = statement.sums(query, USED, f"NOT (id {statement.among(call_ids)})")
    return {row[:width]: sum(row[width + 1 :]) for row in store.ask(sql, statement) if row[width]}
