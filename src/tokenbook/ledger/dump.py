"""Everything that the ledger holds of some calls, to take it out and to put it back."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from tokenbook.ledger.query import Query
from tokenbook.ledger.rows import Reprice, records_of
from tokenbook.ledger.store import Store
from tokenbook.model.merge import Row

PAGE_ROWS = 5000


def dump(store: Store, query: Query) -> Iterator[tuple[Row, list[Reprice]]]:
    """The rows in order of time, settled jobs among them, in one `reading` of the store."""
    with store.reading():
        rows = store.rows(query, with_settled=True)
        while page := list(islice(rows, PAGE_ROWS)):
            # A call that was repriced may since have been merged into another.
            owners = {record.id: row.call.id for row in page for record in records_of([row])}
            history = defaultdict(list)
            for change in store.reprices(owners):
                history[owners[change.call_id]].append(change)
            for row in page:
                yield row, history.get(row.call.id, [])
