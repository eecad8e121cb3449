"""Carries over into a restored backup what happened since it was made."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenbook.config.run_time import ERASURE, copy_name, read_copy, saved_copies
from tokenbook.keys.roles import OWNER
from tokenbook.ledger.bills import WouldSplitLine, bill_type, store_bills
from tokenbook.ledger.changes.log import Change, ChangeLog
from tokenbook.ledger.frozen import copy_frozen
from tokenbook.ledger.query import Query
from tokenbook.ledger.retention.erasure import ErasureNote
from tokenbook.ledger.retention.screening import possible_names
from tokenbook.ledger.retention.tombstones import id_hash, record_hashes, user_hash
from tokenbook.ledger.rows import RepriceEntry, records_of
from tokenbook.ledger.store import Store
from tokenbook.ledger.transfer import PAGE_ROWS, dump_rows
from tokenbook.model.errors import SettingsError
from tokenbook.model.merge import Row
from tokenbook.model.periods import HOUR_MS, SLOT_MS
from tokenbook.model.usage import SETTLED
from tokenbook.reconcile.statement.closed import ClosedMonths
from tokenbook.reconcile.statement.invoices import surrounding_span
from tokenbook.reconcile.statement.retention import frozen_users
from tokenbook.services.audit import SETTING_KINDS, AuditEntry, audit_entry
from tokenbook.services.context import AppContext
from tokenbook.services.erased_changes import texts_in_log
from tokenbook.services.prune import erase


def later_changes(current: ChangeLog, backup: ChangeLog) -> list[Change]:
    known = {change.id for change in backup.entries()}
    return [change for change in current.entries() if change.id not in known]


def net_changes(later: Iterable[Change], backup: ChangeLog) -> Iterator[AuditEntry]:
    """Yield the last change of each setting that differs from the backup's."""
    latest = {(c.kind, c.name): c for c in later if c.kind in SETTING_KINDS}
    for change in latest.values():
        old = backup.get(change.kind, change.name)
        if (value := old.value if old else None) != change.value:
            yield audit_entry(change, value)


def carry_over(changes: Iterable[Change], backup: ChangeLog) -> None:
    """Append the changes with their own times and actors."""
    last = backup.last()
    numbered = enumerate(changes, last.number + 1 if last else 1)
    backup.append(last, [replace(change, number=number) for number, change in numbered])


def carry_over_months(current: Store, backup: Store, all_bills: bool) -> None:
    """Copy what later closes froze, and the bills. A closed month's would otherwise be refunded."""
    copy_frozen(current, backup, skip=backup.frozen_ids())
    closed = ClosedMonths(current).closes
    spans = [Query().span_ms] if all_bills else map(surrounding_span, closed)
    for bill in (bill for span in spans for bill in current.read_bills(None, None, *span)):
        try:
            store_bills(backup, [bill])
        except WouldSplitLine:  # The older total was removed to make room for this bill.
            older = backup.read_bills(bill.provider, bill.account, bill.start_ms, bill.end_ms)
            with backup.writing():
                for old in (each for each in older if bill_type(each) == bill_type(bill)):
                    backup.delete_bill(old)
                backup.write_bills([bill])


def repeat_erasures(home: Path, current: Store | None, backup: AppContext) -> int:
    """Make the erasures that the backup lacks, and return how many users it had of those."""
    log, notes = backup.store.changes, dict[str, ErasureNote]()
    for file in (*saved_copies(home, ERASURE), home / copy_name(ERASURE)):
        with suppress(SettingsError):  # The tombstones have most of it too.
            notes |= read_copy(file, ErasureNote)
    made = {change.decode(ErasureNote) for change in log.page(ERASURE)}
    notes = {name: note for name, note in notes.items() if note not in made}
    if not notes and not (current and current.has_summaries(Query())):
        return 0
    names = {user_hash(name): name for name in _names_in(backup.store, with_tags=bool(notes))}
    due = {(note.user_hash, note.time_ms): note for note in notes.values()}
    # An earlier release left only tombstones.
    tombstones = current.find_tombstones(names) if current else set()
    for tombstone in tombstones - backup.store.find_tombstones(names):
        due.setdefault(tombstone, ErasureNote(*tombstone))
    found = [note for note in due.values() if note.user_hash in names]
    for note in sorted(found, key=lambda note: note.time_ms):
        name, forget = names[note.user_hash], list(note.forget)
        erase(backup, name, forget, note.everywhere, apply=True, repeats_ms=note.time_ms)
    for name, note in notes.items():
        if note not in found:  # Another backup may have that user.
            log.put(OWNER.name, ERASURE, name, note)
    return len({note.user_hash for note in found})


def _names_in(store: Store, with_tags: bool) -> set[str]:
    texts = {str(user) for (user,) in store.totals(Query(("user",))) if user}
    texts.update(texts_in_log(store.changes), frozen_users(store))
    if with_tags:  # A user with no calls can still be named in those of others.
        columns = "feature", "session", "tags"
        for feature, session, tags in store.stream(columns, Query(), *Query().span_ms):
            texts.update(
                (feature or "", session or "", *msgspec.json.decode(tags or "{}").values())
            )
    return possible_names(texts - {""}, texts)


class LaterCalls:
    """The rows with a call, or a call's result, that the backup lacks."""

    def __init__(self, current: Store, backup: Store) -> None:
        self._current, self._backup = current, backup
        self._ids_near = lru_cache(maxsize=1)(self._read_ids_near)
        # The calls that `rows` has found so far.
        self.count = 0

    def rows(self) -> Iterator[tuple[Row, list[RepriceEntry]]]:
        rows = (row for span in self._changed_spans() for row in dump_rows(self._current, span))
        while page := list(islice(rows, PAGE_ROWS)):
            records = records_of(row for row, _ in page)
            stored = self._backup.records(record.id for record in records)
            pruned = self._pruned([id_hash(r.id) for r in records if r.id not in stored])
            newer = {
                r.id
                for r in records
                if id_hash(r.id) not in pruned
                and (r.id not in stored or r.revision > stored[r.id].revision)
            }
            for row, reprices in page:
                if any(record.id in newer for record in records_of([row])):
                    calls = self._lacking(row) if row.call.summarizes else 1
                    self.count += calls * (row.call.usage_status != SETTLED)
                    if calls:
                        yield row, reprices

    def _changed_spans(self) -> Iterator[Query]:
        """An hour with the same version in both ledgers has the same calls."""
        ours, theirs = (s.hour_versions(*Query().span_ms) for s in (self._current, self._backup))
        for is_same, run in groupby(sorted(ours), lambda hour: ours[hour] == theirs.get(hour)):
            if not is_same:
                hours = list(run)
                yield Query(start_ms=hours[0] * HOUR_MS, end_ms=(hours[-1] + 1) * HOUR_MS)

    def _pruned(self, hashes: Collection[int]) -> set[int]:
        return {hashed for hashed, _ in self._backup.find_tombstones(hashes)}

    def _lacking(self, summary: Row) -> int:
        """Count a summary's calls that the backup has neither as rows nor in its own summaries."""
        hashes = record_hashes(summary.call) - self._ids_near(summary.call.time_ms // SLOT_MS)
        return min(len(hashes - self._pruned(hashes)), summary.call.weight)

    def _read_ids_near(self, slot: int) -> set[int]:
        period = Query(start_ms=(slot - 1) * SLOT_MS, end_ms=(slot + 2) * SLOT_MS)
        return {id_hash(record.id) for record in records_of(self._backup.rows(period))}
