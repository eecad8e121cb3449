"""Puts together a home folder's settings, prices and ledger."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec

from tokenbook.core.errors import LedgerError
from tokenbook.core.settings import Settings
from tokenbook.core.settings_file import load_settings
from tokenbook.ledger.bodies import delete_expired
from tokenbook.ledger.ledger import explained_failures, open_ledger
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
    delete_expired(home, prices.settings.bodies)
    zone, service = prices.settings.zone, prices.settings.store_service
    with open_ledger(home, zone, prices.reprice, service=service) as store:
        yield Books(home, prices, store)
        if store.spend_changes and store.spend_changes.are_waiting():
            _tell_limits(home, prices.settings, store)


def _tell_limits(home: Path, settings: Settings, store: Store) -> None:
    """So that what a command has imported or released counts from the very next call."""
    from tokenbook.budgets.follower import Follower

    # If this fails, the next process to hold a call does it.
    with closing(Follower(home)) as follower, suppress(LedgerError), explained_failures(home):
        follower.keep_level(settings, settings.zone, lambda: nullcontext(store))
