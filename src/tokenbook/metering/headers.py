"""What a request's headers tell of a call. Each mapping must answer to lower-case names."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

from msgspec.structs import replace

from tokenbook.metering.tags import Tags
from tokenbook.model.errors import InputError
from tokenbook.wire.request import KEY_HEADERS, RequestFields, parse_page_count

OUR_PREFIX = "x-tokenbook-"
PAGES_HEADER = "x-tokenbook-pages"
CALL_ID_HEADER = "x-tokenbook-call-id"

_KEY_AS_SUBPROTOCOL = re.compile(r"openai-insecure-api-key\.([^,\s]+)")
_TAG_HEADER = re.compile(r"x-tokenbook-(?:(feature|user|session)|tag-(.+))")


def tag_in_header(name: str, value: str) -> tuple[str, str]:
    return _tag_named(name), unquote(value) if "%" in value else value


@lru_cache(maxsize=256)
def _tag_named(name: str) -> str:
    found = _TAG_HEADER.fullmatch(name)
    if not found:
        # Passing over a misspelt tag would book the call as untagged, unnoticed.
        raise InputError(
            f"{name} is not a header of ours. Use x-tokenbook-feature, -user, -session or -tag-NAME"
        )
    return found[1] or unquote(found[2])


def tags_as_headers(tags: Tags) -> Iterator[tuple[str, str]]:
    for name, value in tags.as_dict().items():
        yield f"{OUR_PREFIX}tag-{quote(name, safe='')}", quote(value, safe="")


def credential(headers: Mapping[str, str]) -> str | None:
    for name in KEY_HEADERS:
        if value := headers.get(name):
            return value
    # A browser can give a WebSocket its key in no other way.
    offered = _KEY_AS_SUBPROTOCOL.search(headers.get("sec-websocket-protocol", ""))
    return offered[1] if offered else None


def with_header_facts(request: RequestFields, headers: Mapping[str, str]) -> RequestFields:
    """Adds what a caller says of the price in headers: the pages, and Vertex's tier."""
    if (pages := headers.get(PAGES_HEADER)) is not None:
        request = replace(request, pages=parse_page_count(pages))
    if tier := headers.get("x-vertex-ai-llm-shared-request-type"):
        request = replace(request, service_tier=tier)
    return request


def attempt_number(headers: Mapping[str, str]) -> int | None:
    retries = headers.get("x-stainless-retry-count", "")
    return int(retries) + 1 if retries.isdecimal() and len(retries) < 6 else None
