"""Writes the rows that the entries give. Anyone may do so again at any time, to no ill effect."""

from collections.abc import Collection, Iterable
from typing import Any

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.entries import RelatedEntries, entries_of, insert_entries
from tokenbook.ledger.clickhouse.sql import literal
from tokenbook.ledger.rows import COLUMN_NAMES, encode, records_of, to_columns
from tokenbook.ledger.upgrade import may_need_upgrade
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row

_COLUMNS = (*COLUMN_NAMES, "records", "version", "is_deleted")
_UPGRADED_AT_ONCE = 50_000


def insert_records(server: ClickHouseClient, records: Iterable[Call]) -> None:
    insert_entries(server, (entry for record in records for entry in entries_of(record)))


def derive_rows(
    server: ClickHouseClient,
    price: Pricer,
    ids: Collection[str],
    replies: Collection[str | None] = (),
) -> None:
    """Of these requests and all that are related. Naming their replies saves a question."""
    while True:
        families = RelatedEntries(server, ids, replies)
        rows = families.rows(price)
        # A merge that prices a record again must keep it, or a later one would use later rates.
        if not (priced_again := families.lacking(records_of(rows))):
            break
        insert_records(server, priced_again)
    versions = families.versions()
    live = {(row.call.time_ms, row.call.id) for row in rows}
    gone = [
        _deleted_row(time_ms, request, versions[request])
        for request, times in families.times.items()
        for time_ms in times
        if (time_ms, request) not in live
    ]
    server.insert("call_rows", _COLUMNS, [_live(r, versions[r.call.id]) for r in rows] + gone)


def upgrade_rows(server: ClickHouseClient, price: Pricer, since_seconds: int) -> None:
    """Derive again the rows that change when their format 1 records, stored since then, are read.

    The entries stay as they are. A row keeps its version, and replaces the old one by being later.
    """
    sql = (
        "SELECT DISTINCT key FROM entries WHERE kind = 'record' AND NOT is_void "
        f"AND stored_at >= {since_seconds:d} AND {may_need_upgrade('key', 'value')} AND key > "
    )
    last, page = "", f"ORDER BY key LIMIT {_UPGRADED_AT_ONCE}"
    while ids := [key for (key,) in server.fetch(f"{sql}{literal(last)} {page}")]:
        derive_rows(server, price, ids)
        last = ids[-1]


def _live(row: Row, version: int) -> list[Any]:
    records = encode(row.records).decode() if len(row.records) > 1 else ""
    return [*to_columns(row), records, version, 0]


def _deleted_row(time_ms: int, request: str, version: int) -> list[Any]:
    blank: dict[str, Any] = dict.fromkeys(("source", "provider", "account", "api", "endpoint"), "")
    call = Call(id=request, time_ms=time_ms, recorded_ms=time_ms, **blank)
    return [*to_columns(Row(call)), "", version, 1]
