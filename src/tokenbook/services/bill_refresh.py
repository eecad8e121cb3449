"""Keeps the stored bills up to date while `serve` runs."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import groupby
from pathlib import Path

from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Account, Settings
from tokenbook.ledger.bills import store_bills, totals_and_days
from tokenbook.ledger.opening import open_store
from tokenbook.ledger.store import Store
from tokenbook.model.periods import now_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import Catalog
from tokenbook.providers.bills import billing_day, billing_period
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reconcile.fetch import NoBillSource, fetch_bills

log = logging.getLogger(__name__)


class BillRefresher:
    def __init__(self, home: Path, settings: Settings) -> None:
        self._home, self._settings = home, settings
        self._price = PriceBook(settings, Catalog(home)).reprice
        self._complaints: defaultdict[str, ErrorLogger] = defaultdict(lambda: ErrorLogger(log))

    def refresh(self) -> bool:
        """Fetch and store each account's recent bills. False if none has a source."""
        has_source = False
        for account in self._settings.accounts():
            # Whatever goes wrong with one account, the others and the next round still run.
            with self._complaints[account.path_name].catching(Exception):
                try:
                    self._refresh(account)
                except NoBillSource:
                    if account.settings.admin_key_env:
                        raise
                    continue
            has_source = True
        return has_source

    def _refresh(self, account: Account) -> None:
        with open_store(self._home, self._price, self._settings.store_service) as store:
            bills = [
                bill
                for since, until in _days_to_refresh(store, account)
                for bill in fetch_bills(self._settings, account, since, until)
            ]
            store.reopen_if_replaced()
            store_bills(store, bills)


def _days_to_refresh(store: Store, account: Account) -> Iterator[tuple[date, date]]:
    """Last month and this, which providers still revise, less the days of a file that has more.

    That is tax, or a figure for several days. Someone gave it, and a schedule never replaces it.
    """
    provider = account.provider.name
    today = billing_day(provider, now_ms())
    first = (today.replace(day=1) - timedelta(days=1)).replace(day=1)
    period = billing_period(provider, first, today)
    kept = set()
    for bill in totals_and_days(store, provider, account.name, *period)[1]:
        for line in bill.lines:
            since, until = (billing_day(provider, ms) for ms in (line.start_ms, line.end_ms - 1))
            # Google's export has tax of its own, and the admin APIs have none.
            if since < until or (line.category == "tax" and provider not in GOOGLE_HOSTS):
                kept.add((since, until))

    def is_given(day: date) -> bool:
        return any(since <= day <= until for since, until in kept)

    days = (first + timedelta(days=number) for number in range((today - first).days + 1))
    for is_kept, run in groupby(days, is_given):
        if not is_kept:
            span = list(run)
            yield span[0], span[-1]
