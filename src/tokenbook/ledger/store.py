"""Calls in SQLite: merges records into rows, and answers queries."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tokenbook.core.call import SUBSCRIPTION, Call, Charge
from tokenbook.core.dimensions import FIELDS
from tokenbook.core.home import make_private_folder
from tokenbook.core.merge import Pricer, Row, merge
from tokenbook.core.usage import SETTLED
from tokenbook.ledger import rollups, slots, spend_changes
from tokenbook.ledger.database import connect, transaction
from tokenbook.ledger.integrity import ROLLUP_FAULT, find_faults
from tokenbook.ledger.query import (
    TOTALS,
    ChargeSum,
    Group,
    Query,
    Session,
    SessionOrder,
    Timings,
    Totals,
)
from tokenbook.ledger.sql import Statement, add_functions, snapshot, sums_statement

if TYPE_CHECKING:
    from tokenbook.ledger.columns import Columns

COLUMNS_SUFFIX = "-columns"
# Up to this many calls, a scan is done before the column cache could be opened.
FEW_CALLS = 5000

# How a row's records are found again; the migration describes the `lineage` column.
_OWN_RECORD, _OWN_RECORD_WITHOUT_ACCOUNT, _MERGED = range(3)

_FIELDS = Call.__struct_fields__
_TAGS, _CHARGES, _CREATES, _RETOLD = map(_FIELDS.index, ("tags", "charges", "creates", "retold"))
_NAMES = (*_FIELDS, "assumed_nanos", "lineage")
_COLUMNS = ", ".join(_NAMES)
_IN_LIST = "IN (SELECT value FROM json_each(:value))"

_encode = msgspec.json.Encoder().encode
_RECORD = msgspec.json.Decoder(Call)
_CHARGE_LINES = msgspec.json.Decoder(tuple[Charge, ...])


def _json_list(values: Iterable[str | None]) -> str:
    return _encode(list(filter(None, values))).decode()


def _to_columns(row: Row) -> list[Any]:
    call = row.call
    columns = list(msgspec.structs.astuple(call))
    columns[_TAGS] = _encode(call.tags).decode() if call.tags else "{}"
    columns[_CHARGES] = _encode(call.charges).decode()
    columns[_CREATES], columns[_RETOLD] = int(call.creates), int(call.retold)
    lineage = _OWN_RECORD if not row.records else _OWN_RECORD_WITHOUT_ACCOUNT
    columns.append(call.assumed_nanos or None)
    columns.append(_MERGED if len(row.records) > 1 else lineage)
    return columns


def _from_columns(columns: tuple[Any, ...]) -> Call:
    fields = dict(zip(_FIELDS, columns, strict=False))
    fields["tags"] = msgspec.json.decode(columns[_TAGS])
    fields["charges"] = _CHARGE_LINES.decode(columns[_CHARGES])
    fields["creates"], fields["retold"] = bool(columns[_CREATES]), bool(columns[_RETOLD])
    return Call(**fields)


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


class Store:
    def __init__(self, path: Path, price: Pricer) -> None:
        self._path, self._price = path, price
        self._connect()

    def _connect(self) -> None:
        # For the other modules of this package. It is replaced when the file is.
        self.db = connect(self._path)
        self._opened_as = self._path.stat()
        self._opened_columns: Columns | None = None
        add_functions(self.db)

    @property
    def _columns_path(self) -> Path:
        return self._path.with_name(self._path.name + COLUMNS_SUFFIX)

    @property
    def _columns(self) -> "Columns":
        if self._opened_columns is None:
            from tokenbook.ledger.columns import Columns  # NumPy is slow to import.

            self._opened_columns = Columns(self._columns_path, self.db)
        return self._opened_columns

    def follow_file(self) -> None:
        """If the file has been deleted or replaced, go on in the one that is there now."""
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._opened_as)):
            self.close()
            make_private_folder(self._path.parent)
            self._connect()

    def close(self) -> None:
        if self._opened_columns:
            self._opened_columns.cache.close()
        self.db.close()

    def reading(self) -> AbstractContextManager[None]:
        """Every answer inside is about the same moment."""
        return snapshot(self.db)

    def writing(self) -> AbstractContextManager[None]:
        return transaction(self.db)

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
        owners = f"SELECT call_id FROM merged_records WHERE id {_IN_LIST}"
        return self._rows(f"id {_IN_LIST} OR id IN ({owners})", _json_list(ids))

    def _rows_touched_by(self, records: list[Call]) -> dict[str, Row]:
        rows = self._rows_holding({record.id for record in records})
        # A record that is replaced may leave one reply and join another: both are merged again.
        calls = [*records, *(row.call for row in rows.values())]
        replies = _json_list({call.response_id for call in calls})
        return rows | self._rows(f"response_id {_IN_LIST}", replies)

    def _rows(self, condition: str, value: str) -> dict[str, Row]:
        return self.select(condition, {"value": value})

    def select(self, condition: str, parameters: Mapping[str, str | int]) -> dict[str, Row]:
        rows = {}
        sql = f"SELECT {_COLUMNS} FROM call_rows WHERE {condition}"
        for columns in self.db.execute(sql, parameters).fetchall():
            call, lineage = _from_columns(columns), columns[-1]
            records: tuple[Call, ...] = ()
            if lineage == _OWN_RECORD_WITHOUT_ACCOUNT:
                records = (msgspec.structs.replace(call, account=None),)
            elif lineage == _MERGED:
                sql = "SELECT record FROM merged_records WHERE call_id = ? ORDER BY rowid"
                records = tuple(_RECORD.decode(r) for (r,) in self.db.execute(sql, (call.id,)))
            rows[call.id] = Row(call, records)
        return rows

    def _delete(self, rows: list[Row]) -> None:
        if not rows:
            return
        ids = _json_list(row.call.id for row in rows)
        rollups.count_rows(self.db, -1, f"id {_IN_LIST}", ids)
        rollups.count_charges(self.db, -1, (row.call for row in rows))
        slots.note(self.db, -1, (row.call for row in rows))
        spend_changes.note(self.db, -1, f"id {_IN_LIST}", ids)
        self.db.execute(f"DELETE FROM call_rows WHERE id {_IN_LIST}", {"value": ids})
        self.db.execute(f"DELETE FROM merged_records WHERE call_id {_IN_LIST}", {"value": ids})

    def _insert(self, rows: list[Row]) -> None:
        if not rows:
            return
        (last,) = self.db.execute("SELECT ifnull(max(rowid), 0) FROM call_rows").fetchone()
        # Binding a null is slow in Python, so the columns that hold nothing else are left out.
        columns = zip(_NAMES, zip(*map(_to_columns, rows), strict=True), strict=True)
        filled = {name: values for name, values in columns if values.count(None) < len(rows)}
        self.db.executemany(
            f"INSERT INTO call_rows ({', '.join(filled)}) VALUES ({', '.join('?' * len(filled))})",
            zip(*filled.values(), strict=True),
        )
        self.db.executemany(
            "INSERT INTO merged_records VALUES (?, ?, ?)",
            [
                (record.id, row.call.id, _encode(record))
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
            f"SELECT id, writer IS NULL FROM call_rows WHERE id {_IN_LIST} "
            f"UNION ALL SELECT id, 1 FROM merged_records WHERE id {_IN_LIST}"
        )
        return dict(self.db.execute(sql, {"value": _json_list(ids)}))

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

    def totals(self, query: Query, scan: bool = False) -> dict[Group, Totals]:
        found = self._sums_in(None, query, TOTALS) if scan else self.sums(query, TOTALS)
        return {group: Totals(*sums) for group, sums in found.items()}

    def sums(self, query: Query, measures: Sequence[str]) -> dict[Group, tuple[int, ...]]:
        """Only the named fields of Totals, which is quicker than all of them."""
        rollup = rollups.rollup_for(self.db, query)
        if rollup == rollups.SMALLEST or self._is_small(query):
            return self._sums_in(rollup, query, measures)
        # The users' rollup is slower than the columns, but quicker than building them.
        if rollup and self._columns.calls_to_build(query, measures) > FEW_CALLS * 5:
            return self._sums_in(rollup, query, measures)
        return self._columns.sums(query, measures)

    def _sums_in(
        self, rollup: str | None, query: Query, measures: Sequence[str]
    ) -> dict[Group, tuple[int, ...]]:
        width = len(query.by)
        found = self.db.execute(*sums_statement(query, measures, rollup))
        # A rollup keeps a line of zeros where its last call was taken out.
        return {row[:width]: row[width + 1 :] for row in found if row[width]}

    def _is_small(self, query: Query) -> bool:
        return sum(block.calls for block in slots.blocks(self.db, query)) <= FEW_CALLS

    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        """The groups with the most of one field of Totals, greatest first."""
        return self._columns.top(query, limit, order)

    def percentiles(
        self, query: Query, ranks: Sequence[int] = (50, 95, 99)
    ) -> dict[Group, Timings]:
        """Exact, by nearest rank: the least time that so many percent of timed calls kept to."""
        return self._columns.percentiles(query, ranks)

    def sessions(self, query: Query, limit: int, order: SessionOrder = "recent") -> list[Session]:
        """The latest or dearest. Only the calls that the query keeps are counted in them."""
        return self._columns.sessions(query, limit, order)

    def charge_sums(self, query: Query, thresholds: Sequence[int] = ()) -> list[ChargeSum]:
        """The lines of each group of calls, with prompts apart by the thresholds they exceed."""
        return self._columns.charge_sums(query, thresholds)

    def time_span(self, query: Query) -> tuple[int, int] | None:
        """The times of the first and the last call."""
        if query.where and not self._is_small(query):
            times = self._columns.times(query)
            return (int(times[0]), int(times[-1])) if len(times) else None
        statement = Statement(query.zone)
        sql = f"SELECT time_ms FROM call_rows WHERE {statement.where(query)} ORDER BY time_ms"
        ends = f"SELECT ({sql} LIMIT 1), ({sql} DESC LIMIT 1)"
        first, last = self.db.execute(ends, statement.parameters).fetchone()
        return None if first is None else (first, last)

    def page(self, query: Query, limit: int, before: tuple[int, str] | None = None) -> list[Call]:
        """Newest first. `before` is the time and id of the last call of the page before."""
        statement = Statement(query.zone)
        condition = statement.where(query)
        if before:
            condition += (
                f" AND (time_ms, id) < ({statement.bind(before[0])}, {statement.bind(before[1])})"
            )
        with self.reading():
            if query.where and not self._is_small(query):
                # The columns say when the calls were, which spares an index for every field.
                times = self._columns.times(query)
                earlier = times[times < before[0]] if before else times
                moments = [*earlier[max(len(earlier) - limit, 0) :].tolist(), *(before or ())[:1]]
                statement.parameters["value"] = _encode(moments).decode()
                condition += f" AND time_ms {_IN_LIST}"
            sql = f"SELECT {_COLUMNS} FROM call_rows WHERE {condition}"
            sql += f" ORDER BY time_ms DESC, id DESC LIMIT {limit:d}"
            return list(map(_from_columns, self.db.execute(sql, statement.parameters)))

    def stream(
        self, fields: Sequence[str], query: Query, start_ms: int, end_ms: int
    ) -> Iterator[tuple[Any, ...]]:
        """Some fields of the calls of a span, in order of time. Tags and charges stay JSON."""
        statement = Statement(query.zone)
        # One range, since of two the planner may walk the wider.
        start, end = query.span_ms
        condition = f"time_ms >= {max(start, start_ms):d} AND time_ms < {min(end, end_ms):d} AND "
        condition += statement.where(Query(where=query.where, zone=query.zone))
        columns = ", ".join(map(statement.column, fields))
        sql = f"SELECT {columns} FROM call_rows WHERE {condition} ORDER BY time_ms, id"
        return self.db.execute(sql, statement.parameters)

    def hour_marks(self, start_ms: int, end_ms: int) -> dict[int, int]:
        """For each UTC hour of the span that has calls, a number that changes when they do."""
        return slots.hour_marks(self.db, start_ms, end_ms)

    def summarize(self) -> None:
        """Build ahead what the usual questions need. Their answers are the same without it."""
        self._columns.build([*FIELDS, "asked_model"])

    def calls(self, query: Query, newest: int | None = None) -> Iterator[Call]:
        """The calls in order of time; with `newest`, only that many from the end."""
        statement = Statement(query.zone)
        sql = f"SELECT {_COLUMNS} FROM call_rows WHERE {statement.where(query)}"
        if newest is not None:
            sql = f"SELECT * FROM ({sql} ORDER BY time_ms DESC, id DESC LIMIT {newest:d})"
        found = self.db.execute(f"{sql} ORDER BY time_ms, id", statement.parameters)
        return map(_from_columns, found)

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
                    _encode(old.charges).decode(),
                )
                for old, new in changes
            ],
        )

    def cost_changes(self, call_id: str) -> list[CostChange]:
        sql = (
            "SELECT changed_ms, old_cost_nanos, new_cost_nanos FROM cost_changes WHERE call_id = ?"
        )
        return [CostChange(*row) for row in self.db.execute(f"{sql} ORDER BY rowid", (call_id,))]

    def faults(self) -> list[str]:
        """What is wrong with the file, in words; nothing if it is sound."""
        with self.reading():
            faults = find_faults(self.db)
            if faults or not self._columns_path.exists():
                return faults
            agrees = self._columns.cache.agrees_with_ledger(slots.blocks(self.db, Query()))
            return [] if agrees else [f"The columns in {self._columns_path.name} {ROLLUP_FAULT}."]

    def rebuild_rollups(self) -> None:
        with self.writing():
            rollups.rebuild(self.db, rollups.zone_name(self.db))
            rollups.rebuild_charges(self.db)
            slots.rebuild(self.db)
        if self._columns_path.exists():
            self._columns.cache.clear()
