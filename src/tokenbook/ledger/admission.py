"""Keeps a call that has been pruned from coming back, and an erased name with it."""

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING

from tokenbook.ledger.query import NOT_SUMMARIES, Query
from tokenbook.ledger.retention.erasure import Erasure
from tokenbook.ledger.retention.tombstones import (
    RECORD_DETAIL,
    id_hash,
    index_tombstones,
    read_tombstones,
    response_hash,
    user_hash,
    was_pruned,
)
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.merge import Row
from tokenbook.model.periods import SLOT_MS
from tokenbook.model.usage import SETTLED

if TYPE_CHECKING:
    from tokenbook.ledger.store import Store

log = logging.getLogger(__name__)


def screened(store: "Store", records: list[Call]) -> tuple[list[Call], int]:
    """The records to store, and the number of calls that summaries hold already."""
    users = {user: user_hash(user) for user in {record.user for record in records} if user}
    hashes = {*users.values(), *(id_hash(record.id) for record in records)}
    hashes.update(response_hash(r.provider, r.response_id) for r in records if r.response_id)
    if not (known := index_tombstones(store.find_tombstones(hashes))):
        return records, 0
    erasures = {u: Erasure(u, max(known[hashed])) for u, hashed in users.items() if hashed in known}
    marked = {record.id for record in records if was_pruned(record, known)}
    # A row that was left, or came later, may share a reply's id with one that was pruned.
    stored = store.records(marked) if marked else {}
    admitted, pruned = [], set()
    for record in records:
        has_row = record.id in stored and stored[record.id].precedence >= record.precedence
        if record.id in marked and not has_row and was_pruned(record, known):
            pruned.add(record.id)
            if record.source != "import" and id_hash(record.id) not in known:
                admitted.append(_ended(record))
        elif (erasure := erasures.get(record.user or "")) and record.time_ms <= erasure.time_ms:
            admitted.append(erasure.cleared(record))
        else:
            admitted.append(record)
    return admitted, len(pruned)


def _ended(record: Call) -> Call:
    """A new request has fetched a pruned reply. Its start record must not stay as a call."""
    return Call(
        id=record.id,
        time_ms=record.time_ms,
        recorded_ms=record.recorded_ms,
        source=record.source,
        provider=record.provider,
        api=record.api,
        endpoint="",
        usage_status=SETTLED,
        client_reported=record.client_reported,
        revision=max(record.revision, FIRST_RESULT),
        reported_nanos=record.reported_nanos,
    )


def adopt(store: "Store", summaries: Collection[Call]) -> int:
    """Store summaries from an export in place of the calls that they hold. Returns how many."""
    ids = [
        {hashed for hashed, of in read_tombstones(each) if of == RECORD_DETAIL}
        for each in summaries
    ]
    held = {hashed for hashed, _ in store.find_tombstones(set().union(*ids))}
    new = []
    for summary, own in zip(summaries, ids, strict=True):
        if own.isdisjoint(held):
            new.append(summary)
            held |= own
        elif not own <= held:
            log.warning(
                "The summary %s of %d calls is left out: this ledger has pruned some of them into "
                "another. The rest are not in its totals unless they are imported one by one.",
                summary.id,
                summary.weight,
            )
    if new:
        store.replace_rows(_rows_in(store, new), list(map(Row, new)))
    return len(new)


def _rows_in(store: "Store", summaries: list[Call]) -> list[Row]:
    known = index_tombstones(mark for summary in summaries for mark in read_tombstones(summary))
    times = [summary.time_ms for summary in summaries]
    # Another record of the same reply may have a slightly different time.
    span = min(times) - SLOT_MS, max(times) + 2 * SLOT_MS
    calls = store.stream(("id", "provider", "response_id"), Query(where=(NOT_SUMMARIES,)), *span)
    ids = [
        call_id
        for call_id, provider, reply in calls
        if id_hash(call_id) in known or (reply and response_hash(provider, reply) in known)
    ]
    return [row for row in store.rows_containing(ids).values() if was_pruned(row.call, known)]
