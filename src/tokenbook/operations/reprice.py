"""Prices stored calls again, each at its own date, from the prices as they are now."""

from collections import defaultdict
from contextlib import nullcontext

import msgspec

from tokenbook.core.call import Call
from tokenbook.core.merge import Row, correction
from tokenbook.core.periods import now_ms
from tokenbook.ledger.query import Query
from tokenbook.operations.books import Books

BATCH_ROWS = 2000


class Change(msgspec.Struct):
    """Sums over the calls of one model and month whose cost changes."""

    calls: int = 0
    old_nanos: int = 0
    new_nanos: int = 0
    was_unknown: int = 0
    becomes_unknown: int = 0


# By month, provider and model.
Changes = dict[tuple[str, str, str | None], Change]


def reprice(books: Books, query: Query, apply: bool) -> Changes:
    """Each batch is stored whole or not at all, so after an interruption just run it again."""
    store, changed_ms = books.store, now_ms()
    changes: Changes = defaultdict(Change)
    last = None
    while True:
        with store.writing() if apply else nullcontext():
            rows = store.rows_after(query, last, BATCH_ROWS)
            changed = _changed(books, rows)
            if apply:
                store.add(correction(row, priced) for row, priced in changed)
                store.log_cost_changes(changed_ms, ((row.call, priced) for row, priced in changed))
        for row, priced in changed:
            month = f"{priced.time.astimezone(query.zone):%Y-%m}"
            _count(changes[month, priced.provider, priced.model], row.call, priced)
        if len(rows) < BATCH_ROWS:
            return dict(sorted(changes.items(), key=lambda entry: str(entry[0])))
        last = rows[-1].call


def _changed(books: Books, rows: list[Row]) -> list[tuple[Row, Call]]:
    # A call in flight is priced when its result comes.
    priced = ((row, books.prices.reprice(row.call)) for row in rows if not row.call.writer)
    return [(row, new) for row, new in priced if _substance(new) != _substance(row.call)]


def _substance(call: Call) -> tuple[object, ...]:
    """The cost, less the name of its source: a newer list with the same rates changes nothing."""
    lines = [line.cost_nanos for line in call.charges]
    return call.cost_nanos, call.cost_status, call.billing, call.list_nanos, call.list_status, lines


def _count(change: Change, old: Call, new: Call) -> None:
    change.calls += 1
    change.old_nanos += old.cost_nanos or 0
    change.new_nanos += new.cost_nanos or 0
    change.was_unknown += old.cost_nanos is None
    change.becomes_unknown += new.cost_nanos is None
