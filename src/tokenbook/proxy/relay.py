"""Streams the response to one request back to its caller, metering it on the way."""

import asyncio
from typing import Any

from msgspec.structs import replace
from multidict import CIMultiDict

from tokenbook.metering.admission import rejection_response
from tokenbook.metering.live import LiveCall
from tokenbook.metering.request_info import CALL_ID_HEADER, OUTPUT_CAP_HEADER
from tokenbook.metering.standing import COST_HEADER, STANDING_HEADERS, standing_headers
from tokenbook.model.errors import Rejection
from tokenbook.providers.registry import DEFAULT_PROVIDER
from tokenbook.proxy.http.client import ResponseHead
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.memory import UNCOUNTED_BYTES, BodyMemory, Claim
from tokenbook.proxy.http.messages import drop_hop_by_hop_headers
from tokenbook.proxy.sender import Sender
from tokenbook.proxy.upstream import Upstream
from tokenbook.translate.routing import stream_headers, whole_response
from tokenbook.translate.translation import Translation
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.response import MAX_BODY_BYTES

# How long to wait for a response after its caller has disconnected.
ABANDONED_CALL_SECONDS = 3600
CLOSING_BYTES_SECONDS = 2
MAX_DELAYED_BYTES = 2**20
# Enough for the events of the longest answer.
MAX_READ_AHEAD_BYTES = 32 * 2**20
_MEMORY_CHECK_BYTES = 2**16


class Relay:
    """Carries one request and its response. The result is recorded before the last bytes leave."""

    # The error format that the caller expects, if it is not the provider's.
    error_shape: str | None = None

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
        self._head: ResponseHead | None = None
        self._deadline: asyncio.TimerHandle | None = None
        # The body so far, while the response is being delayed until the call's cost is known.
        self._delayed: bytearray | None = None
        # The memory of a large response that is held whole, and the bytes until it is next checked.
        self._claim: Claim | None = None
        self._unchecked_bytes = _MEMORY_CHECK_BYTES

    def start(self, sender: Sender, memory: BodyMemory, provider_key: str | None) -> None:
        self.sender, self._memory = sender, memory
        self._running.add(self)
        self._exchange.watcher = self
        if not self._exchange.connection.is_writable:
            self._update_reading()
        sender.start(self, provider_key)

    def caller_writable(self, is_writable: bool) -> None:
        self._update_reading()

    def _update_reading(self) -> None:
        """Read the response only while the caller keeps up and there is memory for it."""
        if self in self._running:
            keeps_up = self._exchange.connection.is_writable or self._exchange.is_finished
            keeps_up = keeps_up or self._reads_ahead()
            self.sender.set_reading(keeps_up and not (self._claim and self._claim.is_waiting))

    def _reads_ahead(self) -> bool:
        """A provider goes on generating for a slow caller, and other calls may need the hold."""
        if not (self._call and self._call.has_hold and self._expects_stream):
            return False
        return self._exchange.connection.transport.get_write_buffer_size() < MAX_READ_AHEAD_BYTES

    def caller_left(self) -> None:
        if self._outlives_caller:
            timeout = ABANDONED_CALL_SECONDS
        elif self._call and (self._call.awaits_usage or self._call.is_answered):
            # Only the usage or the closing bytes remain. Reading them also saves the connection.
            timeout = CLOSING_BYTES_SECONDS
        else:
            self.stop()
            return
        self._update_reading()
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
        if self._call and CALL_ID_HEADER in head.headers:  # From a proxy behind this one.
            for name in STANDING_HEADERS if self._call.remaining else (COST_HEADER,):
                head.headers.popall(name, None)
        if self._call and self._call.output_cap:
            head.headers[OUTPUT_CAP_HEADER] = str(self._call.output_cap)
        self._begin(head)

    def response_data(self, data: bytes) -> None:
        call = self._call
        try:
            passed = call.feed(data) if call and data else data
            if call and call.stopped:
                return self.response_ended(passed, is_broken=False)
            self._forward(passed)
        except Undecodable:
            self.response_ended(b"", is_broken=True)
        self._unchecked_bytes -= len(data)
        if self._unchecked_bytes < 0:
            self._claim_memory()
            self._update_reading()
        return None

    def _claim_memory(self) -> None:
        assert self._head is not None
        self._unchecked_bytes = _MEMORY_CHECK_BYTES
        if (size := self._buffered_bytes()) > UNCOUNTED_BYTES and self in self._running:
            claim = self._claim = self._claim or Claim(self._memory)
            length = self._head.headers.get("content-length", "")
            expected = min(int(length), MAX_BODY_BYTES) if length.isdecimal() else 0
            claim.grow(size, expected, self._update_reading)

    def _buffered_bytes(self) -> int:
        reader = self._call.meter.reader if self._call else None
        return reader.buffered_bytes if reader else 0

    def response_ended(self, data: bytes, is_broken: bool) -> None:
        assert self._head is not None
        if call := self._call:
            try:
                data = call.feed(data) if data and not call.stopped else data
            except Undecodable:
                data, is_broken = b"", True
            # Without framing, only a missing terminal event shows that a stream was cut.
            if not self._head.is_delimited and call.awaits_terminal_event:
                is_broken = True
            if call.stopped:
                is_broken = (
                    not call.stopped.has_error_event or "content-length" in self._head.headers
                )
        self._end(data + self._finish("upstream_broke" if is_broken else None), is_broken)

    def _begin(self, head: ResponseHead) -> None:
        headers = head.headers
        if call := self._call:
            call.meter.begin_response(head.status, headers, self._withhold_usage)
            headers[CALL_ID_HEADER] = call.id  # The meter has read that of a proxy behind this one.
            if call.meter.reader and call.meter.reader.rewrites:
                headers.popall("content-length", None)
                headers.popall("content-encoding", None)
            # A caller can act on the status alone, and must not then run into its own hold.
            if not self._expects_stream or (call.has_hold and head.status >= 300):
                self._delayed = bytearray()
            elif call.remaining:
                headers.extend(standing_headers(call.remaining))
        self._exchange.begin(head.status, head.reason, headers)

    def _forward(self, data: bytes) -> None:
        if (delayed := self._delayed) is not None:
            delayed += data
            if not delayed or (len(delayed) < MAX_DELAYED_BYTES and self._can_wait_for_end()):
                return
            data, self._delayed = bytes(delayed), None
            self._exchange.add_headers(self._standing(has_ended=False))
        self._exchange.write(data)

    def _standing(self, has_ended: bool) -> list[tuple[str, str]]:
        assert self._call is not None
        return standing_headers(self._call.remaining, self._call.result if has_ended else None)

    def _can_wait_for_end(self) -> bool:
        """Errors and JSON documents can wait. Audio and keep-alive blank lines cannot."""
        assert self._head is not None and self._call is not None
        reader = self._call.meter.reader
        return self._head.status >= 300 or bool(reader and reader.is_document)

    def _end(self, data: bytes, is_broken: bool) -> None:
        if self._delayed is not None:
            data = bytes(self._delayed) + data if self._delayed else data
            self._exchange.add_headers(self._standing(has_ended=True))
        if is_broken:
            self._exchange.abort(data)
        else:
            self._exchange.end(data)

    def send_failed(self, error: Rejection) -> None:
        shape = self.error_shape or self._upstream.account.provider.error_shape
        error.call_id = self._call.id if self._call else None
        self._finish(error.code)
        self._exchange.respond(*rejection_response(error, shape))

    def _finish(self, failure: str | None) -> bytes:
        """Release the connection and record the result. Returns bytes that the meter held back."""
        if self not in self._running:
            return b""
        self._running.remove(self)
        self.sender.close()
        if self._claim:
            self._claim.release()
        if self._deadline:
            self._deadline.cancel()
        if self.sender.may_have_run and self._call:
            self._call.meter.may_have_run = True
        return self._call.finish(failure, self.sender.was_sent) if self._call else b""


class TranslatingRelay(Relay):
    """Meters the response as the provider sent it, and forwards it in OpenAI's chat format."""

    error_shape = DEFAULT_PROVIDER.error_shape

    def __init__(self, translation: Translation, streams: bool, *more: Any) -> None:
        super().__init__(*more)
        # Without its body, which would otherwise stay in memory until the call ends.
        self._translation, self._streams = replace(translation, body=b""), streams

    def _begin(self, head: ResponseHead) -> None:
        assert self._call is not None
        headers = head.headers
        self._call.meter.begin_response(head.status, headers)
        headers[CALL_ID_HEADER] = self._call.id
        self._body = _DecodedBody(headers.get("content-encoding"))
        self._stream = self._translation.stream() if self._streams and head.status == 200 else None
        if self._stream:
            self._exchange.begin(200, "OK", CIMultiDict(stream_headers(self._translation, headers)))
            self._exchange.add_headers(self._standing(has_ended=False))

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
            status, headers, data = whole_response(
                self._translation, head.status, head.headers, content
            )
            self._exchange.respond(
                status, dict(headers) | dict(self._standing(has_ended=True)), data
            )

    def _buffered_bytes(self) -> int:
        return super()._buffered_bytes() + len(self._body.content)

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
