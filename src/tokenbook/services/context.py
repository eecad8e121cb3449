"""Puts together a home folder's settings, prices and ledger."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec

from tokenbook.config.loading import load_settings
from tokenbook.config.settings import Settings
from tokenbook.ledger.bodies import delete_expired_bodies
from tokenbook.ledger.opening import open_ledger, translate_sqlite_errors
from tokenbook.ledger.store import Store
from tokenbook.model.errors import LedgerError
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import Catalog


class AppContext(msgspec.Struct, frozen=True):
    home: Path
    prices: PriceBook
    store: Store


def load_prices(home: Path) -> PriceBook:
    return PriceBook(load_settings(home), Catalog(home))


@contextmanager
def open_context(home: Path) -> Iterator[AppContext]:
    prices = load_prices(home)
    delete_expired_bodies(home, prices.settings.bodies)
    zone, service = prices.settings.zone, prices.settings.store_service
    with open_ledger(home, zone, prices.reprice, service=service) as store:
        yield AppContext(home, prices, store)
        # A command never waits for a Valkey server: whoever has the lease syncs those counters.
        log = None if prices.settings.counters_service else store.spend_changes
        if log and log.are_waiting():
            _tell_limits(home, prices.settings, store)


def _tell_limits(home: Path, settings: Settings, store: Store) -> None:
    """So that what a command has imported or released counts from the very next call."""
    from tokenbook.budgets.sync import CounterSync

    # If this fails, the next process to hold a call does it.
    with (
        closing(CounterSync(home)) as follower,
        suppress(LedgerError),
        translate_sqlite_errors(home),
    ):
        follower.sync(settings, settings.zone, lambda: nullcontext(store))
