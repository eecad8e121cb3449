"""The books for one request. Prices stay in memory until their files change."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastapi import Request

from tokenbook.ledger.opening import open_ledger
from tokenbook.model.errors import TokenbookError
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.current import CurrentPrices
from tokenbook.services.context import AppContext


class Shelf:
    def __init__(self, home: Path) -> None:
        self.home = home
        # The last good prices and settings, and what is wrong with the files now.
        self.prices: PriceBook | None = None
        self.fault: str | None = None
        self._current = CurrentPrices(home)
        self._lock = threading.Lock()

    def refresh(self) -> PriceBook:
        with self._lock:
            try:
                self.prices, self.fault = self._current.refresh(), None
            except TokenbookError as error:
                if self.prices is None:
                    raise
                self.fault = str(error)
            return self.prices


@contextmanager
def books_for(request: Request) -> Iterator[AppContext]:
    """Not a FastAPI dependency, which could open the connection in another thread."""
    shelf: Shelf = request.app.state.shelf
    prices = shelf.refresh()
    zone, service = prices.settings.zone, prices.settings.store_service
    with open_ledger(shelf.home, zone, prices.reprice, service=service) as store, store.reading():
        yield AppContext(shelf.home, prices, store)
