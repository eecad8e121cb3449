"""What `tokenbook.toml` can say."""

import ipaddress
import re
from contextlib import suppress
from datetime import tzinfo
from decimal import Decimal
from typing import Annotated, ClassVar, Literal
from urllib.parse import urlsplit

import msgspec

from tokenbook.config.prices import DealScope, Discount, PriceEntry
from tokenbook.config.sections import (
    AlertSettings,
    BodySettings,
    Budget,
    DashboardSettings,
    HoldSettings,
)
from tokenbook.config.service_url import COUNTERS, STORE, ServiceUrl, parse_service_url
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.errors import SettingsError
from tokenbook.model.periods import load_zone
from tokenbook.providers.registry import PROVIDERS, Provider, provider_named

# A value of `counters`: no other home folder uses the ledger.
LOCAL = "local"
# It becomes part of a query, since BigQuery takes no parameter for a table.
BIGQUERY_TABLE = re.compile(r"([a-z0-9.-]+:)?[a-z][a-z0-9-]*\.\w+\.[\w-]+", re.ASCII)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_plain = not (url.query or url.fragment or url.username or url.port == 0 or " " in text)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.hostname) and is_plain


class ProviderSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {"key_env": 'key_env = "OPENAI_API_KEY"'}

    # Makes this table a named account of that provider.
    provider: str | None = None
    base_url: str | None = None
    # The environment variable that holds the key which the proxy sends in place of one of ours.
    key_env: str | None = None
    # Whether chat streams are asked for their usage. The default depends on the provider.
    include_usage: bool | None = None
    # For where neither the host's name nor its replies tell.
    region: str | None = None
    # The model behind each of the user's own names.
    deployments: dict[str, str] = {}
    # Where bills are fetched from, and the environment variable that holds the key for that.
    bills_url: str | None = None
    admin_key_env: str | None = None
    # The ids of the projects, or Anthropic's workspaces, that this account covers. Empty is all.
    projects: tuple[str, ...] = ()
    # Which of Anthropic's two generations of reports is read.
    bills_api: Literal["legacy", "analytics"] | None = None
    # Google's billing export, and the project that runs queries on it if not the table's own.
    bigquery_table: str | None = None
    bigquery_project: str | None = None

    def __post_init__(self) -> None:
        # No value is repeated: a wrong one may hold a key.
        for name, url in (("base_url", self.base_url), ("bills_url", self.bills_url)):
            if url is not None and not _is_base_url(url):
                raise ValueError(
                    f"`{name}` must start with http:// or https:// and have no query or password. "
                    'Write it like "http://127.0.0.1:9000"'
                )
        url = self.bills_url
        if url and urlsplit(url).scheme == "http" and not is_loopback(url):
            raise ValueError(
                "`bills_url` would carry an admin key in the clear to another machine. Use https://"
            )
        for name, like in (("key_env", "OPENAI_API_KEY"), ("admin_key_env", "RESEARCH_ADMIN_KEY")):
            variable = getattr(self, name)
            if variable is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", variable):
                raise ValueError(
                    f"`{name}` is the name of an environment variable, in capitals, and never "
                    f'the key itself. Write it like "{like}"'
                )
        if self.bigquery_table is not None and not BIGQUERY_TABLE.fullmatch(self.bigquery_table):
            raise ValueError(
                "`bigquery_table` must name a project, a dataset and a table. "
                'Write it like "my-project.billing.gcp_billing_export_v1_0123AB_4567CD_89EF01"'
            )


class BillSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # How often `serve` fetches bills. None is never.
    refresh_hours: Decimal | None = None
    # A gap is tolerated if it is within either.
    tolerance_usd: Decimal = Decimal("0.01")
    tolerance_percent: Decimal = Decimal(1)

    def __post_init__(self) -> None:
        for name in ("tolerance_usd", "tolerance_percent"):
            if not (value := getattr(self, name)).is_finite() or value < 0:
                raise ValueError(f"`{name}` must be 0 or more. Write it like {name} = 0.5")
        hours = self.refresh_hours
        if hours is not None and not (hours.is_finite() and Decimal("0.1") <= hours <= 744):
            raise ValueError(
                "`refresh_hours` must be from 0.1 to 744. Leave it out to turn refreshing off"
            )


class ProxySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "require_keys": "require_keys = true",
        "allowed_origins": 'allowed_origins = ["https://chat.example.com"], with no path',
    }

    # On loopback too, as behind a reverse proxy. Elsewhere they are required whatever this says.
    require_keys: bool = False
    # Web pages, besides this machine's, that may call with no key of ours.
    allowed_origins: tuple[Annotated[str, msgspec.Meta(pattern=r"^https?://[^/A-Z]+$")], ...] = ()
    abandoned_streams: Literal["close", "finish"] = "close"
    # Above the largest upload that the providers take in one request, OpenAI's 512 MB file.
    max_request_mb: Annotated[int, msgspec.Meta(gt=0)] = 600


class Account(msgspec.Struct, frozen=True):
    """One way to reach a provider: what the proxy serves under `/<path_name>/`."""

    path_name: str
    provider: Provider
    name: str
    base_url: str | None
    settings: ProviderSettings


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    timezone: str | None = None
    # Either may hold a password: show `store_service` and `counters_service` instead.
    store: str | None = None
    counters: str | None = None
    proxy: ProxySettings = ProxySettings()
    bills: BillSettings = BillSettings()
    providers: dict[str, ProviderSettings] = {}
    prices: tuple[PriceEntry, ...] = ()
    aliases: dict[str, str] = {}
    discounts: tuple[Discount, ...] = ()
    free: tuple[DealScope, ...] = ()
    budgets: tuple[Budget, ...] = ()
    holds: HoldSettings = HoldSettings()
    alerts: AlertSettings = AlertSettings()
    dashboard: DashboardSettings = DashboardSettings()
    bodies: BodySettings = BodySettings()

    @property
    def zone(self) -> tzinfo:
        return load_zone(self.timezone)

    @property
    def blocking_budgets(self) -> tuple[Budget, ...]:
        return tuple(budget for budget in self.budgets if budget.action == "block")

    @property
    def store_service(self) -> ServiceUrl | None:
        """None where the ledger is the home folder's SQLite file."""
        return None if self.store is None else parse_service_url(self.store, STORE)

    @property
    def counters_service(self) -> ServiceUrl | None:
        """None where they are files of the home folder."""
        if self.counters is None or self.counters == LOCAL:
            return None
        return parse_service_url(self.counters, COUNTERS)

    def __repr__(self) -> str:
        return "Settings(...)"  # Its URLs may hold passwords.

    def require_counters(self, for_what: str) -> None:
        """Files of one home folder would give each proxy its own allowances and alerts."""
        if self.store and not self.counters:
            raise SettingsError(
                f"With `store` set, {for_what} need `counters` too, so that all proxies share "
                f'them. Write counters = "{COUNTERS.example}" in tokenbook.toml, or counters = '
                f'"{LOCAL}" if no other home folder uses this ledger.'
            )

    def accounts(self) -> list[Account]:
        found = []
        for path_name, table in (
            dict.fromkeys(PROVIDERS, ProviderSettings()) | self.providers
        ).items():
            provider = provider_named(table.provider or path_name)
            name = DEFAULT_ACCOUNT if provider.name == path_name else path_name
            shared = self.providers.get(provider.name, table).base_url
            base_url = table.base_url or shared or provider.base_url
            found.append(
                Account(path_name, provider, name, base_url and base_url.rstrip("/"), table)
            )
        return found

    def other_accounts_projects(self, account: Account) -> frozenset[str]:
        """What an account that names no projects leaves to its provider's other accounts."""
        return frozenset(
            project
            for other in self.accounts()
            if other.provider.name == account.provider.name and other.name != account.name
            for project in other.settings.projects
        )
