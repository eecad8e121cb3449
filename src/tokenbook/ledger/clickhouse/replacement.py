"""Takes rows away for good and puts others in their place, with no transaction to lean on.

One insert makes the old records void, adds the new, and notes the ids as unfinished. A second
writes all their rows. After a crash between the two the old rows stand, so the totals are right,
and the next to look finishes the work.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import msgspec

from tokenbook.ledger.clickhouse.client import ANSWER_SECONDS, ClickHouseClient
from tokenbook.ledger.clickhouse.derivation import derive_rows
from tokenbook.ledger.clickhouse.entries import (
    RelatedEntries,
    StoredEntry,
    closing_entry,
    entries_of,
    insert_entries,
)
from tokenbook.ledger.clickhouse.sql import literal
from tokenbook.ledger.rows import json_list, records_of
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError
from tokenbook.model.merge import Pricer, Row

_TURN_SECONDS = 2 * ANSWER_SECONDS


def replace_rows(
    server: ClickHouseClient, price: Pricer, holder: str, old: Collection[Row], new: Collection[Row]
) -> None:
    """No two callers at once may have the same `holder`."""
    kept: dict[str, list[Call]] = {record.id: [] for record in records_of(old)}
    requests = {record.id for record in records_of([*old, *new])}
    with _turn(server, holder):
        families = RelatedEntries(server, kept)
        current = {row.call.id: row for row in families.rows(price)}
        if any(current.get(row.call.id) != row for row in old):
            raise LedgerError("Another process changed these calls meanwhile. Run this again.")
        staying = [row for key, row in current.items() if key not in kept]
        replies = {row.call.response_id for row in (*staying, *new)} - {None}
        entries = [StoredEntry("unfinished", os.urandom(8).hex(), 0, 0, json_list(requests))]
        for record in records_of(new):
            kept.setdefault(record.id, []).append(record)
            entries += entries_of(record)
        for record in records_of(old):
            entries += families.voided(record.id, kept[record.id])
            if not kept[record.id]:
                entries.append(closing_entry(record, record.response_id in replies))
        insert_entries(server, entries)
    finish_replacements(server, price)


def finish_replacements(server: ClickHouseClient, price: Pricer) -> None:
    sql = "SELECT key, value FROM entries FINAL WHERE kind = 'unfinished' AND NOT is_void"
    for key, ids in server.fetch(sql):
        derive_rows(server, price, msgspec.json.decode(ids))
        insert_entries(server, [StoredEntry("unfinished", key, 0, 1, "")])


@contextmanager
def _turn(server: ClickHouseClient, holder: str) -> Iterator[None]:
    """Two machines could put one call into two summaries. Each says so first, and then looks."""
    columns = "holder", "is_held"
    server.insert("turns", columns, [(holder, 1)])
    try:
        if server.fetch(
            f"SELECT 1 FROM turns FINAL WHERE is_held AND holder != {literal(holder)} "
            f"AND stored_at > now() - {_TURN_SECONDS}"
        ):
            raise LedgerError(
                "Another machine is pruning this ledger. Run this again when it has ended, or "
                f"{_TURN_SECONDS // 60} minutes after it was stopped."
            )
        yield
    finally:
        server.insert("turns", columns, [(holder, 0)])
