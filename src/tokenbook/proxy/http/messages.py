"""What both sides of the proxy share of HTTP/1.1. llhttp parses it, and this sets the limits."""

import asyncio
from collections.abc import Iterable

from multidict import CIMultiDict

# A larger one is written at once, so that a full socket stops its source in time.
SMALL_BYTES = 2**14


class Writes:
    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._held: list[tuple[asyncio.Transport, bytes]] = []

    def soon(self, transport: asyncio.Transport, data: bytes) -> None:
        if len(data) > SMALL_BYTES:
            self.now(transport, data)
            return
        if not self._held:
            self._call_soon(self.flush)
        self._held.append((transport, data))

    def now(self, transport: asyncio.Transport, data: bytes) -> None:
        if self._held:
            self.flush()
        if not transport.is_closing():
            transport.write(data)

    def flush(self) -> None:
        """Also due before a connection is closed, or given away."""
        held, self._held = self._held, []
        for transport, data in held:
            if not transport.is_closing():
                transport.write(data)


MAX_HEADERS = 128
MAX_HEADER_BYTES = 2**16
MAX_HEAD_BYTES = 2**20


class Malformed(Exception):
    """Its text never quotes the message, which may hold a key."""


_TOO_LARGE = "the headers are too many or too long"


def text_of(sent: bytes) -> str:
    try:
        return sent.decode()
    except UnicodeDecodeError:
        return sent.decode("latin-1")


def head_bytes(first_line: str, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [first_line, *map(": ".join, headers), "\r\n"]
    text = "".join(lines)
    if text.find("\n") != len(text) - 1 or text.find("\r") != len(text) - 2:
        raise Malformed("a header has a line break")
    return "\r\n".join(lines).encode(errors="replace")


class HttpConnection(asyncio.Protocol):
    """The `on_` methods are the parser's. They only take note; the work follows each read."""

    transport: asyncio.Transport

    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        self._fields: list[tuple[str, str]] = []
        # The parts of a body that the present read has brought.
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        # Bytes read since a head was last whole or a body last grew. The parser holds on to them.
        self._unparsed = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        try:
            self._fields.append((name.decode(), value.rstrip().decode()))
        except UnicodeDecodeError:
            self._fields.append((name.decode(), text_of(value.rstrip())))

    def _take_headers(self) -> CIMultiDict[str]:
        """Trailers come after this, and are dropped when the next message begins."""
        fields = self._fields
        if len(fields) > MAX_HEADERS:
            raise Malformed(_TOO_LARGE)
        if self._unparsed > MAX_HEADER_BYTES:
            sizes = [len(name) + len(value) for name, value in fields]
            if max(sizes, default=0) > MAX_HEADER_BYTES or sum(sizes) > MAX_HEAD_BYTES:
                raise Malformed(_TOO_LARGE)
        self._unparsed = 0
        return CIMultiDict(fields)

    def _take_body(self) -> bytes:
        if parts := self._parts:
            body = b"".join(parts)
            parts.clear()
            self._unparsed = 0
            return body
        if self._unparsed > MAX_HEAD_BYTES:
            raise Malformed(_TOO_LARGE)
        return b""

    def set_reading(self, is_wanted: bool) -> None:
        if not self.transport.is_closing():
            (self.transport.resume_reading if is_wanted else self.transport.pause_reading)()
