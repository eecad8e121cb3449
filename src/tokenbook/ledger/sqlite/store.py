"""Rows in SQLite, written in one transaction with their totals."""

import os
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from datetime import tzinfo
from pathlib import Path
from typing import Any

import msgspec

from tokenbook.core.bills import Bill
from tokenbook.core.call import Call
from tokenbook.core.home import make_private_folder
from tokenbook.core.merge import Pricer, Row
from tokenbook.core.periods import zone_named
from tokenbook.ledger.rows import NAMES, Reprice, encode, json_list, row_from, to_columns
from tokenbook.ledger.sqlite import rollups, slots
from tokenbook.ledger.sqlite.bills import lay_bill, stored_pieces
from tokenbook.ledger.sqlite.reader import SqliteReader
from tokenbook.ledger.sqlite.spend_changes import SpendLog
from tokenbook.ledger.sqlite.statement import IN_LIST
from tokenbook.ledger.store import Store

_RECORD = msgspec.json.Decoder(Call)
_REPRICE = ", ".join(Reprice.__struct_fields__)
_REPRICE_PLACES = ", ".join(f"?{n}" for n in range(1, len(Reprice.__struct_fields__) + 1))


class SqliteStore(SqliteReader, Store):
    is_shared = False

    def __init__(self, path: Path, price: Pricer) -> None:
        Store.__init__(self, price)
        SqliteReader.__init__(self, path)

    @property
    def local(self) -> sqlite3.Connection:
        return self.db

    @property
    def spend_changes(self) -> SpendLog:
        return SpendLog(self.db)

    @property
    def zone(self) -> tzinfo:
        return zone_named(rollups.zone_name(self.db))

    def follow_file(self) -> None:
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._opened_as)):
            self.close()
            make_private_folder(self._path.parent)
            self._connect()

    def _keep(self, before: dict[str, Row], after: dict[str, Row]) -> None:
        self._delete([row for key, row in before.items() if after.get(key) != row])
        self._insert([row for key, row in after.items() if before.get(key) != row])

    def _rows_holding(self, ids: Collection[str]) -> dict[str, Row]:
        owners = f"SELECT call_id FROM merged_records WHERE id {IN_LIST}"
        return self._rows(f"id {IN_LIST} OR id IN ({owners})", json_list(ids))

    def _rows_of_reply(self, reply_id: str) -> dict[str, Row]:
        return self._rows("response_id = :value", reply_id)

    def rows_touched_by(self, records: Sequence[Call]) -> dict[str, Row]:
        rows = self._rows_holding({record.id for record in records})
        # A record that is replaced may leave one reply and join another: both are merged again.
        calls = [*records, *(row.call for row in rows.values())]
        replies = json_list({call.response_id for call in calls})
        return rows | self._rows(f"response_id {IN_LIST}", replies)

    def _rows(self, condition: str, value: str) -> dict[str, Row]:
        statement = self.statement()
        statement.parameters["value"] = value
        return self.select(f"call_rows WHERE {condition}", statement)

    def _row(self, columns: tuple[Any, ...]) -> Row:
        return row_from(columns, self._merged_records)

    def _merged_records(self, call_id: str) -> tuple[Call, ...]:
        sql = "SELECT record FROM merged_records WHERE call_id = ? ORDER BY rowid"
        return tuple(_RECORD.decode(record) for (record,) in self.db.execute(sql, (call_id,)))

    def _delete(self, rows: list[Row]) -> None:
        if not rows:
            return
        ids = json_list(row.call.id for row in rows)
        rollups.count_rows(self.db, -1, f"id {IN_LIST}", ids)
        rollups.count_charges(self.db, -1, (row.call for row in rows))
        slots.note(self.db, -1, (row.call for row in rows))
        self.spend_changes.note(-1, f"id {IN_LIST}", ids)
        self.db.execute(f"DELETE FROM call_rows WHERE id {IN_LIST}", {"value": ids})
        self.db.execute(f"DELETE FROM merged_records WHERE call_id {IN_LIST}", {"value": ids})

    def _insert(self, rows: list[Row]) -> None:
        if not rows:
            return
        (last,) = self.db.execute("SELECT ifnull(max(rowid), 0) FROM call_rows").fetchone()
        # Binding a null is slow in Python, so the columns that hold nothing else are left out.
        columns = zip(NAMES, zip(*map(to_columns, rows), strict=True), strict=True)
        filled = {name: values for name, values in columns if values.count(None) < len(rows)}
        self.db.executemany(
            f"INSERT INTO call_rows ({', '.join(filled)}) VALUES ({', '.join('?' * len(filled))})",
            zip(*filled.values(), strict=True),
        )
        self.db.executemany(
            "INSERT INTO merged_records VALUES (?, ?, ?)",
            [
                (record.id, row.call.id, encode(record))
                for row in rows
                if len(row.records) > 1
                for record in row.records
            ],
        )
        rollups.count_rows(self.db, 1, "rowid > :value", last)
        rollups.count_charges(self.db, 1, (row.call for row in rows))
        slots.note(self.db, 1, (row.call for row in rows))
        self.spend_changes.note(1, "rowid > :value", last)

    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        sql = (
            f"SELECT id, writer IS NULL FROM call_rows WHERE id {IN_LIST} "
            f"UNION ALL SELECT id, 1 FROM merged_records WHERE id {IN_LIST}"
        )
        return dict(self.db.execute(sql, {"value": json_list(ids)}))

    def keep_rollups_in(self, zone: str) -> None:
        if rollups.zone_name(self.db) != zone:
            with self.writing():
                rollups.rebuild(self.db, zone)

    def reprices(self, call_ids: Iterable[str]) -> list[Reprice]:
        sql = f"SELECT {_REPRICE} FROM cost_changes WHERE call_id {IN_LIST}"
        found = self.db.execute(
            f"{sql} ORDER BY changed_ms, call_id", {"value": json_list(call_ids)}
        )
        return list(map(Reprice.from_columns, found))

    def add_reprices(self, changes: Iterable[Reprice]) -> None:
        self.db.executemany(
            f"INSERT INTO cost_changes ({_REPRICE}) SELECT {_REPRICE_PLACES} WHERE NOT EXISTS"
            " (SELECT 1 FROM cost_changes WHERE changed_ms = ?1 AND call_id = ?2)",
            map(Reprice.to_columns, changes),
        )

    def bill_pieces(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> list[Bill]:
        return list(stored_pieces(self.db, provider, account, start_ms, end_ms).values())

    def lay_bills(self, bills: Sequence[Bill]) -> None:
        for bill in bills:
            lay_bill(self.db, bill)

    def repair(self) -> None:
        with self.writing():
            rollups.rebuild(self.db, rollups.zone_name(self.db))
            rollups.rebuild_charges(self.db)
            slots.rebuild(self.db)
        if self._columns_path.exists():
            self._columns.cache.clear()
            self._columns.forget()
