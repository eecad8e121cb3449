"""The ClickHouse store. It inserts records, and then derives rows from all that are there."""

import secrets
import socket
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from datetime import tzinfo
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from tokenbook.config.service_url import ServiceUrl
from tokenbook.config.settings import load_zone
from tokenbook.ledger import location
from tokenbook.ledger.bills import apply_bills, bill_type
from tokenbook.ledger.clickhouse import entries, maintenance, rollups
from tokenbook.ledger.clickhouse.changes import SharedChangeLog
from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.derivation import (
    RelatedEntries,
    derive_rows,
    is_crowded,
    upgrade_rows,
)
from tokenbook.ledger.clickhouse.frozen_parts import ClickHouseFrozenParts
from tokenbook.ledger.clickhouse.rollup_reader import RollupReader
from tokenbook.ledger.clickhouse.sql import literal
from tokenbook.ledger.database import overwrite_deleted, transaction
from tokenbook.ledger.imports import IMPORT_TABLES, RecordRemoval
from tokenbook.ledger.query import Query
from tokenbook.ledger.records import RelatedRows
from tokenbook.ledger.rows import (
    COLUMN_NAMES,
    COLUMNS,
    MERGED,
    RepriceEntry,
    Tombstone,
    from_columns,
    records_of,
    row_from,
)
from tokenbook.ledger.store import Store
from tokenbook.ledger.upgrade import decode_records
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row
from tokenbook.providers.bills import Bill

_BILL_COLUMNS = ("number", "lot", "provider", "account", "start_ms", "end_ms", "bill", "is_deleted")
_DELETED_BILL = ("", "", 0, 0, "", 1)
_ROLLUP_PAUSE_SECONDS = 60
_BILL, _encode = msgspec.json.Decoder(Bill), msgspec.json.encode


class ClickHouseStore(ClickHouseFrozenParts, Store):
    """The ledger on a ClickHouse server, with this machine's bookmarks in a local file."""

    is_shared = True
    _ROW_COLUMNS = f"{COLUMNS}, records"

    def __init__(self, home: Path, service: ServiceUrl, price: Pricer) -> None:
        self.price, self._home, self._zone = price, home, "UTC"
        self._unchecked_client = ClickHouseClient(service)
        self._ledger_id: str | None = None
        self._next_rollup_step = monotonic() + _ROLLUP_PAUSE_SECONDS
        self._changes: SharedChangeLog | None = None
        if not location.location_of(home):
            location.require_no_local_ledger(home, service)
        super().__init__(home / location.LOCATION_FILE, location.LOCATION_MIGRATIONS)
        self.check_location = self._check_location

    @property
    def changes(self) -> SharedChangeLog:
        self._changes = self._changes or SharedChangeLog(self._home, lambda: self._client)
        return self._changes

    def close(self) -> None:
        if self._changes:
            self._changes.db.close()
            self._changes = None
        super().close()

    @property
    def zone(self) -> tzinfo:
        return load_zone(self._zone)

    def set_zone(self, zone: str) -> None:
        self._zone = zone

    def keep_budget_totals(self, groupings: Collection[tuple[str, ...]]) -> None:
        """A budget's own sums build what they need. This serves users who may only read."""
        if (began := monotonic()) >= self._next_rollup_step:
            self._next_rollup_step = began + _ROLLUP_PAUSE_SECONDS
            if RollupReader(self._client).build_some(self.zone):
                self._next_rollup_step = monotonic() + 5 * (monotonic() - began)

    def _check_location(self) -> None:
        """Check what needs no server. The ledger's id is checked when the server is next used."""
        self._ledger_id = None
        if not location.read_location(self.db):
            location.require_no_local_ledger(self._home, self._unchecked_client.service)

    @property
    def _client(self) -> ClickHouseClient:
        """The client, once the server is known to hold this home folder's ledger."""
        client = self._unchecked_client
        if self._ledger_id is None:
            known = location.read_location(self.db)
            upgrade = partial(upgrade_rows, client, self.price)
            ledger_id = client.ledger_id(known is None, upgrade)
            if known and ledger_id != known.ledger_id:
                raise location.wrong_ledger_error(self._home, known, client.service)
            if known != (here := location.LedgerLocation(str(client.service), str(ledger_id))):
                with nullcontext() if self._is_writing else transaction(self.db):
                    location.set_location(self.db, here)
            self._ledger_id = ledger_id
        return client

    def _merged(self, related: RelatedEntries) -> dict[str, Row]:
        return {row.call.id: row for row in related.rows(self.price)}

    def related_rows(self, records: Sequence[Call]) -> RelatedRows:
        related = RelatedEntries(self._client, (), records)
        return RelatedRows(self._merged(related), related.crowded)

    def _write_rows(self, before: RelatedRows, after: dict[str, Row]) -> None:
        stored = {record.id: record for record in records_of(before.rows.values())}
        records = records_of(after.values())
        new = [record for record in records if stored.get(record.id) != record]
        entries.insert_records(self._client, new)
        # Derive rows even if no record is new, as their writer may have died before this step.
        ids, response_ids = {r.id for r in records}, {r.response_id for r in records}
        derive_rows(self._client, self.price, ids, response_ids, new)

    def rows_containing(self, ids: Collection[str]) -> dict[str, Row]:
        wanted = set(ids)
        rows = self._merged(RelatedEntries(self._client, wanted))
        return {key: row for key, row in rows.items() if entries.has_any_record(row, wanted)}

    def _rows_with_response_id(self, response_id: str) -> dict[str, Row]:
        related = RelatedEntries(self._client, (), (), [response_id])
        if is_crowded(self._client, response_id):
            return self._select(self.sql_builder(), f"response_id = {literal(response_id)}")
        rows = self._merged(related)
        return {key: row for key, row in rows.items() if row.call.response_id == response_id}

    def _row(self, columns: tuple[Any, ...]) -> Row:
        call, lineage = from_columns(columns), columns[len(COLUMN_NAMES) - 1]
        return row_from(call, lineage, lambda _: decode_records(columns[-1]))

    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        # Go by the rows, which the totals come from, because the records may be ahead of them.
        wanted = set(ids)
        related = RelatedEntries(self._client, wanted)
        ended = dict.fromkeys(wanted.intersection(related.times), False)
        if keys := [f"({ms}, {literal(id_)})" for id_ in ended for ms in related.times[id_]]:
            is_over = f"is_deleted OR writer IS NULL OR lineage = {MERGED}"
            rows = self._client.fetch(
                f"SELECT id, min(is_over) FROM (SELECT id, argMax({is_over}, version) AS is_over "
                f"FROM call_rows WHERE (time_ms, id) IN ({', '.join(keys)}) GROUP BY time_ms, id) "
                "GROUP BY id"
            )
            ended |= {request: bool(has_ended) for request, has_ended in rows}
        return ended

    def replace_rows(self, old: Iterable[Row], new: Iterable[Row]) -> None:
        # `writing` keeps out the other processes of this home folder.
        holder = f"{socket.gethostname()}:{self._home}"
        maintenance.replace_rows(self._client, self.price, holder, list(old), list(new))

    def remove_records(self, removal: RecordRemoval) -> None:
        maintenance.remove_records(self._client, self.price, removal.records)
        self.add_reprices(self.reprices(removal.deleted_ids), are_deleted=True)

    def _put(self, table: str, rows: Sequence[Sequence[str]]) -> None:
        self._client.insert(table, (*IMPORT_TABLES[table], "is_deleted"), [(*r, 0) for r in rows])

    def _drop(self, table: str, keys: Sequence[Sequence[str]]) -> None:
        rows = [(*key, "", 1) for key in keys]
        self._client.insert(table, (*IMPORT_TABLES[table], "is_deleted"), rows)

    def has_summaries(self, query: Query) -> bool:
        if not self._client.fetch("SELECT 1 FROM entries WHERE kind = 'mark' LIMIT 1"):
            return False
        return query.span_ms == Query().span_ms or super().has_summaries(query)

    def find_tombstones(self, hashes: Collection[int]) -> set[Tombstone]:
        stored = entries.read_entries(self._client, {"mark": [f"{each:x}" for each in hashes]})
        if tombstones := {(int(entry.key, 16), entry.digest) for entry in stored}:
            # Make sure that their summaries have been written as rows.
            maintenance.finish_replacements(self._client, self.price)
        return tombstones

    def purge(self, is_unwanted: Callable[[str], bool] | None) -> None:
        client, long = self._client, maintenance.LONG_SECONDS
        maintenance.finish_replacements(client, self.price)
        sql = (
            "INSERT INTO cost_changes (call_id, changed_ms, is_deleted) "
            "SELECT call_id, changed_ms, 1 FROM cost_changes FINAL WHERE NOT is_deleted AND "
            f"call_id IN ({entries.SELECT_CLOSED} AND key IN (SELECT call_id FROM cost_changes))"
        )
        client.command(sql, long)
        self.purge_imports(is_unwanted)
        # A merge drops what was replaced.
        for table in ("entries", "call_rows", "cost_changes", "frozen_parts", *IMPORT_TABLES):
            sql = f"OPTIMIZE TABLE {table} FINAL SETTINGS optimize_skip_merged_partitions = 1"
            client.command(sql, long)
        rollups.delete_outdated(client, long)
        if is_unwanted:
            with self.writing():
                self.delete_bookmarks(is_unwanted)
            overwrite_deleted(self.db)

    def add_reprices(self, changes: Iterable[RepriceEntry], are_deleted: bool = False) -> None:
        if rows := [(*change.to_columns(), int(are_deleted)) for change in changes]:
            columns = *RepriceEntry.__struct_fields__, "is_deleted"
            self._client.insert("cost_changes", columns, rows)

    def read_bills(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> list[Bill]:
        bills = apply_bills([], self._submitted_bills(provider, account, start_ms, end_ms).values())
        parts = (bill for bill in bills if bill.end_ms > start_ms and bill.start_ms < end_ms)
        return sorted(parts, key=lambda b: (b.provider, b.account, bill_type(b), b.start_ms))

    def _submitted_bills(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> dict[tuple[int, int], Bill]:
        """Return, as submitted, the bills that overlap the period and any that may replace them."""
        source = "bills FINAL WHERE NOT is_deleted"
        for name, value in (("provider", provider), ("account", account)):
            source += "" if value is None else f" AND {name} = {literal(value)}"
        overlapping = f"{source} AND end_ms > {start_ms:d} AND start_ms < {end_ms:d}"
        rows = self._client.fetch(
            f"WITH (SELECT (min(start_ms), max(end_ms)) FROM {overlapping}) AS reach "
            f"SELECT number, lot, bill FROM {source} AND end_ms > least(reach.1, {start_ms:d}) "
            f"AND start_ms < greatest(reach.2, {end_ms:d}) ORDER BY number, lot"
        )
        return {(number, lot): _BILL.decode(bill) for number, lot, bill in rows}

    def write_bills(self, bills: Sequence[Bill]) -> None:
        if not bills:
            return
        span = min(bill.start_ms for bill in bills), max(bill.end_ms for bill in bills)
        submitted = self._submitted_bills(None, None, *span)
        ((last,),) = self._client.fetch("SELECT max(number) FROM bills")
        lot = secrets.randbits(64)
        rows = [_bill_row(number, lot, bill) for number, bill in enumerate(bills, last + 1)]
        # Delete the bills that have been replaced in full.
        remaining = _remaining_parts(submitted, bills)
        rows += [(*key, *_DELETED_BILL) for key, parts in remaining.items() if not parts]
        self._client.insert("bills", _BILL_COLUMNS, rows)

    def delete_bill(self, bill: Bill) -> None:
        submitted = self._submitted_bills(bill.provider, bill.account, bill.start_ms, bill.end_ms)
        remaining = _remaining_parts(submitted, [])
        if not any(bill in parts for parts in remaining.values()):
            return
        # The bills under it are cut down to what is left of them, so that none shows again. They
        # keep their numbers, and so stay under any bill that is being added now.
        rows = []
        for (number, lot), old in submitted.items():
            if old.overlaps(bill) and bill_type(old) == bill_type(bill):
                kept = (part for part in remaining[number, lot] if part != bill)
                rows += [_bill_row(number, secrets.randbits(64), part) for part in kept]
                rows.append((number, lot, *_DELETED_BILL))
        self._client.insert("bills", _BILL_COLUMNS, rows)

    def faults(self) -> list[str]:
        return maintenance.find_faults(self._client)

    def repair(self) -> None:
        maintenance.repair(self._client, self.price)


def _bill_row(number: int, lot: int, bill: Bill) -> tuple[object, ...]:
    span = bill.start_ms, bill.end_ms
    return number, lot, bill.provider, bill.account, *span, _encode(bill).decode(), 0


def _remaining_parts(
    submitted: dict[tuple[int, int], Bill], new: Sequence[Bill]
) -> dict[tuple[int, int], list[Bill]]:
    """Return what the later bills, and then the new ones, leave of each submitted bill."""
    in_order, remaining = [*submitted.values(), *new], {}
    for index, (key, old) in enumerate(submitted.items(), 1):
        parts = [old]
        for later in in_order[index:]:
            *parts, _ = apply_bills(parts, [later])
        remaining[key] = parts
    return remaining
