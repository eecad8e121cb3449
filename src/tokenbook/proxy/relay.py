"""Carries one request to its provider and the reply back, past the meter."""

import asyncio
from typing import Any

from multidict import CIMultiDict

from tokenbook.metering.live import LiveCall
from tokenbook.metering.request_info import CALL_ID_HEADER
from tokenbook.proxy.headers import drop_connection_headers
from tokenbook.proxy.http.client import ProviderConnection, ReplyHead
from tokenbook.proxy.http.exchange import JSON_TYPE, Exchange
from tokenbook.proxy.key_redaction import KeyRedactingListener
from tokenbook.proxy.upstream import FAILURES, Upstream, describe
from tokenbook.translate.routing import stream_headers, whole_response
from tokenbook.translate.translation import Translation
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.error_shapes import error_body
from tokenbook.wire.response import MAX_BODY_BYTES

# How long a reply is waited for once its caller has gone.
ABANDONED_CALL_SECONDS = 3600


class Relay:
    # Whose errors the caller reads, if not the provider's.
    error_shape: str | None = None

    def __init__(
        self,
        exchange: Exchange,
        provider: Upstream,
        call: LiveCall | None,
        withhold_usage: bool,
        outlives_caller: bool,
        running: "set[Relay]",
    ) -> None:
        """It is among the `running` until its call has a result."""
        self._exchange, self._provider, self._call = exchange, provider, call
        self._withhold_usage, self._outlives_caller = withhold_usage, outlives_caller
        self._running = running
        self._connection: ProviderConnection | None = None
        self._head: ReplyHead | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def start(self, head: bytes, body: bytes, lent_key: str | None) -> None:
        self._running.add(self)
        self._exchange.watcher = self
        if connection := self._provider.idle_connection():
            self._send(connection, head, body, lent_key)
        else:
            self._connecting = asyncio.create_task(self._connect(head, body, lent_key))

    async def _connect(self, head: bytes, body: bytes, lent_key: str | None) -> None:
        try:
            try:
                connection = await self._provider.connect()
            finally:
                self._connecting = None
        except Exception as error:
            self._unanswered(
                describe(error) if isinstance(error, FAILURES) else "connecting failed"
            )
        else:
            if self in self._running:
                self._send(connection, head, body, lent_key)
            else:  # Its row already says that it was never sent.
                connection.drop()

    def _send(
        self, connection: ProviderConnection, head: bytes, body: bytes, lent_key: str | None
    ) -> None:
        self._connection = connection
        connection.send(head, body, KeyRedactingListener(self, lent_key) if lent_key else self)
        if not self._exchange.connection.has_room and not self._exchange.is_over:
            connection.set_reading(False)

    def caller_has_room(self, has_room: bool) -> None:
        if self._connection and self in self._running:
            self._connection.set_reading(has_room)

    def caller_left(self) -> None:
        if self._outlives_caller:
            patience = ABANDONED_CALL_SECONDS
        elif self._call and self._call.is_answered:
            # Only the closing bytes remain, and reading them saves the connection for reuse.
            patience = 1
        else:
            self.stop()
            return
        self.caller_has_room(True)
        if self in self._running:
            self._deadline = asyncio.get_running_loop().call_later(patience, self.stop)

    def stop(self) -> None:
        self._finish("caller_left" if self._exchange.is_over else "proxy_stopped")

    def fail(self) -> None:
        try:
            self._finish("upstream_broke")
        finally:
            self._exchange.break_off()

    def reply_began(self, head: ReplyHead) -> None:
        self._head = head
        drop_connection_headers(head.headers)
        self._begin(head)

    def reply_continued(self, data: bytes) -> None:
        try:
            self._pass_on(self._call.feed(data) if self._call and data else data)
        except Undecodable:
            self.reply_ended(b"", is_broken=True)

    def reply_ended(self, data: bytes, is_broken: bool) -> None:
        if self._head is None:
            self._unanswered("the connection broke")
            return
        if call := self._call:
            try:
                data = call.feed(data) if data else data
            except Undecodable:
                data, is_broken = b"", True
            # A reply that ends by closing its connection ends no differently when it breaks.
            if not self._head.marks_its_end and call.awaits_terminal_event:
                is_broken = True
        self._end(data + self._finish("upstream_broke" if is_broken else None), is_broken)

    def _begin(self, head: ReplyHead) -> None:
        headers = head.headers
        if call := self._call:
            headers[CALL_ID_HEADER] = call.id
            call.capture.begin_reply(head.status, headers, self._withhold_usage)
            if call.capture.reader and call.capture.reader.rewrites:
                headers.popall("content-length", None)
                headers.popall("content-encoding", None)
        self._exchange.begin(head.status, head.reason, headers)

    def _pass_on(self, data: bytes) -> None:
        self._exchange.write(data)

    def _end(self, data: bytes, is_broken: bool) -> None:
        if is_broken:
            self._exchange.break_off(data)
        else:
            self._exchange.end(data)

    def _unanswered(self, cause: str) -> None:
        target, was_sent = self._provider.target, self._connection is not None
        code = "upstream_broke" if was_sent else "upstream_unreachable"
        outcome = "did not answer, and may have billed the call" if was_sent else "is unreachable"
        shape = self.error_shape or target.provider.error_shape
        body = error_body(shape, 502, code, f"{target.url.host} {outcome}: {cause}.")
        self._finish(code)
        headers = JSON_TYPE | {CALL_ID_HEADER: self._call.id} if self._call else JSON_TYPE
        self._exchange.respond(502, headers, body)

    def _finish(self, failure: str | None) -> bytes:
        """Lets go of the provider and books the call. Returns bytes that were held back."""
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
    error_shape = "openai"

    def __init__(self, translation: Translation, streams: bool, *more: Any) -> None:
        super().__init__(*more)
        self._translation, self._streams = translation, streams

    def _begin(self, head: ReplyHead) -> None:
        assert self._call is not None
        native = head.headers
        native[CALL_ID_HEADER] = self._call.id
        self._call.capture.begin_reply(head.status, native)
        self._body = _Body(native.get("content-encoding"))
        self._stream = self._translation.stream() if self._streams and head.status == 200 else None
        if self._stream:
            self._exchange.begin(200, "OK", CIMultiDict(stream_headers(self._translation, native)))

    def _pass_on(self, data: bytes) -> None:
        if self._stream:
            self._exchange.write(self._translated(data))
        else:
            self._body.keep(data)

    def _end(self, data: bytes, is_broken: bool) -> None:
        body, head = self._body, self._head
        assert head is not None
        if self._stream:
            # A break is told in an error event, which says more than a broken connection would.
            events = self._translated(data)
            self._exchange.end(events + self._stream.close(cut=is_broken or body.is_lost))
        else:
            body.keep(data)
            whole = None if is_broken or body.is_lost else bytes(body.kept)
            self._exchange.respond(
                *whole_response(self._translation, head.status, head.headers, whole)
            )

    def _translated(self, data: bytes) -> bytes:
        return self._stream.feed(self._body.decoded(data)) if self._stream and data else b""


class _Body:
    """No compression is asked for, but a gateway on the way may add some."""

    def __init__(self, encoding: str | None) -> None:
        self.kept = bytearray()
        self.is_lost = False
        try:
            self._decompressor = decompressor_for(encoding, MAX_BODY_BYTES) if encoding else None
        except Undecodable:
            self.is_lost = True

    def decoded(self, chunk: bytes) -> bytes:
        try:
            if chunk and not self.is_lost:
                return self._decompressor.feed(chunk) if self._decompressor else chunk
        except Undecodable:
            self.is_lost = True
        return b""

    def keep(self, chunk: bytes) -> None:
        self.kept += self.decoded(chunk)
        self.is_lost |= len(self.kept) > MAX_BODY_BYTES
