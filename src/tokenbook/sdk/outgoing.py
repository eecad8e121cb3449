"""Decides whether a program's request is a call, and which tags it may take to its host."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.keys.key import KEY_HEADER, KEY_PREFIX
from tokenbook.metering import request_info
from tokenbook.metering.recorder import Destination
from tokenbook.metering.request_info import (
    HEADER_PREFIX,
    PAGES_HEADER,
)
from tokenbook.metering.request_tags import HELICONE_PREFIX
from tokenbook.metering.tags import UNTAGGED, Tags, parse_tags
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.providers.registry import PROVIDERS
from tokenbook.sdk import instrument, tag_scope
from tokenbook.sdk.diagnostics import warn_once, warn_unseen
from tokenbook.sdk.process import (
    CallSink,
    tracker_state,
    untracked_state,
)
from tokenbook.sdk.proxy_check import proxy_ledger
from tokenbook.sdk.routing import HeaderEdits, Origin, Route, Router, origin_text
from tokenbook.sdk.state import TrackerState

Headers = dict[str, str]  # With lower-case names.
_LIKELY_CALL_PATHS = ("/chat", "/generate", "/completion")
_PROMPT = re.compile(rb'"(messages|prompt|input|contents)"')
_NO_EDITS: HeaderEdits = {}
_NOT_TAGS = (PAGES_HEADER, KEY_HEADER)


class RequestReaders(msgspec.Struct, frozen=True):
    """Functions that read one library's request. Only likely calls are read in full."""

    # Returns the method, the origin, and the path with its query.
    line: Callable[[Any], tuple[str, Origin, str]]
    headers: Callable[[Any], Headers]
    # Returns the bytes, or the text fields of a multipart form that has not been encoded yet.
    body: Callable[[Any], bytes | dict[str, Any]]
    # Whether the hook closes the connection when `is_stopped` is set.
    can_stop_streams: bool = False


class OutgoingRequest(msgspec.Struct):
    """A request that is bound for a provider or for a tokenbook proxy."""

    route: Route
    headers: Headers
    sink: CallSink
    router: Router
    header_edits: HeaderEdits = {}
    is_for_own_proxy: bool = False

    @property
    def is_signed(self) -> bool:
        """Whether the request has an AWS signature, which any change would invalidate."""
        return self.headers.get("authorization", "").startswith("AWS4-")

    def may_be_covered(self) -> bool:
        """Whether a blocking budget may apply, judging without the request's body."""
        to, endpoint, recorder = self.route.to, self.route.endpoint, self.sink.recorder()
        assert endpoint is not None
        tags = self.sink.tags
        start = Call(
            id="", time_ms=0, recorded_ms=0, source=recorder.source, provider=to.provider.name,
            account=to.account, api=endpoint.spec.name, endpoint=endpoint.path,
            feature=tags.feature, user=tags.user, session=tags.session, tags=tags.others,
        )  # fmt: skip
        unknown = ("model", "tier", "key") if tags.user else ("model", "tier", "key", "user")
        return recorder.limits.covers(start, None, unknown)


def classify_request(
    home: Path | None,
    method: str,
    origin: Origin,
    path: str,
    read: RequestReaders,
    request: Any,
    account: Account | None = None,
    is_socket: bool = False,
) -> OutgoingRequest | None:
    """Return None for unrelated traffic. `account` overrides what the URL implies.

    With no `home` nothing is tracked, and only a request to a proxy matters.
    """
    if home is None and not tag_scope.active_scopes():
        return None
    state = tracker_state(home) if home else untracked_state()
    try:
        route = state.router.route(method, origin, path)
    except ValueError:  # No provider has this method or host.
        return None
    if account:
        route = replace(route, to=Destination.of(account, route.to.region), is_known=True)
    if not (route.endpoint or route.is_known):
        return None
    headers = read.headers(request)
    all_names = "".join(headers)
    has_tag_headers = HEADER_PREFIX in all_names
    if route.is_direct_call and home and not (has_tag_headers or is_socket or state.is_remote):
        sink = CallSink(state, UNTAGGED, headers if HELICONE_PREFIX in all_names else None)
        return OutgoingRequest(route, headers, sink, state.router, _NO_EDITS)
    is_call = route.is_socket_call(path, headers) if is_socket else route.is_call(headers)
    is_for_own_proxy = home is not None and state.is_own_proxy(origin, route)
    ledger = None if is_for_own_proxy else _ask_for_proxy(state, route, headers, is_call)
    if ledger and home and _is_proxy_route(state, path) and state.shares_ledger(ledger):
        is_for_own_proxy = True  # With a hold here too, the call would wait for itself.
    is_for_proxy = is_for_own_proxy or ledger is not None
    if not is_for_proxy:
        if home is None:
            return None
        if not (is_call or route.is_known or is_socket):
            _warn_if_unknown_call(route, origin, partial(read.body, request))
        if not (is_call or (has_tag_headers and route.is_known)):
            return None
    if is_for_own_proxy or not (is_call and home):  # It is not recorded here.
        route = replace(route, endpoint=None)
    if not (has_tag_headers or is_for_proxy):
        return OutgoingRequest(route, headers, CallSink(state, UNTAGGED, headers), state.router)
    names = [name for name in headers if name.startswith(HEADER_PREFIX)]
    sink = CallSink(state, parse_header_tags(names, headers), headers)
    outgoing = OutgoingRequest(route, headers, sink, state.router)
    outgoing.is_for_own_proxy, tags = is_for_own_proxy, sink.tags
    if is_for_proxy:  # Pass all tags on as headers.
        outgoing.header_edits = {name: None for name in names if name not in _NOT_TAGS}
        # A job's limit is enforced where the call is recorded.
        passed = replace(tags, limits={}) if route.endpoint else tags
        outgoing.header_edits.update(request_info.tags_as_headers(passed))
    elif not (route.is_proxy_path or outgoing.is_signed):
        outgoing.header_edits = dict.fromkeys(names)
    return outgoing


def _ask_for_proxy(
    state: TrackerState, route: Route, headers: Headers, is_call: bool
) -> str | None:
    """Return `proxy_ledger`, if the program has tags to pass on or budgets to hold a call under."""
    if not (route.possible_proxy_origin and route.endpoint and (is_call or route.endpoint.reader)):
        return None
    tracking = instrument.tracking
    has_tags = tag_scope.active_scopes() or (tracking and tracking.tags is not UNTAGGED)
    has_tags = has_tags or HEADER_PREFIX in "".join(headers)
    if not (has_tags or (tracking and state.has_blocking_budgets)):
        return None
    is_likely = route.is_proxy_path or KEY_PREFIX in (request_info.credential(headers) or "")
    return proxy_ledger(route.possible_proxy_origin, is_likely)


def _is_proxy_route(state: TrackerState, path: str) -> bool:
    """A web server in front of a proxy may send other paths elsewhere."""
    name = path[1:].partition("/")[0]
    is_account = name in PROVIDERS or name in state.prices.book.settings.providers
    return is_account or path == "/v1/chat/completions"


def _warn_if_unknown_call(route: Route, origin: Origin, read_body: Callable[[], Any]) -> None:
    """Any service may have a path such as /v1/messages, so the body must name a model too."""
    endpoint = route.endpoint
    if not (endpoint and (endpoint.reader or endpoint.path.endswith(_LIKELY_CALL_PATHS))):
        return
    body = read_body()
    if isinstance(body, bytes) and (endpoint.model or b'"model"' in body) and _PROMPT.search(body):
        url = origin_text(*origin)
        fix = f'To record them, add [providers.NAME] with base_url = "{url}" to the settings.'
        if not endpoint.reader:
            fix = "Its API cannot be read; use its OpenAI-compatible one."
        warn_unseen(f"calls to the unknown host {url}", fix)


def parse_header_tags(names: list[str], headers: Headers) -> Tags:
    tags = UNTAGGED
    for name in names:
        try:
            if name not in _NOT_TAGS:
                tag, value = request_info.parse_tag_header(name, headers[name])
                tags = parse_tags({tag: value}).over(tags)
        except InputError as error:
            warn_once(f"{error}.")
    return tags
