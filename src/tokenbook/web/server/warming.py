"""Builds the ledger's caches at the start, so that the first visitor does not wait for them."""

import threading
from contextlib import suppress
from pathlib import Path

from tokenbook.ledger.query import Query
from tokenbook.model.errors import TokenbookError
from tokenbook.services.context import open_context
from tokenbook.services.reconcile import months_to_compare, reconcile_everywhere
from tokenbook.services.reports import find_savings


def start_warming(home: Path) -> None:
    threading.Thread(target=_warm, args=(home,), daemon=True).start()


def _warm(home: Path) -> None:
    # The pages tell of whatever is wrong.
    with suppress(TokenbookError), open_context(home) as books:
        if books.store.totals(Query()):
            zone = books.prices.settings.zone
            books.store.warm_cache()
            reconcile_everywhere(books, *months_to_compare(None, None, zone), fetch=False)
            find_savings(books, Query(zone=zone))
