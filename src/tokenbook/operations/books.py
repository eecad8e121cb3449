"""Puts together a home folder's settings, prices and ledger."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tokenbook.core.settings_file import load_settings
from tokenbook.ledger.ledger import open_ledger
from tokenbook.ledger.store import Store
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import Catalog


class Books(msgspec.Struct, frozen=True):
    home: Path
    prices: PriceBook
    store: Store


def load_prices(home: Path) -> PriceBook:
    return PriceBook(load_settings(home), Catalog(home))


@contextmanager
def open_books(home: Path) -> Iterator[Books]:
    prices = load_prices(home)
    with open_ledger(home, prices.settings.zone, prices.reprice) as store:
        yield Books(home, prices, store)
