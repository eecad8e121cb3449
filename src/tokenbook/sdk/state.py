"""The prices, routes, journal and budgets that a tracked process uses for one home folder."""

from pathlib import Path
from threading import RLock
from time import monotonic

from tokenbook.config.settings import Settings
from tokenbook.metering.admission import LazyLimits, Limits
from tokenbook.metering.own_proxies import is_own_proxy, ledger_fingerprint
from tokenbook.metering.prompts import prompt_storage
from tokenbook.model.call import Call
from tokenbook.model.errors import SettingsError, TokenbookError
from tokenbook.pricing.book import CurrentPrices
from tokenbook.sdk.buffered_journal import BufferedJournal
from tokenbook.sdk.diagnostics import warn_once
from tokenbook.sdk.routing import Origin, Route, Router

REFRESH_SECONDS = 0.5
_NO_SETTINGS_NOTE = "the settings could not be read, so list prices were used; run reprice"


class TrackerState:
    """What all of a process's tracked calls share. `refresh` reloads the settings."""

    is_remote = False
    # Whether the home folder has budgets to warn of, or channels to send alerts to.
    needs_budget_checks = False

    def __init__(self, home: Path) -> None:
        self.home = home
        self.prices = CurrentPrices(home)
        self.reset_process_resources()
        self.router = Router(Settings())
        self.has_settings = False
        self.fresh_until = float("-inf")

    def reset_process_resources(self) -> None:
        """Create the parts that a forked child cannot share, since their locks may be held."""
        self.journal = BufferedJournal(self.home)
        self.limits: Limits = LazyLimits(self.prices)
        self._follower: object = None
        self._starting_follower = RLock()

    def close(self) -> None:
        self._follower = None
        self.journal.close()

    @property
    def estimate_reason(self) -> str | None:
        """Why costs can only be estimates at the moment, if that is so."""
        return None if self.has_settings else _NO_SETTINGS_NOTE

    def is_own_proxy(self, origin: Origin, route: Route) -> bool:
        return route.proxy is not None and is_own_proxy(self.home, *route.proxy)

    def shares_ledger(self, fingerprint: str) -> bool:
        """Whether a proxy with this fingerprint records in the ledger that this program does."""
        return fingerprint == ledger_fingerprint(self.home, self.prices.book.settings.store_service)

    @property
    def has_blocking_budgets(self) -> bool:
        return bool(self.prices.book.settings.blocking_budgets)

    def send_results(self, may_block: bool = True) -> None:
        """Deliver finished calls' results to a server that keeps their holds, or start to."""

    def as_stored(self, record: Call) -> Call:
        """Return the record as the ledger will store it."""
        return record

    def refresh(self) -> None:
        before = self.prices.book
        try:
            if (service := self.prices.refresh().settings.store_service) and not self._follower:
                from tokenbook.ledger.change_follower import ChangeFollower, is_follower_thread

                # Its own requests pass through the hooks too, while the first one waits for it.
                if is_follower_thread():
                    return
                with self._starting_follower:
                    price = self.prices.reprice
                    self._follower = self._follower or ChangeFollower(self.home, service, price)
                self.prices.refresh()
            if self.prices.book is not before or not self.has_settings:
                self.router = Router(self.prices.book.settings)
            self.has_settings = True
            prompt_storage(self.home).tidy(self.prices.book.settings.bodies)
        except SettingsError as error:
            warn_once(str(error))
            if not self.has_settings and self.prices.fall_back():
                self.router, self.has_settings = Router(self.prices.book.settings), True
        settings = self.prices.book.settings
        self.needs_budget_checks = bool(settings.budgets) or settings.has_channels
        # Set this last, so that no other thread proceeds before the settings are loaded.
        self.fresh_until = monotonic() + REFRESH_SECONDS

    def find(self, call_ids: list[str]) -> dict[str, list[Call]]:
        from tokenbook.ledger.opening import open_ledger  # Most programs never need SQLite.

        settings = self.prices.book.settings
        try:
            with open_ledger(
                self.home, settings.zone, self.prices.reprice, service=settings.store_service
            ) as store:
                return {call_id: store.find(call_id) for call_id in call_ids}
        except TokenbookError as error:
            warn_once(str(error))
            return {}
