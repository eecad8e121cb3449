"""Everything that the ledger holds of some calls, to take it out and to put it back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from tokenbook.core.call import Charge
from tokenbook.core.merge import Row
from tokenbook.core.usage import CostStatus
from tokenbook.ledger.query import Query
from tokenbook.ledger.rows import CHARGE_LINES, IN_LIST
from tokenbook.ledger.sql import COUNTED, Statement
from tokenbook.ledger.store import Store

PAGE_ROWS = 1000


class Reprice(msgspec.Struct, frozen=True, gc=False):
    """What one run of `reprice` did to one call. The fields are the table's columns, in order."""

    changed_ms: int
    call_id: str
    old_cost_nanos: int | None
    new_cost_nanos: int | None
    old_cost_status: CostStatus
    new_cost_status: CostStatus
    old_charges: tuple[Charge, ...]


_COLUMNS = ", ".join(Reprice.__struct_fields__)
_PLACES = ", ".join(f"?{number}" for number in range(1, len(Reprice.__struct_fields__) + 1))


def dump(store: Store, query: Query) -> Iterator[tuple[Row, list[Reprice]]]:
    """The rows in order of time, settled jobs among them, as they all stood at one moment."""
    statement = Statement(query.zone)
    condition = statement.where(query).replace(COUNTED, "1", 1)
    sql = f"SELECT rowid, id FROM call_rows WHERE {condition} ORDER BY time_ms, id"
    with store.reading():
        order = store.db.execute(sql, statement.parameters)
        while page := dict(order.fetchmany(PAGE_ROWS)):
            rows = store.select(f"rowid {IN_LIST}", _listed(page))
            history = _reprices(store, rows.values())
            for call_id in page.values():
                yield rows[call_id], history.get(call_id, [])


def _listed(values: Iterable[object]) -> dict[str, str]:
    return {"value": msgspec.json.encode(list(values)).decode()}


def _reprices(store: Store, rows: Iterable[Row]) -> dict[str, list[Reprice]]:
    # A call that was repriced may since have been merged into another.
    owners = {record.id: row.call.id for row in rows for record in row.records or (row.call,)}
    sql = f"SELECT {_COLUMNS} FROM cost_changes WHERE call_id {IN_LIST} ORDER BY rowid"
    found = defaultdict(list)
    for columns in store.db.execute(sql, _listed(owners)):
        change = Reprice(*columns)
        change = msgspec.structs.replace(change, old_charges=CHARGE_LINES.decode(columns[-1]))
        found[owners[change.call_id]].append(change)
    return found


def add_reprices(store: Store, changes: Iterable[Reprice]) -> None:
    """Add those that are not there yet. Call it inside `Store.writing`."""
    store.db.executemany(
        f"INSERT INTO cost_changes ({_COLUMNS}) SELECT {_PLACES} WHERE NOT EXISTS"
        " (SELECT 1 FROM cost_changes WHERE changed_ms = ?1 AND call_id = ?2)",
        [
            (*msgspec.structs.astuple(each)[:-1], msgspec.json.encode(each.old_charges).decode())
            for each in changes
        ],
    )
