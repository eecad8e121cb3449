"""Rows in SQLite, written in one transaction with their totals."""

import os
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from datetime import tzinfo
from math import nan
from pathlib import Path
from typing import Any

from tokenbook.config.home import make_private_folder
from tokenbook.ledger.bookmarks import delete_bookmarks
from tokenbook.ledger.database import overwrite_deleted
from tokenbook.ledger.retention.tombstones import Tombstone, read_tombstones
from tokenbook.ledger.rows import (
    COLUMN_NAMES,
    RepriceEntry,
    encode,
    json_list,
    row_from,
    to_columns,
)
from tokenbook.ledger.sqlite import rollups, slots
from tokenbook.ledger.sqlite.bills import lay_bill, stored_pieces
from tokenbook.ledger.sqlite.charge_rollup import count_charges, rebuild_charges
from tokenbook.ledger.sqlite.reader import SqliteReader
from tokenbook.ledger.sqlite.spend_changes import SpendLog
from tokenbook.ledger.sqlite.sql import IN_LIST
from tokenbook.ledger.store import Store
from tokenbook.ledger.upgrade import decode_record
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row
from tokenbook.model.periods import load_zone
from tokenbook.providers.bills import Bill

_REPRICE = ", ".join(RepriceEntry.__struct_fields__)
_REPRICE_PLACES = ", ".join(f"?{n}" for n in range(1, len(RepriceEntry.__struct_fields__) + 1))


def _filled_columns(rows: list[Row]) -> dict[str, Sequence[Any]]:
    """Python is slow to bind None. So NaN, which SQLite stores as null, stands in for it."""
    filled: dict[str, Sequence[Any]] = {}
    for name, values in zip(COLUMN_NAMES, zip(*map(to_columns, rows), strict=True), strict=True):
        if not (nulls := values.count(None)):
            filled[name] = values
        elif nulls < len(rows):
            filled[name] = [nan if value is None else value for value in values]
    return filled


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
        return load_zone(rollups.zone_name(self.db))

    def reopen_if_replaced(self) -> None:
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._opened_as)):
            self.close()
            make_private_folder(self._path.parent)
            self._connect()

    def _keep(self, before: dict[str, Row], after: dict[str, Row]) -> None:
        self._delete([row for key, row in before.items() if after.get(key) != row])
        self._insert([row for key, row in after.items() if before.get(key) != row])

    def rows_containing(self, ids: Collection[str]) -> dict[str, Row]:
        owners = f"SELECT call_id FROM merged_records WHERE id {IN_LIST}"
        return self._rows(f"id {IN_LIST} OR id IN ({owners})", json_list(ids))

    def _rows_with_response_id(self, reply_id: str) -> dict[str, Row]:
        return self._rows("response_id = :value", reply_id)

    def rows_touched_by(self, records: Sequence[Call]) -> dict[str, Row]:
        rows = self.rows_containing({record.id for record in records})
        # A record that is replaced may leave one reply and join another: both are merged again.
        calls = [*records, *(row.call for row in rows.values())]
        replies = json_list({call.response_id for call in calls})
        return rows | self._rows(f"response_id {IN_LIST}", replies)

    def _rows(self, condition: str, value: str) -> dict[str, Row]:
        statement = self.sql_builder()
        statement.parameters["value"] = value
        return self.select(f"call_rows WHERE {condition}", statement)

    def _row(self, columns: tuple[Any, ...]) -> Row:
        return row_from(columns, self._merged_records)

    def _merged_records(self, call_id: str) -> tuple[Call, ...]:
        sql = "SELECT record FROM merged_records WHERE call_id = ? ORDER BY rowid"
        return tuple(decode_record(record) for (record,) in self.db.execute(sql, (call_id,)))

    def _delete(self, rows: list[Row]) -> None:
        if not rows:
            return
        ids = {"value": json_list([row.call.id for row in rows])}
        self._count(-1, [row.call for row in rows], f"id {IN_LIST}", ids["value"])
        self.db.execute(f"DELETE FROM call_rows WHERE id {IN_LIST}", ids)
        if any(len(row.records) > 1 for row in rows):
            self.db.execute(f"DELETE FROM merged_records WHERE call_id {IN_LIST}", ids)

    def _insert(self, rows: list[Row]) -> None:
        if not rows:
            return
        (last,) = self.db.execute("SELECT ifnull(max(rowid), 0) FROM call_rows").fetchone()
        filled = _filled_columns(rows)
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
        calls = [row.call for row in rows]
        if "marks" in filled:
            marks = sorted(mark for call in calls for mark in read_tombstones(call))
            self.db.executemany("INSERT OR IGNORE INTO pruned_marks VALUES (?, ?)", marks)
        self._count(1, calls, "rowid > :value", last)

    def _count(self, sign: int, calls: list[Call], condition: str, value: str | int) -> None:
        """`condition` holds of :value for the rows of these calls, and no others."""
        rollups.count_calls(self.db, sign, calls, condition, value)
        count_charges(self.db, sign, calls)
        slots.note(self.db, sign, calls)
        self.spend_changes.note(sign, condition, value)

    def find_tombstones(self, hashes: Collection[int]) -> set[Tombstone]:
        sql = f"SELECT mark, detail FROM pruned_marks WHERE mark {IN_LIST}"
        return set(self.db.execute(sql, {"value": encode(list(hashes)).decode()}))

    def purge(self, text: str | None) -> None:
        with self.writing():
            self.db.execute(
                "DELETE FROM cost_changes WHERE call_id NOT IN (SELECT id FROM call_rows) "
                "AND call_id NOT IN (SELECT id FROM merged_records)"
            )
            rollups.drop_empty_lines(self.db)
            self.spend_changes.stop()
            if text:
                delete_bookmarks(self.db, text)
        overwrite_deleted(self.db)
        # Only now is there no reader left that could fill the cache from the old rows.
        if self._columns_path.exists():
            self._columns.cache.clear()
            self._columns.forget()

    def detach(self) -> None:
        """For a copy: forget the journals and the holds of the home folder that it came from."""
        with self.writing():
            self.db.execute("DELETE FROM journal_offsets")
            self.spend_changes.stop()

    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        sql = (
            f"SELECT id, writer IS NULL FROM call_rows WHERE id {IN_LIST} "
            f"UNION ALL SELECT id, 1 FROM merged_records WHERE id {IN_LIST}"
        )
        return dict(self.db.execute(sql, {"value": json_list(ids)}))

    def set_zone(self, zone: str) -> None:
        if rollups.zone_name(self.db) != zone:
            with self.writing():
                rollups.rebuild(self.db, zone)

    def reprices(self, call_ids: Iterable[str]) -> list[RepriceEntry]:
        sql = f"SELECT {_REPRICE} FROM cost_changes WHERE call_id {IN_LIST}"
        found = self.db.execute(
            f"{sql} ORDER BY changed_ms, call_id", {"value": json_list(call_ids)}
        )
        return list(map(RepriceEntry.from_columns, found))

    def add_reprices(self, changes: Iterable[RepriceEntry]) -> None:
        self.db.executemany(
            f"INSERT INTO cost_changes ({_REPRICE}) SELECT {_REPRICE_PLACES} WHERE NOT EXISTS"
            " (SELECT 1 FROM cost_changes WHERE changed_ms = ?1 AND call_id = ?2)",
            map(RepriceEntry.to_columns, changes),
        )

    def read_bills(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> list[Bill]:
        return list(stored_pieces(self.db, provider, account, start_ms, end_ms).values())

    def write_bills(self, bills: Sequence[Bill]) -> None:
        for bill in bills:
            lay_bill(self.db, bill)

    def repair(self) -> None:
        with self.writing():
            rollups.rebuild(self.db, rollups.zone_name(self.db))
            rebuild_charges(self.db)
            slots.rebuild(self.db)
        if self._columns_path.exists():
            self._columns.cache.clear()
            self._columns.forget()
