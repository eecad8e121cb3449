"""A shared ledger: records are inserted first, and rows derived from all that are then there."""

import os
import socket
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Any

from tokenbook.config.home import make_private_folder
from tokenbook.config.service_url import ServiceUrl
from tokenbook.ledger import location
from tokenbook.ledger.bookmarks import delete_bookmarks
from tokenbook.ledger.clickhouse import integrity, replacement
from tokenbook.ledger.clickhouse.bills import lay_bills, stored_pieces
from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.derivation import derive_rows, insert_records, upgrade_rows
from tokenbook.ledger.clickhouse.entries import RelatedEntries, closed_among, stored_tombstones
from tokenbook.ledger.clickhouse.reader import ClickHouseReader
from tokenbook.ledger.clickhouse.sql import among, literal
from tokenbook.ledger.database import overwrite_deleted, transaction
from tokenbook.ledger.location import LOCATION_FILE, LedgerLocation
from tokenbook.ledger.query import Query
from tokenbook.ledger.retention.tombstones import Tombstone
from tokenbook.ledger.rows import COLUMNS, MERGED, RepriceEntry, records_of, row_from
from tokenbook.ledger.store import Store
from tokenbook.ledger.upgrade import decode_records
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row
from tokenbook.model.periods import load_zone
from tokenbook.providers.bills import Bill

_REPAIRED_AT_ONCE = 50_000


class ClickHouseStore(ClickHouseReader, Store):
    is_shared = True
    _ROW_COLUMNS = f"{COLUMNS}, records"

    def __init__(self, home: Path, service: ServiceUrl, price: Pricer) -> None:
        super().__init__(price)
        self._home, self._zone = home, "UTC"
        self._unchecked_server = ClickHouseClient(service)
        self._ledger_id: str | None = None
        self.check_location = self._check_place
        if not location.location_of(home):
            location.require_no_local_ledger(home, service)
        self._connect()

    def _connect(self) -> None:
        self._local = location.open_location_file(self._home)
        self._opened_as = (self._home / LOCATION_FILE).stat()

    def close(self) -> None:
        self._local.close()

    def reopen_if_replaced(self) -> None:
        path = self._home / LOCATION_FILE
        if not (path.exists() and os.path.samestat(path.stat(), self._opened_as)):
            self.close()
            make_private_folder(self._home)
            self._connect()

    @property
    def local(self) -> sqlite3.Connection:
        return self._local

    @property
    def spend_changes(self) -> None:
        return None

    @property
    def zone(self) -> tzinfo:
        return load_zone(self._zone)

    def set_zone(self, zone: str) -> None:
        self._zone = zone

    def _check_place(self) -> None:
        """All that can be checked with no server. The rest is when one is next needed."""
        self._ledger_id = None
        if not location.read_location(self._local):
            location.require_no_local_ledger(self._home, self._unchecked_server.service)

    @property
    def _server(self) -> ClickHouseClient:
        """Known to hold the ledger that this home folder's earlier calls went to."""
        server = self._unchecked_server
        if self._ledger_id is None:
            known = location.read_location(self._local)
            found = server.ledger_id(known is None, partial(upgrade_rows, server, self._price))
            if known and found != known.ledger_id:
                raise location.wrong_ledger_error(self._home, known, server.service)
            if known != (here := LedgerLocation(str(server.service), str(found))):
                with nullcontext() if self._is_writing else transaction(self._local):
                    location.set_location(self._local, here)
            self._ledger_id = found
        return server

    def _merged(self, ids: Iterable[str], replies: Iterable[str | None] = ()) -> dict[str, Row]:
        return {
            row.call.id: row for row in RelatedEntries(self._server, ids, replies).rows(self._price)
        }

    def rows_touched_by(self, records: Sequence[Call]) -> dict[str, Row]:
        return self._merged({r.id for r in records}, {r.response_id for r in records})

    def _keep(self, before: dict[str, Row], after: dict[str, Row]) -> None:
        stored = {record.id: record for record in records_of(before.values())}
        records = records_of(after.values())
        insert_records(self._server, (each for each in records if stored.get(each.id) != each))
        # Even if nothing is new: whoever inserted it may have been stopped before this step.
        ids, replies = {r.id for r in records}, {r.response_id for r in records}
        derive_rows(self._server, self._price, ids, replies)

    def rows_containing(self, ids: Collection[str]) -> dict[str, Row]:
        wanted = set(ids)
        return {
            key: row
            for key, row in self._merged(wanted).items()
            if any(record.id in wanted for record in records_of([row]))
        }

    def _rows_with_response_id(self, reply_id: str) -> dict[str, Row]:
        rows = self._merged((), [reply_id])
        return {key: row for key, row in rows.items() if row.call.response_id == reply_id}

    def _row(self, columns: tuple[Any, ...]) -> Row:
        return row_from(columns, lambda _: decode_records(columns[-1]))

    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        # By the rows, which the totals come from: the records may be ahead of them.
        wanted = set(ids)
        families = RelatedEntries(self._server, wanted)
        ended = dict.fromkeys(wanted.intersection(families.times), False)
        if keys := [f"({ms}, {literal(id_)})" for id_ in ended for ms in families.times[id_]]:
            is_over = f"is_deleted OR writer IS NULL OR lineage = {MERGED}"
            found = self._server.fetch(
                f"SELECT id, min(is_over) FROM (SELECT id, argMax({is_over}, version) AS is_over "
                f"FROM call_rows WHERE (time_ms, id) IN ({', '.join(keys)}) GROUP BY time_ms, id) "
                "GROUP BY id"
            )
            ended |= {request: bool(has_ended) for request, has_ended in found}
        return ended

    def replace_rows(self, old: Iterable[Row], new: Iterable[Row]) -> None:
        # `writing` keeps out the other processes of this home folder.
        holder = f"{socket.gethostname()}:{self._home}"
        replacement.replace_rows(self._server, self._price, holder, list(old), list(new))

    def has_summaries(self, query: Query) -> bool:
        if not self._server.fetch("SELECT 1 FROM entries WHERE kind = 'mark' LIMIT 1"):
            return False
        return query.span_ms == Query().span_ms or super().has_summaries(query)

    def find_tombstones(self, hashes: Collection[int]) -> set[Tombstone]:
        if marks := stored_tombstones(self._server, hashes):  # Their summaries must be rows by now.
            replacement.finish_replacements(self._server, self._price)
        return marks

    def purge(self, text: str | None) -> None:
        server, long = self._server, integrity.LONG_SECONDS
        replacement.finish_replacements(server, self._price)
        server.command(
            "INSERT INTO cost_changes (call_id, changed_ms, is_deleted) "
            "SELECT call_id, changed_ms, 1 FROM cost_changes FINAL WHERE NOT is_deleted "
            f"AND call_id IN ({closed_among('SELECT call_id FROM cost_changes')})",
            long,
        )
        for table in ("entries", "call_rows", "cost_changes"):  # A merge drops what was replaced.
            server.command(
                f"OPTIMIZE TABLE {table} FINAL SETTINGS optimize_skip_merged_partitions = 1", long
            )
        if text:
            with self.writing():
                delete_bookmarks(self._local, text)
            overwrite_deleted(self._local)

    def reprices(self, call_ids: Iterable[str]) -> list[RepriceEntry]:
        if not (call_ids := list(call_ids)):
            return []
        found = self._server.fetch(
            f"SELECT {', '.join(RepriceEntry.__struct_fields__)} FROM cost_changes FINAL "
            f"WHERE call_id {among(call_ids)} AND NOT is_deleted ORDER BY changed_ms, call_id"
        )
        return list(map(RepriceEntry.from_columns, found))

    def add_reprices(self, changes: Iterable[RepriceEntry]) -> None:
        if rows := list(map(RepriceEntry.to_columns, changes)):
            self._server.insert("cost_changes", RepriceEntry.__struct_fields__, rows)

    def read_bills(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> list[Bill]:
        return stored_pieces(self._server, provider, account, start_ms, end_ms)

    def write_bills(self, bills: Sequence[Bill]) -> None:
        lay_bills(self._server, bills)

    def faults(self) -> list[str]:
        return integrity.find_faults(self._server)

    def repair(self) -> None:
        replacement.finish_replacements(self._server, self._price)
        last = ""
        while ids := integrity.requests_behind(self._server, last, _REPAIRED_AT_ONCE):
            derive_rows(self._server, self._price, ids)
            last = ids[-1]
