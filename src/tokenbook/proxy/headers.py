"""Which headers cross the proxy."""

from multidict import CIMultiDict

from tokenbook.keys.key import KEY_HEADER
from tokenbook.metering.request_info import HEADER_PREFIX, PAGES_HEADER, parse_tag_header
from tokenbook.metering.tags import UNTAGGED, Tags, parse_tags

# These describe one connection, not the message.
_HOP_BY_HOP = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection",
    "te", "trailer", "transfer-encoding", "upgrade",
})  # fmt: skip
_NOT_FORWARDED = _HOP_BY_HOP | {"host", "content-length", "expect", PAGES_HEADER}


def split_request_headers(given: CIMultiDict[str]) -> tuple[CIMultiDict[str], Tags]:
    """The headers to forward, and the tags that were taken out of them."""
    headers, tags = given.copy(), {}
    if "connection" in headers:
        _drop_those_named(headers)
    for name in map(str.lower, given):
        if name in _NOT_FORWARDED:
            headers.popall(name, None)
        elif HEADER_PREFIX in name and name.startswith(HEADER_PREFIX) and name != KEY_HEADER:
            headers.popall(name, None)
            tag, value = parse_tag_header(name, given[name])
            tags[tag] = value
    return headers, parse_tags(tags) if tags else UNTAGGED


def drop_connection_headers(headers: CIMultiDict[str]) -> None:
    for name in filter(headers.__contains__, _HOP_BY_HOP):
        if name == "connection":
            _drop_those_named(headers)
        else:
            del headers[name]


def _drop_those_named(headers: CIMultiDict[str]) -> None:
    for name in ",".join(headers.popall("connection")).split(","):
        headers.popall(name.strip(), None)
