"""The HTTP server: reads each caller's requests, and has them answered one at a time, in order.

It is made of callbacks, as a task for each call would cost more than the metering does.
"""

import asyncio
import socket
import ssl
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, cast

import httptools
from multidict import CIMultiDict

from tokenbook.proxy.http.exchange import JSON_TYPE, Exchange
from tokenbook.proxy.http.messages import (
    MAX_HEADER_BYTES,
    HttpConnection,
    Malformed,
    Writes,
    head_bytes,
    text_of,
)
from tokenbook.wire.error_shapes import error_body

# Longer than any load balancer's own, or it could send a request on one that we are closing.
IDLE_SECONDS = 3700
# For a request's head, and for each silence in its body.
REQUEST_SECONDS = 60
# Closing on unread bytes resets a connection, which can cost the caller our refusal.
LINGER_SECONDS = 30
BACKLOG = 4096
_FRAMING = ("content-length", "transfer-encoding")


class HttpServer(ABC):
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.writes = Writes()
        self.connections: set[ClientConnection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self.is_draining = False
        # Seconds, as `tick` counts them.
        self.clock = 0

    @abstractmethod
    def handle(self, exchange: Exchange) -> None:
        """Called once the head is read."""

    @abstractmethod
    def failed(self, exchange: Exchange, error: Exception) -> None:
        """Answers a request whose handling has raised."""

    @abstractmethod
    async def drain(self) -> None: ...

    @asynccontextmanager
    async def listening(
        self, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Takes requests until the block ends, and then lets those in hand finish."""
        server = await self.loop.create_server(
            lambda: ClientConnection(self), sock=listener, backlog=BACKLOG, ssl=tls
        )
        ticking = self.loop.create_task(self._keep_time())
        try:
            with closing(server):
                yield
            await self.drain()
        finally:
            ticking.cancel()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.tick(1)

    @property
    def is_busy(self) -> bool:
        self.writes.flush()
        return bool(self.tasks) or any(each.is_busy for each in self.connections)

    async def flush_tls(self) -> None:
        """TLS hides the socket's own buffer. Once reading ends, that is sent before it closes."""
        if sys.platform == "win32":  # There this would not end a read that is waiting.
            return
        secure = {each for each in self.connections if each.transport.get_extra_info("sslcontext")}
        for connection in secure:
            connection.deadline = self.clock + LINGER_SECONDS
            lent = connection.transport.get_extra_info("socket")
            with suppress(OSError, AttributeError), lent.dup() as own:  # It may have gone already.
                own.shutdown(socket.SHUT_RD)
        while secure & self.connections:
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        for connection in list(self.connections):
            connection.transport.close()

    def spawn(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.failed(exchange, error)

        self.tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(done)

    def tick(self, seconds: int) -> None:
        """One pass for all deadlines, in place of a timer for each request."""
        self.clock += seconds
        for connection in [each for each in self.connections if each.deadline < self.clock]:
            connection.time_out()


class ClientConnection(HttpConnection):
    def __init__(self, server: HttpServer) -> None:
        super().__init__(server.writes)
        self.server, self.deadline = server, server.clock + IDLE_SECONDS
        self.has_room = True
        # None once nothing more is read as HTTP.
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url = b""
        # The first is being answered. The last is `_reading` until it is whole.
        self._queue: list[Exchange] = []
        self._reading: Exchange | None = None
        self._is_in_request = self._is_paused = False
        # The status and cause of a refusal that is due after the replies before it.
        self._flaw: tuple[int, str] | None = None
        self._after_handshake = b""

    @property
    def is_busy(self) -> bool:
        """A reply that is written may still be waiting for a slow caller to take it."""
        is_flushed = self.transport.get_write_buffer_size() == 0
        return bool(self._queue) or not is_flushed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(self)
        with suppress(OSError, AttributeError):  # It has gone already.
            set_option = transport.get_extra_info("socket").setsockopt
            set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            set_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._unparsed += len(data)
        try:
            self._parse(self._parser, data)
            if self._is_in_request and (part := self._take_body()) and self._reading:
                self._reading.receive(part)
                self.deadline = self.server.clock + REQUEST_SECONDS
        except (httptools.HttpParserError, Malformed) as error:
            cause = error.__context__ if isinstance(error.__context__, Malformed) else error
            self._stop_reading(400, f"this is not valid HTTP: {cause}")
        self._advance()

    def _parse(self, parser: httptools.HttpRequestParser, data: bytes) -> None:
        while True:
            try:
                return parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            exchange = self._queue[-1]
            if exchange.headers.get("upgrade", "").lower() == "websocket":
                self._parser, self._reading, self._is_in_request = None, None, False
                self._after_handshake, exchange.keeps_alive, exchange.is_whole = data, False, True
                return None
            # Java offers HTTP/2 this way. The parser has skipped the body, and must be led to it.
            framing = [pair for pair in exchange.headers.items() if pair[0].lower() in _FRAMING]
            parser = self._parser = httptools.HttpRequestParser(self)
            parser.feed_data(head_bytes("POST / HTTP/1.1", framing))

    def on_message_begin(self) -> None:
        self._fields, self._url, self._is_in_request = [], b"", True
        self.deadline = self.server.clock + REQUEST_SECONDS

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_headers_complete(self) -> None:
        parser = self._parser
        if self._reading or parser is None:
            return
        headers, version = self._take_headers(), parser.get_http_version()
        method, url = parser.get_method().decode(), text_of(self._url)
        is_old = version != "1.1"
        if (is_old and version != "1.0") or method == "CONNECT":
            raise Malformed("only plain requests in HTTP/1.1 or 1.0 are taken")
        if len(url) > MAX_HEADER_BYTES or "#" in url:
            raise Malformed("the address is too long, or has a fragment")
        if len(headers.getall("host", ())) != 1 and (not is_old or "host" in headers):
            raise Malformed("there must be one Host header")
        if "transfer-encoding" in headers:
            codings = ",".join(headers.getall("transfer-encoding"))
            if is_old or codings.lower() != "chunked":
                raise Malformed("Transfer-Encoding can only be chunked, in HTTP/1.1")
        keeps_alive = not is_old and parser.should_keep_alive()
        self._reading = Exchange(self, method, url, headers, is_old, keeps_alive)
        self._queue.append(self._reading)

    def on_message_complete(self) -> None:
        if (exchange := self._reading) and self._parser and not self._parser.should_upgrade():
            exchange.receive(self._take_body())
            exchange.is_whole, self._reading, self._is_in_request = True, None, False

    def _advance(self) -> None:
        queue = self._queue
        if queue:
            exchange = queue[0]
            try:
                if exchange.is_begun:
                    exchange.offer_body()
                elif self.has_room:
                    exchange.is_begun = True
                    self.server.handle(exchange)
            except Exception as error:
                self.server.failed(exchange, error)
        elif self._flaw:
            (status, cause), self._flaw = self._flaw, None
            queue.append(Exchange(self, "GET", "", CIMultiDict(), False, False))
            body = error_body("openai", status, "bad_request", f"{cause}.")
            queue[0].respond(status, JSON_TYPE, body)
        # Requests that must wait their turn are left in the socket.
        must_wait = bool(queue) and not queue[-1].is_begun
        if must_wait != self._is_paused:
            self._is_paused = must_wait
            self.set_reading(not must_wait)

    def answered(self, exchange: Exchange) -> None:
        del self._queue[0]
        if exchange.keeps_alive:
            patience = REQUEST_SECONDS if self._is_in_request else IDLE_SECONDS
            self.deadline = self.server.clock + patience
            if self._queue or self._flaw:
                self.server.loop.call_soon(self._advance)
            return
        self.writes.flush()
        may_send_more = not exchange.is_whole or self._queue or self._flaw or self._is_in_request
        self._abandon()
        if may_send_more and not self.transport.is_closing():
            self.deadline = self.server.clock + LINGER_SECONDS
            self.set_reading(True)
            if self.transport.can_write_eof():
                with suppress(OSError):
                    self.transport.write_eof()
                return
            if not exchange.is_whole:  # Only a refusal, which says how long it is.
                return
        self.deadline = self.server.clock + IDLE_SECONDS
        self.transport.close()

    def hand_over(self, successor: asyncio.Protocol) -> None:
        """Gives the connection, and the handshake that is being answered, to a WebSocket server."""
        exchange = self._queue[0]
        fields = [pair for pair in exchange.headers.items() if pair[0].lower() not in _FRAMING]
        handshake = head_bytes(f"{exchange.method} / HTTP/1.1", fields)
        self.writes.flush()
        self.connection_lost(None)
        self.set_reading(True)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.data_received(handshake + self._after_handshake)

    def time_out(self) -> None:
        if self._queue and (self._queue[0].is_whole or not self._queue[0].is_begun):
            return  # It is we who are slow, or a caller that is still reading.
        if self._is_in_request:
            self._stop_reading(408, f"nothing more came for {REQUEST_SECONDS} seconds")
            self._advance()
        else:
            self.transport.abort()

    def pause_writing(self) -> None:
        self._set_room(False)

    def resume_writing(self) -> None:
        self._set_room(True)
        self.server.loop.call_soon(self._advance)

    def _set_room(self, has_room: bool) -> None:
        self.has_room = has_room
        if self._queue and (watcher := self._queue[0].watcher):
            watcher.caller_has_room(has_room)

    def eof_received(self) -> None:
        self.writes.flush()
        self._abandon()

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self._abandon()

    def _stop_reading(self, status: int, cause: str) -> None:
        self._parser, self._flaw, self._is_in_request = None, (status, cause), False
        if self._reading:
            self._reading = None
            self._queue.pop().abandon()

    def _abandon(self) -> None:
        self._parser = self._reading = self._flaw = None
        self._is_in_request = self._is_paused = False
        while self._queue:
            self._queue.pop().abandon()
