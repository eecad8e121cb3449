"""Splits a stream into whole events, wherever its chunks end, without interpreting them."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

import msgspec

from tokenbook.wire.compression import Undecodable

MAX_EVENT_BYTES = 64 * 2**20
# The most lines or objects in one chunk or event. Only a decompression bomb comes near it.
MAX_PIECES = 1_000_000


class Framing(ABC):
    """Divides a stream into events. By default, a block is JSON texts with separators between."""

    # JSON text cannot hold this byte.
    _SEPARATOR = b"\x00"

    def __init__(self) -> None:
        self._pending = bytearray()

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """Return the whole events that this chunk completes, as one block."""

    def rest(self) -> bytes:
        """Return and forget the bytes of the event that is not yet complete."""
        rest, self._pending = bytes(self._pending), bytearray()
        return rest

    def events(self, block: bytes) -> Iterator[bytes]:
        """Yield the events of a block, each with its framing."""
        return iter(block.split(self._SEPARATOR))

    def payload(self, event: bytes) -> bytes:
        """Return the JSON text of an event."""
        return event


def _add_pending(pending: bytearray, data: bytes) -> None:
    if len(pending) + len(data) > MAX_EVENT_BYTES:
        raise Undecodable("an event of the stream is too large to read")
    pending += data


def _check_pieces(count: int) -> None:
    if count > MAX_PIECES:
        raise Undecodable("the stream has too many pieces to read")


def _check_lines(text: bytes | bytearray) -> None:
    if len(text) > MAX_PIECES:
        _check_pieces(max(text.count(b"\n"), text.count(b"\r")))


class ServerSentEvents(Framing):
    """Events that end with a blank line and carry their JSON in `data:` lines."""

    _ENDINGS = (b"\n\n", b"\n\r\n", b"\r\r")
    _ENDING = re.compile(b"|".join(_ENDINGS))

    def feed(self, chunk: bytes) -> bytes:
        pending = self._pending
        if not pending and len(chunk) < MAX_PIECES and chunk.endswith(self._ENDINGS):
            return chunk
        _check_lines(chunk)
        # An ending may begin in the pending bytes; the rest of them has been searched already.
        overlap = bytes(pending[-2:])
        window = overlap + chunk
        ends = [at + len(end) for end in self._ENDINGS if (at := window.rfind(end)) >= 0]
        if not ends:
            _add_pending(pending, chunk)
            return b""
        _check_lines(pending)
        cut = max(ends) - len(overlap)
        self._pending = bytearray(chunk[cut:])
        return bytes(pending) + chunk[:cut]

    def events(self, block: bytes) -> Iterator[bytes]:
        start = 0
        for ending in self._ENDING.finditer(block):
            yield block[start : ending.end()]
            start = ending.end()
        if start < len(block):
            yield block[start:]

    def payload(self, event: bytes) -> bytes:
        lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
        return b"\n".join(lines).strip()


class WholeMessages(Framing):
    """For a WebSocket, which has framed its messages already."""

    def feed(self, chunk: bytes) -> bytes:
        return chunk


class NoEvents(Framing):
    """For a body with nothing to read in it, such as audio."""

    def feed(self, chunk: bytes) -> bytes:
        return b""


class JsonLines(Framing):
    """One JSON object on each line."""

    _SEPARATOR = b"\n"

    def feed(self, chunk: bytes) -> bytes:
        _check_lines(chunk)
        lines, newline, rest = chunk.rpartition(b"\n")
        block = self.rest() + lines if newline else b""
        _add_pending(self._pending, rest)
        return block


class JsonObjects(Framing):
    """Objects one after another, as in the array that Gemini streams without `alt=sse`."""

    _STRING_BODY = rb'[^"\\]*(?:\\.[^"\\]*)*'
    _TO_END_OF_STRING = re.compile(_STRING_BODY, re.DOTALL)
    _TO_NEXT_BRACE = re.compile(rb'[^"{}]*(?:"' + _STRING_BODY + rb'"[^"{}]*)*', re.DOTALL)
    # The patterns keep state for each repetition, so they are run on a bounded window.
    _WINDOW = 65_536

    _scanned = _depth = 0
    _in_string = False

    def rest(self) -> bytes:
        return b""  # An unfinished object cannot be decoded.

    def feed(self, chunk: bytes) -> bytes:
        pending = self._pending
        _check_pieces(chunk.count(b"{") + chunk.count(b"}"))
        _add_pending(pending, chunk)
        objects = []
        start, at = 0, self._scanned
        while at < len(pending):
            pattern = self._TO_END_OF_STRING if self._in_string else self._TO_NEXT_BRACE
            skipped = pattern.match(pending, at, at + self._WINDOW)
            if skipped and skipped.end() > at:
                at = skipped.end()
                continue
            byte = pending[at : at + 1]
            if byte == b"\\":  # The escaped character is in the next chunk.
                break
            at += 1
            if byte == b'"':
                self._in_string = not self._in_string
            elif byte == b"{":
                start = start if self._depth else at - 1
                self._depth += 1
            elif self._depth:
                self._depth -= 1
                if not self._depth:
                    objects.append(pending[start:at])
        done = start if self._depth else at
        del pending[:done]
        self._scanned = at - done
        return self._SEPARATOR.join(objects)


class AwsEventStream(Framing):
    """Bedrock's binary frames. Each event becomes `{"<its type>": <its JSON>}`."""

    _STEP_BYTES = 65_536

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer  # Slow to import.

        super().__init__()
        self._buffer: EventStreamBuffer | None = EventStreamBuffer()

    def feed(self, chunk: bytes) -> bytes:
        if self._buffer is None:
            return b""
        events = []
        try:
            # botocore copies all that it holds after each event.
            for start in range(0, len(chunk), self._STEP_BYTES):
                self._buffer.add_data(chunk[start : start + self._STEP_BYTES])
                for message in self._buffer:
                    events.append(self._as_json(message.headers, message.payload))
                _check_pieces(5 * len(events))  # Each costs as much as several lines.
        except Exception:  # botocore's parsing errors have no base class in common.
            # Nothing after a bad frame can be found. This invalid event reports the damage.
            self._buffer = None
            events.append(b'{"error"')
        return self._SEPARATOR.join(events)

    @staticmethod
    def _as_json(headers: dict[str, str], payload: bytes) -> bytes:
        kind = headers.get(":event-type")
        if kind == "chunk":  # InvokeModel wraps the model's own event.
            return base64.b64decode(msgspec.json.decode(payload)["bytes"])
        if kind:
            return b"{%b:%b}" % (msgspec.json.encode(kind), payload)
        failure = headers.get(":exception-type") or headers.get(":error-code")
        return msgspec.json.encode({"type": "error", "error": {"type": failure}})
