"""The role of a store that takes records, merges them into rows, and looks rows up."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.bookmarks import BookmarkStore
from tokenbook.ledger.query import Query
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.rows import COLUMNS, RepriceEntry, Tombstone, records_of
from tokenbook.ledger.sql import INCOMPLETE, SqlBuilder
from tokenbook.model.call import BILLED, SUBSCRIPTION, Call
from tokenbook.model.merge import Pricer, Row, merge
from tokenbook.model.periods import SLOT_MS
from tokenbook.model.usage import SETTLED


class CostChanges(Counter[tuple[str, int]]):
    """How the cost of billed calls changes, by provider and slot."""

    def add(self, before: Iterable[Call], after: Iterable[Call]) -> None:
        for sign, calls in ((-1, before), (1, after)):
            for call in calls:
                if call.billing == BILLED:
                    self[call.provider, call.time_ms // SLOT_MS] += sign * (call.cost_nanos or 0)


class WriteResult(msgspec.Struct):
    """What adding a batch of records did to the ledger's calls."""

    added: int = 0
    updated: int = 0
    # Whether a record of subscription use was merged into a row that is billed.
    some_stay_billed: bool = False
    # The calls that were skipped because summaries already count them.
    pruned: int = 0


class RelatedRows(NamedTuple):
    """The rows, by id, that have to be merged again if some records are added."""

    rows: dict[str, Row]
    # The response ids among them that are crowded, and so were not followed.
    crowded: Collection[str]


# Is given the new records, and the related rows before and after, just before they are written.
MergeObserver = Callable[[list[Call], Collection[Row], Collection[Row]], None]


class RecordStore(CallReader, BookmarkStore):
    """Writes records and reads the rows that they merge into. Write only inside `writing`."""

    # Whether other machines write to the store too. `writing` does not keep them out.
    is_shared: ClassVar[bool]
    _ROW_COLUMNS: ClassVar[str] = COLUMNS
    # Prices a call again when a merge changes its usage or its date.
    price: Pricer

    @abstractmethod
    def add(
        self,
        records: Iterable[Call],
        observer: MergeObserver | None = None,
        related: RelatedRows | None = None,
    ) -> WriteResult:
        """Merge records into the rows, except for those of calls that have been pruned.

        If they change only the costs of stored records, `related` may be the rows around those.
        """

    @abstractmethod
    def related_rows(self, records: Sequence[Call]) -> RelatedRows:
        """Follow the records' ids, response ids and links, and those of every row that is found."""

    def rows_around(self, rows: Collection[Row]) -> RelatedRows:
        """Like `related_rows`, for rows that were read in this same `reading` or `writing`."""
        return self.related_rows(records_of(rows))

    def data_version(self) -> int | None:
        """Return a number that changes whenever someone else writes, or None if that is unknown."""
        return None

    @contextmanager
    def in_bulk(self) -> Iterator[None]:
        """Say that many large writes follow, so that the store may use more memory for them."""
        yield

    @abstractmethod
    def rows_containing(self, ids: Collection[str]) -> dict[str, Row]:
        """Return, by id, the rows that have a record with one of these ids."""

    @abstractmethod
    def _rows_with_response_id(self, response_id: str) -> dict[str, Row]: ...

    def _rows_with_request_id(self, request_id: str) -> dict[str, Row]:
        builder = self.sql_builder()
        return self._select(builder, f"request_id = {builder.bind(request_id)}")

    @abstractmethod
    def _row(self, columns: tuple[Any, ...]) -> Row:
        """Build a row from the values of `_ROW_COLUMNS`."""

    @abstractmethod
    def _write_rows(self, before: RelatedRows, after: dict[str, Row]) -> None:
        """Store the result of a merge."""

    @abstractmethod
    def have_ended(self, ids: Iterable[str]) -> dict[str, bool]:
        """For each of these requests that is stored, return whether it is no longer in flight."""

    @abstractmethod
    def add_reprices(self, changes: Iterable[RepriceEntry]) -> None:
        """Add to the reprice history, skipping entries that are already there."""

    @abstractmethod
    def find_tombstones(self, hashes: Collection[int]) -> set[Tombstone]:
        """Return the tombstones with these hashes that any row has ever carried."""

    def merge_records(
        self,
        records: list[Call],
        observer: MergeObserver | None = None,
        related: RelatedRows | None = None,
    ) -> WriteResult:
        """Merge records into the rows without checking them against tombstones."""
        before, crowded = related = related or self.related_rows(records)
        rows = merge(records_of(before.values()) + records, self.price, crowded)
        after = {row.call.id: row for row in rows}
        if observer:
            observer(records, before.values(), rows)
        self._write_rows(related, after)
        counted = [row.call for row in rows if row.call.usage_status != SETTLED]
        changed = len(counted) - sum([before[c.id].call == c for c in counted if c.id in before])
        added = min(max(len(after) - len(before), 0), changed)
        return WriteResult(added, changed - added, _some_stay_billed(records, rows))

    def replace_rows(self, old: Iterable[Row], new: Iterable[Row]) -> None:
        """Permanently delete the old rows and their records, and store the new ones."""
        before = RelatedRows({row.call.id: row for row in old}, ())
        self._write_rows(before, {row.call.id: row for row in new})

    def replace_with_summaries(self, rows: list[Row], summaries: list[Row]) -> None:
        """Like `replace_rows`, for summaries that forget nothing, and so change no total."""
        self.replace_rows(rows, summaries)

    def records(self, ids: Iterable[str]) -> dict[str, Call]:
        """Return the stored records with these ids, and those that share a row with them."""
        return {record.id: record for record in records_of(self.rows_containing(set(ids)).values())}

    def find(self, identifier: str) -> list[Call]:
        """Find calls by the id of any of their records, or by response id or request id."""
        rows = self.rows_containing([identifier]) | self._rows_with_response_id(identifier)
        rows = rows or self._rows_with_request_id(identifier)
        calls = (row.call for row in rows.values() if row.call.usage_status != SETTLED)
        return sorted(calls, key=lambda call: (call.time_ms, call.id))

    def in_flight(self, writer: str | None) -> list[Call]:
        """Return a writer's unfinished calls. With None, return those of every writer."""
        builder = self.sql_builder()
        condition = "writer IS NOT NULL" if writer is None else f"writer = {builder.bind(writer)}"
        rows = self._select(builder, condition, "call_rows_in_flight")
        return [row.call for row in rows.values()]

    def count_pending(self, query: Query) -> int:
        """Count the calls that still await their usage."""
        builder = self.sql_builder(query.zone)
        condition = f"{INCOMPLETE} AND usage_status = 'pending' AND {builder.where(query)}"
        sql = f"SELECT count(*) FROM {builder.sparse_rows(condition, 'call_rows_incomplete')}"
        ((count,),) = self.fetch(sql, builder)
        return int(count)

    def rows_with_assumed_spend(self, query: Query) -> list[Row]:
        builder = self.sql_builder(query.zone)
        condition = f"assumed_nanos IS NOT NULL AND {builder.where(query)}"
        return list(self._select(builder, condition, "call_rows_assumed").values())

    def _select(
        self, builder: SqlBuilder, condition: str, index: str | None = None
    ) -> dict[str, Row]:
        sql = f"SELECT {self._ROW_COLUMNS} FROM {builder.sparse_rows(condition, index)}"
        return {row.call.id: row for row in map(self._row, list(self.fetch(sql, builder)))}

    def rows(
        self,
        query: Query,
        after: Call | None = None,
        limit: int | None = None,
        with_settled: bool = False,
        mentioning: str | None = None,
    ) -> Iterator[Row]:
        """Yield rows with their records, in order of time.

        With `mentioning`, yield only the rows that may have that text in one of their records.
        """
        builder = self.sql_builder(query.zone)
        if after:  # Given two lower bounds, SQLite may seek to the earlier one and scan from there.
            query = replace(query, start_ms=max(query.start_ms, after.time_ms))
        condition = builder.where(query, with_settled)
        if after:
            condition += f" AND {builder.beyond((after.time_ms, after.id))}"
        if mentioning is not None:
            condition += f" AND {builder.mentioning(mentioning)}"
        rows = self.fetch_ordered(self._ROW_COLUMNS, builder, condition, limit, backwards=False)
        return map(self._row, rows)

    def reprices(self, call_ids: Iterable[str]) -> list[RepriceEntry]:
        """Return the reprice history of these calls, oldest first."""
        if not (call_ids := list(call_ids)):
            return []
        builder = self.sql_builder()
        sql = (
            f"SELECT {', '.join(RepriceEntry.__struct_fields__)} FROM {builder.reprices} "
            f"WHERE call_id {builder.among(call_ids)} ORDER BY changed_ms, call_id"
        )
        return list(map(RepriceEntry.from_columns, self.fetch(sql, builder)))

    def log_cost_changes(self, changed_ms: int, changes: Iterable[tuple[Call, Call]]) -> None:
        """Add each pair of a call before and after repricing to the reprice history."""
        entries = []
        for old, new in changes:
            costs, statuses = (old.cost_nanos, new.cost_nanos), (old.cost_status, new.cost_status)
            entries.append(RepriceEntry(changed_ms, old.id, *costs, *statuses, old.charges))
        self.add_reprices(entries)


def _some_stay_billed(records: list[Call], rows: list[Row]) -> bool:
    ids = {record.id for record in records if record.billing == SUBSCRIPTION}
    billed = (row for row in rows if row.call.billing != SUBSCRIPTION) if ids else ()
    return any(record.id in ids for record in records_of(billed))
