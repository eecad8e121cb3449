"""One request that is about to leave the program, in terms that are the same for every library."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from tokenbook.capture.headers import OUR_PREFIX, PAGES_HEADER, tag_in_header, tags_as_headers
from tokenbook.capture.own_proxies import is_own_proxy
from tokenbook.capture.tags import UNTAGGED, Tags, tags_from
from tokenbook.capture.tracker import switch
from tokenbook.capture.tracker.process import Bookkeeper, books_of
from tokenbook.capture.tracker.routing import Origin, Route
from tokenbook.capture.tracker.trouble import say_once
from tokenbook.core.errors import InputError

Headers = dict[str, str]  # With lower-case names.


class Outgoing(msgspec.Struct):
    route: Route
    headers: Headers
    keeper: Bookkeeper
    is_for_own_proxy: bool
    # What the program has put in headers, as it would for the proxy.
    tags: Tags = UNTAGGED
    # None takes a header out.
    header_edits: dict[str, str | None] = {}

    @property
    def is_signed(self) -> bool:
        """Any change would make the provider refuse it."""
        return self.headers.get("authorization", "").startswith("AWS4-")

    @property
    def needs_metering(self) -> bool:
        is_ours = not self.is_for_own_proxy or bool(self.keeper.listeners)
        return is_ours and self.route.endpoint is not None


def recognise(
    method: str,
    origin: Origin,
    path: str,
    read_headers: Callable[[Any], Headers],
    request: Any,
    is_socket: bool = False,
) -> Outgoing | None:
    """None for a request that is none of our business."""
    tracking = switch.tracking
    if tracking is None:
        return None
    books = books_of(tracking.home)
    try:
        route = books.router.route(method, origin, path)
    except ValueError:  # A method or a host that no provider has.
        return None
    if not (route.endpoint or route.is_known):
        return None
    headers = read_headers(request)
    is_call = route.is_socket_call(path, headers) if is_socket else route.is_call(headers)
    has_ours = OUR_PREFIX in "".join(headers)
    if not (is_call or (has_ours and route.is_known)):
        return None
    is_for_own_proxy = route.proxy is not None and is_own_proxy(books.home, *route.proxy)
    if not is_call:  # It is never billed, and only has to lose its tags.
        route = msgspec.structs.replace(route, endpoint=None)
    outgoing = Outgoing(route, headers, Bookkeeper(books, is_for_own_proxy), is_for_own_proxy)
    if has_ours:
        ours = [name for name in headers if name.startswith(OUR_PREFIX)]
        outgoing.tags = _tags_in(ours, headers)
        if is_for_own_proxy or not (route.proxy or outgoing.is_signed):
            is_kept = PAGES_HEADER if is_for_own_proxy else None
            outgoing.header_edits = {name: None for name in ours if name != is_kept}
    if is_for_own_proxy:
        outgoing.header_edits.update(tags_as_headers(outgoing.tags.over(outgoing.keeper.tags)))
    return outgoing


def _tags_in(names: list[str], headers: Mapping[str, str]) -> Tags:
    tags = UNTAGGED
    for name in names:
        try:
            if name != PAGES_HEADER:
                tags = tags_from(dict([tag_in_header(name, headers[name])])).over(tags)
        except InputError as error:
            say_once(f"{error}.")
    return tags
