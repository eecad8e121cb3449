"""Lets a second import correct what the options of the first said of a bare reply."""

from msgspec.structs import replace

from tokenbook.ledger.store import Store
from tokenbook.model.call import Call


def restated(store: Store, records: list[Call]) -> list[Call]:
    """Each record outranks the stored one that it contradicts. Call it inside `Store.writing`."""
    stored = store.records(
        record.id for record in records if record.source == "import" and not record.endpoint
    )
    return [
        replace(record, revision=known.revision + 1)
        if (known := stored.get(record.id)) and _as_told(known) != _as_told(record)
        else record
        for record in records
    ]


def _as_told(record: Call) -> tuple[object, ...]:
    lines = [(line.model, line.kind, line.quantity) for line in record.charges]
    return record.provider, record.account, record.model, record.tier, lines
