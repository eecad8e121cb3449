"""Sends one request upstream and streams the response back, metering it on the way."""

import asyncio
from typing import Any

from multidict import CIMultiDict

from tokenbook.metering.admission import rejection_response
from tokenbook.metering.live import LiveCall
from tokenbook.metering.request_info import CALL_ID_HEADER
from tokenbook.model.errors import Rejection
from tokenbook.providers.registry import DEFAULT_PROVIDER
from tokenbook.proxy.http.client import ResponseHead, UpstreamConnection
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.messages import drop_hop_by_hop_headers
from tokenbook.proxy.key_redaction import KeyRedactingListener
from tokenbook.proxy.upstream import CONNECTION_ERRORS, Upstream, describe_connection_error
from tokenbook.translate.routing import stream_headers, whole_response
from tokenbook.translate.translation import Translation
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.response import MAX_BODY_BYTES

# How long to wait for a response after its caller has disconnected.
ABANDONED_CALL_SECONDS = 3600
MAX_DELAYED_BYTES = 2**20


class Relay:
    """Carries one request and its response. The result is recorded before the last bytes leave."""

    # The error format that the caller expects, if it is not the provider's.
    error_shape: str | None = None
    # The body so far, while the response is being delayed until the call's hold is settled.
    _delayed: bytearray | None = None

    def __init__(
        self,
        exchange: Exchange,
        upstream: Upstream,
        call: LiveCall | None,
        expects_stream: bool,
        withhold_usage: bool,
        outlives_caller: bool,
        running: "set[Relay]",
    ) -> None:
        """The relay stays in `running` until its call has a result.

        If it `outlives_caller`, it goes on reading the response after the caller has disconnected.
        """
        self._exchange, self._upstream, self._call = exchange, upstream, call
        self._withhold_usage, self._outlives_caller = withhold_usage, outlives_caller
        self._running, self._expects_stream = running, expects_stream
        self._connection: UpstreamConnection | None = None
        self._head: ResponseHead | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def start(self, head: bytes, body: bytes, provider_key: str | None) -> None:
        self._running.add(self)
        self._exchange.watcher = self
        if connection := self._upstream.idle_connection():
            self._send(connection, head, body, provider_key)
        else:
            self._connecting = asyncio.create_task(self._connect(head, body, provider_key))

    async def _connect(self, head: bytes, body: bytes, provider_key: str | None) -> None:
        try:
            try:
                connection = await self._upstream.connect()
            finally:
                self._connecting = None
        except Exception as error:
            is_known = isinstance(error, CONNECTION_ERRORS)
            cause = describe_connection_error(error) if is_known else "connecting failed"
            self._respond_bad_gateway(cause)
        else:
            if self in self._running:
                self._send(connection, head, body, provider_key)
            else:  # The call is already recorded as never sent.
                connection.drop()

    def _send(
        self, connection: UpstreamConnection, head: bytes, body: bytes, key: str | None
    ) -> None:
        self._connection = connection
        connection.send(head, body, KeyRedactingListener(self, key) if key else self)
        if not self._exchange.connection.is_writable and not self._exchange.is_finished:
            connection.set_reading(False)

    def caller_writable(self, is_writable: bool) -> None:
        if self._connection and self in self._running:
            self._connection.set_reading(is_writable)

    def caller_left(self) -> None:
        if self._outlives_caller:
            timeout = ABANDONED_CALL_SECONDS
        elif self._call and self._call.is_answered:
            # Only the closing bytes remain, and reading them saves the connection for reuse.
            timeout = 1
        else:
            self.stop()
            return
        self.caller_writable(True)
        if self in self._running:
            self._deadline = asyncio.get_running_loop().call_later(timeout, self.stop)

    def stop(self) -> None:
        self._finish("caller_left" if self._exchange.is_finished else "proxy_stopped")

    def fail(self) -> None:
        try:
            self._finish("upstream_broke")
        finally:
            self._exchange.abort()

    def response_started(self, head: ResponseHead) -> None:
        self._head = head
        drop_hop_by_hop_headers(head.headers)
        self._begin(head)

    def response_data(self, data: bytes) -> None:
        try:
            self._forward(self._call.feed(data) if self._call and data else data)
        except Undecodable:
            self.response_ended(b"", is_broken=True)

    def response_ended(self, data: bytes, is_broken: bool) -> None:
        if self._head is None:
            self._respond_bad_gateway("the connection broke")
            return
        if call := self._call:
            try:
                data = call.feed(data) if data else data
            except Undecodable:
                data, is_broken = b"", True
            # Without framing, only a missing terminal event shows that a stream was cut.
            if not self._head.is_delimited and call.awaits_terminal_event:
                is_broken = True
        self._end(data + self._finish("upstream_broke" if is_broken else None), is_broken)

    def _begin(self, head: ResponseHead) -> None:
        headers = head.headers
        if call := self._call:
            headers[CALL_ID_HEADER] = call.id
            call.meter.begin_response(head.status, headers, self._withhold_usage)
            if call.meter.reader and call.meter.reader.rewrites:
                headers.popall("content-length", None)
                headers.popall("content-encoding", None)
            # A caller can act on the status alone, and must not then run into its own hold.
            if call.has_hold and (head.status >= 300 or not self._expects_stream):
                self._delayed = bytearray()
        self._exchange.begin(head.status, head.reason, headers)

    def _forward(self, data: bytes) -> None:
        if (delayed := self._delayed) is not None:
            delayed += data
            if not delayed or (len(delayed) < MAX_DELAYED_BYTES and self._can_wait_for_end()):
                return
            data, self._delayed = bytes(delayed), None
        self._exchange.write(data)

    def _can_wait_for_end(self) -> bool:
        """Errors and JSON documents can wait. Audio and keep-alive blank lines cannot."""
        assert self._head is not None and self._call is not None
        reader = self._call.meter.reader
        return self._head.status >= 300 or bool(reader and reader.is_document)

    def _end(self, data: bytes, is_broken: bool) -> None:
        if self._delayed:
            data = bytes(self._delayed) + data
        if is_broken:
            self._exchange.abort(data)
        else:
            self._exchange.end(data)

    def _respond_bad_gateway(self, cause: str) -> None:
        upstream, was_sent = self._upstream, self._connection is not None
        code = "upstream_broke" if was_sent else "upstream_unreachable"
        outcome = "did not answer, and may have billed the call" if was_sent else "is unreachable"
        shape = self.error_shape or upstream.account.provider.error_shape
        error = Rejection(502, code, f"{upstream.host} {outcome}: {cause}.")
        error.call_id = self._call.id if self._call else None
        self._finish(code)
        self._exchange.respond(*rejection_response(error, shape))

    def _finish(self, failure: str | None) -> bytes:
        """Release the connection and record the result. Returns bytes that the meter held back."""
        if self not in self._running:
            return b""
        self._running.remove(self)
        if self._connection:
            self._connection.release()
        if self._connecting:
            self._connecting.cancel()
        if self._deadline:
            self._deadline.cancel()
        return self._call.finish(failure, self._connection is not None) if self._call else b""


class TranslatingRelay(Relay):
    """Meters the response as the provider sent it, and forwards it in OpenAI's chat format."""

    error_shape = DEFAULT_PROVIDER.error_shape

    def __init__(self, translation: Translation, streams: bool, *more: Any) -> None:
        super().__init__(*more)
        self._translation, self._streams = translation, streams

    def _begin(self, head: ResponseHead) -> None:
        assert self._call is not None
        headers = head.headers
        headers[CALL_ID_HEADER] = self._call.id
        self._call.meter.begin_response(head.status, headers)
        self._body = _DecodedBody(headers.get("content-encoding"))
        self._stream = self._translation.stream() if self._streams and head.status == 200 else None
        if self._stream:
            self._exchange.begin(200, "OK", CIMultiDict(stream_headers(self._translation, headers)))

    def _forward(self, data: bytes) -> None:
        if self._stream:
            self._exchange.write(self._translate(data))
        else:
            self._body.append(data)

    def _end(self, data: bytes, is_broken: bool) -> None:
        body, head = self._body, self._head
        assert head is not None
        if self._stream:
            # An error event tells the caller more than a broken connection would.
            events = self._translate(data)
            self._exchange.end(events + self._stream.close(cut=is_broken or body.is_lost))
        else:
            body.append(data)
            content = None if is_broken or body.is_lost else bytes(body.content)
            response = whole_response(self._translation, head.status, head.headers, content)
            self._exchange.respond(*response)

    def _translate(self, data: bytes) -> bytes:
        return self._stream.feed(self._body.decode(data)) if self._stream and data else b""


class _DecodedBody:
    """Decompresses a response body. No compression is requested, but a gateway may add it."""

    def __init__(self, encoding: str | None) -> None:
        self.content = bytearray()
        self.is_lost = False
        try:
            self._decompressor = decompressor_for(encoding, MAX_BODY_BYTES) if encoding else None
        except Undecodable:
            self.is_lost = True

    def decode(self, chunk: bytes) -> bytes:
        try:
            if chunk and not self.is_lost:
                return self._decompressor.feed(chunk) if self._decompressor else chunk
        except Undecodable:
            self.is_lost = True
        return b""

    def append(self, chunk: bytes) -> None:
        self.content += self.decode(chunk)
        self.is_lost |= len(self.content) > MAX_BODY_BYTES
