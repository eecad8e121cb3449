"""The jobs that `serve` runs beside the proxy.

Each has a thread and a connection of its own in the main process, where no call is relayed. It may
end with the process at any point, since whatever it stores is stored in one transaction.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenbook.alerts.delivery import AlertDispatcher, configured_channels
from tokenbook.alerts.state import open_state
from tokenbook.config.logs import ErrorLogger
from tokenbook.config.sections import RuleName
from tokenbook.config.settings import Settings
from tokenbook.ledger.opening import open_ledger
from tokenbook.model.errors import LedgerError, SettingsError, TokenbookError
from tokenbook.model.periods import HOUR_MS, now_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.current import CurrentPrices
from tokenbook.services.alerts import check_alerts
from tokenbook.services.bill_refresh import BillRefresher
from tokenbook.services.context import AppContext

ROUND_SECONDS = 15
# Of several proxies one runs the alert rules, until it has missed this many rounds.
_TURN_ROUNDS = 3
# A shared ledger is scanned, so the rules rest this many times as long as they took.
_REST = 5
# These read weeks of the ledger, and their news is hours old in any case.
_SLOW_RULES: tuple[RuleName, ...] = ("gap", "silence")
_SLOW_RULES_MS = 10 * 60_000
_NOTHING_TO_REFRESH = (
    "`refresh_hours` is set, but no account has an admin key or a `bigquery_table`. "
    "No bills will be fetched."
)

log = logging.getLogger(__name__)


def start_background_jobs(home: Path, settings: Settings) -> None:
    for name, job in (("alerts", AlertJob(home)), ("bills", BillJob(home))):
        arguments = job, CurrentPrices(home, settings)
        threading.Thread(target=_repeat, args=arguments, name=name, daemon=True).start()


def _repeat(job: Callable[[PriceBook], None], prices: CurrentPrices) -> None:
    complaint = ErrorLogger(log)
    while True:
        with complaint.catching(Exception):
            with suppress(SettingsError):  # The workers report it, and the last good ones hold.
                prices.refresh()
            job(prices.book)
        time.sleep(ROUND_SECONDS)


class AlertJob:
    def __init__(self, home: Path) -> None:
        self._home, self._courier = home, AlertDispatcher(home)
        self._settings: Settings | None = None
        self._slow_due_ms = self._rests_until_ms = self._took_ms = 0

    def __call__(self, prices: PriceBook) -> None:
        settings = prices.settings
        if settings.alerts.notify:
            settings.require_counters("alerts")
        try:
            turn_ms = int(_TURN_ROUNDS * ROUND_SECONDS * 1000) + 2 * self._took_ms
            if self._take_turn(settings, turn_ms) and now_ms() >= self._rests_until_ms:
                self._check(prices)
        except LedgerError:
            self._take_turn(settings, 0)  # Another proxy may be able to reach the ledger.
            raise
        finally:  # What is owed goes out even while the ledger cannot be read.
            self._courier.dispatch(configured_channels(settings.alerts), settings.counters_service)

    def _take_turn(self, settings: Settings, length_ms: int) -> bool:
        with open_state(self._home, settings.counters_service) as state:
            return state.take_turn(self, length_ms)

    def _check(self, prices: PriceBook) -> None:
        settings, skip = prices.settings, _SLOW_RULES
        if settings != self._settings or now_ms() >= self._slow_due_ms:
            self._settings, self._slow_due_ms, skip = settings, now_ms() + _SLOW_RULES_MS, ()
        service, began_ms = settings.store_service, now_ms()
        with open_ledger(self._home, settings.zone, prices.reprice, service=service) as store:
            check = check_alerts(AppContext(self._home, prices, store), now_ms(), skip)
        if service:
            self._took_ms = now_ms() - began_ms
            self._rests_until_ms = now_ms() + _REST * self._took_ms
        for alert in check.raised:
            log.warning("Alert: %s", alert.title)
        if check.failures:
            raise TokenbookError(" ".join(check.failures))


class BillJob:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._refresher: BillRefresher | None = None
        self._sources: object = None
        self._due_ms: int | None = None

    def __call__(self, prices: PriceBook) -> None:
        settings = prices.settings
        if not (hours := settings.bills.refresh_hours):
            return
        if not self._refresher or (hours, settings.providers) != self._sources:
            self._refresher, self._due_ms = BillRefresher(self._home, settings), 0
            self._sources = hours, settings.providers
        if self._due_ms is None or now_ms() < self._due_ms:
            return
        if self._refresher.refresh():
            self._due_ms = now_ms() + int(hours * HOUR_MS)
        else:
            self._due_ms = None
            log.warning(_NOTHING_TO_REFRESH)
