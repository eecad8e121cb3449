"""Checks a request against its virtual key's permissions, and swaps in the provider key."""

import os
from collections.abc import Callable
from functools import lru_cache

from multidict import CIMultiDict

from tokenbook.config.settings import Account
from tokenbook.keys.authorizer import RequestAuthorizer
from tokenbook.metering.request_tags import HELICONE_PREFIX, has_helicone_headers
from tokenbook.metering.tags import Tags
from tokenbook.model.errors import Rejection
from tokenbook.providers import registry
from tokenbook.proxy.auth import KEY_SUBPROTOCOL, SUBPROTOCOLS, Caller
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.relay import Relay
from tokenbook.proxy.upstream import Upstream
from tokenbook.translate.routing import key_headers
from tokenbook.wire.body import RequestBody
from tokenbook.wire.request import decompressed
from tokenbook.wire.routes import endpoint_for
from tokenbook.wire.spec import WEBSOCKET

# A larger body is checked in a thread, so that it does not stall other calls' streams.
MAX_INLINE_BYTES = 2**18
# Other headers are dropped, because they might select an organisation, a method or a path.
_ALLOWED_PREFIXES = (
    "accept", "content-type", "content-encoding", "user-agent", "x-stainless-", "x-app",
    "sec-websocket-", "x-client-request-id", "idempotency-key", "traceparent", "tracestate",
    "range", "last-event-id", *registry.SAFE_HEADERS,
)  # fmt: skip
_PROJECT_SUBPROTOCOLS = (*registry.DEFAULT_PROVIDER.auth.project_subprotocols, KEY_SUBPROTOCOL)


@lru_cache(maxsize=64)
def _restricted_headers(names: tuple[str, ...], has_own_key: bool) -> list[str]:
    allowed = _ALLOWED_PREFIXES + (registry.KEY_HEADERS if has_own_key else ())
    return [name for name in names if not name.lower().startswith(allowed)]


class AuthorizedRequest:
    """A key's requests to one URL. Any step raises Rejection if the key does not allow it."""

    def __init__(self, caller: Caller, account: Account, method: str, path_and_query: str) -> None:
        self._caller, self._account, self._path = caller, account, path_and_query
        # A self-hosted server may accept any key, so a caller's own key proves nothing there.
        self._may_be_keyless = account.provider.may_need_no_key
        self._is_restricted = self._may_be_keyless or not caller.has_own_key
        self._authorizer = RequestAuthorizer(caller.key, account, self._is_restricted)
        self._authorizer.check_url(method, path_and_query)
        self.provider_key = None if caller.has_own_key else self._read_provider_key()
        self._is_socket = method == WEBSOCKET
        self._key_header = self._build_key_header(self.provider_key) if self.provider_key else None

    def upstream_headers(self, original: CIMultiDict[str]) -> CIMultiDict[str]:
        if not self._is_restricted:
            return original
        headers, projects = original.copy(), self._account.settings.projects
        for name in _restricted_headers(tuple(original), self._caller.has_own_key):
            for value in headers.popall(name, ()):
                if value in projects and name.lower() in registry.PROJECT_HEADERS:
                    headers.add(name, value)
        if self._is_socket and SUBPROTOCOLS in headers and not self._caller.has_own_key:
            offered = map(str.strip, headers[SUBPROTOCOLS].split(","))
            chosen = (name for name in offered if not name.startswith(_PROJECT_SUBPROTOCOLS))
            headers[SUBPROTOCOLS] = ", ".join(chosen)
        if self._key_header:
            headers.add(*self._key_header)
        return headers

    def is_slow_to_check(self, headers: CIMultiDict[str], body: bytes) -> bool:
        is_long = "content-encoding" in headers or len(body) > MAX_INLINE_BYTES
        return is_long and self._authorizer.reads_body

    def check_body(self, headers: CIMultiDict[str], body: bytes) -> RequestBody | None:
        """Return the body to send, if it was checked. It and `headers` are normalized to that."""
        if not self._authorizer.reads_body:
            return None
        encoding = ",".join(headers.popall("content-encoding", ()))
        form_type = headers.get("content-type", "")
        is_form = form_type.lower().startswith("multipart/")
        if body:
            headers["Content-Type"] = form_type if is_form else "application/json"
        content = decompressed(body, encoding) if encoding else body
        if body and not content:
            raise Rejection(400, "unreadable_request", "the request cannot be decompressed.")
        checked = RequestBody(content)
        self._authorizer.check_body(checked, form_type if is_form else None)
        return checked

    def check_message(self, message: bytes) -> None:
        """Check a WebSocket message, and the key too, which may have expired or been revoked."""
        self._caller.keyring.authenticate_hash(self._caller.key.hash, "calls")
        self._authorizer.check_message(message)

    def _read_provider_key(self) -> str | None:
        name, variable = self._account.path_name, self._account.settings.key_env
        if variable is None:
            if self._may_be_keyless:
                return None
            message = (
                f"the server has no key for {name}. Set key_env under [providers.{name}], or send "
                "your provider key as the API key and the virtual key in x-tokenbook-key."
            )
            raise Rejection(403, "no_provider_key", message)
        if key := os.environ.get(variable, "").strip():
            return key
        message = f"{variable}, the key for {name}, is not set where the server runs."
        raise Rejection(503, "no_provider_key", message)

    def _build_key_header(self, key: str) -> tuple[str, str]:
        # The list is empty only if another provider's key is set for a keyless provider.
        (usual,) = key_headers(key, self._account) or [("authorization", "Bearer none")]
        provider = self._account.provider
        # An unknown host gets the key in the header that the caller used.
        key_header = None if provider.is_built_in else self._caller.key_header
        if provider.auth.choose_header:
            key_header = provider.auth.choose_header(self._path, key)
        if key_header is None:
            return usual
        return key_header, f"Bearer {key}" if key_header == "authorization" else key


@lru_cache(maxsize=1024)
def _authorize(caller: Caller, upstream: Upstream, method: str, path: str) -> AuthorizedRequest:
    """A changed key is another `caller`, and changed settings are another `upstream`."""
    return AuthorizedRequest(caller, upstream.account, method, path)


class UpstreamRequest:
    """A request as it will be sent upstream, after the caller's virtual key has been applied.

    Plain requests, chat requests and WebSocket handshakes are all authorized by creating one.
    """

    authorized: AuthorizedRequest | None = None
    key_name: str | None = None
    provider_key: str | None = None
    # The end user that the body named before it was translated.
    caller_user: str | None = None
    new_relay: Callable[..., Relay] = Relay

    def __init__(
        self,
        exchange: Exchange,
        caller: Caller | None,
        upstream: Upstream,
        method: str,
        path_and_query: str,
        headers: CIMultiDict[str],
        tags: Tags,
    ) -> None:
        if has_helicone_headers(headers) and not upstream.takes_helicone_headers:
            for name in [name for name in headers if name.lower().startswith(HELICONE_PREFIX)]:
                headers.popall(name, None)
        if caller:
            self.authorized = _authorize(caller, upstream, method, path_and_query)
            self.key_name, self.provider_key = caller.key.name, self.authorized.provider_key
            headers, tags = self.authorized.upstream_headers(headers), caller.tags.over(tags)
        self.exchange, self.upstream, self.headers, self.tags = exchange, upstream, headers, tags
        self.path_and_query = path_and_query
        path, _, self.query = path_and_query.partition("?")
        self.endpoint = endpoint_for(upstream.account.provider.name, exchange.method, path)
