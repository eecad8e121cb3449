"""Builds the ledger's caches at the start, so that the first visitor does not wait for them."""

import threading
from contextlib import suppress
from pathlib import Path

from tokenbook.core.errors import TokenbookError
from tokenbook.ledger.query import Query
from tokenbook.operations.books import open_books
from tokenbook.operations.savings import find_savings


def start_warming(home: Path) -> None:
    threading.Thread(target=_warm, args=(home,), daemon=True).start()


def _warm(home: Path) -> None:
    # The pages tell of whatever is wrong.
    with suppress(TokenbookError), open_books(home) as books:
        if books.store.totals(Query()):
            books.store.summarize()
            find_savings(books, Query(zone=books.prices.settings.zone))
