"""Works out where a program's requests go and which are LLM calls, and edits their headers."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import urljoin, urlsplit

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account, ProviderSettings, Settings
from tokenbook.metering.recorder import Destination
from tokenbook.metering.request_info import resolve_url
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.providers import registry
from tokenbook.wire.routes import UNKNOWN, Endpoint, endpoint_for, socket_protocol_for
from tokenbook.wire.sockets import UnknownSocket
from tokenbook.wire.spec import ApiSpec

Origin = tuple[str, str, int | None]  # Scheme, host and port.
HeaderEdits = dict[str, str | None]  # A value of None removes the header.

_DEFAULT_PORTS = {"https": 443, "http": 80}
_MAX_REDIRECTS_KEPT = 256
# The user agents of LiteLLM, of DSPy and of its engine.
_MULTI_PROVIDER_CLIENTS = ("litellm/", "DSPy/", "lm15/")
_SDKS = [(p.name, p.clients) for p in registry.PROVIDERS.values() if p.clients.user_agent]


class Route(msgspec.Struct, frozen=True):
    """What a request's method and URL imply. Its headers then decide whether it is a call."""

    to: Destination
    endpoint: Endpoint | None
    # False for an unknown host, which counts as a provider only if an SDK calls it.
    is_known: bool
    # The host and port, if a tokenbook proxy could be there.
    proxy: tuple[str, int] | None
    # Whether the path starts with an account's name, as only a tokenbook proxy's paths do.
    is_proxy_path: bool
    method: str
    # The URL, without its query.
    address: str
    # The origin, if it is no provider's and a tokenbook proxy would serve this path.
    possible_proxy_origin: str | None = None
    # It is a call whatever its headers are, and goes straight to its provider.
    is_direct_call: bool = False

    def is_call(self, headers: Mapping[str, str]) -> bool:
        if self.endpoint is None:
            return False
        is_readable = self.endpoint.reader is not None
        if self.is_known and is_readable:
            return True
        return (self.is_known or is_readable) and _is_from_an_sdk(headers, self.endpoint.spec)

    def is_socket_call(self, path: str, headers: Mapping[str, str]) -> bool:
        is_readable = socket_protocol_for(self.to.provider.name, path) is not UnknownSocket
        return (self.is_known and is_readable) or _is_from_an_sdk(headers, UNKNOWN)


def _is_from_an_sdk(headers: Mapping[str, str], spec: ApiSpec) -> bool:
    if headers.get("user-agent", "").startswith(_MULTI_PROVIDER_CLIENTS):
        return spec is not UNKNOWN
    names = f"{headers.get('user-agent')} {headers.get('x-goog-api-client')}"
    for provider, sdk in _SDKS:
        if (sdk.user_agent and sdk.user_agent in names) or (sdk.header and sdk.header in headers):
            return not sdk.is_general_purpose or spec.maker == provider
    # Frameworks put their own name in the user agent. Other services' SDKs send this header too.
    return "x-stainless-lang" in headers and spec.is_widely_copied


class Router:
    """Maps a method and URL to a `Route`, and caches the results."""

    def __init__(self, settings: Settings) -> None:
        self._accounts = settings.accounts()
        self.route = lru_cache(maxsize=1024)(self._route)
        # The routes of the requests that were redirected, by the method and address that follow.
        self._redirected: dict[tuple[str, str], Route] = {}

    def note_redirect(self, route: Route, status: int, location: str) -> None:
        """Treat the request that follows as the same account's, even if its host is unknown."""
        try:
            url = urlsplit(urljoin(route.address, location))
            address = origin_text(url.scheme, url.hostname or "", url.port) + url.path
        except ValueError:  # No library can follow it.
            return
        if status not in (307, 308) and route.method != "GET":
            # The GET that follows is not another call, but it must not carry the tags either.
            route = replace(route, method="GET", endpoint=None)
        route = replace(route, address=address, is_known=True, is_direct_call=False)
        route = replace(route, proxy=None, is_proxy_path=False, possible_proxy_origin=None)
        if self._redirected.get((route.method, address)) != route:
            if len(self._redirected) >= _MAX_REDIRECTS_KEPT:
                self._redirected = {}
            self._redirected[route.method, address] = route
            self.route.cache_clear()

    def _route(self, method: str, parts: Origin, path: str) -> Route:
        origin = origin_text(*parts)
        url = urlsplit(origin)
        host, address = url.hostname or "", origin + path
        accounts = self._accounts
        matching = _accounts_at(address, accounts)
        loopback = (host, url.port) if host in registry.LOOPBACK_HOSTS and url.port else None
        names_an_account = any(path.startswith(f"/{a.path_name}/") for a in accounts)
        is_local_account = names_an_account and loopback is not None
        could_be_proxy = is_local_account or (path == "/v1/chat/completions" and not matching)
        is_proxy_path = is_local_account and not matching  # Groq's own paths start with /openai/.
        is_provider_host = registry.identify_host(host, url.port)[0] is not None
        is_known = is_proxy_path or is_provider_host
        if not (matching or is_known):
            matching = _accounts_at(address, self._from_environment())
        if not (matching or is_known) and (redirected := self._redirected.get((method, address))):
            return replace(redirected, proxy=loopback) if could_be_proxy else redirected
        endpoint = endpoint_for("", method, path)
        # If several providers share an address, the call belongs to the one that defined the API.
        maker = endpoint.spec.maker if endpoint else registry.DEFAULT_PROVIDER.name
        if not (matching or is_known) and registry.PROVIDERS[maker].has_private_endpoints:
            account = next(a for a in accounts if a.path_name == maker)
            matching = [replace(account, base_url=origin)]
        matching = [a for a in matching if a.provider.name == maker] or matching
        # The other accounts keep their names and settings, but must not match this address.
        others = [replace(account, base_url=None) for account in accounts]
        target = resolve_url(matching + others, method, address)
        name = target.account or target.provider.name
        unlisted = Account(name, target.provider, DEFAULT_ACCOUNT, None, ProviderSettings())
        account = next((a for a in accounts if a.path_name == name), unlisted)
        to = Destination.of(account, target.region)
        to = replace(to, account=target.account, host_url=target.host_url)
        is_known, possible_proxy = is_known or bool(matching), loopback if could_be_proxy else None
        first, _, rest = path[1:].partition("/")
        beneath = None if first.startswith("v1") else endpoint_for("", method, rest)
        fits_proxy = could_be_proxy or (beneath and beneath.reader)
        may_ask = origin if fits_proxy and not is_provider_host else None
        route = Route(
            to, target.endpoint, is_known, possible_proxy, is_proxy_path, method, address, may_ask
        )
        return replace(route, is_direct_call=route.is_call({}) and not (possible_proxy or may_ask))

    def _from_environment(self) -> list[Account]:
        return [
            replace(account, base_url=url.rstrip("/").removesuffix("/v1"))
            for variable in registry.BASE_URL_VARIABLES
            if (url := os.environ.get(variable.name))
            for account in self._accounts
            if account.path_name == variable.provider
        ]


def origin_text(scheme: str, host: str, port: int | None) -> str:
    name = f"[{host}]" if ":" in host and "[" not in host else host
    return f"{scheme}://{name}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")


def _accounts_at(address: str, accounts: list[Account]) -> list[Account]:
    """Return the accounts with the longest base URL that the address starts with."""
    matching = [a for a in accounts if a.base_url and address.startswith(f"{a.base_url}/")]
    longest = max((account.base_url or "" for account in matching), key=len, default=None)
    return [account for account in matching if account.base_url == longest]


def edited_pairs(pairs: Iterable[tuple[Any, Any]], edits: HeaderEdits) -> list[tuple[Any, Any]]:
    """Apply the edits to headers that are a list of names and values."""
    kept = [(name, value) for name, value in pairs if header_text(name).lower() not in edits]
    return kept + [(name, value) for name, value in edits.items() if value is not None]


def header_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def edit_headers(headers: Any, edits: HeaderEdits) -> None:
    """Apply the edits to any library's case-insensitive headers."""
    for name, value in edits.items():
        if name in headers:
            del headers[name]
        if value is not None:
            headers[name] = value
