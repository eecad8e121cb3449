"""Authenticates callers: finds the virtual key in a request, checks it and removes it."""

import re
import socket
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from urllib.parse import unquote

import msgspec
from multidict import CIMultiDict

from tokenbook.config.settings import ProxySettings
from tokenbook.keys.key import (
    KEY_HEADER,
    KEY_PREFIX,
    SECRET_PATTERN,
    KeyUse,
    VirtualKey,
    forwarding_header,
)
from tokenbook.keys.store import Keyring
from tokenbook.metering.tags import Tags, parse_tags
from tokenbook.model.errors import Rejection
from tokenbook.providers.registry import DEFAULT_PROVIDER, KEY_HEADERS, identify_host
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.startup import is_on_loopback

SUBPROTOCOLS = "sec-websocket-protocol"
KEY_SUBPROTOCOL = DEFAULT_PROVIDER.auth.key_subprotocol

_LOOPBACK = r"([\w-]+\.)*localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1\]"
# DNS rebinding needs a public domain name, and none of these can be one.
_is_local_host = lru_cache(maxsize=64)(
    re.compile(
        rf"({_LOOPBACK}|host\.(docker|containers)\.internal|[\w-]*)(:\d+)?", re.IGNORECASE
    ).fullmatch
)
# A page that this machine serves, or an application's own, as in `vscode-webview://`. A name with
# no dot may be a container's in Host, but in Origin it is another machine's, as in `http://wiki`.
_is_local_origin = re.compile(
    rf"https?://({_LOOPBACK})(:\d+)?|(?!https?:|ftp:)[\w+.-]+://.*", re.IGNORECASE
).fullmatch
_HOW_TO_SEND = f"Send it as the API key, or in {KEY_HEADER} along with your provider key."


class Caller(msgspec.Struct, frozen=True, eq=False):
    """The holder of a valid virtual key. It is the same object until the key changes."""

    key: VirtualKey
    tags: Tags
    # Whether the request also carries the caller's own provider key.
    has_own_key: bool
    # The name of the header that carried the API key, if any.
    key_header: str | None
    # Where the key is checked again during a long connection.
    keyring: Keyring


# A request's caller, and its headers and URL with every virtual key removed.
AuthenticatedRequest = tuple[Caller | None, CIMultiDict[str], str]


class Authenticator:
    """Identifies each request's caller, and decides whether it may come without a key."""

    def __init__(self, home: Path, listener: socket.socket | None = None) -> None:
        """Without a `listener`, this is the private proxy of `run`, which needs no key."""
        self._keyring = Keyring(home)
        self.is_private = listener is None
        self._is_public = listener is not None and not is_on_loopback(listener)
        self._callers: dict[tuple[str, bool, str | None], Caller] = {}

    def authenticate(
        self, request: Exchange, settings: ProxySettings, use: KeyUse, host: str | None = None
    ) -> AuthenticatedRequest:
        """Raise Rejection for an invalid or missing key. `host` is where the request is going."""
        caller, headers, raw_path = None, request.headers, request.raw_path
        address = unquote(raw_path) if "%" in raw_path else raw_path
        has_prefix = KEY_PREFIX in address or KEY_PREFIX in "".join(headers.values())
        if has_prefix or KEY_HEADER in headers:
            try:
                caller, headers, raw_path = self._extract_key(headers, raw_path, use)
            except Rejection as rejection:
                # Under `run`, the upstream may be a shared server that issued this key.
                may_be_shared_server = self.is_private and host and not identify_host(host)[0]
                if not (may_be_shared_server and rejection.code == "invalid_api_key"):
                    raise
        if caller is None:
            self._check_keyless_request(headers, settings)
        return caller, headers, raw_path

    def _extract_key(
        self, headers: CIMultiDict[str], raw_path: str, use: KeyUse
    ) -> AuthenticatedRequest:
        path, _, query = raw_path.partition("?")
        if _contains_virtual_key(path):
            raise Rejection(400, "misplaced_key", "a key belongs in a header, and not in the path.")
        kept, api_keys, key_header = headers.copy(), [], None
        for name in KEY_HEADERS:
            if name in headers:
                key_header = key_header or name
                for value in headers.getall(name):
                    api_keys.append(value.rpartition(" ")[2])
        for name, value in headers.items():
            if (KEY_PREFIX in value or "%" in value) and _contains_virtual_key(value):
                for other in kept.popall(name, ()):
                    if other is not value and not _contains_virtual_key(other):
                        kept.add(name, other)
        if SUBPROTOCOLS in headers:
            offered = [p.strip() for p in ",".join(headers.getall(SUBPROTOCOLS)).split(",")]
            api_keys += [
                p[len(KEY_SUBPROTOCOL) :] for p in offered if p.startswith(KEY_SUBPROTOCOL)
            ]
            kept[SUBPROTOCOLS] = ", ".join(filterfalse(_contains_virtual_key, offered))
        if query:
            parameters = query.split("&")
            api_keys += [p[4:] for p in map(unquote, parameters) if p.startswith("key=")]
            query = "&".join(filterfalse(_contains_virtual_key, parameters))
        secrets, has_own_key = set(), any(api_keys)
        for value in api_keys:
            if value.startswith(KEY_PREFIX):
                secrets.add(value)
                has_own_key = False
        if KEY_HEADER in headers:
            secrets.update(headers.getall(KEY_HEADER))
        if len(secrets) > 1:
            raise Rejection(401, "invalid_api_key", "the request has two virtual keys. Send one.")
        caller = None
        if secrets:
            key = self._keyring.check(secrets.pop(), use)
            caller = self._callers.get(sent_as := (key.hash, has_own_key, key_header))
            if caller is None or caller.key is not key:
                caller = Caller(key, parse_tags(key.tags), has_own_key, key_header, self._keyring)
                self._callers[sent_as] = caller
        return caller, kept, f"{path}?{query}" if query else path

    def _check_keyless_request(self, headers: CIMultiDict[str], settings: ProxySettings) -> None:
        is_local = _is_local_host(headers.get("host", ""))
        if self._is_public or (settings.require_keys and not self.is_private) or not is_local:
            message = f"this server needs a key from `tokenbook keys create`. {_HOW_TO_SEND}"
            raise Rejection(401, "missing_api_key", message)
        # Under `run`, the header is the command's own, since nothing else knows the port.
        if not self.is_private and (name := forwarding_header(headers)):
            cause = f"the request came through another proxy (it has {name}), so it needs a key"
            message = f"{cause} from `tokenbook keys create`. {_HOW_TO_SEND}"
            raise Rejection(401, "missing_api_key", message)
        # Any web page can post to loopback, but browsers always send its origin.
        for origin in headers.getall("origin", ()):
            if origin and origin not in settings.allowed_origins and not _is_local_origin(origin):
                fix = "To allow one, add it to allowed_origins under [proxy]."
                message = f"calls are not accepted from other sites' web pages. {fix}"
                raise Rejection(403, "origin_not_allowed", message)


def _contains_virtual_key(text: str) -> bool:
    return bool(SECRET_PATTERN.search(unquote(text) if "%" in text else text))
