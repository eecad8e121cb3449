"""What the HTTP server and client share: header handling, size limits and batched writes."""

import asyncio
from collections.abc import Callable, Iterable

from multidict import CIMultiDict

# A larger message is written at once, so that a full socket pauses its source in time.
SMALL_BYTES = 2**14
MAX_HEADERS = 128
MAX_HEADER_BYTES = 2**16
MAX_HEAD_BYTES = 2**20
_TOO_LARGE = "the headers are too many or too long"

_Data = bytes | tuple[bytes, ...]

# These headers describe one connection, so a proxy must not forward them.
HOP_BY_HOP_HEADERS = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection",
    "te", "trailer", "transfer-encoding", "upgrade",
})  # fmt: skip


class MalformedMessage(Exception):
    """A message is not valid HTTP. The text never quotes the message, which may contain a key."""


def decode_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


def encode_head(first_line: str, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [first_line, *map(": ".join, headers), "", ""]
    text = "".join(lines)
    if "\n" in text or "\r" in text:
        raise MalformedMessage("a header has a line break")
    return "\r\n".join(lines).encode(errors="replace")


def drop_hop_by_hop_headers(headers: CIMultiDict[str]) -> None:
    if "connection" in headers:
        drop_connection_headers(headers)
    for name in headers.keys() & HOP_BY_HOP_HEADERS:
        headers.popall(name, None)


def drop_connection_headers(headers: CIMultiDict[str]) -> None:
    """Remove the Connection header, and every header that it lists."""
    for name in ",".join(headers.popall("connection")).split(","):
        headers.popall(name.strip(), None)


class WriteBatcher:
    """Delays small writes until the end of the event loop's iteration.

    A write wakes its reader and leaves the CPU's caches cold. Calls that arrive together cost about
    a tenth less if they are all processed first and all written afterwards.
    """

    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._pending: list[tuple[asyncio.Transport, _Data]] = []
        self._prerequisite: Callable[[], None] | None = None

    def before_next_write(self, callback: Callable[[], None]) -> None:
        """Call `callback` once: before anything more is written, or when the iteration ends."""
        if not (self._pending or self._prerequisite):
            self._call_soon(self.flush)
        self._prerequisite = callback

    def soon(self, transport: asyncio.Transport, data: _Data) -> None:
        """Parts are delayed whatever their size."""
        if type(data) is bytes and len(data) > SMALL_BYTES:
            self.now(transport, data)
            return
        if not (self._pending or self._prerequisite):
            self._call_soon(self.flush)
        self._pending.append((transport, data))

    def now(self, transport: asyncio.Transport, data: bytes) -> None:
        if self._pending or self._prerequisite:
            self.flush()
        if not transport.is_closing():
            transport.write(data)

    def cancel(self, transport: asyncio.Transport) -> bool:
        """Drop what has yet to be written to the transport, and return whether there was any."""
        count = len(self._pending)
        self._pending = [each for each in self._pending if each[0] is not transport]
        return len(self._pending) < count

    def flush(self) -> None:
        """Write everything that is pending. Call this before closing or handing over a socket."""
        pending, self._pending = self._pending, []
        prerequisite, self._prerequisite = self._prerequisite, None
        try:
            if prerequisite:
                prerequisite()
        finally:
            for transport, data in pending:
                if transport.is_closing():
                    continue
                if isinstance(data, bytes):
                    transport.write(data)
                else:
                    transport.writelines(data)


class HttpConnection(asyncio.Protocol):
    """The base of both kinds of connection.

    The parser calls the `on_` methods. They only collect data, which is acted on after each read.
    """

    transport: asyncio.Transport

    def __init__(self, writes: WriteBatcher) -> None:
        self.writes = writes
        self._fields: list[tuple[str, str]] = []
        # The body fragments from the current read.
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        # Bytes that the parser has buffered since it last completed a head or a body fragment.
        self._unparsed = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        try:
            self._fields.append((name.decode(), value.rstrip().decode()))
        except UnicodeDecodeError:
            self._fields.append((name.decode(), decode_text(value.rstrip())))

    def _take_headers(self) -> CIMultiDict[str]:
        """Return the message's headers. Trailers arrive later, and the next message drops them."""
        fields = self._fields
        if len(fields) > MAX_HEADERS:
            raise MalformedMessage(_TOO_LARGE)
        if self._unparsed > MAX_HEADER_BYTES:
            sizes = [len(name) + len(value) for name, value in fields]
            if max(sizes, default=0) > MAX_HEADER_BYTES or sum(sizes) > MAX_HEAD_BYTES:
                raise MalformedMessage(_TOO_LARGE)
        self._unparsed = 0
        return CIMultiDict(fields)

    def _take_body(self) -> bytes:
        if parts := self._parts:
            body = b"".join(parts)
            parts.clear()
            self._unparsed = 0
            return body
        if self._unparsed > MAX_HEAD_BYTES:
            raise MalformedMessage(_TOO_LARGE)
        return b""

    def set_reading(self, enabled: bool) -> None:
        if not self.transport.is_closing():
            (self.transport.resume_reading if enabled else self.transport.pause_reading)()
