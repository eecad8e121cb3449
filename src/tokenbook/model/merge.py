"""Merges records into rows, so that each request that was sent is one row.

1. Of each request's records, such as its start and its result, the latest is kept.
2. `matching.py` groups the records that different witnesses made of one call.
3. `figures.py` builds each group's row.

The rows depend only on the set of records, not on their order or on how often each arrived. This
module also builds the records that amend a row.
"""

from collections.abc import Collection, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.call import LOST, STARTED, SUBSCRIPTION, Call
from tokenbook.model.figures import (
    Pricer,
    Row,
    best_figures,
    billing_rank,
    billing_terms,
    build_row,
    row_of,
    with_cost_of,
)
from tokenbook.model.matching import are_unrelated, group_by_call

__all__ = [
    "Pricer",
    "Row",
    "billing_record",
    "correction_record",
    "latest_per_request",
    "lost_record",
    "merge",
    "release_record",
    "without_ended_starts",
]


def merge(records: Iterable[Call], price: Pricer, crowded: Collection[str] = ()) -> list[Row]:
    """`crowded` names the crowded response ids of which only some records are given."""
    latest = latest_per_request(records, price)
    if are_unrelated(latest):
        return list(map(row_of, latest))
    return [build_row(call, price) for call in group_by_call(latest, crowded)]


def latest_per_request(records: Iterable[Call], price: Pricer) -> Collection[Call]:
    """Keep one record for each request. A logged call keeps the best claim on its billing."""
    latest: dict[str, Call] = {}
    deciding: dict[str, Call] = {}
    for record in records:
        known = latest.setdefault(record.id, record)
        if known is not record:
            if record.retold:
                deciding[record.id] = max(deciding.get(record.id, known), record, key=billing_rank)
            if _supersedes(record, known):
                latest[record.id] = record
    for call_id, claim in deciding.items():
        if billing_rank(record := latest[call_id]) != billing_rank(claim):
            grounds = {name: getattr(claim, name) for name in ("billing_proven", "billing_changes")}
            terms = billing_terms(record, claim)
            record = replace(record, **grounds, **terms)
            latest[call_id] = price(record) if terms else record
    return latest.values()


def without_ended_starts(records: list[Call]) -> list[Call]:
    """Leave out the start records that a later one of these replaces. No row depends on them."""
    ended = {record.id for record in records if record.revision > STARTED}
    return [
        record
        for record in records
        if record.revision > STARTED
        or record.id not in ended
        or record.retold
        or record.reported_nanos is not None
    ]


def _supersedes(record: Call, known: Call) -> bool:
    new, old = record.precedence, known.precedence
    return new > old if new != old else _replay_rank(record) > _replay_rank(known)


def _replay_rank(record: Call) -> tuple[Any, ...]:
    """An amended record outranks a replay, and the earlier of two replays outranks the later."""
    # Logs copy lines from each other, and may give the copy a later time.
    logged_ms = record.time_ms if record.retold else 0
    is_billed = record.billing != SUBSCRIPTION
    amended = record.corrections, record.repriced
    # A stream's start record is written again when its hold grows.
    held = (record.held_nanos or 0) + (record.token_hold or 0) if record.revision == STARTED else 0
    earliness = -logged_ms, -record.recorded_ms
    return amended, held, earliness, is_billed, msgspec.json.encode(record)


def correction_record(row: Row, priced: Call) -> Call:
    """The record that gives a row the cost of `priced`, whatever is replayed afterwards."""
    best = with_cost_of(best_figures(_inner_records(row)), priced)
    return replace(best, corrections=best.corrections + 1) if best.client_reported else best


def billing_record(row: Row, billing: str) -> Call:
    """The record, once it is priced, that gives a logged call the user's answer on its billing."""
    changes = max(each.billing_changes for each in row.records or (row.call,)) + 1
    return replace(best_figures(_inner_records(row)), billing=billing, billing_changes=changes)


def release_record(row: Row) -> Call:
    """The record that makes budgets count only a row's known cost, whatever is replayed later."""
    origin = next((each for each in row.records if each.id == row.call.id), row.call)
    return replace(origin, held_nanos=None, released=True, repriced=origin.repriced + 1)


def lost_record(start: Call, note: str = "tokenbook stopped while the call was in flight") -> Call:
    """The record of a call whose result may never arrive. A late result replaces it."""
    return replace(start, revision=LOST, writer=None, usage_status="missing", usage_note=note)


def _inner_records(row: Row) -> list[Call]:
    """The records that a row's figures may come from."""
    if len(row.records) < 2:
        return [*row.records] or [row.call]
    calls = group_by_call(row.records, ())
    return [record for call in calls for record in call.records]
