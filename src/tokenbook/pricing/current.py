"""The price book of a home folder, kept level with its files."""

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
    def __init__(self, home: Path, settings: Settings | None = None) -> None:
        """`settings`, or with none the list prices alone, hold until a refresh has succeeded."""
        self.home = home
        self._files = [str(home / name) for name in (SETTINGS_FILE, UPDATE_FILE)]
        self._stamp: list[tuple[str, int, int]] | None = None
        self._doubted: list[tuple[str, int, int]] | None = None
        self.book = PriceBook(settings or Settings(), Catalog(home if settings else None))

    def refresh(self, preload: bool = False) -> PriceBook:
        """Take up any change. A wrong file raises, and `book` stays the last good one."""
        stamp = self._stamp_now()
        is_unchanged = stamp == self._stamp
        if not is_unchanged and self._may_be_half_saved(stamp):
            return self.book
        book = self.book if is_unchanged else self._load()
        if preload:  # So that no call has to wait for them.
            for table in FEATURED_TABLES:
                book.catalog.listings(table)
        self.book, self._stamp = book, stamp
        return book

    def reprice(self, call: Call) -> Call:
        return self.book.reprice(call)

    def fall_back(self) -> bool:
        """For a process that finds the settings broken as it starts. False if none were kept."""
        with suppress(SettingsError):
            if settings := last_good_settings(self.home):
                # Its budgets hold even if the fetched prices turn out to be what is broken.
                self.book = PriceBook(settings, Catalog())
                self.book = PriceBook(settings, Catalog(self.home))
                return True
        return False

    def _may_be_half_saved(self, stamp: list[tuple[str, int, int]]) -> bool:
        """An editor empties or moves the file first, which for a moment would lift every budget."""
        has_text = any(file == self._files[0] and size for file, _, size in stamp)
        is_new, self._doubted = stamp != self._doubted, stamp
        return bool(self.book.settings.budgets) and not has_text and is_new

    def _load(self) -> PriceBook:
        return PriceBook(load_settings(self.home), Catalog(self.home))

    def _stamp_now(self) -> list[tuple[str, int, int]]:
        stamp = []
        for file in self._files:
            if os.access(file, os.F_OK):  # Far cheaper than a failing stat.
                with suppress(OSError):
                    stat = os.stat(file)  # noqa: PTH116
                    stamp.append((file, stat.st_mtime_ns, stat.st_size))
        return stamp
