"""Prices stored calls again, each at its own date, from the prices as they are now."""

from collections import defaultdict
from contextlib import nullcontext

import msgspec

from tokenbook.ledger.query import Query
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.model.merge import Row, correction_record
from tokenbook.model.periods import now_ms
from tokenbook.services.context import AppContext

BATCH_ROWS = 2000


class Change(msgspec.Struct):
    """Sums over the calls of one model and month whose cost, or else whose worth, changes."""

    calls: int = 0
    old_nanos: int = 0
    new_nanos: int = 0
    was_unknown: int = 0
    becomes_unknown: int = 0


# By month, provider, model, and whether the amounts are the worth of subscription use.
Changes = dict[tuple[str, str, str | None, bool], Change]


def reprice(books: AppContext, query: Query, apply: bool) -> Changes:
    """After an interruption, just run it again."""
    store, changed_ms = books.store, now_ms()
    changes: Changes = defaultdict(Change)
    last = None
    while True:
        with store.writing() if apply else nullcontext():
            rows = store.rows_after(query, last, BATCH_ROWS)
            changed = _changed(books, rows)
            if apply:
                # First, so that a store with no transactions never loses an old cost.
                store.log_cost_changes(changed_ms, ((row.call, priced) for row, priced in changed))
                store.add(correction_record(row, priced) for row, priced in changed)
        for row, priced in changed:
            month = f"{priced.time.astimezone(query.zone):%Y-%m}"
            if priced.billing == SUBSCRIPTION:
                amounts = row.call.list_nanos, priced.list_nanos
            else:
                amounts = row.call.cost_nanos, priced.cost_nanos
            group = month, priced.provider, priced.model, priced.billing == SUBSCRIPTION
            _count(changes[group], *amounts)
        if len(rows) < BATCH_ROWS:
            return dict(sorted(changes.items(), key=lambda entry: str(entry[0])))
        last = rows[-1].call


def _changed(books: AppContext, rows: list[Row]) -> list[tuple[Row, Call]]:
    # A call in flight is priced when its result comes. A summary has no prompt sizes to go by.
    rows = [row for row in rows if not (row.call.writer or row.call.summarizes)]
    priced = ((row, books.prices.reprice(row.call)) for row in rows)
    return [(row, new) for row, new in priced if _substance(new) != _substance(row.call)]


def _substance(call: Call) -> tuple[object, ...]:
    """The cost, less the name of its source: a newer list with the same rates changes nothing."""
    lines = [line.cost_nanos for line in call.charges]
    return call.cost_nanos, call.cost_status, call.billing, call.list_nanos, call.list_status, lines


def _count(change: Change, old_nanos: int | None, new_nanos: int | None) -> None:
    change.calls += 1
    change.old_nanos += old_nanos or 0
    change.new_nanos += new_nanos or 0
    change.was_unknown += old_nanos is None
    change.becomes_unknown += new_nanos is None
