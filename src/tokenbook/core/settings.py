"""What `tokenbook.toml` can say."""

from datetime import tzinfo
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from tokenbook.core.call import DEFAULT_ACCOUNT
from tokenbook.core.deals import Deal, Discount
from tokenbook.core.periods import zone_named
from tokenbook.core.price_entry import PriceEntry
from tokenbook.core.providers import PROVIDERS, Provider, provider_named


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_plain = not (url.query or url.fragment or url.username or url.port == 0 or " " in text)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.hostname) and is_plain


class ProviderSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # Makes this table a named account of that provider.
    provider: str | None = None
    base_url: str | None = None
    # Whether chat streams are asked for their usage. The default depends on the provider.
    include_usage: bool | None = None
    # For where neither the host's name nor its replies tell.
    region: str | None = None
    # The model behind each of the user's own names.
    deployments: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.base_url is None:
            return
        if not _is_base_url(self.base_url):
            # The value is not repeated: a wrong one may hold a key.
            raise ValueError(
                "`base_url` must start with http:// or https:// and have no query or password. "
                'Write it like "http://127.0.0.1:9000"'
            )


class ProxySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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
    proxy: ProxySettings = ProxySettings()
    providers: dict[str, ProviderSettings] = {}
    prices: tuple[PriceEntry, ...] = ()
    aliases: dict[str, str] = {}
    discounts: tuple[Discount, ...] = ()
    free: tuple[Deal, ...] = ()

    @property
    def zone(self) -> tzinfo:
        return zone_named(self.timezone)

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
