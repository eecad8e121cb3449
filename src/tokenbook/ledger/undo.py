"""Makes an import's claims while it runs, and undoes it by removing them. See `imports.py`."""

import time
from collections.abc import Collection, Iterable
from contextlib import nullcontext

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.bodies import BodyStore
from tokenbook.ledger.imports import (
    NO_IMPORT,
    PAGE_CLAIMS,
    ImportClaim,
    ImportEntry,
    ImportStore,
    RecordRemoval,
)
from tokenbook.ledger.query import Query
from tokenbook.ledger.records import CostChanges
from tokenbook.ledger.rows import encode, records_of
from tokenbook.ledger.upgrade import decode_record
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.model.merge import Row, latest_per_request, merge
from tokenbook.model.usage import SETTLED

# The fields that may differ between two readings of one line, or that `reprice` changes.
_INCIDENTAL = dict.fromkeys((
    "recorded_ms", "revision", "repriced", "corrections", "cost_nanos", "cost_status", "cost_note",
    "billing_proven", "billing_changes",
    "billing", "list_nanos", "list_status", "likely_nanos", "likely_basis", "charges", "prefixes",
))  # fmt: skip
# SQLite has no queue for its write lock. A writer that waits for it tries again every 0.1 seconds.
_PAUSE_SECONDS = 0.12


def is_same_version(one: Call, other: Call) -> bool:
    """Whether two records with one id say the same of their call, whenever each was priced."""
    if one is other or replace(one, recorded_ms=other.recorded_ms) == other:
        return True
    return _content(one) == _content(other)


def _content(record: Call) -> tuple[object, ...]:
    fields = replace(record, time_ms=record.price_time_ms and record.time_ms, **_INCIDENTAL)
    lines = [(line.model, line.kind, line.quantity) for line in record.charges]
    return fields, lines, record.billing == SUBSCRIPTION


def _by_id(rows: Iterable[Row]) -> dict[str, Call]:
    return {record.id: record for record in records_of(rows)}


def _cost_of(rows: Iterable[Row]) -> int:
    return sum([row.call.cost_nanos or 0 for row in rows])


def claim_records(
    store: ImportStore,
    entry: ImportEntry,
    records: list[Call],
    before: Collection[Row],
    after: Collection[Row],
) -> None:
    """Claim the records of one merge for an import. With its first two arguments, an observer."""
    old, new = _by_id(before), _by_id(after)
    own = {record.id: record for record in latest_per_request(records, store.price)}
    # A merge also amends the other records of a row, which their claims must survive.
    amended = {key for key, record in old.items() if not is_same_version(record, new[key])}
    stored = store.claims_on(amended | (old.keys() & own.keys()))
    claims = []
    for key in amended | own.keys():
        if key not in old:
            claims.append(_claim(entry.id, own[key], new[key]))
            continue
        texts = stored.get(key) or ({NO_IMPORT: ""} if key in own else {})
        versions = {by: decode_record(text) if text else old[key] for by, text in texts.items()}
        if key in own:
            seen = filter(None, (versions.get(entry.id), own[key]))
            (versions[entry.id],) = latest_per_request(seen, store.price)
        wanted = (_claim(by, version, new[key]) for by, version in versions.items())
        claims += [c for c in wanted if c.version != stored.get(key, {}).get(c.import_id)]
    store.save_claims(sorted(claims))
    entry.cost_nanos += _cost_of(after) - _cost_of(before)
    if times := [record.time_ms for record in records if record.price_time_ms]:
        entry.first_ms = min(*times, entry.first_ms or times[0])
        entry.last_ms = max(*times, entry.last_ms or 0)


def _claim(import_id: str, version: Call, standing: Call) -> ImportClaim:
    text = "" if is_same_version(version, standing) else encode(version).decode()
    return ImportClaim(version.id, import_id, text)


class UndoCounts(msgspec.Struct):
    """What undoing an import does to the calls that it read."""

    removed: int = 0
    # Calls that another source or import saw too. Those that are `changed` go back to its figures.
    kept: int = 0
    changed: int = 0
    # Records that are counted in summaries by now, which cannot be taken apart.
    pruned: int = 0
    cost_nanos: int = 0


class ImportUndo:
    """Undoes imports page by page, or only counts what that would do. It can be repeated."""

    def __init__(self, store: ImportStore, bodies: BodyStore | None) -> None:
        """With no `bodies`, which are deleted with their calls, nothing is changed."""
        self._store, self._bodies = store, bodies
        self.counts, self.changes = UndoCounts(), CostChanges()

    def undo(self, import_ids: Collection[str]) -> None:
        store, has_summaries = self._store, self._store.has_summaries(Query())
        # Records that were handled early, because they are related to those of an earlier page.
        done: set[str] = set()
        for import_id in import_ids:
            for page in store.claim_pages(import_id):
                ids = {claim.record_id for claim in page} - done
                with store.writing() if self._bodies else nullcontext():
                    handled = self._undo_records(import_ids, ids) if ids else set()
                    if self._bodies:
                        store.delete_claims(page)
                if self._bodies and len(page) == PAGE_CLAIMS:
                    time.sleep(_PAUSE_SECONDS)
                self.counts.pruned += len(ids - handled) * has_summaries
                done |= handled - ids if len(import_ids) == 1 else handled
            if self._bodies:
                with store.writing():
                    store.delete_import(import_id)

    def _undo_records(self, import_ids: Collection[str], ids: set[str]) -> set[str]:
        """Return the ids of the imports' records that were found, with related ones."""
        store = self._store
        before = store.rows_around(store.rows_containing(ids).values())
        stored = _by_id(row for row in before.rows.values() if not row.call.summarizes)
        claims = store.claims_on(stored)
        own = {key for key, by in claims.items() if not by.keys().isdisjoint(import_ids)}
        touched = [row for row in before.rows.values() if not own.isdisjoint(_by_id([row]))]
        changes = {}
        for key, record in _by_id(touched).items():
            others = [text for by, text in claims.get(key, {}).items() if by not in import_ids]
            if key in claims and (kept := self._version_to_keep(record, others)) is not record:
                changes[key] = kept
        records = (changes.get(key, record) for key, record in _by_id(before.rows.values()).items())
        rows = merge(filter(None, records), store.price, before.crowded)
        removal = RecordRemoval(changes, before, {row.call.id: row for row in rows})
        self._count(touched, removal)
        if self._bodies and changes:
            store.remove_records(removal)
            self._bodies.erase(removal.deleted_ids)
        return own

    def _version_to_keep(self, record: Call, texts: list[str]) -> Call | None:
        if not texts:
            return None
        if "" in texts:
            return record
        (version,) = latest_per_request(map(decode_record, texts), self._store.price)
        if is_same_version(version, record):
            return record
        return self._store.price(version) if self._store.reprices([record.id]) else version

    def _count(self, touched: list[Row], removal: RecordRemoval) -> None:
        counts, after = self.counts, removal.after
        row_of = {record.id: row for row in after.values() for record in records_of([row])}
        for row in touched:
            remains = (row_of[key].call for key in _by_id([row]) if key in row_of)
            if row.call.usage_status == SETTLED:
                continue
            if (call := next(remains, None)) is None:
                counts.removed += 1
            elif call == row.call:
                counts.kept += 1
            else:
                counts.changed += 1
        old, new = ({key: row.call for key, row in x.items()} for x in (removal.before.rows, after))
        self.changes.add(
            (call for key, call in old.items() if new.get(key) != call),
            (call for key, call in new.items() if old.get(key) != call),
        )
        counts.cost_nanos += _cost_of(after.values()) - _cost_of(removal.before.rows.values())
