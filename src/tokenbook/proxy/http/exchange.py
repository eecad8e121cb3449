"""One request of a caller's, and the means to answer it."""

import asyncio
from collections.abc import Callable, Mapping
from http.client import responses
from typing import TYPE_CHECKING, Protocol

from multidict import CIMultiDict

from tokenbook.proxy.http.messages import head_bytes

if TYPE_CHECKING:
    from tokenbook.proxy.http.server import ClientConnection

JSON_TYPE = {"content-type": "application/json"}
_BODILESS = (204, 304)


class TooLarge(Exception):
    """The request is past the limit, and the rest of it has not been read."""


class Watcher(Protocol):
    def caller_left(self) -> None: ...

    def caller_has_room(self, has_room: bool) -> None: ...


class Exchange:
    """Once it has ended, or its caller has left, whatever is written is dropped."""

    __slots__ = (
        "_head", "_is_chunked", "_limit", "_parts", "_size", "_then", "connection", "headers",
        "is_answered", "is_begun", "is_old", "is_over", "is_whole", "keeps_alive", "method",
        "raw_path", "watcher",
    )  # fmt: skip

    def __init__(
        self,
        connection: "ClientConnection",
        method: str,
        raw_path: str,
        headers: CIMultiDict[str],
        is_old: bool,
        keeps_alive: bool,
    ) -> None:
        """`raw_path` has the query. A caller that `is_old` speaks HTTP/1.0."""
        self.connection, self.method, self.raw_path = connection, method, raw_path
        self.headers, self.is_old, self.keeps_alive = headers, is_old, keeps_alive
        self.is_begun = self.is_whole = self.is_answered = self.is_over = self._is_chunked = False
        self.watcher: Watcher | None = None
        self._parts: list[bytes] = []
        self._size = self._limit = 0
        self._then: Callable[[bytes | None], object] | None = None
        self._head = b""

    def receive(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)

    def read_body(self, limit: int, then: Callable[[bytes | None], object]) -> None:
        """Calls `then` with the body, or with None as soon as it is known to be past the limit."""
        self._limit, self._then = limit, then
        if not self.is_whole:
            if (declared := int(self.headers.get("content-length", 0))) > limit:
                self._size = declared
            elif self.headers.get("expect", "").lower() == "100-continue" and not self.is_old:
                self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.offer_body()

    def offer_body(self) -> None:
        if (then := self._then) and (self.is_whole or self._size > self._limit):
            body = b"".join(self._parts) if self._size <= self._limit else None
            self._then, self._parts = None, []
            then(body)

    async def body(self, limit: int) -> bytes:
        """`read_body` for a task, which is cancelled if the caller leaves first."""
        awaited = self.watcher = _AwaitedBody()
        if self.is_over:
            awaited.cancel()
        else:
            self.read_body(limit, awaited.arrived)
        if (body := await awaited) is None:
            raise TooLarge
        return body

    def respond(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if self.is_answered:
            self.break_off()
            return
        sized = CIMultiDict(headers)
        sized["content-length"] = str(len(body))
        self.begin(status, responses.get(status, ""), sized)
        self.end(b"" if self.method == "HEAD" or status in _BODILESS else body)

    def begin(self, status: int, reason: str, headers: CIMultiDict[str]) -> None:
        """The head leaves with the next write. `headers` gains those of the connection."""
        has_body = self.method != "HEAD" and status not in _BODILESS
        self._is_chunked = has_body and not self.is_old and "content-length" not in headers
        if self._is_chunked:
            headers["Transfer-Encoding"] = "chunked"
        if not (self.keeps_alive and self.is_whole) or self.connection.server.is_draining:
            self.keeps_alive, headers["Connection"] = False, "close"
        self._head = head_bytes(f"HTTP/1.1 {status} {reason}", headers.items())
        self.is_answered = True

    def write(self, data: bytes) -> None:
        if data and self._is_chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if self._head:
            data, self._head = self._head + data, b""
        if data and not self.is_over:
            connection = self.connection
            connection.writes.now(connection.transport, data)

    def end(self, data: bytes) -> None:
        if self._is_chunked:
            data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if data else b"0\r\n\r\n"
        if not self.is_over:
            connection = self.connection
            connection.writes.soon(connection.transport, self._head + data)
            self._finish()

    def break_off(self, data: bytes = b"") -> None:
        """Closes with no last chunk, so that the caller sees the break too."""
        self.write(data)
        self.keeps_alive = False
        self._finish()

    def abandon(self) -> None:
        watcher, self.watcher, self._then, self.is_over = self.watcher, None, None, True
        if watcher:
            watcher.caller_left()

    def _finish(self) -> None:
        if not self.is_over:
            self.is_over, self.watcher, self._then = True, None, None
            self.connection.answered(self)


class _AwaitedBody(asyncio.Future[bytes | None]):
    def arrived(self, body: bytes | None) -> None:
        if not self.done():
            self.set_result(body)

    def caller_left(self) -> None:
        self.cancel()

    def caller_has_room(self, has_room: bool) -> None:
        """Nothing is being written."""
