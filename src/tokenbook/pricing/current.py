"""Keeps a home folder's price book up to date with its settings and fetched prices."""

import os
from contextlib import suppress
from pathlib import Path

from tokenbook.config.loading import SETTINGS_FILE, last_good_settings, load_settings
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
        self._files = [str(home / name) for name in (SETTINGS_FILE, UPDATE_FILE)]
        self._stamp: list[tuple[str, int, int]] | None = None
        self._last_seen_stamp: list[tuple[str, int, int]] | None = None
        self.book = PriceBook(settings or Settings(), Catalog(home if settings else None))

    def refresh(self, preload: bool = False) -> PriceBook:
        """Reload if a file has changed. An invalid file raises, and `book` is left as it was."""
        stamp = self._read_stamp()
        is_unchanged = stamp == self._stamp
        if not is_unchanged and self._may_be_half_saved(stamp):
            return self.book
        book = self.book if is_unchanged else self._load()
        if preload:  # Decode the common tables now, so that no call waits for them.
            for table in FEATURED_TABLES:
                book.catalog.listings(table)
        self.book, self._stamp = book, stamp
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

    def _may_be_half_saved(self, stamp: list[tuple[str, int, int]]) -> bool:
        """Editors briefly empty or move a file while saving, which would lift every budget."""
        has_text = any(file == self._files[0] and size for file, _, size in stamp)
        is_new, self._last_seen_stamp = stamp != self._last_seen_stamp, stamp
        return bool(self.book.settings.budgets) and not has_text and is_new

    def _load(self) -> PriceBook:
        return PriceBook(load_settings(self.home), Catalog(self.home))

    def _read_stamp(self) -> list[tuple[str, int, int]]:
        stamp = []
        for file in self._files:
            if os.access(file, os.F_OK):  # Far cheaper than a failing stat.
                with suppress(OSError):
                    stat = os.stat(file)  # noqa: PTH116
                    stamp.append((file, stat.st_mtime_ns, stat.st_size))
        return stamp
