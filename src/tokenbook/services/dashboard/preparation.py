"""Fills the caches of a large ledger before a page asks for them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path

from tokenbook.ledger.opening import open_store
from tokenbook.ledger.query import Query
from tokenbook.model.periods import HOUR_MS, now_ms
from tokenbook.pricing.book import CurrentPrices
from tokenbook.reports.savings.result import MONTH_DAYS
from tokenbook.services.context import AppContext
from tokenbook.services.reports import find_savings

# With fewer calls than this, a page fills the caches itself in about a second.
MANY_CALLS = 50_000


def prepare_pages(open_snapshot: Callable[[], AbstractContextManager[AppContext]]) -> None:
    """Work in short snapshots, since an erasure has to wait for the end of each."""
    end_ms: int | None = now_ms() // HOUR_MS * HOUR_MS
    while end_ms:
        with open_snapshot() as context:
            end_ms = context.store.prepare_reads(end_ms)
    for days_ago in range(MONTH_DAYS):
        with open_snapshot() as context:
            zone = context.settings.zone
            day = Query(zone=zone).day_of(now_ms()) - timedelta(days_ago)
            find_savings(context, Query(since=day, until=day, zone=zone))


class PreparationSchedule:
    """Preparing is due at the start, after a large import, and hourly once a page has been shown.

    So a proxy whose dashboard nobody opens does not pay for it call by call.
    """

    def __init__(self, home: Path) -> None:
        self._home, self._prices = home, CurrentPrices(home)
        self._prepared_hour: int | None = None
        self._prepared_imports = self._last_imports = 0

    def is_due(self, has_shown_page: bool) -> bool:
        prices = self._prices.refresh()
        if prices.settings.store:  # Only SQLite has a column cache.
            return False
        with open_store(self._home, prices.reprice, None) as store:
            by_source = store.sums(Query(("source",)), ("calls",))
        hour, (imports,) = now_ms() // HOUR_MS, by_source.get(("import",), (0,))
        has_import_ended = imports == self._last_imports >= self._prepared_imports + MANY_CALLS
        self._last_imports = imports
        is_time = self._prepared_hour is None or (has_shown_page and hour != self._prepared_hour)
        if not (is_time or has_import_ended):
            return False
        self._prepared_hour, self._prepared_imports = hour, imports
        return sum(calls for (calls,) in by_source.values()) >= MANY_CALLS
