"""Keeps the stored bills up to date while `serve` runs."""

import logging
from collections import defaultdict
from pathlib import Path

from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Account, Settings
from tokenbook.ledger.bills import store_bills
from tokenbook.ledger.opening import open_store
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import Catalog
from tokenbook.reconcile.fetch import days_to_refresh, fetch_bills
from tokenbook.reconcile.providers.base import NoBillSource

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
                for since, until in days_to_refresh(store, account)
                for bill in fetch_bills(self._settings, account, since, until)
            ]
            store.reopen_if_replaced()
            store_bills(store, bills)
