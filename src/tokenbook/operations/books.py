"""Puts together a home folder's settings, prices and ledger."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tokenbook.core.settings import Settings
from tokenbook.ledger.ledger import open_ledger
from tokenbook.ledger.store import Store

if TYPE_CHECKING:
    from tokenbook.pricing.book import PriceBook


@contextmanager
def open_books(home: Path, settings: Settings) -> Iterator[Store]:
    @cache
    def book() -> "PriceBook":
        from tokenbook.pricing.book import PriceBook  # Few merges need a price.

        return PriceBook(settings.prices)

    with open_ledger(home, settings.zone, lambda call: book().reprice(call)) as store:
        yield store
