"""The SQLite store, which writes rows and their rollups in one transaction."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import tzinfo
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from tokenbook.ledger.bills import TOTALS_TYPE, BillStore, bill_type, parts_outside
from tokenbook.ledger.database import overwrite_deleted, set_buffers
from tokenbook.ledger.imports import IMPORT_TABLES, RecordRemoval
from tokenbook.ledger.links import MINUTE, Link, LinkSearch, links_of, stored_links
from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.reader import ROLLUP_MISMATCH
from tokenbook.ledger.records import RelatedRows
from tokenbook.ledger.retention.tombstones import read_tombstones
from tokenbook.ledger.rows import (
    COLUMN_NAMES,
    DERIVED_COLUMNS,
    RepriceEntry,
    Tombstone,
    columns_of,
    encode,
    json_list,
    records_of,
    row_from,
)
from tokenbook.ledger.sql import BUDGET_COUNTS, UNDATED_IMPORT, SqlBuilder
from tokenbook.ledger.sqlite import budget_rollups, daily_rollups, hourly_rollups
from tokenbook.ledger.sqlite.checks import finding_faults
from tokenbook.ledger.sqlite.frozen_parts import SqliteFrozenParts
from tokenbook.ledger.sqlite.inserts import insert_columns, update_columns
from tokenbook.ledger.sqlite.packed_rows import PACKED_COLUMNS, unpack
from tokenbook.ledger.sqlite.reader import MIGRATIONS, SqliteReader
from tokenbook.ledger.sqlite.sql import IN_LIST, SqliteBuilder
from tokenbook.ledger.store import Store
from tokenbook.ledger.upgrade import decode_record, upgrade_sqlite_rows
from tokenbook.model.call import BILLED, Call
from tokenbook.model.matching import crowded_ids
from tokenbook.model.merge import Pricer, Row
from tokenbook.model.response_ids import CROWDED_ABOVE
from tokenbook.model.units import REQUESTS, TOKENS, USD, Unit
from tokenbook.providers.bills import Bill, BilledCall, BillLine

_SPEND = (
    f"iif(billing = '{BILLED}' AND NOT {UNDATED_IMPORT}, "
    "ifnull(cost_nanos, 0) + ifnull(assumed_nanos, 0), 0)"
)
# The log's column for each unit.
_LOG_COLUMNS = {USD: "nanos", TOKENS: "tokens", REQUESTS: "requests"}
_LOGGED = (
    "time_ms, provider, account, api, model, asked_model, tier, source, key, "
    "feature, user, session, tags"
)
_REPRICE = ", ".join(RepriceEntry.__struct_fields__)
_REPRICE_PLACES = ", ".join(f"?{n}" for n in range(1, len(RepriceEntry.__struct_fields__) + 1))
# Which of some response ids are stored, and in how many rows, up to one more than CROWDED_ABOVE.
_STORED_RESPONSES = f"""
    SELECT value, (SELECT count(*) FROM (
        SELECT 1 FROM call_rows WHERE response_id = value LIMIT {CROWDED_ABOVE + 1}
    ))
    FROM json_each(:value) WHERE EXISTS (SELECT 1 FROM call_rows WHERE response_id = value)"""
_CROWDED_RESPONSES = f"""
    SELECT value FROM json_each(:value) WHERE (
        SELECT 1 FROM call_rows WHERE response_id = value AND creates LIMIT 1 OFFSET {CROWDED_ABOVE}
    )"""
# This many rows fit in the processor's cache while they are turned into columns.
_ROWS_IN_CACHE = 512
# How many rows share a generation. See 0022_generations.sql.
_GENERATION_ROWS = 8192
_NEXT_GENERATION = "SELECT min(generation) FROM call_rows WHERE request_id IS NOT NULL"
_HAS_REQUEST_ID = f"""request_id = :value AND generation IN (
    WITH RECURSIVE every(number) AS (
        {_NEXT_GENERATION} UNION ALL
        SELECT ({_NEXT_GENERATION} AND generation > number) FROM every WHERE number NOT NULL
    ) SELECT number FROM every)"""
# The keys under which a migration asks for work that it cannot do itself.
_MERGE_AGAIN, _SUM_AGAIN = "merge again", "sum again"


class SpendLog:
    """Implements `SpendChanges`. Changes are logged only while there is a cursor."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def cursor(self) -> str | None:
        row = self._db.execute("SELECT mark FROM spend_follower").fetchone()
        return str(row[0]) if row else None

    def record(self, sign: int, condition: str, value: str | int) -> None:
        """Log the rows that match `condition` as added, or with a `sign` of -1, as removed."""
        if self.cursor():
            self._db.execute(
                f"INSERT INTO spend_changes SELECT {_LOGGED}, {sign} * {_SPEND}, "
                f"{sign} * {BUDGET_COUNTS[TOKENS]}, {sign} * {BUDGET_COUNTS[REQUESTS]} "
                f"FROM call_rows WHERE {condition} AND ({BUDGET_COUNTS[REQUESTS]} OR {_SPEND})",
                {"value": value},
            )

    def are_waiting(self) -> bool:
        return bool(self._db.execute("SELECT 1 FROM spend_changes LIMIT 1").fetchone())

    def totals(self, by: tuple[str, ...], zone: tzinfo, unit: Unit) -> dict[Group, int]:
        builder = SqliteBuilder(zone)
        sql = builder.grouped(by, [f"ifnull(sum({_LOG_COLUMNS[unit]}), 0)"], "spend_changes")
        return {row[:-1]: row[-1] for row in self._db.execute(sql, builder.parameters)}

    def spans(self, by: tuple[str, ...], unit: Unit) -> dict[Group, tuple[int, int, int]]:
        builder = SqliteBuilder("UTC")
        values = f"sum({_LOG_COLUMNS[unit]})", "min(time_ms)", "max(time_ms)"
        sql = builder.grouped(by, values, f"spend_changes WHERE {_LOG_COLUMNS[unit]}")
        return {row[:-3]: row[-3:] for row in self._db.execute(sql, builder.parameters)}

    def restart(self) -> str:
        self.stop()
        cursor = os.urandom(8).hex()
        self._db.execute("INSERT INTO spend_follower VALUES (?)", (cursor,))
        return cursor

    def stop(self) -> None:
        self._db.execute("DELETE FROM spend_changes")
        self._db.execute("DELETE FROM spend_follower")


_BILL_FIELDS = tuple(name for name in Bill.__struct_fields__ if name != "lines")
_LINE_FIELDS = BillLine.__struct_fields__
_BILLED_CALLS = msgspec.json.Decoder(tuple[BilledCall, ...])
# This is one statement, so that a refresh by another process is seen whole or not at all.
_OVERLAPPING = f"""
    SELECT bill.id, {", ".join(f"bill.{name}" for name in _BILL_FIELDS)},
        {", ".join(f"line.{name}" for name in _LINE_FIELDS)}
    FROM bill_pieces AS bill LEFT JOIN bill_rows AS line ON line.piece = bill.id
    WHERE provider = ifnull(?, provider) AND account = ifnull(?, account)
        AND bill.end_ms > ? AND bill.start_ms < ?
    ORDER BY provider, account, holds, bill.start_ms, bill.id, line.rowid"""


class SqliteBills(BillStore):
    """Keeps the parts of bills that have not been replaced, as rows that users can query."""

    def read_bills(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> list[Bill]:
        return list(self._bills_by_id(provider, account, start_ms, end_ms).values())

    def _bills_by_id(self, *selectors: str | int | None) -> dict[int, Bill]:
        rows, width = self.db.execute(_OVERLAPPING, selectors).fetchall(), 1 + len(_BILL_FIELDS)
        bills = {}
        for (bill_id, *columns), own in groupby(rows, lambda row: row[:width]):
            fields = dict(zip(_BILL_FIELDS, columns, strict=True))
            fields["notes"] = tuple(msgspec.json.decode(fields["notes"]))
            if fields["holds"] == TOTALS_TYPE:
                fields["holds"] = "costs"
            lines = tuple(_bill_line(row[width:]) for row in own if row[width] is not None)
            bills[bill_id] = Bill(**fields, lines=lines)
        return bills

    def write_bills(self, bills: Sequence[Bill]) -> None:
        for new in bills:
            stored = self._bills_by_id(new.provider, new.account, new.start_ms, new.end_ms)
            for bill_id, old in stored.items():
                if bill_type(old) == bill_type(new):
                    self._delete_piece(bill_id)
                    for part in parts_outside(old, new):
                        self._insert_bill(part)
            self._insert_bill(new)

    def delete_bill(self, bill: Bill) -> None:
        stored = self._bills_by_id(bill.provider, bill.account, bill.start_ms, bill.end_ms)
        for bill_id, old in stored.items():
            if old == bill:
                self._delete_piece(bill_id)

    def _delete_piece(self, bill_id: int) -> None:
        self.db.execute("DELETE FROM bill_rows WHERE piece = ?", (bill_id,))
        self.db.execute("DELETE FROM bill_pieces WHERE id = ?", (bill_id,))

    def _insert_bill(self, bill: Bill) -> None:
        fields = asdict(bill) | {"holds": bill_type(bill), "notes": encode(bill.notes).decode()}
        bill_id = self.db.execute(_insert_sql("bill_pieces", _BILL_FIELDS), fields).lastrowid
        sql = _insert_sql("bill_rows", ("piece", *_LINE_FIELDS))
        for line in bill.lines:
            amount = None if line.amount is None else f"{line.amount:f}"
            calls = encode(line.calls).decode() if line.calls else None
            stored = {"piece": bill_id, "amount": amount, "calls": calls}
            self.db.execute(sql, asdict(line) | stored)


def _bill_line(columns: tuple[Any, ...]) -> BillLine:
    fields = dict(zip(_LINE_FIELDS, columns, strict=True))
    if fields["amount"] is not None:
        fields["amount"] = Decimal(fields["amount"])
    fields["calls"] = _BILLED_CALLS.decode(fields["calls"]) if fields["calls"] else ()
    return BillLine(**fields)


def _list_of(numbers: Iterable[int]) -> dict[str, str]:
    """Return the parameter of IN_LIST."""
    return {"value": encode(list(numbers)).decode()}


def _insert_sql(table: str, names: Sequence[str]) -> str:
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})"


class SqliteStore(SqliteBills, SqliteFrozenParts, SqliteReader, Store):
    """The ledger in one SQLite file, which only one machine writes to."""

    is_shared = False
    _ROW_COLUMNS = PACKED_COLUMNS
    # Set while rows are replaced by others with the same daily and hourly totals.
    _keeps_totals = False

    def __init__(self, path: Path, price: Pricer) -> None:
        super().__init__(path, MIGRATIONS, upgrade_sqlite_rows)
        self.price = price
        self._finish_upgrade()

    @property
    def spend_changes(self) -> SpendLog:
        return SpendLog(self.db)

    def data_version(self) -> int:
        return int(self.db.execute("PRAGMA data_version").fetchone()[0])

    @contextmanager
    def in_bulk(self) -> Iterator[None]:
        set_buffers(self.db, times_usual=3)
        try:
            yield
        finally:
            set_buffers(self.db)

    def replace_with_summaries(self, rows: list[Row], summaries: list[Row]) -> None:
        self._keeps_totals = True
        try:
            self.replace_rows(rows, summaries)
        finally:
            self._keeps_totals = False

    def _write_rows(self, before: RelatedRows, after: dict[str, Row]) -> None:
        old = {key: row for key, row in before.rows.items() if after.get(key) != row}
        if gone := [row for key, row in old.items() if key not in after]:
            rowids = _list_of(self._take_out(gone))
            self.db.execute(f"DELETE FROM call_rows WHERE rowid {IN_LIST}", rowids)
        if changed := [key for key in old if key in after]:
            self._update([old[key] for key in changed], [after[key] for key in changed])
        if added := [row for key, row in after.items() if key not in before.rows]:
            self._insert(added)
        records = records_of(after.values())
        links = sorted(stored_links(records, crowded_ids(records).union(before.crowded)))
        self.db.executemany("INSERT OR IGNORE INTO record_links VALUES (?, ?)", links)

    def rows_containing(self, ids: Collection[str]) -> dict[str, Row]:
        owners = f"SELECT call_id FROM merged_records WHERE id {IN_LIST}"
        return self._rows(f"id {IN_LIST} OR id IN ({owners})", json_list(ids))

    def _rows_with_response_id(self, response_id: str) -> dict[str, Row]:
        return self._rows("response_id = :value", response_id)

    def _rows_with_request_id(self, request_id: str) -> dict[str, Row]:
        return self._rows(_HAS_REQUEST_ID, request_id)

    def related_rows(self, records: Sequence[Call]) -> RelatedRows:
        # A replaced record may move from one response to another, so both are merged again.
        return self._follow(records, self.rows_containing({record.id for record in records}))

    def rows_around(self, rows: Collection[Row]) -> RelatedRows:
        return self._follow((), {row.call.id: row for row in rows})

    def _follow(self, records: Sequence[Call], rows: dict[str, Row]) -> RelatedRows:
        """Add the rows that are related to the records, or to the rows that are known so far."""
        search = LinkSearch(self._read_links, self.fetch, self.sql_builder)
        asked_ids, asked_responses = set[str](), set[str | None]()
        new, crowded = [*records, *records_of(rows.values())], set[str]()
        while new:
            asked_ids.update([record.id for record in new])
            response_ids = {record.response_id for record in new} - asked_responses
            asked_responses |= response_ids
            found = {}
            if more := self._in_other_rows(response_ids, rows.values()):
                asked = {"value": json_list(more)}
                crowded.update(each for (each,) in self.db.execute(_CROWDED_RESPONSES, asked))
                found = self._rows(f"response_id {IN_LIST}", json_list(more - crowded))
                found = {key: row for key, row in found.items() if key not in rows}
            rows |= found
            # An id may become crowded with these very records. They then need evidence too.
            if filled := crowded_ids([*records, *records_of(rows.values())]) - crowded:
                new, crowded = [*records, *records_of(rows.values())], crowded | filled
            if ids := search.related_ids(new, crowded) - asked_ids:
                asked_ids |= ids
                found |= {k: row for k, row in self.rows_containing(ids).items() if k not in rows}
                rows |= found
            new = records_of(found.values())
        return RelatedRows(rows, crowded)

    def _in_other_rows(self, response_ids: set[str | None], known: Iterable[Row]) -> set[str]:
        """Return the response ids that are in other rows than these too, or may be crowded."""
        counts = Counter([row.call.response_id for row in known])
        stored = self.db.execute(_STORED_RESPONSES, {"value": json_list(response_ids)})
        return {each for each, rows in stored if rows > CROWDED_ABOVE or rows > counts[each]}

    def _read_links(self, keys: Collection[str]) -> Iterable[Link]:
        sql = f"SELECT key, id FROM record_links WHERE key {IN_LIST}"
        return self.db.execute(sql, {"value": json_list(keys)})

    def _finish_upgrade(self) -> None:
        """Fill in new sums, and split the rows in which an earlier release put several requests."""
        if work := list(self._read_links([_MERGE_AGAIN, _SUM_AGAIN])):
            with self.writing():
                if (_SUM_AGAIN, "") in work:
                    self._sum_days_again(daily_rollups.zone_name(self.db))
                if ids := [record_id for key, record_id in work if key == _MERGE_AGAIN]:
                    self.merge_records(records_of(self.rows_containing(ids).values()))
                self.db.executemany("DELETE FROM record_links WHERE key = ? AND id = ?", work)

    def _put(self, table: str, rows: Sequence[Sequence[str]]) -> None:
        places = ", ".join("?" * len(IMPORT_TABLES[table]))
        self.db.executemany(f"REPLACE INTO {table} VALUES ({places})", rows)

    def _drop(self, table: str, keys: Sequence[Sequence[str]]) -> None:
        condition = " AND ".join(f"{name} = ?" for name in IMPORT_TABLES[table][:-1])
        self.db.executemany(f"DELETE FROM {table} WHERE {condition}", keys)

    def remove_records(self, removal: RecordRemoval) -> None:
        self._write_rows(removal.before, removal.after)
        ids = {"value": json_list(removal.deleted_ids)}
        self.db.execute(f"DELETE FROM cost_changes WHERE call_id {IN_LIST}", ids)
        gone = (r for r in records_of(removal.before.rows.values()) if r.id in removal.records)
        links = {link for r in gone if not removal.records[r.id] for link in links_of(r, ())}
        # A `minute` link is shared with other records.
        own = sorted(link for link in links if link[0][0] != MINUTE)
        self.db.executemany("DELETE FROM record_links WHERE key = ? AND id = ?", own)

    def _rows(self, condition: str, value: str) -> dict[str, Row]:
        builder = self.sql_builder()
        builder.parameters["value"] = value
        return self._select(builder, condition)

    def _row(self, columns: tuple[Any, ...]) -> Row:
        return row_from(unpack(columns), columns[-1], self._merged_records)

    def _calls_in_order(self, builder: SqlBuilder, condition: str) -> Iterator[Call]:
        rows = self.fetch_ordered(PACKED_COLUMNS, builder, condition, None, backwards=False)
        return map(unpack, rows)

    def _merged_records(self, call_id: str) -> tuple[Call, ...]:
        sql = "SELECT record FROM merged_records WHERE call_id = ? ORDER BY rowid"
        return tuple(decode_record(record) for (record,) in self.db.execute(sql, (call_id,)))

    def _take_out(self, rows: list[Row], changing: Collection[str] | None = None) -> list[int]:
        """Subtract rows from the rollups and delete their records. Return their rowids."""
        ids = {"value": json_list([row.call.id for row in rows])}
        rowids = dict(self.db.execute(f"SELECT id, rowid FROM call_rows WHERE id {IN_LIST}", ids))
        listed = _list_of(rowids.values())["value"]
        self._count(-1, [row.call for row in rows], f"rowid {IN_LIST}", listed, {}, changing)
        if any(len(row.records) > 1 for row in rows):
            self.db.execute(f"DELETE FROM merged_records WHERE call_id {IN_LIST}", ids)
        return [rowids[row.call.id] for row in rows]

    def _update(self, old: list[Row], new: list[Row]) -> None:
        """Write only the columns that differ, which leaves most indexes and totals alone."""
        both = zip(COLUMN_NAMES, columns_of(old), columns_of(new), strict=True)
        changed = {name: now for name, was, now in both if now != was or name in DERIVED_COLUMNS}
        rowids = self._take_out(old, changed)
        update_columns(self.db, "call_rows", changed, rowids)
        self._take_in(new, f"rowid {IN_LIST}", _list_of(rowids)["value"], {}, changed)

    def _insert(self, rows: list[Row]) -> None:
        (last,) = self.db.execute("SELECT ifnull(max(rowid), 0) FROM call_rows").fetchone()
        shared: dict[str, object] = {}
        for start in range(0, len(rows), _ROWS_IN_CACHE):
            part = rows[start : start + _ROWS_IN_CACHE]
            columns = dict(zip(COLUMN_NAMES, columns_of(part), strict=True))
            columns["generation"] = [(last + start) // _GENERATION_ROWS] * len(part)
            own = insert_columns(self.db, "call_rows", columns)
            shared = dict(own.items() & shared.items()) if start else own
        self._take_in(rows, "rowid > :value", last, shared)

    def _take_in(
        self,
        rows: list[Row],
        condition: str,
        value: str | int,
        shared: Mapping[str, object],
        changing: Collection[str] | None = None,
    ) -> None:
        """Store the records and tombstones of rows that were just written, and count them."""
        merged = [row for row in rows if len(row.records) > 1]
        records = [(each.id, row.call.id, encode(each)) for row in merged for each in row.records]
        self.db.executemany("INSERT INTO merged_records VALUES (?, ?, ?)", records)
        calls = [row.call for row in rows]
        if tombstones := [each for call in calls if call.marks for each in read_tombstones(call)]:
            marks, details = zip(*sorted(tombstones, key=itemgetter(0)), strict=True)
            insert_columns(self.db, "pruned_marks", {"mark": marks, "detail": details}, "IGNORE")
        self._count(1, calls, condition, value, shared, changing)

    def _count(
        self,
        sign: int,
        calls: list[Call],
        condition: str,
        value: str | int,
        shared: Mapping[str, object],
        changing: Collection[str] | None,
    ) -> None:
        """Update every rollup. `condition` must match exactly these calls' rows, given :value."""
        budget_rollups.count_calls(self.db, sign, condition, value)
        hourly_rollups.count_slots(self.db, sign, calls)
        self.spend_changes.record(sign, condition, value)
        if self._keeps_totals:
            # Only what is assumed of an incomplete cost is worked out anew for a summary.
            calls = [call for call in calls if call.cost_status != "priced"]
            condition += " AND cost_status != 'priced'"
        if calls:
            daily_rollups.count_calls(self.db, sign, calls, condition, value, shared, changing)
            hourly_rollups.count_charges(self.db, sign, calls)

    def find_tombstones(self, hashes: Collection[int]) -> set[Tombstone]:
        sql = f"SELECT mark, detail FROM pruned_marks WHERE mark {IN_LIST}"
        return set(self.db.execute(sql, _list_of(hashes)))

    def purge(self, is_unwanted: Callable[[str], bool] | None) -> None:
        with self.writing():
            self.db.execute(
                "DELETE FROM cost_changes WHERE call_id NOT IN (SELECT id FROM call_rows) "
                "AND call_id NOT IN (SELECT id FROM merged_records)"
            )
            self.db.execute(
                f"DELETE FROM record_links WHERE key NOT LIKE '{MINUTE}%' AND id NOT IN "
                "(SELECT id FROM call_rows) AND id NOT IN (SELECT id FROM merged_records)"
            )
            self.purge_imports(is_unwanted)
            daily_rollups.delete_empty_rows(self.db)
            budget_rollups.delete_empty_rows(self.db)
            self.spend_changes.stop()
            if is_unwanted:
                self.delete_bookmarks(is_unwanted)
        overwrite_deleted(self.db)
        # Do this last, when no reader is left that could refill the cache from the old rows.
        self._clear_column_cache()

    def detach(self) -> None:
        """Make a backup copy forget the journals and holds of the home folder it came from."""
        with self.writing():
            self.db.execute("DELETE FROM journal_bookmarks")
            self.spend_changes.stop()

    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        sql = (
            f"SELECT id, writer IS NULL FROM call_rows WHERE id {IN_LIST} "
            f"UNION ALL SELECT id, 1 FROM merged_records WHERE id {IN_LIST}"
        )
        return dict(self.db.execute(sql, {"value": json_list(ids)}))

    def keep_budget_totals(self, groupings: Collection[tuple[str, ...]]) -> None:
        if not budget_rollups.are_complete(self.db, groupings):
            with self.writing():
                budget_rollups.advance(self.db, groupings)

    def add_reprices(self, changes: Iterable[RepriceEntry]) -> None:
        self.db.executemany(
            f"INSERT INTO cost_changes ({_REPRICE}) SELECT {_REPRICE_PLACES} WHERE NOT EXISTS"
            " (SELECT 1 FROM cost_changes WHERE changed_ms = ?1 AND call_id = ?2)",
            map(RepriceEntry.to_columns, changes),
        )

    def faults(self) -> list[str]:
        with self.finding_faults() as faults:
            return faults()

    @contextmanager
    def finding_faults(self) -> Iterator[Callable[[], list[str]]]:
        with finding_faults(self.db, self._path) as faults:
            yield lambda: faults() or self._column_faults()

    def _column_faults(self) -> list[str]:
        if self._columns_path.exists():
            with self.reading():
                blocks = hourly_rollups.time_blocks(self.db, Query())
                if not self._columns.cache.agrees_with_ledger(blocks):
                    return [f"The columns in {self._columns_path.name} {ROLLUP_MISMATCH}."]
        return []

    def _clear_column_cache(self) -> None:
        if self._columns_path.exists():
            self._columns.cache.clear()
            self._columns.clear_frames()

    def repair(self) -> None:
        with self.writing():
            self._sum_days_again(str(self.zone))
            hourly_rollups.rebuild(self.db)
        self._clear_column_cache()
