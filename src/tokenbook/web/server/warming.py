"""Builds the ledger's caches at the start, so that the first visitor does not wait for them."""

import threading
from contextlib import suppress
from pathlib import Path

from tokenbook.core.errors import TokenbookError
from tokenbook.ledger.query import Query
from tokenbook.operations.bill_days import months_to_compare
from tokenbook.operations.books import open_books
from tokenbook.operations.reconcile import reconcile_everywhere
from tokenbook.operations.savings import find_savings


def start_warming(home: Path) -> None:
    threading.Thread(target=_warm, args=(home,), daemon=True).start()


def _warm(home: Path) -> None:
    # The pages tell of whatever is wrong.
    with suppress(TokenbookError), open_books(home) as books:
        if books.store.totals(Query()):
            zone = books.prices.settings.zone
            books.store.summarize()
            reconcile_everywhere(books, *months_to_compare(None, None, zone), fetch=False)
            find_savings(books, Query(zone=zone))
