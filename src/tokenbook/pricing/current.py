"""Keeps a home folder's price book up to date with its settings and fetched prices."""

from contextlib import suppress
from pathlib import Path

from tokenbook.config.loading import last_good_settings, load_settings
from tokenbook.config.reloading import SettingsWatcher
from tokenbook.config.settings import Settings
from tokenbook.model.call import Call
from tokenbook.model.errors import SettingsError
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import UPDATE_FILE, Catalog
from tokenbook.providers.registry import FEATURED_TABLES


class CurrentPrices:
    """Holds the current `PriceBook`, and reloads it when its files change."""

    def __init__(self, home: Path, settings: Settings | None = None) -> None:
        """Until the first refresh, `book` uses `settings`, or only the list prices if None."""
        self.home = home
        self._watcher = SettingsWatcher(home, UPDATE_FILE)
        self.book = PriceBook(settings or Settings(), Catalog(home if settings else None))

    def refresh(self, preload: bool = False) -> PriceBook:
        """Reload if a file has changed. An invalid file raises, and `book` is left as it was."""
        book = self.book
        versions = self._watcher.find_change(bool(book.settings.budgets))
        if versions is not None:
            book = PriceBook(load_settings(self.home), Catalog(self.home))
        if preload:  # Decode the common tables now, so that no call waits for them.
            for table in FEATURED_TABLES:
                book.catalog.listings(table)
        if versions is not None:
            self.book, self._watcher.loaded = book, versions
        return book

    def reprice(self, call: Call) -> Call:
        return self.book.reprice(call)

    def fall_back(self) -> bool:
        """Use the last valid settings, if they are broken at start-up. False if none are saved."""
        with suppress(SettingsError):
            if settings := last_good_settings(self.home):
                # Set it in two steps, so that budgets apply even if the fetched prices are broken.
                self.book = PriceBook(settings, Catalog())
                self.book = PriceBook(settings, Catalog(self.home))
                return True
        return False
