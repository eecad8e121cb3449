"""What has been read and not stored yet, and the counts of what became of the rest."""

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from tokenbook.importers.agents.log import LoggedCall
from tokenbook.importers.exports import ExportedCall
from tokenbook.importers.lines import ParsedLine
from tokenbook.ledger.rows import RepriceEntry
from tokenbook.ledger.store import Store
from tokenbook.model.call import Call
from tokenbook.model.usage import SETTLED


def _supersede_stored(store: Store, records: list[Call]) -> list[Call]:
    """Each record outranks the stored one that it contradicts. Call it inside `Store.writing`."""
    stored = store.records(
        record.id for record in records if record.source == "import" and not record.endpoint
    )
    return [
        replace(record, revision=known.revision + 1)
        if (known := stored.get(record.id))
        and _overridable_fields(known) != _overridable_fields(record)
        else record
        for record in records
    ]


def _overridable_fields(record: Call) -> tuple[object, ...]:
    lines = [(line.model, line.kind, line.quantity) for line in record.charges]
    return record.provider, record.account, record.model, record.tier, lines


BATCH_RECORDS = 5000
_EXAMPLES = 3


class FileCount(msgspec.Struct):
    """A count of files, and the first few of them."""

    count: int = 0
    examples: list[str] = []

    def add(self, name: str) -> None:
        self.count += 1
        if self.count <= _EXAMPLES:
            self.examples.append(name)

    def __str__(self) -> str:
        more = ", ..." if self.count > len(self.examples) else ""
        return f"{self.count:,} ({', '.join(self.examples)}{more})"


class ImportOutcome(msgspec.Struct):
    """Counts of calls by what became of them, and of lines and files that gave none."""

    added: int = 0
    updated: int = 0
    duplicate: int = 0
    free: int = 0
    rejected: int = 0
    # The duplicates that an earlier import read, and this one did not have to.
    read_before: int = 0
    # Records of the duplicates that are in summaries.
    pruned: int = 0
    # Files in folders that hold no usage.
    passed_over: FileCount = msgspec.field(default_factory=FileCount)
    # Files that count tokens, and yet gave no call.
    unread: FileCount = msgspec.field(default_factory=FileCount)
    has_agent_calls: bool = False
    # Whether some of them have no reply id, and so cannot be matched to a call seen live.
    some_lack_ids: bool = False
    # Whether some of them were in the ledger as spend, and so remain.
    some_stay_billed: bool = False


class ImportBatch:
    def __init__(
        self,
        store: Store,
        price: Callable[[Iterable[LoggedCall]], list[Call]],
        outcome: ImportOutcome,
        restates: bool,
    ) -> None:
        """`restates` is whether options describe the bare replies."""
        self._store, self._price, self._outcome, self._restates = store, price, outcome, restates
        self._empty()

    def _empty(self) -> None:
        self._records: list[Call] = []
        self._restored: list[Call] = []
        self._logged: dict[str, LoggedCall] = {}
        self._reprices: list[RepriceEntry] = []
        self._calls = 0

    @property
    def is_full(self) -> bool:
        return len(self._records) + len(self._restored) + len(self._logged) >= BATCH_RECORDS

    def add(self, found: ParsedLine) -> int:
        """Returns the number of calls that were told."""
        if isinstance(found, list):
            self._records += found
            calls = sum([record.usage_status != SETTLED for record in found])
        elif isinstance(found, ExportedCall):
            self._restored += [*found.records, *found.settled]
            self._reprices += found.reprices
            calls = 1
        else:
            for logged in found:
                known = self._logged.get(logged.key)
                if known is None or logged.outranks(known):
                    self._logged[logged.key] = logged
            calls = len(found)
        self._calls += calls
        return calls

    def store(self, alongside: Callable[[], None]) -> None:
        """`alongside` writes what must be committed with the rows or not at all."""
        # Priced before the lock is taken, so that other writers get their turn.
        retold = self._price(self._logged.values())
        with self._store.writing():
            records = (
                _supersede_stored(self._store, self._records) if self._restates else self._records
            )
            changes = self._store.add(records + self._restored + retold)
            self._store.add_reprices(self._reprices)
            alongside()
        outcome = self._outcome
        outcome.added += changes.added
        outcome.updated += changes.updated
        outcome.pruned += changes.pruned
        outcome.duplicate += max(self._calls - changes.added - changes.updated, 0)
        outcome.some_lack_ids |= not all(record.response_id for record in retold)
        outcome.some_stay_billed |= changes.some_stay_billed
        self._empty()
