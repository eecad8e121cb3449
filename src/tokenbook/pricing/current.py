"""The price book of a home folder, kept level with its files."""

import os
from contextlib import suppress
from pathlib import Path

from tokenbook.core.call import Call
from tokenbook.core.settings import Settings
from tokenbook.core.settings_file import SETTINGS_FILE, load_settings
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import UPDATE_FILE, Catalog


class CurrentPrices:
    def __init__(self, home: Path, settings: Settings | None = None) -> None:
        """`settings`, or with none the list prices alone, hold until a refresh has succeeded."""
        self._home = home
        self._files = [str(home / name) for name in (SETTINGS_FILE, UPDATE_FILE)]
        self._stamp: list[tuple[str, int, int]] | None = None
        self.book = PriceBook(settings or Settings(), Catalog(home if settings else None))

    def refresh(self, preload: bool = False) -> PriceBook:
        """Take up any change. A wrong file raises, and `book` stays the last good one."""
        stamp = self._stamp_now()
        book = self.book if stamp == self._stamp else self._load()
        if preload:  # So that no call has to wait for them.
            for table in ("openai", "anthropic", "google"):
                book.catalog.listings(table)
        self.book, self._stamp = book, stamp
        return book

    def reprice(self, call: Call) -> Call:
        return self.book.reprice(call)

    def _load(self) -> PriceBook:
        return PriceBook(load_settings(self._home), Catalog(self._home))

    def _stamp_now(self) -> list[tuple[str, int, int]]:
        stamp = []
        for file in self._files:
            if os.access(file, os.F_OK):  # Far cheaper than a failing stat.
                with suppress(OSError):
                    stat = os.stat(file)  # noqa: PTH116
                    stamp.append((file, stat.st_mtime_ns, stat.st_size))
        return stamp
