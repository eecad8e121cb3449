"""Opens a home folder: its settings, its prices and its ledger."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast

import msgspec

from tokenbook.config.loading import load_settings
from tokenbook.config.settings import Settings, load_zone
from tokenbook.keys.roles import OWNER, Principal
from tokenbook.ledger.bodies import delete_expired_bodies
from tokenbook.ledger.change_follower import follow_changes
from tokenbook.ledger.opening import open_ledger, translate_sqlite_errors
from tokenbook.ledger.query import Query
from tokenbook.ledger.scoped import ScopedReader
from tokenbook.ledger.store import Store
from tokenbook.model.errors import LedgerError, TokenbookError
from tokenbook.pricing.book import CurrentPrices, PriceBook
from tokenbook.pricing.catalog import Catalog
from tokenbook.reports.queries import parse_query, parse_scope


class AppContext(msgspec.Struct, frozen=True):
    """An open home folder. Most use cases take one as their first argument."""

    home: Path
    prices: PriceBook
    store: Store
    principal: Principal = OWNER

    @property
    def settings(self) -> Settings:
        return self.prices.settings

    def seen_by(self, principal: Principal) -> "AppContext":
        """Return the same home folder, limited to the calls that the principal may see."""
        store = self.store
        if principal.where:
            store = cast("Store", ScopedReader(store, parse_scope(principal.where)))
        return AppContext(self.home, self.prices, store, principal)

    def is_ledger_empty(self) -> bool:
        return not self.store.time_span(Query())

    def has_pruned_calls(self, query: Query) -> bool:
        return self.store.has_summaries(query)


def load_prices(home: Path) -> PriceBook:
    return PriceBook(load_settings(home), Catalog(home))


@contextmanager
def open_context(home: Path) -> Iterator[AppContext]:
    """Open a home folder for one command."""
    prices = load_prices(home)
    delete_expired_bodies(home, prices.settings.bodies)
    with open_with_prices(home, prices) as opened:
        if opened.store.changes.refresh():  # Another machine has changed a budget or a price.
            prices = load_prices(home)
            opened.store.price = prices.reprice
        context = AppContext(home, prices, opened.store)
        yield context
        sync_changed_spend(context)


def sync_changed_spend(context: AppContext) -> None:
    # A command never waits for Valkey: the process with the lease syncs those counters.
    changes = None if context.settings.counters_service else context.store.spend_changes
    if changes and changes.are_waiting():
        sync_budget_counters(context)


@contextmanager
def open_with_prices(home: Path, prices: PriceBook) -> Iterator[AppContext]:
    """Open a home folder in a long-running process, which has its prices loaded already."""
    zone, service = prices.settings.zone, prices.settings.store_service
    with open_ledger(home, zone, prices.reprice, service=service) as store:
        yield AppContext(home, prices, store)


@contextmanager
def open_query(
    home: Path,
    by: Iterable[str] | None = None,
    where: Iterable[str] | None = None,
    since: str | None = None,
    until: str | None = None,
    zone: str | None = None,
) -> Iterator[tuple[AppContext, Query]]:
    """Open a home folder and parse a query, in the home's time zone unless another is given."""
    with open_context(home) as context:
        query_zone = load_zone(zone or context.settings.timezone)
        yield context, parse_query(query_zone, by or (), where or (), since, until)


def sync_budget_counters(context: AppContext) -> None:
    """Make what a command imported, released or changed count from the very next call."""
    from tokenbook.budgets.sync import CounterSync

    home, settings = context.home, context.settings
    # If this fails, the next process that admits a call syncs the counters instead.
    with closing(CounterSync(home)) as sync, suppress(LedgerError), translate_sqlite_errors(home):
        sync.configure(settings)
        # This process's own `TZ` is no reason to count every budget again, in other periods.
        counted_in = sync.sync_state().zone if sync.is_needed and not settings.timezone else None
        zone = load_zone(counted_in or settings.timezone)
        sync.sync(settings, zone, lambda: nullcontext(context.store))


class SettingsCache:
    """Keeps a server's settings and prices in memory, and reloads them when their files change."""

    def __init__(self, home: Path) -> None:
        self.home = home
        # The last valid prices and settings, and the error in the files as they are now.
        self.prices: PriceBook | None = None
        self.error: str | None = None
        self._current = CurrentPrices(home)
        self._lock = threading.Lock()
        self._follower = follow_changes(home, self._current.reprice)

    def refresh(self) -> PriceBook:
        with self._lock:
            try:
                self.prices, self.error = self._current.refresh(), None
            except TokenbookError as error:
                if self.prices is None:
                    raise
                self.error = str(error)
            return self.prices

    @contextmanager
    def open_snapshot(self, principal: Principal) -> Iterator[AppContext]:
        """Open the ledger for one request, whose reads all see the same data."""
        with open_with_prices(self.home, self.refresh()) as context, context.store.reading():
            yield context.seen_by(principal)
