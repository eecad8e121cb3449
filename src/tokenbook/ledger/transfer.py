"""Copies calls out of a store: for an export, or into another store while both are in use."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path

from tokenbook.ledger.bookmarks import copy_progress
from tokenbook.ledger.database import transaction
from tokenbook.ledger.location import open_location_file, read_location, set_location
from tokenbook.ledger.query import Query
from tokenbook.ledger.records import RecordStore
from tokenbook.ledger.rows import RepriceEntry, records_of
from tokenbook.ledger.store import Store
from tokenbook.model.errors import LedgerError
from tokenbook.model.merge import Row
from tokenbook.model.periods import HOUR_MS
from tokenbook.providers.bills import Bill

PAGE_ROWS = BATCH_ROWS = 5000
# Where a query takes no round trip, pages that fit in the processor's cache are faster.
_LOCAL_PAGE_ROWS = 32
_ALL_TIME = Query().span_ms


def dump_rows(
    store: RecordStore, query: Query
) -> Generator[tuple[Row, list[RepriceEntry]], None, None]:
    """Yield rows with their reprice history, in order of time, including settled batch jobs."""
    with store.reading():
        rows = store.rows(query, with_settled=True)
        size = PAGE_ROWS if store.is_shared else min(PAGE_ROWS, _LOCAL_PAGE_ROWS)
        while page := list(islice(rows, size)):
            # A call that was repriced may since have been merged into another.
            owners = {each.id: row.call.id for row in page for each in row.records or (row.call,)}
            history = defaultdict(list)
            for change in store.reprices(owners):
                history[owners[change.call_id]].append(change)
            yield from [(row, history.get(row.call.id, [])) for row in page]


def all_bills(store: Store) -> list[Bill]:
    return store.read_bills(None, None, *_ALL_TIME)


class LedgerTransfer:
    """Copies one store into another hour by hour, and then switches the home folder over.

    The target records the version that each hour had when it was copied. That lets an interrupted
    transfer resume, and shows which hours have changed since.
    """

    def __init__(self, source: Store, target: Store) -> None:
        self._source, self._target = source, target

    @property
    def has_begun(self) -> bool:
        sql = "SELECT 1 FROM sqlite_master WHERE name = 'moved_hours'"
        return bool(self._target.db.execute(sql).fetchone())

    def begin(self) -> None:
        self._target.db.execute(
            "CREATE TABLE IF NOT EXISTS moved_hours (hour INTEGER PRIMARY KEY, mark INTEGER)"
        )

    def end(self) -> None:
        self._target.db.execute("DROP TABLE moved_hours")

    def copy_changes(self, advance: Callable[[int, int], None]) -> int:
        """Copy the changed hours and return the row count. `advance` gets hours done and in all."""
        # Read the versions first, so that an hour that changes from now on is copied again.
        versions = dict(sorted(self._source.hour_versions(*_ALL_TIME).items()))
        moved = dict(self._target.db.execute("SELECT hour, mark FROM moved_hours"))
        rows = hours = 0
        for is_moved, run in groupby(versions, lambda hour: moved.get(hour) == versions[hour]):
            batch = {hour: versions[hour] for hour in run}
            for more_rows, more_hours in [(0, len(batch))] if is_moved else self._copy(batch):
                rows, hours = rows + more_rows, hours + more_hours
                advance(hours, len(versions))
        return rows

    def _copy(self, versions: Mapping[int, int]) -> Iterator[tuple[int, int]]:
        source, target, waiting, last = self._source, self._target, dict(versions), None
        query = Query(start_ms=min(versions) * HOUR_MS, end_ms=(max(versions) + 1) * HOUR_MS)
        while waiting:
            with source.reading():
                rows = list(source.rows(query, last, BATCH_ROWS, with_settled=True))
                # Rows that are related must be copied together to merge the same way.
                records = records_of(source.related_rows(records_of(rows)).rows.values())
                reprices = source.reprices(record.id for record in records)
            last = rows[-1].call if len(rows) == BATCH_ROWS else None
            done = [hour for hour in waiting if not last or hour < last.time_ms // HOUR_MS]
            with target.writing():
                target.merge_records(records)
                target.add_reprices(reprices)
                moved = [(hour, waiting.pop(hour)) for hour in done]
                target.db.executemany("REPLACE INTO moved_hours VALUES (?, ?)", moved)
            yield len(rows), len(done)

    def copy_bills(self) -> None:
        with self._target.writing():
            self._target.write_bills(all_bills(self._source))

    def copy_imports(self) -> None:
        with self._target.writing():
            for entry in self._source.imports():
                self._target.save_import(entry)
            for claims in self._source.claim_pages():
                self._target.save_claims(claims)

    def has_other_changes(self) -> bool:
        """Return whether the target's change log is anything but the start of the source's."""
        source, target = self._source.changes, self._target.changes
        for log in (source, target):
            log.fetch_new()
        last = target.last()
        return last is not None and not source.has(last)

    def copy_change_log(self) -> None:
        """Entries keep their numbers and ids, so the home folder's copies stay valid."""
        source, target = self._source.changes, self._target.changes
        for log in (source, target):
            log.fetch_new()
        # An erasure may have rewritten what was copied earlier.
        pairs = zip(source.entries(), target.entries(), strict=False)
        target.rewrite([new for new, old in pairs if new != old and new.id == old.id])
        while (last := target.last()) != source.last():
            page = list(islice(source.entries(last.number if last else 0), BATCH_ROWS))
            if (last and not source.has(last)) or not target.append(last, page):
                raise LedgerError("Nothing was moved: another machine has written to the target.")

    def switch_over(self, home: Path) -> None:
        """Make the target the home's ledger in one commit. Call it in the source's `writing`."""
        source, target = self._source, self._target
        if not target.is_shared:
            with target.writing():
                copy_progress(source.db, target.db)
            copy_progress(None, source.db)
            set_location(source.db, None)
        elif source.is_shared:
            set_location(source.db, read_location(target.db))
        else:
            with closing(open_location_file(home)) as local, transaction(local):
                copy_progress(source.db, local)
                set_location(local, read_location(target.db))
