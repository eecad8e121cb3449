"""The tracker's state when calls are recorded on a shared server."""

from pathlib import Path

from msgspec.structs import replace

from tokenbook.config.loading import load_settings
from tokenbook.config.sections import BodySettings
from tokenbook.config.settings import Settings
from tokenbook.metering.tags import Tags
from tokenbook.model.call import Call
from tokenbook.model.errors import SettingsError
from tokenbook.pricing.book import PriceBook
from tokenbook.remote.client import BudgetCoverage, Outbox, RemoteLimits, ServerConnection
from tokenbook.remote.messages import ServerSettings
from tokenbook.remote.server import RemoteServer
from tokenbook.sdk.diagnostics import warn_once
from tokenbook.sdk.routing import Origin, Route, Router, origin_text
from tokenbook.sdk.state import TrackerState

# Bodies and prefix hashes need a local home folder.
_NO_BODIES = BodySettings(prefix_hashes=False)
_NO_SERVER_NOTE = "the server has not answered yet, so list prices were used"


class RemoteTrackerState(TrackerState):
    """Takes prices and budgets from the server, and sends records through an outbox.

    It reads only the `[providers]` tables of the local home folder, and writes nothing there.
    """

    is_remote = True
    journal: Outbox

    def __init__(self, home: Path, server: RemoteServer) -> None:
        self._server = server
        self._coverage: BudgetCoverage | None = None
        super().__init__(home)
        self.fresh_until = float("inf")
        try:
            self._local_providers = load_settings(home).providers
            self.has_settings = True
        except SettingsError as error:
            warn_once(str(error))
            self._local_providers = {}
        self._apply_settings(Settings())

    def reset_process_resources(self) -> None:
        self.link = ServerConnection(self._server, self._on_server_settings)
        self.journal = Outbox(self.link, warn_once)
        self.limits = RemoteLimits(self.link, lambda: self._coverage)

    def connect(self) -> None:
        self.journal.send()
        self.journal.start()

    def close(self) -> None:
        self.journal.close()

    @property
    def estimate_reason(self) -> str | None:
        return None if self._coverage else _NO_SERVER_NOTE

    def may_wait_for_hold(self, tags: Tags) -> bool:
        return bool(tags.limits or self._coverage is None or self._coverage.scopes)

    def send_results(self) -> None:
        if not self.link.failure:  # During an outage, the outbox keeps retrying by itself.
            self.journal.flush()

    def is_own_proxy(self, origin: Origin, route: Route) -> bool:
        is_the_server = f"{self._server.url.lower()}/".startswith(f"{origin_text(*origin)}/")
        return is_the_server or super().is_own_proxy(origin, route)

    def as_stored(self, record: Call) -> Call:
        coverage = self._coverage
        return coverage.attribute(record) if coverage and not record.client_reported else record

    def find(self, call_ids: list[str]) -> dict[str, list[Call]]:
        return {}

    def _on_server_settings(self, settings: ServerSettings) -> None:
        pricing = ("providers", "prices", "aliases", "discounts", "free", "holds")
        self._apply_settings(Settings(**{name: getattr(settings, name) for name in pricing}))
        self._coverage = BudgetCoverage(settings)

    def _apply_settings(self, settings: Settings) -> None:
        local = self._local_providers
        self.router = Router(replace(settings, providers=settings.providers | local))
        # The server's base URLs identify a call's account, but must never decide where keys go.
        tables = {name: replace(table, base_url=None) for name, table in settings.providers.items()}
        merged = replace(settings, providers=tables | local, bodies=_NO_BODIES)
        self.prices.book = PriceBook(merged, self.prices.book.catalog)
