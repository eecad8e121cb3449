"""The HTTP server: parses each connection's requests and dispatches them one at a time, in order.

It uses callbacks, because a task for each call would cost more than metering the call does.
"""

import asyncio
import socket
import ssl
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, cast

import httptools
from multidict import CIMultiDict

from tokenbook.proxy.http import messages, sockets
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.memory import BodyMemory
from tokenbook.proxy.http.messages import HttpConnection, MalformedMessage, WriteBatcher

# This exceeds load balancers' idle timeouts, so none sends a request on a closing connection.
IDLE_SECONDS = 3700
# The time allowed for a request's head, and for each pause in its body.
REQUEST_SECONDS = 60
# Closing with unread bytes resets the connection, and the caller may then miss the error response.
LINGER_SECONDS = 30
# The pauses between checks on a caller that has stopped sending. The last one repeats.
_PROBE_SECONDS = (0.002, 0.01, 0.05, 0.25)
# A caller that cannot be probed is taken to have left after this many checks, about a second.
_MAX_BLIND_CHECKS = 7
BACKLOG = 4096
_FRAMING = ("content-length", "transfer-encoding")


class HttpServer(ABC):
    """Accepts connections and enforces their deadlines. A subclass handles the requests."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.writes, self.request_memory = WriteBatcher(), BodyMemory()
        self.connections: set[ClientConnection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self._stepping: list[tuple[Exchange, Iterator[None]]] = []
        self.is_draining = False
        # The seconds counted by `tick`.
        self.clock = 0

    @abstractmethod
    def handle(self, exchange: Exchange) -> None:
        """Start handling a request. This is called as soon as its head has been read."""

    @abstractmethod
    def handle_error(self, exchange: Exchange, error: Exception) -> None:
        """Respond to a request whose handling has raised."""

    @abstractmethod
    def reject_malformed(self, exchange: Exchange, status: int, cause: str) -> None:
        """Respond to a request that could not be parsed, or that stalled."""

    @abstractmethod
    async def drain(self) -> None:
        """Let the requests in progress finish, and then close every connection."""

    @asynccontextmanager
    async def listening(
        self, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Accept requests until the block ends, and then let those in progress finish."""
        server = await self.loop.create_server(
            lambda: ClientConnection(self), sock=listener, backlog=BACKLOG, ssl=tls
        )
        clock_task = self.loop.create_task(self._run_clock())
        try:
            with closing(server):
                yield
            await self.drain()
        finally:
            clock_task.cancel()

    async def _run_clock(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.tick(1)

    @property
    def is_busy(self) -> bool:
        self.writes.flush()
        return bool(self.tasks) or any(each.is_busy for each in self.connections)

    async def flush_tls(self) -> None:
        """Close TLS connections without losing data in the socket's buffer, which TLS hides.

        Shutting down the reading side makes the transport send that data before it closes.
        """
        if sys.platform == "win32":  # On Windows, a shutdown does not end a pending read.
            return
        secure = {each for each in self.connections if sockets.is_encrypted(each.transport)}
        for connection in secure:
            connection.deadline = self.clock + LINGER_SECONDS
            shared_socket = connection.transport.get_extra_info("socket")
            # It may be closed already.
            with suppress(OSError, AttributeError), shared_socket.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)
        while secure & self.connections:
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        for connection in list(self.connections):
            connection.close()

    def spawn(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        """Handle the rest of a request in a task."""

        def done(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.handle_error(exchange, error)

        self.tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(done)

    def run_in_steps(self, exchange: Exchange, steps: Iterator[None]) -> None:
        """Handle the rest of a request along with the others of this iteration of the event loop.

        All take their first step, then all their second, and so on. The code of one step stays in
        the CPU's caches, where that of a whole request does not. No I/O happens between steps.
        """
        if not self._stepping:
            self.loop.call_soon(self._take_steps)
        self._stepping.append((exchange, steps))

    def _take_steps(self) -> None:
        waiting = [each for each in self._stepping if not each[0].is_finished]
        self._stepping = []
        while waiting:
            going_on = []
            for each in waiting:
                try:
                    if next(each[1], True) is None:
                        going_on.append(each)
                except Exception as error:
                    self.handle_error(each[0], error)
            waiting = going_on
        self.writes.flush()

    def tick(self, seconds: int) -> None:
        """Check every connection's deadline in one pass, which is cheaper than a timer each."""
        self.clock += seconds
        self.request_memory.tick()
        for connection in [each for each in self.connections if each.deadline < self.clock]:
            connection.time_out()


class ClientConnection(HttpConnection):
    """One caller's connection, with its queue of pipelined requests."""

    def __init__(self, server: HttpServer) -> None:
        super().__init__(server.writes)
        self.server, self.deadline = server, server.clock + IDLE_SECONDS
        self.memory, self.is_writable = server.request_memory, True
        # The parser is None once no more input is read as HTTP.
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url = b""
        # The first exchange is being handled. The last is `_incomplete` until all of it is read.
        self._queue: list[Exchange] = []
        self._incomplete: Exchange | None = None
        self._is_in_request = self._is_paused = self._is_half_closed = False
        # The status and cause of an error to send after the responses that are still due.
        self._pending_error: tuple[int, str] | None = None
        self._after_handshake = b""

    @property
    def is_busy(self) -> bool:
        """Whether a request is in progress, or a slow caller has yet to read its response."""
        return bool(self._queue or self.transport.get_write_buffer_size())

    @property
    def is_draining(self) -> bool:
        return self.server.is_draining

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(self)
        sockets.set_option(self.transport, socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sockets.set_option(self.transport, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._unparsed += len(data)
        try:
            self._parse(self._parser, data)
            if self._is_in_request and (part := self._take_body()) and self._incomplete:
                self._incomplete.receive(part)
                self.deadline = self.server.clock + REQUEST_SECONDS
        except (httptools.HttpParserError, MalformedMessage) as error:
            cause = error.__context__ if isinstance(error.__context__, MalformedMessage) else error
            self._stop_reading(400, f"this is not valid HTTP: {cause}")
        self.advance()

    def _parse(self, parser: httptools.HttpRequestParser, data: bytes) -> None:
        while True:
            try:
                return parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            exchange = self._queue[-1]
            if exchange.headers.get("upgrade", "").lower() == "websocket":
                self._parser, self._incomplete, self._is_in_request = None, None, False
                self._after_handshake = data
                exchange.keeps_alive, exchange.has_full_request = False, True
                return None
            # Java clients offer HTTP/2 with an Upgrade header. The parser then skips the body, so a
            # new parser is primed with the same framing headers to read it.
            framing = [pair for pair in exchange.headers.items() if pair[0].lower() in _FRAMING]
            parser = self._parser = httptools.HttpRequestParser(self)
            parser.feed_data(messages.encode_head("POST / HTTP/1.1", framing))

    def on_message_begin(self) -> None:
        self._fields, self._url, self._is_in_request = [], b"", True
        self.deadline = self.server.clock + REQUEST_SECONDS

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_headers_complete(self) -> None:
        parser = self._parser
        if self._incomplete or parser is None:
            return
        headers, version = self._take_headers(), parser.get_http_version()
        method, url = parser.get_method().decode(), messages.decode_text(self._url)
        is_http10 = version != "1.1"
        if (is_http10 and version != "1.0") or method == "CONNECT":
            raise MalformedMessage("only plain HTTP/1.1 and HTTP/1.0 requests are supported")
        if len(url) > messages.MAX_HEADER_BYTES or "#" in url:
            raise MalformedMessage("the URL is too long, or has a fragment")
        if len(headers.getall("host", ())) != 1 and (not is_http10 or "host" in headers):
            raise MalformedMessage("there must be one Host header")
        if "transfer-encoding" in headers:
            codings = ",".join(headers.getall("transfer-encoding"))
            if is_http10 or codings.lower() != "chunked":
                raise MalformedMessage("Transfer-Encoding can only be chunked, in HTTP/1.1")
        keeps_alive = not is_http10 and parser.should_keep_alive()
        self._incomplete = Exchange(self, method, url, headers, is_http10, keeps_alive)
        self._queue.append(self._incomplete)

    def on_message_complete(self) -> None:
        if (exchange := self._incomplete) and self._parser and not self._parser.should_upgrade():
            exchange.receive(self._take_body())
            exchange.has_full_request, self._incomplete, self._is_in_request = True, None, False

    def advance(self) -> None:
        """Dispatch the first queued request, deliver its body, or send the pending error."""
        queue = self._queue
        if queue:
            exchange = queue[0]
            try:
                if exchange.is_dispatched:
                    exchange.deliver_body()
                elif self.is_writable:
                    exchange.is_dispatched = True
                    self.server.handle(exchange)
            except Exception as error:
                self.server.handle_error(exchange, error)
        elif self._pending_error:
            (status, cause), self._pending_error = self._pending_error, None
            queue.append(Exchange(self, "GET", "", CIMultiDict(), False, False))
            self.server.reject_malformed(queue[0], status, cause)
        # Leave input in the socket until the queue reaches its request, and there is memory for it.
        last = queue[-1] if queue else None
        must_wait = last is not None and (
            not last.is_dispatched
            or (last.claim is not None and last.claim.is_waiting and not last.has_full_request)
        )
        if must_wait != self._is_paused and not self._is_half_closed:
            self._is_paused = must_wait
            self.set_reading(not must_wait)
            if self._is_in_request:
                self.deadline = self.server.clock + REQUEST_SECONDS

    def exchange_finished(self, exchange: Exchange) -> None:
        del self._queue[0]
        if exchange.keeps_alive and (self._queue or not self._is_half_closed):
            timeout = REQUEST_SECONDS if self._is_in_request else IDLE_SECONDS
            self.deadline = self.server.clock + timeout
            if self._queue or self._pending_error:
                self.server.loop.call_soon(self.advance)
            return
        self.writes.flush()
        has_more_input = bool(self._queue or self._pending_error or self._is_in_request)
        may_send_more = has_more_input or not exchange.has_full_request
        self._abandon()
        if may_send_more and not (self._is_half_closed or self.transport.is_closing()):
            self.deadline = self.server.clock + LINGER_SECONDS
            self.set_reading(True)
            if self.transport.can_write_eof():
                with suppress(OSError):
                    self.transport.write_eof()
                return
            if not exchange.has_full_request:  # The response was an error with a Content-Length.
                return
        self.deadline = self.server.clock + IDLE_SECONDS
        self.transport.close()

    def hand_over(self, successor: asyncio.Protocol) -> None:
        """Pass the connection and its current request, a handshake, to a WebSocket server."""
        exchange = self._queue[0]
        fields = [pair for pair in exchange.headers.items() if pair[0].lower() not in _FRAMING]
        handshake = messages.encode_head(f"{exchange.method} / HTTP/1.1", fields)
        self.writes.flush()
        self.connection_lost(None)
        self.set_reading(True)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.data_received(handshake + self._after_handshake)

    def time_out(self) -> None:
        if self._queue and (self._queue[0].has_full_request or self._is_paused):
            return  # The delay is on this side, or the caller is still reading a response.
        if self._is_in_request:
            self.reject_unfinished(408, f"no data arrived for {REQUEST_SECONDS} seconds")
        else:
            self.transport.abort()

    def reject_unfinished(self, status: int, cause: str) -> None:
        """Reject the request that is still arriving, if there is one."""
        if self._is_in_request:
            self._stop_reading(status, cause)
            self.advance()

    def pause_writing(self) -> None:
        self._set_writable(False)

    def resume_writing(self) -> None:
        self._set_writable(True)
        self.server.loop.call_soon(self.advance)

    def _set_writable(self, is_writable: bool) -> None:
        self.is_writable = is_writable
        if self._queue and (watcher := self._queue[0].watcher):
            watcher.caller_writable(is_writable)

    def close(self) -> None:
        """Close, and show the caller that any response in progress is cut."""
        if self._queue and self._queue[0].has_responded:
            self._queue[0].abort()
        self.transport.close()

    def eof_received(self) -> bool:
        """Return whether to stay open. The caller has left, or has only finished sending."""
        self.writes.flush()
        if self._incomplete:
            self._queue.pop().abandon()
        # The event loops cannot keep a TLS connection half open.
        if not self._queue or sockets.is_encrypted(self.transport):
            self._abandon()
            return False
        self._parser = self._incomplete = self._pending_error = None
        self._is_in_request, self._is_half_closed = False, True
        self._check_caller(0)
        return True

    def _check_caller(self, checks: int) -> None:
        """A caller that has left answers a write with a reset, and shows no other difference."""
        if self._queue:
            self._queue[0].probe()
            is_presumed_gone = checks >= _MAX_BLIND_CHECKS and self._queue[0].cannot_be_probed
            if is_presumed_gone or sockets.was_reset(self.transport):
                self._abandon()
                self.transport.abort()
            else:
                pause = _PROBE_SECONDS[min(checks, len(_PROBE_SECONDS) - 1)]
                self.server.loop.call_later(pause, self._check_caller, checks + 1)

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self._abandon()

    def _stop_reading(self, status: int, cause: str) -> None:
        self._parser, self._pending_error, self._is_in_request = None, (status, cause), False
        if self._incomplete:
            self._incomplete = None
            self._queue.pop().abandon()

    def _abandon(self) -> None:
        self._parser = self._incomplete = self._pending_error = None
        self._is_in_request = self._is_paused = False
        while self._queue:
            self._queue.pop().abandon()
