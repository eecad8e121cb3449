"""Which headers cross the proxy, and what is read from a caller's."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from msgspec.structs import replace
from multidict import CIMultiDict, CIMultiDictProxy

from tokenbook.capture.tags import UNTAGGED, Tags, tags_from
from tokenbook.core.errors import InputError
from tokenbook.wire.request import KEY_HEADERS, Request
from tokenbook.wire.request_details import page_count

OUR_PREFIX = "x-tokenbook-"
PAGES_HEADER = "x-tokenbook-pages"
CALL_ID_HEADER = "x-tokenbook-call-id"

# These describe one connection, not the message.
_HOP_BY_HOP = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection",
    "te", "trailer", "transfer-encoding", "upgrade",
})  # fmt: skip
_NOT_FORWARDED = _HOP_BY_HOP | {"host", "content-length", "expect", PAGES_HEADER}
_KEY_AS_SUBPROTOCOL = re.compile(r"openai-insecure-api-key\.([^,\s]+)")
_TAG_HEADER = re.compile(r"x-tokenbook-(?:(feature|user|session)|tag-(.+))")


def split_request_headers(headers: CIMultiDictProxy[str]) -> tuple[CIMultiDict[str], Tags]:
    """The headers to forward, and the tags that were taken out of them."""
    forwarded = headers.copy()
    tags = {}
    for name in map(str.lower, headers):
        if name in _NOT_FORWARDED:
            forwarded.popall(name, None)
        elif name.startswith(OUR_PREFIX):
            forwarded.popall(name, None)
            found = _TAG_HEADER.fullmatch(name)
            if not found:
                # Passing over a misspelt tag would book the call as untagged, unnoticed.
                raise InputError(
                    f"{name} is not a header of ours. Use x-tokenbook-feature, -user, -session "
                    "or -tag-NAME"
                )
            tags[found[1] or unquote(found[2])] = unquote(_text(headers[name]))
    return _ready_to_send(forwarded, headers), tags_from(tags) if tags else UNTAGGED


def reply_headers(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    forwarded = headers.copy()
    for name in _HOP_BY_HOP.intersection(map(str.lower, headers)):
        del forwarded[name]
    return _ready_to_send(forwarded, headers)


def _ready_to_send(
    forwarded: CIMultiDict[str], received: CIMultiDictProxy[str]
) -> CIMultiDict[str]:
    if "connection" in received:
        for name in received["connection"].split(","):
            forwarded.popall(name.strip(), None)
    if "".join(forwarded.values()).isascii():
        return forwarded
    return CIMultiDict((name, _text(value)) for name, value in forwarded.items())


def _text(value: str) -> str:
    """Bytes that are not UTF-8 are read as Latin-1: aiohttp cannot send them as they came."""
    sent = value.encode(errors="surrogateescape")
    try:
        return sent.decode()
    except UnicodeDecodeError:
        return sent.decode("latin-1")


def credential(headers: Mapping[str, str]) -> str | None:
    for name in KEY_HEADERS:
        if value := headers.get(name):
            return value
    # A browser can give a WebSocket its key in no other way.
    offered = _KEY_AS_SUBPROTOCOL.search(headers.get("sec-websocket-protocol", ""))
    return offered[1] if offered else None


def with_header_facts(request: Request, headers: Mapping[str, str]) -> Request:
    """Adds what a caller says of the price in headers: the pages, and Vertex's tier."""
    if (pages := headers.get(PAGES_HEADER)) is not None:
        request = replace(request, pages=page_count(pages))
    if tier := headers.get("x-vertex-ai-llm-shared-request-type"):
        request = replace(request, service_tier=tier)
    return request


def attempt_number(headers: Mapping[str, str]) -> int | None:
    retries = headers.get("x-stainless-retry-count", "")
    return int(retries) + 1 if retries.isdecimal() and len(retries) < 6 else None
