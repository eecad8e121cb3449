"""Stores one batch of an import, together with the bookmarks of the files that it came from."""

from functools import partial

import msgspec
from msgspec.structs import replace

from tokenbook.importers.preview import PreviewStore
from tokenbook.ledger.bookmarks import Occurrences, save_bookmark
from tokenbook.ledger.imports import ImportEntry, ImportStore
from tokenbook.ledger.records import RecordStore, WriteResult
from tokenbook.ledger.rows import RepriceEntry
from tokenbook.ledger.undo import claim_records
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.model.periods import MINUTE_MS

_TIMES = ("time_ms", "price_time_ms", "latency_ms", "first_token_ms")


class PricedBatch(msgspec.Struct, kw_only=True):
    """Everything that one transaction of an import writes."""

    records: list[Call]
    calls: int
    reprices: list[RepriceEntry]
    # The ids of the records that may correct the stored ones, and whether options do so too.
    correctable: set[str]
    has_overrides: bool
    # The ids of the logged calls whose billing an option decides.
    billed_by_option: set[str]
    # By the file's path.
    bookmarks: dict[bytes, bytes]
    occurrences: list[Occurrences]


class BatchResult(msgspec.Struct):
    """What storing a batch did, and the import's entry afterwards."""

    changes: WriteResult
    duplicate: int
    entry: ImportEntry


def write_batch(store: ImportStore, entry: ImportEntry, batch: PricedBatch) -> BatchResult:
    """Call it inside `Store.writing`."""
    records = batch.records
    if isinstance(store, PreviewStore):
        records = store.prepare(records)
    if batch.billed_by_option:
        records = _override_billing(store, records, batch.billed_by_option)
    if batch.correctable:
        records = _supersede_stored(store, records, batch.correctable, batch.has_overrides)
    changes = add_claimed(store, entry, records)
    duplicate = max(batch.calls - changes.added - changes.updated, 0)
    store.add_reprices(batch.reprices)
    if records:
        entry.added += changes.added
        entry.updated += changes.updated
        entry.duplicate += duplicate
        store.save_import(entry)
    for path, bookmark in batch.bookmarks.items():
        save_bookmark(store, path, bookmark)
    for occurrences in batch.occurrences:
        occurrences.save(store)
    return BatchResult(changes, duplicate, entry)


def add_claimed(store: ImportStore, entry: ImportEntry, records: list[Call]) -> WriteResult:
    """Store records as an import's. Call it inside `Store.writing`."""
    return store.add(records, partial(claim_records, store, entry))


def _override_billing(store: RecordStore, records: list[Call], ids: set[str]) -> list[Call]:
    """Let the import's option outrank what the user said of these logged calls before."""
    stored = store.records(ids)

    def outranking(record: Call, known: Call) -> Call:
        differs = (known.billing == SUBSCRIPTION) != (record.billing == SUBSCRIPTION)
        return replace(record, billing_changes=known.billing_changes + differs)

    return [
        outranking(record, stored[record.id])
        if record.id in ids and record.id in stored
        else record
        for record in records
    ]


def _supersede_stored(
    store: RecordStore, records: list[Call], ids: set[str], has_overrides: bool
) -> list[Call]:
    """Let a second import correct the options of the first, or what its log said of a call.

    A record that contradicts the stored one gets a higher revision. Call it inside `Store.writing`.
    """
    if not (stored := store.records(ids)):
        return records
    return [
        _next_version(record, known, has_overrides)
        if record.id in ids and (known := stored.get(record.id))
        else record
        for record in records
    ]


def _next_version(record: Call, known: Call, has_overrides: bool) -> Call:
    if record.retold and _is_shortened(record.price_time_ms, known.price_time_ms):
        record = replace(record, **{field: getattr(known, field) for field in _TIMES})
    is_newer = _corrects(record, known, has_overrides)
    return replace(record, revision=known.revision + 1) if is_newer else record


def _corrects(record: Call, known: Call, has_overrides: bool) -> bool:
    if record.retold and _detail(record) < _detail(known):  # As in an export with fewer columns.
        return False
    if record.retold and known.assumption and not record.assumption:
        return True
    # An assumption does not take the place of what an option or an earlier file said.
    may_reprice = has_overrides or (record.retold and (known.assumption or not record.assumption))
    if may_reprice and _priced_fields(record) != _priced_fields(known):
        return True
    is_untimed = record.price_time_ms is None and known.price_time_ms is not None
    return not is_untimed and _logged_fields(record) != _logged_fields(known)


def _is_shortened(time_ms: int | None, exact_ms: int | None) -> bool:
    """Whether a time is the other without its seconds or their fraction."""
    if not exact_ms or time_ms == exact_ms:
        return False
    return time_ms in (exact_ms - exact_ms % MINUTE_MS, exact_ms - exact_ms % 1000)


def _detail(record: Call) -> tuple[bool, bool]:
    return record.usage_status == "final", not (record.stated_nanos and record.assumption)


def _priced_fields(record: Call) -> tuple[object, ...]:
    lines = [(line.model, line.kind, line.quantity) for line in record.charges]
    return record.provider, record.account, record.model, record.tier, record.stated_nanos, lines


def _logged_fields(record: Call) -> tuple[object, ...]:
    return record.price_time_ms, record.feature, record.user, record.session, record.tags
