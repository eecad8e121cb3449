"""Which headers cross the proxy."""

from multidict import CIMultiDict, CIMultiDictProxy

from tokenbook.access.key import KEY_HEADER
from tokenbook.capture.headers import OUR_PREFIX, PAGES_HEADER, tag_in_header
from tokenbook.capture.tags import UNTAGGED, Tags, tags_from

# These describe one connection, not the message.
_HOP_BY_HOP = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection",
    "te", "trailer", "transfer-encoding", "upgrade",
})  # fmt: skip
_NOT_FORWARDED = _HOP_BY_HOP | {"host", "content-length", "expect", PAGES_HEADER}


def split_request_headers(headers: CIMultiDictProxy[str]) -> tuple[CIMultiDict[str], Tags]:
    """The headers to forward, and the tags that were taken out of them."""
    forwarded = headers.copy()
    tags = {}
    for name in map(str.lower, headers):
        if name in _NOT_FORWARDED:
            forwarded.popall(name, None)
        elif name.startswith(OUR_PREFIX) and name != KEY_HEADER:
            forwarded.popall(name, None)
            tag, value = tag_in_header(name, _text(headers[name]))
            tags[tag] = value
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
