"""What this process holds of a shared server: its prices, its budgets and an outbox."""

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
from tokenbook.sdk.process import TrackerState
from tokenbook.sdk.routing import Origin, Route, Router, origin_text

# Both are kept in a home folder.
_NO_BODIES = BodySettings(prefix_hashes=False)
UNHEARD = "the server has not answered yet, so list prices were used"


class RemoteTrackerState(TrackerState):
    """Of a home folder it reads only the providers' tables, if there is one, and writes nothing."""

    journal: Outbox

    def __init__(self, home: Path, server: RemoteServer) -> None:
        self._server = server
        self._coverage: BudgetCoverage | None = None
        super().__init__(home)
        self.fresh_until = float("inf")
        try:
            self._own_providers = load_settings(home).providers
            self.has_settings = True
        except SettingsError as error:
            warn_once(str(error))
            self._own_providers = {}
        self._take_up(Settings())

    def start_afresh(self) -> None:
        self.link = ServerConnection(self._server, self._hear)
        self.journal = Outbox(self.link, warn_once)
        self.limits = RemoteLimits(self.link, lambda: self._coverage)

    def connect(self) -> None:
        self.journal.send()
        self.journal.start()

    def close(self) -> None:
        self.journal.close()

    @property
    def price_doubt(self) -> str | None:
        return None if self._coverage else UNHEARD

    def may_wait_for_hold(self, tags: Tags) -> bool:
        return bool(tags.limits or self._coverage is None or self._coverage.scopes)

    def is_own_proxy(self, origin: Origin, route: Route) -> bool:
        is_the_server = f"{self._server.url.lower()}/".startswith(f"{origin_text(*origin)}/")
        return is_the_server or super().is_own_proxy(origin, route)

    def as_booked(self, record: Call) -> Call:
        coverage = self._coverage
        return coverage.as_booked(record) if coverage and not record.client_reported else record

    def find(self, call_ids: list[str]) -> dict[str, list[Call]]:
        return {}

    def _hear(self, terms: ServerSettings) -> None:
        pricing = ("providers", "prices", "aliases", "discounts", "free", "holds")
        self._take_up(Settings(**{name: getattr(terms, name) for name in pricing}))
        self._coverage = BudgetCoverage(terms)

    def _take_up(self, servers: Settings) -> None:
        self.router = Router(replace(servers, providers=servers.providers | self._own_providers))
        # The server's addresses tell whose a call is, but never where this program's keys go.
        unaddressed = {name: replace(t, base_url=None) for name, t in servers.providers.items()}
        ours = replace(servers, providers=unaddressed | self._own_providers, bodies=_NO_BODIES)
        self.prices.book = PriceBook(ours, self.prices.book.catalog)
