"""Prepares a request for its provider: splits off tags, routes chats, and admits the call."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from multidict import CIMultiDict

from tokenbook.config.settings import ProxySettings, Settings
from tokenbook.keys.key import KEY_HEADER, VirtualKey
from tokenbook.metering.admission import Limits, check_journal
from tokenbook.metering.recorder import CallRecorder, CallRequest, inspect_request
from tokenbook.metering.request_info import HEADER_PREFIX, PAGES_HEADER, parse_tag_header
from tokenbook.metering.tags import UNTAGGED, Tags, parse_tags
from tokenbook.model.call import Call
from tokenbook.model.errors import Rejection
from tokenbook.proxy.credentials import UpstreamRequest
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.messages import (
    HOP_BY_HOP_HEADERS,
    WriteBatcher,
    drop_headers_listed_in_connection,
)
from tokenbook.proxy.http.server import HttpServer
from tokenbook.proxy.relay import Relay, TranslatingRelay
from tokenbook.translate.routing import ModelRoutes, bearer_key, read_chat, route_request
from tokenbook.wire.request import UNREAD, decompressed
from tokenbook.wire.routes import endpoint_for

_NOT_FORWARDED = HOP_BY_HOP_HEADERS | {"host", "content-length", "expect", PAGES_HEADER}


def split_request_headers(original: CIMultiDict[str]) -> tuple[CIMultiDict[str], Tags]:
    """Return the headers to forward, and the tags that were sent as headers."""
    headers, tags = original.copy(), {}
    if "connection" in headers:
        drop_headers_listed_in_connection(headers)
    for name in map(str.lower, original):
        if name in _NOT_FORWARDED:
            headers.popall(name, None)
        elif HEADER_PREFIX in name and name.startswith(HEADER_PREFIX) and name != KEY_HEADER:
            headers.popall(name, None)
            tag, value = parse_tag_header(name, original[name])
            tags[tag] = value
    return headers, parse_tags(tags) if tags else UNTAGGED


class ChatRoute(NamedTuple):
    """Where a chat request goes, and the request in that provider's format."""

    account: str
    path: str
    headers: CIMultiDict[str]
    body: bytes
    new_relay: Callable[..., Relay]


class ChatEndpoint:
    """Serves `/v1/chat/completions` and `/v1/models`, choosing the account by the model."""

    def __init__(self, settings: Settings, recorder: CallRecorder) -> None:
        self._recorder, self._accounts = recorder, settings.accounts()
        self._routes = ModelRoutes(recorder.prices.book, self._accounts)

    def list_models(self, key: VirtualKey | None) -> dict[str, object]:
        if key is None:
            return self._current_routes().listing()
        return self._current_routes().listing(
            lambda account, model: key.allows_account(account) and key.allows_model(model)
        )

    def route(self, original: CIMultiDict[str], body: bytes) -> ChatRoute:
        """Raise ChatRejected if the request cannot be routed or translated."""
        if encoding := original.get("content-encoding"):
            body = decompressed(body, encoding)
        plan = route_request(self._current_routes(), read_chat(body))
        headers = CIMultiDict(plan.headers(original.items(), bearer_key(original.get)))
        relay = (
            partial(TranslatingRelay, plan.translation, plan.streams) if plan.translation else Relay
        )
        return ChatRoute(plan.account.path_name, plan.path, headers, plan.body, relay)

    def _current_routes(self) -> ModelRoutes:
        if self._routes.book is not self._recorder.prices.book:
            self._routes = ModelRoutes(self._recorder.prices.book, self._accounts)
        return self._routes


def request_too_large(settings: ProxySettings) -> Rejection:
    limit = f"{settings.max_request_mb} MB (max_request_mb under [proxy])"
    return Rejection(413, "request_too_large", f"the request is larger than {limit}.")


class SettlementBatcher:
    """Settles the holds of calls that end together in one write, before any response leaves.

    A caller that has its response therefore never runs into its own hold, on any worker.
    """

    def __init__(self, limits: Limits, writes: WriteBatcher) -> None:
        self._limits, self._writes = limits, writes
        self._results: list[Call] = []

    def add(self, result: Call) -> None:
        self._results.append(result)
        self._writes.before_next_write(self._settle)

    def _settle(self) -> None:
        results, self._results = self._results, []
        self._limits.settle(*results)


class Forwarder:
    """Takes one authorized request from its complete body to the start of its relay."""

    def __init__(
        self,
        server: HttpServer,
        recorder: CallRecorder,
        running: set[Relay],
        settlements: SettlementBatcher,
        settings: ProxySettings,
        exchange: Exchange,
        request: UpstreamRequest,
        new_relay: Callable[..., Relay] = Relay,
    ) -> None:
        self._server, self._recorder, self._running = server, recorder, running
        self._settings, self._exchange, self._request = settings, exchange, request
        self._settlements = settlements
        path, _, self._query = request.path_and_query.partition("?")
        self._endpoint = endpoint_for(request.upstream.target.provider.name, exchange.method, path)
        self._new_relay, self._fields, self._withhold_usage = new_relay, UNREAD, False

    def send(self, body: bytes | None) -> None:
        """`body` is None if it exceeded the size limit."""
        if body is None:
            raise request_too_large(self._settings)
        endpoint, authorized = self._endpoint, self._request.authorized
        # Counting a PDF's pages, or checking a large body, would stall every stream.
        if (endpoint and endpoint.spec.read_details) or (
            authorized and authorized.is_slow_to_check(self._request.headers, body)
        ):
            self._server.spawn(self._exchange, self._inspect_in_thread(body))
        else:
            self._start_relay(self._inspect(body))

    async def _inspect_in_thread(self, body: bytes) -> None:
        body = await asyncio.to_thread(self._inspect, body)
        if not self._exchange.is_finished:
            self._start_relay(body)

    def _inspect(self, body: bytes) -> bytes:
        """Check and read the body, and return the one to send."""
        request, headers = self._request, self._request.headers
        if request.authorized:
            body = request.authorized.check_body(headers, body)
        if endpoint := self._endpoint:
            encoding = headers.get("content-encoding")
            self._fields, amended = inspect_request(
                request.upstream.target, endpoint, body, encoding, self._exchange.headers
            )
            if amended:
                body, self._withhold_usage = amended, True
                headers.popall("content-encoding", None)
        return body

    def _start_relay(self, body: bytes) -> None:
        exchange, request, upstream = self._exchange, self._request, self._request.upstream
        headers = request.headers
        head = upstream.encode_request_head(
            exchange.method, request.path_and_query, headers, len(body)
        )
        call, streams, outlives_caller = None, False, False
        if endpoint := self._endpoint:
            # A poll writes no start record that could fail, so its results would pile up in memory.
            if exchange.method == "GET":
                check_journal(self._recorder.journal)
            fields = self._fields
            streams = endpoint.streams or fields.stream is True
            finishes = not streams or self._settings.abandoned_streams == "finish"
            outlives_caller = finishes and endpoint.creates
            to, query, tags, key = upstream.target, self._query, request.tags, request.key_name
            call = self._recorder.begin_call(
                CallRequest(to, endpoint, fields, headers, query, tags, body, key),
                settle_later=self._settlements.add,
            )
        relay = self._new_relay(
            exchange, upstream, call, streams, self._withhold_usage, outlives_caller, self._running
        )
        relay.start(head, body, request.provider_key)
