"""Collects imported records, stores them in batches, and counts what happened to each."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from tokenbook.importers.agents.billing import Decision, LogBilling
from tokenbook.importers.agents.log import BestCalls, PricedCall, meter_logged_calls
from tokenbook.importers.corrections import EarlierImport
from tokenbook.importers.exports import ExportedCall
from tokenbook.importers.history.comparison import Comparison
from tokenbook.importers.lines import ParsedLine
from tokenbook.importers.options import ImportOptions
from tokenbook.importers.preview import PreviewStore
from tokenbook.importers.responses import OwnRecords
from tokenbook.importers.writer import BatchResult, PricedBatch, add_claimed, write_batch
from tokenbook.importers.writer_process import WriterProcess
from tokenbook.ledger.bookmarks import Occurrences
from tokenbook.ledger.imports import ImportEntry, ImportStore
from tokenbook.ledger.rows import RepriceEntry
from tokenbook.model.call import Call
from tokenbook.model.usage import SETTLED
from tokenbook.pricing.book import PriceBook
from tokenbook.reconcile.statement.notices import ClosedMonthNotice

BATCH_RECORDS = 5000
# A shorter import would not regain the time that it takes to start a process.
SECOND_PROCESS_ABOVE = 15_000
_EXAMPLES = 3


class FileCount(msgspec.Struct):
    """A number of files, with the names of the first few."""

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
    """What an import did with each call, and which lines and files yielded none."""

    import_id: str | None = None
    added: int = 0
    updated: int = 0
    duplicate: int = 0
    free: int = 0
    rejected: int = 0
    # Duplicates that were skipped unread, because an earlier import had read them.
    read_before: int = 0
    # Duplicates of calls that have been pruned into summaries.
    pruned: int = 0
    # Files found in a folder that contain no usage.
    skipped: FileCount = msgspec.field(default_factory=FileCount)
    # Files that have token counts, but from which no call could be read.
    unread: FileCount = msgspec.field(default_factory=FileCount)
    has_agent_calls: bool = False
    billing_decisions: set[Decision] = set()
    # Some agent calls were already in the ledger as billed, and stay billed.
    some_stay_billed: bool = False
    # By how much the ledger's total has changed.
    cost_nanos: int = 0
    # Calls that came with no time.
    undated: int = 0
    # Rows that do not say whether their input includes the cache.
    unclear_cache: int = 0
    # Earlier imports of the same files.
    earlier: list[EarlierImport] = []
    interrupted: bool = False
    comparisons: list[Comparison] = []
    # The zone in which times that have none were read, if the user named none.
    assumed_zone: str | None = None
    closed_months: list[ClosedMonthNotice] = []

    @property
    def calls_read(self) -> int:
        return self.added + self.updated + self.duplicate - self.read_before


class ImportBatch:
    """The records that have been read and not yet stored."""

    def __init__(
        self,
        home: Path,
        store: ImportStore,
        book: PriceBook,
        options: ImportOptions,
        billing: LogBilling,
        entry: ImportEntry,
    ) -> None:
        self._store, self._book, self._options, self.entry = store, book, options, entry
        self._home, self._billing = home, billing
        # Only the home folder's own SQLite ledger is written by a second process.
        self._is_local = not (store.is_shared or isinstance(store, PreviewStore))
        self._process: WriterProcess | None = None
        self._stored_records, self._size = 0, BATCH_RECORDS
        self.outcome = ImportOutcome()
        self._reset()

    def _reset(self) -> None:
        self._records: list[Call] = []
        # The ids of those that may correct the stored ones.
        self._correctable: set[str] = set()
        self._exported: list[Call] = []
        self._logged = BestCalls()
        self._priced: dict[str, PricedCall] = {}
        self._reprices: list[RepriceEntry] = []
        self._calls = 0

    @property
    def is_full(self) -> bool:
        logged = len(self._logged) + len(self._priced)
        return len(self._records) + len(self._exported) + logged >= self._size

    def add(self, parsed: ParsedLine) -> int:
        """Add a parsed line, and return the number of calls in it."""
        if isinstance(parsed, list):
            self._records += parsed
            if self._options.has_overrides or type(parsed) is OwnRecords:
                self._correctable.update([record.id for record in parsed if not record.endpoint])
            calls = sum([record.usage_status != SETTLED for record in parsed])
        elif isinstance(parsed, ExportedCall):
            self._exported += [*parsed.records, *parsed.settled]
            self._reprices += parsed.reprices
            calls = 1
        else:
            self._logged.add(parsed)
            calls = len(parsed)
        self._calls += calls
        return calls

    def add_priced(self, calls: list[PricedCall], appearances: int) -> None:
        """Add the calls of a log that another process has read."""
        self._price_logged()  # Of two equal copies, the first to be read is kept.
        self._keep_best(calls)
        self._calls += appearances

    def _price_logged(self) -> None:
        self._keep_best(meter_logged_calls(self._book, self._billing, self._logged.values()))
        self._logged.clear()

    def _keep_best(self, calls: list[PricedCall]) -> None:
        for call in calls:
            if call.precedence > self._priced.setdefault(call.record.id, call).precedence:
                self._priced[call.record.id] = call

    def store(
        self,
        bookmarks: dict[bytes, bytes],
        occurrences: list[Occurrences],
        in_background: bool,
        more_records: Callable[[], list[Call]] | None = None,
    ) -> None:
        """Store the batch. `more_records` is called after that, in the same transaction.

        With `in_background`, it may still be being stored until the next call or `close`.
        """
        # Price before taking the write lock, so that other writers are not held up.
        self._price_logged()
        logged = [each.record for each in self._priced.values()]
        self.outcome.billing_decisions.update([each.decision for each in self._priced.values()])
        batch = PricedBatch(
            records=self._records + self._exported + logged,
            calls=self._calls,
            reprices=self._reprices,
            correctable=self._correctable,
            has_overrides=self._options.has_overrides,
            billed_by_option={each.id for each in logged} if self._options.billing else set(),
            bookmarks=bookmarks,
            occurrences=occurrences,
        )
        self._stored_records += len(batch.records)
        if in_background and self._stored_records > SECOND_PROCESS_ABOVE and self._is_local:
            self._process = self._process or WriterProcess(self._home, self._count)
            self._process.write(self.entry, batch)
            # Each commit rewrites much of the index of response ids, however few it adds.
            self._size = 2 * BATCH_RECORDS
        else:
            self.wait()
            with self._store.writing():
                result = write_batch(self._store, self.entry, batch)
                if more_records:
                    add_claimed(self._store, self.entry, more_records())
            self._count(result)
        undated = [r for r in self._records if r.is_undated_import and r.cost_nanos]
        self.outcome.undated += len(undated)
        self._reset()

    def wait(self) -> None:
        """Wait until every batch so far is in the ledger."""
        if self._process:
            self._process.wait()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.close()

    def _count(self, result: BatchResult) -> None:
        outcome, changes = self.outcome, result.changes
        outcome.added += changes.added
        outcome.updated += changes.updated
        outcome.pruned += changes.pruned
        outcome.duplicate += result.duplicate
        outcome.some_stay_billed |= changes.some_stay_billed
        for name, value in msgspec.structs.asdict(result.entry).items():
            setattr(self.entry, name, value)
