"""What `tokenbook.toml` can say."""

from datetime import tzinfo
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from tokenbook.core.periods import zone_named
from tokenbook.core.price_entry import PriceEntry
from tokenbook.core.providers import PROVIDERS


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_plain = not (url.query or url.fragment or url.username or url.port == 0 or " " in text)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.hostname) and is_plain


class ProviderSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    base_url: str | None = None
    # Whether chat streams are asked for their usage. The default depends on the provider.
    include_usage: bool | None = None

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


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    timezone: str | None = None
    proxy: ProxySettings = ProxySettings()
    providers: dict[str, ProviderSettings] = {}
    prices: tuple[PriceEntry, ...] = ()

    @property
    def zone(self) -> tzinfo:
        return zone_named(self.timezone)

    def base_url(self, provider: str) -> str:
        chosen = self.providers.get(provider, ProviderSettings()).base_url
        return (chosen or PROVIDERS[provider].base_url).rstrip("/")
