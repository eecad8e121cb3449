"""A store: one database behind the ledger, made up of several roles.

| Role            | Module         | What a new store provides                                   |
| --------------- | -------------- | ----------------------------------------------------------- |
| `CallReader`    | `reader.py`    | A `SqlBuilder`, ways to run its SQL, and a few aggregations |
| `RecordStore`   | `records.py`   | Looking up and writing rows, tombstones and reprice history |
| `BillStore`     | `bills.py`     | Reading and writing bills                                   |
| `BookmarkStore` | `bookmarks.py` | Only the path of a local SQLite file                        |
| `ImportStore`   | `imports.py`   | Writing two small tables, and deleting records              |
| `FrozenStore`   | `frozen.py`    | A table of compressed parts, and calls as columns           |
| `ChangeLog`     | `changes/`     | An append that only one writer can make at each position    |
| `Maintenance`   | This one       | Checking, repairing and purging                             |

Code that uses a store names the narrowest role that it needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import tzinfo
from typing import Protocol

from msgspec.structs import replace

from tokenbook.ledger.bills import BillStore
from tokenbook.ledger.changes.log import ChangeLog
from tokenbook.ledger.frozen import FrozenStore
from tokenbook.ledger.imports import ImportStore
from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.records import MergeObserver, RelatedRows, WriteResult
from tokenbook.ledger.retention.screening import import_summaries, screen_records
from tokenbook.model.call import Call
from tokenbook.model.units import Unit


class Maintenance(ABC):
    """The role of a store that looks after what it derives from the calls."""

    @abstractmethod
    def set_zone(self, zone: str) -> None:
        """Set this process's home time zone. Nothing that is stored changes."""

    def align_rollups(self) -> None:
        """Rebuild whatever is summed by the days of another zone. A read never calls this."""
        return

    def keep_budget_totals(self, groupings: Collection[tuple[str, ...]]) -> None:
        """Take one short step towards having totals by just these lists of dimensions.

        They only make budgets' queries faster, so a store need not have them.
        """
        return

    @abstractmethod
    def faults(self) -> list[str]:
        """Check the ledger's integrity, and describe each fault in a sentence."""

    @contextmanager
    def finding_faults(self) -> Iterator[Callable[[], list[str]]]:
        """Yield a function like `faults`. The store may begin its checks in the meantime."""
        yield self.faults

    @abstractmethod
    def repair(self) -> None:
        """Rebuild everything that is derived from the calls."""

    @abstractmethod
    def purge(self, is_unwanted: Callable[[str], bool] | None) -> None:
        """Remove all traces of deleted rows from the disk, and the unwanted bookmarks."""


class SpendChanges(Protocol):
    """The changes of spend since the budget counters were last synced."""

    def cursor(self) -> str | None:
        """Identify the point at which the log starts. Return None if no log is being kept."""

    def are_waiting(self) -> bool: ...

    def totals(self, by: tuple[str, ...], zone: tzinfo, unit: Unit) -> dict[Group, int]: ...

    def spans(self, by: tuple[str, ...], unit: Unit) -> dict[Group, tuple[int, int, int]]:
        """Return each group's total, and the times of its first and its last call."""

    def restart(self) -> str:
        """Clear the log, and return its new cursor."""

    def stop(self) -> None: ...


class Store(ImportStore, BillStore, FrozenStore, Maintenance):
    """All the roles together. `SqliteStore` and `ClickHouseStore` are the implementations."""

    @property
    def changes(self) -> ChangeLog:
        """The run-time state. On a server, call its `refresh` to see other machines' changes."""
        return ChangeLog(self._path.parent, self.db, self.writing)

    @property
    def spend_changes(self) -> SpendChanges | None:
        """The log of changes, or None for a shared store, which has no transaction to log in."""
        return None

    def add(
        self,
        records: Iterable[Call],
        observer: MergeObserver | None = None,
        related: RelatedRows | None = None,
    ) -> WriteResult:
        records, imported, pruned = list(records), 0, 0
        if summaries := [record for record in records if record.summarizes]:
            stored = self.rows_containing([summary.id for summary in summaries])
            imported = import_summaries(self, [each for each in summaries if each.id not in stored])
            records = [each for each in records if not each.summarizes or each.id in stored]
        if records and self.has_summaries(Query()):
            admitted, pruned = screen_records(self, records)
            records, related = admitted, related if admitted == records else None
        result = self.merge_records(records, observer, related) if records else WriteResult()
        return replace(result, added=result.added + imported, pruned=pruned)
