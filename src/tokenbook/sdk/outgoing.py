"""One request that is about to leave the program, in terms that are the same for every library."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.keys.key import KEY_HEADER
from tokenbook.metering.recorder import Destination
from tokenbook.metering.request_info import (
    HEADER_PREFIX,
    PAGES_HEADER,
    parse_tag_header,
    tags_as_headers,
)
from tokenbook.metering.tags import UNTAGGED, Tags, parse_tags
from tokenbook.model.errors import InputError
from tokenbook.sdk.diagnostics import warn_once
from tokenbook.sdk.process import CallSink, tracker_state
from tokenbook.sdk.routing import Origin, Route

Headers = dict[str, str]  # With lower-case names.
_NOT_TAGS = (PAGES_HEADER, KEY_HEADER)


class Outgoing(msgspec.Struct):
    route: Route
    headers: Headers
    keeper: CallSink
    # What the program has put in headers, as it would for the proxy.
    tags: Tags = UNTAGGED
    # None takes a header out.
    header_edits: dict[str, str | None] = {}
    is_for_own_proxy: bool = False

    @property
    def is_signed(self) -> bool:
        """Any change would make the provider refuse it."""
        return self.headers.get("authorization", "").startswith("AWS4-")


def recognise(
    home: Path,
    method: str,
    origin: Origin,
    path: str,
    read_headers: Callable[[Any], Headers],
    request: Any,
    account: Account | None = None,
    is_socket: bool = False,
) -> Outgoing | None:
    """None for a request that is none of our business. `account` overrules what the URL tells."""
    books = tracker_state(home)
    try:
        route = books.router.route(method, origin, path)
    except ValueError:  # A method or a host that no provider has.
        return None
    if account:
        to = Destination.of(account, route.to.region)
        route = replace(route, to=to, is_known=True)
    if not (route.endpoint or route.is_known):
        return None
    headers = read_headers(request)
    is_call = route.is_socket_call(path, headers) if is_socket else route.is_call(headers)
    has_ours = HEADER_PREFIX in "".join(headers)
    if books.is_own_proxy(origin, route):
        return _for_own_proxy(route, headers, CallSink(books))
    if not (is_call or (has_ours and route.is_known)):
        return None
    if not is_call:  # It is never billed, and only has to lose its tags.
        route = replace(route, endpoint=None)
    outgoing = Outgoing(route, headers, CallSink(books))
    if has_ours:
        ours = _ours_in(headers)
        outgoing.tags = _tags_in(ours, headers)
        if not (route.is_proxys_path or outgoing.is_signed):
            outgoing.header_edits = dict.fromkeys(ours)
    return outgoing


def _for_own_proxy(route: Route, headers: Headers, keeper: CallSink) -> Outgoing:
    """The proxy books it, and only has to be told the tags."""
    ours = _ours_in(headers)
    edits: dict[str, str | None] = {name: None for name in ours if name not in _NOT_TAGS}
    edits.update(tags_as_headers(_tags_in(ours, headers).over(keeper.tags)))
    return Outgoing(replace(route, endpoint=None), headers, keeper, UNTAGGED, edits, True)


def _ours_in(headers: Headers) -> list[str]:
    return [name for name in headers if name.startswith(HEADER_PREFIX)]


def _tags_in(names: list[str], headers: Mapping[str, str]) -> Tags:
    tags = UNTAGGED
    for name in names:
        try:
            if name not in _NOT_TAGS:
                tags = parse_tags(dict([parse_tag_header(name, headers[name])])).over(tags)
        except InputError as error:
            warn_once(f"{error}.")
    return tags
