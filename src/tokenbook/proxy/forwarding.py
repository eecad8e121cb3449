"""Prepares a request for its provider: splits off its tags, reads its body and admits the call."""

import asyncio
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from multidict import CIMultiDict

from tokenbook.config.settings import ProxySettings
from tokenbook.keys.key import KEY_HEADER
from tokenbook.metering.admission import Limits, check_journal
from tokenbook.metering.growth import OWN_READER
from tokenbook.metering.live import LiveCall
from tokenbook.metering.pending import PendingCall
from tokenbook.metering.recorder import CallRecorder, CallRequest, inspect_request
from tokenbook.metering.request_info import HEADER_PREFIX, PAGES_HEADER, parse_tag_header
from tokenbook.metering.tags import UNTAGGED, Tags, parse_tags
from tokenbook.model.call import Call
from tokenbook.model.errors import Rejection
from tokenbook.proxy.credentials import UpstreamRequest
from tokenbook.proxy.http.exchange import BodyTooLarge, Exchange
from tokenbook.proxy.http.memory import (
    GUESSED_BYTES,
    MEDIUM_BODY_BYTES,
    UNCOUNTED_BYTES,
    BodyMemory,
)
from tokenbook.proxy.http.messages import (
    HOP_BY_HOP_HEADERS,
    SMALL_BYTES,
    WriteBatcher,
    drop_connection_headers,
)
from tokenbook.proxy.http.server import HttpServer
from tokenbook.proxy.relay import Relay
from tokenbook.proxy.sender import Sender
from tokenbook.wire.compression import Oversized, Undecodable, decompressor_for
from tokenbook.wire.request import UNREAD, RequestFields

_NOT_FORWARDED = HOP_BY_HOP_HEADERS | {"host", "content-length", "expect", PAGES_HEADER}
# The body to send, its fields, and whether it now asks for usage that the caller did not ask for.
_InspectedBody = tuple[bytes, RequestFields, bool]


@lru_cache(maxsize=64)
def _sort_header_names(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The headers that are not forwarded, and those of them that carry a tag."""
    lower = [name.lower() for name in names]
    own = [name for name in lower if name.startswith(HEADER_PREFIX) and name != KEY_HEADER]
    tags = [name for name in own if name not in _NOT_FORWARDED]
    return [*_NOT_FORWARDED.intersection(lower), *own], tags


def split_request_headers(original: CIMultiDict[str]) -> tuple[CIMultiDict[str], Tags]:
    """Return the headers to forward, and the tags that were sent as headers."""
    headers, tags = original.copy(), {}
    if "connection" in headers:
        drop_connection_headers(headers)
    dropped, tag_headers = _sort_header_names(tuple(original))
    for name in dropped:
        headers.popall(name, None)
    for name in tag_headers:
        tag, value = parse_tag_header(name, original[name])
        tags[tag] = value
    return headers, parse_tags(tags) if tags else UNTAGGED


def request_too_large(settings: ProxySettings) -> Rejection:
    limit = f"{settings.max_request_mb} MB (max_request_mb under [proxy])"
    return Rejection(413, "request_too_large", f"the request is larger than {limit}.")


def shutting_down() -> Rejection:
    return Rejection(503, "shutting_down", "the proxy is shutting down.")


def _expanded_size(body: bytes, encoding: str) -> int:
    """Return a compressed body's size. A large one is guessed, since measuring takes the memory."""
    try:
        decompressor = decompressor_for(encoding, MEDIUM_BODY_BYTES)
        return len(decompressor.feed(body) if decompressor else body)
    except Oversized:
        return max(GUESSED_BYTES, 10 * len(body))
    except Undecodable:
        return len(body)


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


class _Waiting:
    """Cancels a call's wait for its hold when the caller disconnects."""

    def __init__(self) -> None:
        self._task = asyncio.current_task()

    def caller_left(self) -> None:
        if self._task:
            self._task.cancel()

    def caller_writable(self, is_writable: bool) -> None:
        """Do nothing, because no response is being written yet."""


class Forwarder:
    """Takes each authorized request from reading its body to the start of its relay."""

    def __init__(self, server: HttpServer, recorder: CallRecorder) -> None:
        self._server, self._recorder = server, recorder
        self._settle_later = SettlementBatcher(recorder.limits, server.writes).add
        # The relays whose calls have no result yet.
        self.relays: set[Relay] = set()
        self._waiting: dict[Exchange, _Waiting] = {}
        # Responses have their own memory, so that a response never waits for a request.
        self.response_memory = BodyMemory()

    def read_body(
        self, exchange: Exchange, limit: int, on_body: Callable[[bytes | None], None]
    ) -> None:
        """Call `on_body` once there is memory to work on the body, or with None past `limit`."""
        if "content-encoding" in exchange.headers:
            self._server.spawn(exchange, self._read_compressed(exchange, limit, on_body))
        else:
            exchange.read_body(limit, on_body)

    async def _read_compressed(
        self, exchange: Exchange, limit: int, on_body: Callable[[bytes | None], None]
    ) -> None:
        try:
            body = await exchange.body(limit)
        except BodyTooLarge:
            return on_body(None)
        size = _expanded_size(body, ",".join(exchange.headers.getall("content-encoding")))
        if size > UNCOUNTED_BYTES:
            await exchange.reserve_memory(size)
        return None if exchange.is_finished else on_body(body)

    def send(self, request: UpstreamRequest, body: bytes | None) -> None:
        """`body` is None if it exceeded the size limit."""
        if body is None:
            raise request_too_large(request.upstream.settings)
        endpoint, authorized = request.endpoint, request.authorized
        # Counting a PDF's pages, or checking a large body, would stall every stream.
        is_slow = authorized and authorized.is_slow_to_check(request.headers, body)
        if is_slow or (endpoint and endpoint.spec.read_details):
            self._server.spawn(request.exchange, self._inspect_in_thread(request, body))
        elif len(body) <= SMALL_BYTES:
            self._server.run_in_steps(request.exchange, self._steps(request, body))
        else:  # Here it is the body that should stay in the caches.
            list(self._steps(request, body))

    async def _inspect_in_thread(self, request: UpstreamRequest, body: bytes) -> None:
        inspected = await asyncio.to_thread(_inspect, request, body)
        if not request.exchange.is_finished:
            list(self._steps(request, body, inspected))

    def _steps(
        self, request: UpstreamRequest, body: bytes, inspected: _InspectedBody | None = None
    ) -> Iterator[None]:
        """Inspect the body, prepare the call, admit it, and start its relay."""
        exchange, upstream, headers = request.exchange, request.upstream, request.headers
        body, fields, withhold_usage = inspected or _inspect(request, body)
        endpoint = request.endpoint
        is_call = endpoint is not None
        sender = Sender(exchange, upstream, request.path_and_query, headers, body, is_call)
        if endpoint is None:
            return self._relay(request, sender, None, None, withhold_usage)
        # A poll writes no start record that could fail, so its results would pile up in memory.
        if exchange.method == "GET":
            check_journal(self._recorder.journal)
        yield
        to, query, tags = upstream.destination, request.query, request.tags
        sent = CallRequest(to, endpoint, fields, headers, query, tags, body, request.key_name)
        sent.may_cap, sent.stream_reader = True, OWN_READER
        sent.caller_headers, sent.caller_user = exchange.headers, request.caller_user
        call = self._recorder.prepare_call(sent, settle_later=self._settle_later)
        yield
        if isinstance(call, PendingCall):
            if not (admitted := call.at_once()):
                relay = partial(self._relay, request, sender, sent, withhold_usage=withhold_usage)
                return self._server.spawn(exchange, self._wait_for_hold(exchange, call, relay))
            call = admitted
            yield
        return self._relay(request, sender, sent, call, withhold_usage)

    async def _wait_for_hold(
        self, exchange: Exchange, pending: PendingCall, relay: Callable[[LiveCall], None]
    ) -> None:
        if self._server.is_draining:
            raise shutting_down()
        if exchange.is_finished:
            return
        exchange.watcher = self._waiting[exchange] = _Waiting()
        try:
            call = await pending.wait_async()
        finally:
            del self._waiting[exchange]
        relay(call)

    def reject_waiting(self) -> None:
        for exchange, waiting in list(self._waiting.items()):
            waiting.caller_left()
            self._server.handle_error(exchange, shutting_down())

    def _relay(
        self,
        request: UpstreamRequest,
        sender: Sender,
        sent: CallRequest | None,
        call: LiveCall | None,
        withhold_usage: bool,
    ) -> None:
        exchange, upstream = request.exchange, request.upstream
        streams = outlives_caller = False
        if sent and call:
            streams = sent.streams
            finishes = not streams or upstream.settings.abandoned_streams == "finish"
            outlives_caller = finishes and sent.endpoint.creates
            if body := sent.new_body:
                headers = request.headers
                headers.popall("content-encoding", None)
                sender = Sender(exchange, upstream, request.path_and_query, headers, body, True)
        relay = request.new_relay(
            exchange, upstream, call, streams, withhold_usage, outlives_caller, self.relays
        )
        relay.start(sender, self.response_memory, request.provider_key)


def _inspect(request: UpstreamRequest, body: bytes) -> _InspectedBody:
    """Check the body against the virtual key, read its fields, and ask for usage if necessary."""
    headers, endpoint = request.headers, request.endpoint
    checked = request.authorized.check_body(headers, body) if request.authorized else None
    body = checked.content if checked else body
    if endpoint is None:
        return body, UNREAD, False
    to, encoding = request.upstream.destination, headers.get("content-encoding")
    fields, amended = inspect_request(
        to, endpoint, body, encoding, request.exchange.headers, checked
    )
    if amended:
        headers.popall("content-encoding", None)
    return amended or body, fields, bool(amended)
