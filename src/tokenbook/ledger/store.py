"""What every store does with records: merges them into rows."""

import sqlite3
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import tzinfo
from typing import Any, ClassVar, Protocol

import msgspec

from tokenbook.ledger.admission import adopt, screened
from tokenbook.ledger.database import transaction
from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.reader import Reader
from tokenbook.ledger.retention.tombstones import Tombstone
from tokenbook.ledger.rows import COLUMNS, RepriceEntry, records_of
from tokenbook.ledger.sql import SqlBuilder
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.model.merge import Pricer, Row, merge
from tokenbook.model.usage import SETTLED
from tokenbook.providers.bills import Bill


def _some_stay_billed(records: list[Call], rows: list[Row]) -> bool:
    offered = {record.id for record in records if record.billing == SUBSCRIPTION}
    billed = (row for row in rows if row.call.billing != SUBSCRIPTION) if offered else ()
    return any(record.id in offered for record in records_of(billed))


class WriteResult(msgspec.Struct):
    added: int = 0
    updated: int = 0
    # Whether a record of subscription use belongs to a row that is not.
    some_stay_billed: bool = False
    # Records that were turned away, since summaries count their calls already.
    pruned: int = 0


class CostChange(msgspec.Struct, frozen=True):
    changed_ms: int
    old_nanos: int | None
    new_nanos: int | None


class SpendChanges(Protocol):
    """How spend has changed since limits last caught up with it."""

    def mark(self) -> str | None:
        """Names the moment that the changes are since. None while none are kept."""

    def are_waiting(self) -> bool: ...

    def totals(self, by: tuple[str, ...], zone: tzinfo) -> dict[Group, int]: ...

    def start_afresh(self) -> str:
        """Forget the changes so far, and return the mark of this moment."""

    def stop(self) -> None: ...


class Store(Reader):
    # Whether other machines write to it too, so that `writing` keeps only this one's out.
    is_shared: ClassVar[bool]
    _ROW_COLUMNS: ClassVar[str] = COLUMNS
    # Raises unless this is the store that the home folder's calls belong in.
    check_location: Callable[[], None]

    def __init__(self, price: Pricer) -> None:
        self._price, self._is_writing = price, False
        self.check_location = lambda: None

    @property
    @abstractmethod
    def local(self) -> sqlite3.Connection:
        """Where this machine keeps how far its journals and imports have been read."""

    @property
    @abstractmethod
    def spend_changes(self) -> SpendChanges | None:
        """None for a shared store."""

    @property
    @abstractmethod
    def zone(self) -> tzinfo:
        """The home time zone, whose days are the quickest to sum."""

    @abstractmethod
    def set_zone(self, zone: str) -> None: ...

    @abstractmethod
    def reopen_if_replaced(self) -> None:
        """If the local file has been deleted or replaced, go on in the one that is there now."""

    @abstractmethod
    def repair(self) -> None:
        """Work out again whatever is derived from the calls."""

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Offsets and bookmarks are committed with what is added inside, or after it."""
        with transaction(self.local):
            self.check_location()
            self._is_writing = True
            try:
                yield
            finally:
                self._is_writing = False

    def add(self, records: Iterable[Call]) -> WriteResult:
        """Merge records into the rows. Call it inside `writing`."""
        records, adopted, pruned = list(records), 0, 0
        if summaries := [record for record in records if record.summarizes]:
            stored = self.rows_containing([summary.id for summary in summaries])
            adopted = adopt(self, [summary for summary in summaries if summary.id not in stored])
            records = [each for each in records if not each.summarizes or each.id in stored]
        if records and self.has_summaries(Query()):
            records, pruned = screened(self, records)
        changes = self.merge_records(records) if records else WriteResult()
        return msgspec.structs.replace(changes, added=changes.added + adopted, pruned=pruned)

    def merge_records(self, records: list[Call]) -> WriteResult:
        """As `add`, for records that have been admitted already."""
        before = self.rows_touched_by(records)
        rows = merge(records_of(before.values()) + records, self._price)
        after = {row.call.id: row for row in rows}
        self._keep(before, after)
        counted = {key: row.call for key, row in after.items() if row.call.usage_status != SETTLED}
        changed = sum(
            key not in before or before[key].call != call for key, call in counted.items()
        )
        added = min(max(len(after) - len(before), 0), changed)
        return WriteResult(added, changed - added, _some_stay_billed(records, rows))

    @abstractmethod
    def rows_touched_by(self, records: Sequence[Call]) -> dict[str, Row]:
        """By id, every row that has to be merged again if these records are added."""

    @abstractmethod
    def _keep(self, before: dict[str, Row], after: dict[str, Row]) -> None:
        """Store the outcome of a merge."""

    @abstractmethod
    def rows_containing(self, ids: Collection[str]) -> dict[str, Row]: ...

    @abstractmethod
    def _rows_with_response_id(self, reply_id: str) -> dict[str, Row]: ...

    @abstractmethod
    def _row(self, columns: tuple[Any, ...]) -> Row: ...

    def select(self, source: str, statement: SqlBuilder) -> dict[str, Row]:
        """For the modules of this package: the rows of a table and its conditions, by id."""
        found = list(self.fetch(f"SELECT {self._ROW_COLUMNS} FROM {source}", statement))
        return {row.call.id: row for row in map(self._row, found)}

    def records(self, ids: Iterable[str]) -> dict[str, Call]:
        """The stored records with these ids, and those that share a row with them."""
        return {record.id: record for record in records_of(self.rows_containing(set(ids)).values())}

    def in_flight(self, writer: str | None) -> list[Call]:
        """With None, those of every writer."""
        statement = self.sql_builder()
        condition = "writer IS NOT NULL" if writer is None else f"writer = {statement.bind(writer)}"
        found = self.select(statement.sparse_rows(condition, "call_rows_in_flight"), statement)
        return [row.call for row in found.values()]

    @abstractmethod
    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        """Of the requests with these ids that are stored, whether each is no longer in flight."""

    def rows_with_assumed_spend(self, query: Query) -> list[Row]:
        statement = self.sql_builder(query.zone)
        condition = f"assumed_nanos IS NOT NULL AND {statement.where(query)}"
        source = statement.sparse_rows(condition, "call_rows_assumed")
        return list(self.select(source, statement).values())

    def journal_offset(self, file: str) -> int:
        sql = "SELECT bytes_read FROM journal_offsets WHERE file = ?"
        found = self.local.execute(sql, (file,)).fetchone()
        return int(found[0]) if found else 0

    def set_journal_offset(self, file: str, offset: int | None) -> None:
        if offset is None:
            self.local.execute("DELETE FROM journal_offsets WHERE file = ?", (file,))
        else:
            self.local.execute("REPLACE INTO journal_offsets VALUES (?, ?)", (file, offset))

    def find(self, identifier: str) -> list[Call]:
        """The calls with this id, be it ours, that of a request merged into one, or the reply's."""
        rows = self.rows_containing([identifier]) | self._rows_with_response_id(identifier)
        if not rows:
            statement = self.sql_builder()
            condition = f"request_id = {statement.bind(identifier)}"
            rows = self.select(statement.sparse_rows(condition, None), statement)
        found = (row.call for row in rows.values() if row.call.usage_status != SETTLED)
        return sorted(found, key=lambda call: (call.time_ms, call.id))

    def rows(
        self,
        query: Query,
        after: Call | None = None,
        limit: int | None = None,
        with_settled: bool = False,
    ) -> Iterator[Row]:
        """In order of time, with their records."""
        statement = self.sql_builder(query.zone)
        if after:  # Of two lower bounds SQLite seeks by one, and would scan from the earlier.
            query = msgspec.structs.replace(query, start_ms=max(query.start_ms, after.time_ms))
        condition = statement.where(query, with_settled)
        if after:
            condition += f" AND {statement.beyond((after.time_ms, after.id))}"
        return map(self._row, self.fetch_ordered(self._ROW_COLUMNS, statement, condition, limit))

    def rows_after(self, query: Query, last: Call | None, limit: int) -> list[Row]:
        return list(self.rows(query, last, limit))

    def rows_mentioning(self, text: str, last: Call | None, limit: int) -> list[Row]:
        """The next rows in order of time that may have the text in any record, settled or not."""
        statement = self.sql_builder()
        condition = statement.mentioning(text)
        if last:
            condition += f" AND {statement.beyond((last.time_ms, last.id))}"
        return list(
            map(self._row, self.fetch_ordered(self._ROW_COLUMNS, statement, condition, limit))
        )

    def replace_rows(self, old: Iterable[Row], new: Iterable[Row]) -> None:
        """The old rows go for good, with their records. Call it inside `writing`."""
        self._keep({row.call.id: row for row in old}, {row.call.id: row for row in new})

    def has_summaries(self, query: Query) -> bool:
        """Whether anything in the query's period is pruned or erased, whatever its filters."""
        statement = self.sql_builder()
        condition = f"marks IS NOT NULL AND {statement.between(*query.span_ms)}"
        sql = f"SELECT 1 FROM {statement.sparse_rows(condition, 'call_rows_marked')} LIMIT 1"
        return bool(list(self.fetch(sql, statement)))

    @abstractmethod
    def find_tombstones(self, hashes: Collection[int]) -> set[Tombstone]:
        """The marks with these hashes that any row has ever had."""

    @abstractmethod
    def purge(self, text: str | None) -> None:
        """Leave nothing on disk of the rows that are gone, nor a bookmark that has the text."""

    @abstractmethod
    def reprices(self, call_ids: Iterable[str]) -> list[RepriceEntry]:
        """Oldest first."""

    @abstractmethod
    def add_reprices(self, changes: Iterable[RepriceEntry]) -> None:
        """Add those that are not there yet. Call it inside `writing`."""

    def log_cost_changes(self, changed_ms: int, changes: Iterable[tuple[Call, Call]]) -> None:
        self.add_reprices(
            RepriceEntry(
                changed_ms,
                old.id,
                old.cost_nanos,
                new.cost_nanos,
                old.cost_status,
                new.cost_status,
                old.charges,
            )
            for old, new in changes
        )

    def cost_changes(self, call_id: str) -> list[CostChange]:
        found = self.reprices([call_id])
        return [CostChange(c.changed_ms, c.old_cost_nanos, c.new_cost_nanos) for c in found]

    @abstractmethod
    def read_bills(
        self, provider: str | None, account: str | None, start_ms: int, end_ms: int
    ) -> list[Bill]:
        """What is left of the bills that overlap the period. `ledger.bills` has the rules."""

    @abstractmethod
    def write_bills(self, bills: Sequence[Bill]) -> None:
        """Each takes its period from the earlier ones of its sort. Call it inside `writing`."""
