"""Who is calling: finds our key in a request, takes it out, and turns away those who need one."""

import re
import socket
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from multidict import CIMultiDict

from tokenbook.config.settings import ProxySettings
from tokenbook.keys.key import KEY_HEADER, KEY_PREFIX, SECRET_PATTERN, KeyUse, VirtualKey
from tokenbook.keys.store import Keyring
from tokenbook.metering.tags import Tags, parse_tags
from tokenbook.model.errors import Rejection
from tokenbook.providers.registry import identify_host
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.startup import is_on_loopback
from tokenbook.proxy.upstream import UpstreamTarget
from tokenbook.wire.request import KEY_HEADERS

SUBPROTOCOLS = "sec-websocket-protocol"
KEY_SUBPROTOCOL = "openai-insecure-api-key."

# No site on the web can own one of these names, as DNS rebinding would need.
_is_this_machine = lru_cache(maxsize=64)(
    re.compile(
        r"(([\w-]+\.)*localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1\]|host\.(docker|containers)"
        r"\.internal|[\w-]*)(:\d+)?",
        re.IGNORECASE,
    ).fullmatch
)


class Caller(NamedTuple):
    key: VirtualKey
    tags: Tags
    # Whether it brought a provider's key of its own.
    has_own_key: bool
    # The header that held its API key, if one did.
    slot: str | None


class Admitted(NamedTuple):
    """A request's headers and address with no key of ours left in them."""

    caller: Caller | None
    headers: CIMultiDict[str]
    raw_path: str


class Authenticator:
    def __init__(self, home: Path, listener: socket.socket | None = None) -> None:
        """With no `listener` this is the private proxy of one program, which needs no key."""
        self.keyring = Keyring(home)
        self.is_private = listener is None
        self._is_public = listener is not None and not is_on_loopback(listener)
        self._tags: dict[str, Tags] = {}

    def admit(
        self, request: Exchange, settings: ProxySettings, use: KeyUse, to: UpstreamTarget | None
    ) -> Admitted:
        headers, raw_path = request.headers, request.raw_path
        address = unquote(raw_path) if "%" in raw_path else raw_path
        if (
            KEY_PREFIX in address
            or KEY_HEADER in headers
            or KEY_PREFIX in "".join(headers.values())
        ):
            try:
                admitted = self._identify(headers, raw_path, use)
            except Rejection as denied:
                # The program's base URL may be a team's server, which issued the key.
                is_onward = self.is_private and to and not identify_host(to.url.host or "")[0]
                if not (is_onward and denied.code == "invalid_api_key"):
                    raise
                admitted = Admitted(None, headers, raw_path)
            if admitted.caller:
                return admitted
            _, headers, raw_path = admitted
        self._check_needs_no_key(headers, settings)
        return Admitted(None, headers, raw_path)

    def _identify(self, headers: CIMultiDict[str], raw_path: str, use: KeyUse) -> Admitted:
        path, _, query = raw_path.partition("?")
        if SECRET_PATTERN.search(unquote(path)):
            raise Rejection(400, "misplaced_key", "a key belongs in a header, and not in the path.")
        parameters = query.split("&") if query else []
        offered = [p.strip() for p in ",".join(headers.getall(SUBPROTOCOLS, ())).split(",")]
        slots = [name for name in KEY_HEADERS if name in headers]
        given = [value.rpartition(" ")[2] for name in slots for value in headers.getall(name)]
        given += [p.removeprefix(KEY_SUBPROTOCOL) for p in offered if p.startswith(KEY_SUBPROTOCOL)]
        given += [p[4:] for p in map(unquote, parameters) if p.startswith("key=")]
        as_api_key = {value for value in given if value.startswith(KEY_PREFIX)}
        secrets = as_api_key.union(headers.getall(KEY_HEADER, ()))
        if len(secrets) > 1:
            raise Rejection(401, "invalid_api_key", "the request has two keys of ours. Send one.")
        caller = None
        if secrets:
            key = self.keyring.check(secrets.pop(), use)
            has_own_key = any(given) and not as_api_key
            caller = Caller(key, self._tags_of(key), has_own_key, next(iter(slots), None))

        kept = CIMultiDict(pair for pair in headers.items() if not _holds_secret(pair[1]))
        if SUBPROTOCOLS in headers:
            kept[SUBPROTOCOLS] = ", ".join(name for name in offered if not _holds_secret(name))
        query = "&".join(parameter for parameter in parameters if not _holds_secret(parameter))
        return Admitted(caller, kept, f"{path}?{query}" if query else path)

    def _tags_of(self, key: VirtualKey) -> Tags:
        return self._tags.get(key.hash) or self._tags.setdefault(key.hash, parse_tags(key.tags))

    def _check_needs_no_key(self, headers: CIMultiDict[str], settings: ProxySettings) -> None:
        is_local = _is_this_machine(headers.get("host", ""))
        if self._is_public or (settings.require_keys and not self.is_private) or not is_local:
            raise Rejection(
                401,
                "missing_api_key",
                "this server needs a key from `tokenbook keys create`. Send it as the API key, or "
                f"in {KEY_HEADER} beside your own.",
            )
        # Any page that the user opens can post to loopback, and a browser always names the page.
        if (origin := headers.get("origin")) and origin not in settings.allowed_origins:
            scheme, _, host = origin.partition("://")
            if origin == "null" or (scheme in ("http", "https") and not _is_this_machine(host)):
                raise Rejection(
                    403,
                    "origin_not_allowed",
                    "calls are not taken from other sites' web pages. To allow one, add it to "
                    "allowed_origins under [proxy].",
                )


def _holds_secret(text: str) -> bool:
    return bool(SECRET_PATTERN.search(unquote(text)))
