"""Calls in SQLite: merges records into rows, and keeps their totals."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tokenbook.core.call import SUBSCRIPTION, Call
from tokenbook.core.home import make_private_folder
from tokenbook.core.merge import Pricer, Row, merge
from tokenbook.core.usage import SETTLED
from tokenbook.ledger import rollups, slots, spend_changes
from tokenbook.ledger.database import transaction
from tokenbook.ledger.query import (
    Query,
)
from tokenbook.ledger.reader import Reader
from tokenbook.ledger.rows import (
    COLUMNS,
    IN_LIST,
    MERGED,
    NAMES,
    OWN_RECORD_WITHOUT_ACCOUNT,
    encode,
    from_columns,
    json_list,
    to_columns,
)
from tokenbook.ledger.sql import Statement

_RECORD = msgspec.json.Decoder(Call)


def _some_stay_billed(records: list[Call], rows: list[Row]) -> bool:
    offered = {record.id for record in records if record.billing == SUBSCRIPTION}
    billed = (row for row in rows if row.call.billing != SUBSCRIPTION) if offered else ()
    return any(record.id in offered for row in billed for record in row.records or (row.call,))


class Changes(msgspec.Struct):
    added: int = 0
    updated: int = 0
    # Whether a record of subscription use belongs to a row that is not.
    some_stay_billed: bool = False


class CostChange(msgspec.Struct, frozen=True):
    changed_ms: int
    old_nanos: int | None
    new_nanos: int | None


class Store(Reader):
    def __init__(self, path: Path, price: Pricer) -> None:
        super().__init__(path)
        self._price = price

    def follow_file(self) -> None:
        """If the file has been deleted or replaced, go on in the one that is there now."""
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._opened_as)):
            self.close()
            make_private_folder(self._path.parent)
            self._connect()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with transaction(self.db):
            self._is_writing = True
            try:
                yield
            finally:
                self._is_writing = False

    def add(self, records: Iterable[Call]) -> Changes:
        """Merge records into the rows. Call it inside `writing`."""
        records = list(records)
        if not records:
            return Changes()
        before = self._rows_touched_by(records)
        earlier = [record for row in before.values() for record in row.records or (row.call,)]
        rows = merge(earlier + records, self._price)
        stay_billed = _some_stay_billed(records, rows)
        if not before:
            self._insert(rows)
            return Changes(sum(row.call.usage_status != SETTLED for row in rows), 0, stay_billed)
        after = {row.call.id: row for row in rows}
        self._delete([row for key, row in before.items() if after.get(key) != row])
        self._insert([row for key, row in after.items() if before.get(key) != row])
        counted = {key: row.call for key, row in after.items() if row.call.usage_status != SETTLED}
        changed = sum(
            key not in before or before[key].call != call for key, call in counted.items()
        )
        added = min(max(len(after) - len(before), 0), changed)
        return Changes(added, changed - added, stay_billed)

    def records(self, ids: Iterable[str]) -> dict[str, Call]:
        """The stored records with these ids, and those that share a row with them."""
        rows = self._rows_holding(ids).values()
        return {record.id: record for row in rows for record in row.records or (row.call,)}

    def _rows_holding(self, ids: Iterable[str]) -> dict[str, Row]:
        owners = f"SELECT call_id FROM merged_records WHERE id {IN_LIST}"
        return self._rows(f"id {IN_LIST} OR id IN ({owners})", json_list(ids))

    def _rows_touched_by(self, records: list[Call]) -> dict[str, Row]:
        rows = self._rows_holding({record.id for record in records})
        # A record that is replaced may leave one reply and join another: both are merged again.
        calls = [*records, *(row.call for row in rows.values())]
        replies = json_list({call.response_id for call in calls})
        return rows | self._rows(f"response_id {IN_LIST}", replies)

    def _rows(self, condition: str, value: str) -> dict[str, Row]:
        return self.select(condition, {"value": value})

    def select(self, condition: str, parameters: Mapping[str, str | int]) -> dict[str, Row]:
        rows = {}
        sql = f"SELECT {COLUMNS} FROM call_rows WHERE {condition}"
        for columns in self.db.execute(sql, parameters).fetchall():
            call, lineage = from_columns(columns), columns[-1]
            records: tuple[Call, ...] = ()
            if lineage == OWN_RECORD_WITHOUT_ACCOUNT:
                records = (msgspec.structs.replace(call, account=None),)
            elif lineage == MERGED:
                sql = "SELECT record FROM merged_records WHERE call_id = ? ORDER BY rowid"
                records = tuple(_RECORD.decode(r) for (r,) in self.db.execute(sql, (call.id,)))
            rows[call.id] = Row(call, records)
        return rows

    def _delete(self, rows: list[Row]) -> None:
        if not rows:
            return
        ids = json_list(row.call.id for row in rows)
        rollups.count_rows(self.db, -1, f"id {IN_LIST}", ids)
        rollups.count_charges(self.db, -1, (row.call for row in rows))
        slots.note(self.db, -1, (row.call for row in rows))
        spend_changes.note(self.db, -1, f"id {IN_LIST}", ids)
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
        spend_changes.note(self.db, 1, "rowid > :value", last)

    def in_flight(self, writer: str) -> list[Call]:
        return [row.call for row in self._rows("writer = :value", writer).values()]

    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        """Of the requests with these ids that are stored, whether each is no longer in flight."""
        sql = (
            f"SELECT id, writer IS NULL FROM call_rows WHERE id {IN_LIST} "
            f"UNION ALL SELECT id, 1 FROM merged_records WHERE id {IN_LIST}"
        )
        return dict(self.db.execute(sql, {"value": json_list(ids)}))

    def with_assumed_spend(self, query: Query) -> list[Row]:
        statement = Statement(query.zone)
        condition = f"assumed_nanos IS NOT NULL AND {statement.where(query)}"
        return list(self.select(condition, statement.parameters).values())

    def journal_offset(self, file: str) -> int:
        sql = "SELECT bytes_read FROM journal_offsets WHERE file = ?"
        found = self.db.execute(sql, (file,)).fetchone()
        return int(found[0]) if found else 0

    def set_journal_offset(self, file: str, offset: int | None) -> None:
        if offset is None:
            self.db.execute("DELETE FROM journal_offsets WHERE file = ?", (file,))
        else:
            self.db.execute("REPLACE INTO journal_offsets VALUES (?, ?)", (file, offset))

    def keep_rollups_in(self, zone: str) -> None:
        if rollups.zone_name(self.db) != zone:
            with self.writing():
                rollups.rebuild(self.db, zone)

    def find(self, identifier: str) -> list[Call]:
        """The calls with this id, be it ours, that of a request merged into one, or the reply's."""
        owner = "SELECT call_id FROM merged_records WHERE id = :value"
        rows = self._rows(f"id = :value OR id IN ({owner}) OR response_id = :value", identifier)
        found = (rows or self._rows("request_id = :value", identifier)).values()
        return [row.call for row in found if row.call.usage_status != SETTLED]

    def rows_after(self, query: Query, last: Call | None, limit: int) -> list[Row]:
        """The next rows in order of time, with their records."""
        statement = Statement(query.zone)
        condition = statement.where(query)
        if last:
            condition += (
                f" AND (time_ms, id) > ({statement.bind(last.time_ms)}, {statement.bind(last.id)})"
            )
        condition += f" ORDER BY time_ms, id LIMIT {limit:d}"
        return list(self.select(condition, statement.parameters).values())

    def log_cost_changes(self, changed_ms: int, changes: Iterable[tuple[Call, Call]]) -> None:
        self.db.executemany(
            "INSERT INTO cost_changes VALUES (?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    changed_ms,
                    old.id,
                    old.cost_nanos,
                    new.cost_nanos,
                    old.cost_status,
                    new.cost_status,
                    encode(old.charges).decode(),
                )
                for old, new in changes
            ],
        )

    def cost_changes(self, call_id: str) -> list[CostChange]:
        sql = (
            "SELECT changed_ms, old_cost_nanos, new_cost_nanos FROM cost_changes WHERE call_id = ?"
        )
        return [CostChange(*row) for row in self.db.execute(f"{sql} ORDER BY rowid", (call_id,))]

    def rebuild_rollups(self) -> None:
        with self.writing():
            rollups.rebuild(self.db, rollups.zone_name(self.db))
            rollups.rebuild_charges(self.db)
            slots.rebuild(self.db)
        if self._columns_path.exists():
            self._columns.cache.clear()
            self._columns.forget()
