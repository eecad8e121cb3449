"""One HTTP request to the server, and the methods that write its response."""

import asyncio
from collections.abc import Callable, Mapping
from http.client import responses
from typing import Protocol

from multidict import CIMultiDict

from tokenbook.proxy.http.messages import WriteBatcher, encode_head

JSON_TYPE = {"content-type": "application/json"}
_BODILESS = (204, 304)


class BodyTooLarge(Exception):
    """The request body exceeds the limit. The rest of it has not been read."""


class CallerWatcher(Protocol):
    """Is notified when the caller disconnects, and when its socket fills or drains."""

    def caller_left(self) -> None: ...

    def caller_writable(self, is_writable: bool) -> None: ...


class ExchangeConnection(Protocol):
    """What an exchange needs from the connection that it arrived on."""

    transport: asyncio.Transport
    writes: WriteBatcher
    is_writable: bool

    @property
    def is_draining(self) -> bool: ...

    def exchange_finished(self, exchange: "Exchange") -> None: ...

    def hand_over(self, successor: asyncio.Protocol) -> None: ...


class Exchange:
    """A request and its response. Writes are ignored once it has ended or the caller has left."""

    __slots__ = (
        "_head", "_is_chunked", "_limit", "_on_body", "_parts", "_size", "connection",
        "has_full_request", "has_responded", "headers", "is_dispatched", "is_finished",
        "is_http10", "keeps_alive", "method", "raw_path", "watcher",
    )  # fmt: skip

    def __init__(
        self,
        connection: ExchangeConnection,
        method: str,
        raw_path: str,
        headers: CIMultiDict[str],
        is_http10: bool,
        keeps_alive: bool,
    ) -> None:
        """`raw_path` includes the query string."""
        self.connection, self.method, self.raw_path = connection, method, raw_path
        self.headers, self.is_http10, self.keeps_alive = headers, is_http10, keeps_alive
        self.is_dispatched = self.has_full_request = self.has_responded = False
        self.is_finished = self._is_chunked = False
        self.watcher: CallerWatcher | None = None
        self._parts: list[bytes] = []
        self._size = self._limit = 0
        self._on_body: Callable[[bytes | None], object] | None = None
        self._head = b""

    def receive(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)

    def read_body(self, limit: int, on_body: Callable[[bytes | None], object]) -> None:
        """Call `on_body` with the body, or with None as soon as it is known to exceed `limit`."""
        self._limit, self._on_body = limit, on_body
        if not self.has_full_request:
            if (declared := int(self.headers.get("content-length", 0))) > limit:
                self._size = declared
            elif self.headers.get("expect", "").lower() == "100-continue" and not self.is_http10:
                self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.deliver_body()

    def deliver_body(self) -> None:
        if (on_body := self._on_body) and (self.has_full_request or self._size > self._limit):
            body = b"".join(self._parts) if self._size <= self._limit else None
            self._on_body, self._parts = None, []
            on_body(body)

    async def body(self, limit: int) -> bytes:
        """Await the body. The awaiting task is cancelled if the caller leaves first."""
        future = self.watcher = _BodyFuture()
        if self.is_finished:
            future.cancel()
        else:
            self.read_body(limit, future.resolve)
        if (body := await future) is None:
            raise BodyTooLarge
        return body

    def respond(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if self.has_responded:
            self.abort()
            return
        with_length = CIMultiDict(headers)
        with_length["content-length"] = str(len(body))
        self.begin(status, responses.get(status, ""), with_length)
        self.end(b"" if self.method == "HEAD" or status in _BODILESS else body)

    def begin(self, status: int, reason: str, headers: CIMultiDict[str]) -> None:
        """Prepare the head, which is sent with the next write. Adds framing to `headers`."""
        has_body = self.method != "HEAD" and status not in _BODILESS
        self._is_chunked = has_body and not self.is_http10 and "content-length" not in headers
        if self._is_chunked:
            headers["Transfer-Encoding"] = "chunked"
        if not (self.keeps_alive and self.has_full_request) or self.connection.is_draining:
            self.keeps_alive, headers["Connection"] = False, "close"
        self._head = encode_head(f"HTTP/1.1 {status} {reason}", headers.items())
        self.has_responded = True

    def write(self, data: bytes) -> None:
        if data and self._is_chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if self._head:
            data, self._head = self._head + data, b""
        if data and not self.is_finished:
            connection = self.connection
            connection.writes.now(connection.transport, data)

    def end(self, data: bytes) -> None:
        if self._is_chunked:
            data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if data else b"0\r\n\r\n"
        if not self.is_finished:
            connection = self.connection
            connection.writes.soon(connection.transport, self._head + data)
            self._finish()

    def abort(self, data: bytes = b"") -> None:
        """Close without the last chunk, so that the caller can see that the response is cut."""
        self.write(data)
        self.keeps_alive = False
        self._finish()

    def abandon(self) -> None:
        watcher, self.watcher, self._on_body, self.is_finished = self.watcher, None, None, True
        if watcher:
            watcher.caller_left()

    def _finish(self) -> None:
        if not self.is_finished:
            self.is_finished, self.watcher, self._on_body = True, None, None
            self.connection.exchange_finished(self)


class _BodyFuture(asyncio.Future[bytes | None]):
    def resolve(self, body: bytes | None) -> None:
        if not self.done():
            self.set_result(body)

    def caller_left(self) -> None:
        self.cancel()

    def caller_writable(self, is_writable: bool) -> None:
        """Do nothing, because no response is being written yet."""
