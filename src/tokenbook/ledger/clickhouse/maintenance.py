"""Replaces rows permanently, and checks rows and rollups against what they are derived from.

ClickHouse has no transactions, so a replacement takes two inserts. The first voids the old records,
adds the new ones, and notes their ids as unfinished. The second writes their rows. After a crash
between the two, the old rows remain, so the totals are right, and the next process to look finishes
the work.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import msgspec

from tokenbook.ledger.clickhouse import derivation, entries, rollups
from tokenbook.ledger.clickhouse.client import QUERY_SECONDS, ClickHouseClient
from tokenbook.ledger.clickhouse.sql import literal
from tokenbook.ledger.reader import ROLLUP_MISMATCH, UNBALANCED_CALLS
from tokenbook.ledger.rows import json_list, records_of
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError, count_text
from tokenbook.model.merge import Pricer, Row

# The rows of a record newer than this may still be on their way.
GRACE_SECONDS = 60
LONG_SECONDS = 24 * 3600
_LEASE_SECONDS = 2 * QUERY_SECONDS

_COUNT_UNBALANCED = """
    SELECT count() FROM call_rows FINAL
    WHERE ifnull(cost_nanos, 0) != arraySum(line -> ifnull(line.cost_nanos, 0), charge_lines)"""


def _mismatched_sql() -> str:
    """Select the requests whose rows are behind their entries, or that have no entries."""
    return f"""
        SELECT id, sum(size) AS entries, max(highest) AS version FROM (
            SELECT key AS id, 1 + is_void AS size, 0 AS highest, stored_at AS latest
            FROM entries FINAL WHERE kind = 'record'
            UNION ALL SELECT id, 0, version, toDateTime(0) FROM call_rows
        )
        GROUP BY id
        HAVING (version < entries OR entries = 0) AND max(latest) <= now() - {GRACE_SECONDS}"""


def find_faults(client: ClickHouseClient) -> list[str]:
    sql = f"SELECT countIf(entries > 0), countIf(entries = 0) FROM ({_mismatched_sql()})"
    ((behind, orphaned),) = client.fetch(sql, LONG_SECONDS)
    ((unbalanced,),) = client.fetch(_COUNT_UNBALANCED, LONG_SECONDS)
    wrong = sum(len(rollup.wrong_blocks()) for rollup in rollups.all_rollups(client))
    periods = "1 day or hour" if wrong == 1 else f"{wrong:,} days or hours"
    faults = {
        f"The stored sums of {periods} {ROLLUP_MISMATCH}.": wrong,
        f"The totals {ROLLUP_MISMATCH}: {behind:,} have records that their rows lack.": behind,
        f"The records of {count_text(orphaned)} are lost.": orphaned,
        UNBALANCED_CALLS.format(count_text(unbalanced)): unbalanced,
    }
    return [text for text, count in faults.items() if count]


def repair(client: ClickHouseClient, price: Pricer) -> None:
    finish_replacements(client, price)
    sql = f"SELECT id FROM ({_mismatched_sql()}) WHERE entries > 0"
    derivation.derive_selected(client, price, sql, "id", LONG_SECONDS)
    client.command("TRUNCATE TABLE rollups")


def replace_rows(
    client: ClickHouseClient, price: Pricer, holder: str, old: Collection[Row], new: Collection[Row]
) -> None:
    """Replace the old rows with the new. `holder` must be unique among concurrent callers."""
    kept: dict[str, list[Call]] = {record.id: [] for record in records_of(old)}
    requests = {record.id for record in records_of([*old, *new])}
    with _pruning_lease(client, holder):
        related = derivation.RelatedEntries(client, kept)
        current = {row.call.id: row for row in related.rows(price)}
        if any(current.get(row.call.id) != row for row in old):
            raise LedgerError("Another process has just changed these calls. Run this again.")
        staying = [row for key, row in current.items() if key not in kept]
        response_ids = {row.call.response_id for row in (*staying, *new)} - {None}
        batch = [_unfinished_entry(requests)]
        for record in records_of(new):
            kept.setdefault(record.id, []).append(record)
            batch += entries.entries_of(record)
        for record in records_of(old):
            batch += related.voided(record.id, kept[record.id])
            if not kept[record.id]:
                batch.append(entries.closing_entry(record, record.response_id in response_ids))
        entries.insert_entries(client, batch)
    finish_replacements(client, price)


def remove_records(
    client: ClickHouseClient, price: Pricer, kept: Mapping[str, Call | None]
) -> None:
    """Void every record of these requests, except for the version of each that is `kept`."""
    related = derivation.RelatedEntries(client, kept)
    # Once a record is void, its links no longer lead to the rows that it was merged with.
    batch = [_unfinished_entry(related.times)]
    batch += related.entries_to_store(filter(None, kept.values()))
    for request, record in kept.items():
        batch += related.voided(request, [record] if record else [])
    entries.insert_entries(client, batch)
    finish_replacements(client, price)


def _unfinished_entry(requests: Collection[str]) -> entries.StoredEntry:
    return entries.StoredEntry("unfinished", os.urandom(8).hex(), 0, 0, json_list(requests))


def finish_replacements(client: ClickHouseClient, price: Pricer) -> None:
    sql = "SELECT key, value FROM entries FINAL WHERE kind = 'unfinished' AND NOT is_void"
    for key, ids in client.fetch(sql):
        derivation.derive_rows(client, price, msgspec.json.decode(ids))
        entries.insert_entries(client, [entries.StoredEntry("unfinished", key, 0, 1, "")])


@contextmanager
def _pruning_lease(client: ClickHouseClient, holder: str) -> Iterator[None]:
    """Stop two machines from pruning the same call. Each adds its lease, then checks for others."""
    columns = "holder", "is_held"
    client.insert("turns", columns, [(holder, 1)])
    try:
        if client.fetch(
            f"SELECT 1 FROM turns FINAL WHERE is_held AND holder != {literal(holder)} "
            f"AND stored_at > now() - {_LEASE_SECONDS}"
        ):
            raise LedgerError(
                "Another machine is pruning this ledger. Run this again when it has ended, or "
                f"{_LEASE_SECONDS // 60} minutes after it was stopped."
            )
        yield
    finally:
        client.insert("turns", columns, [(holder, 0)])
