"""One connection to a provider: sends a request, and tells a listener of the reply as it comes."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

import httptools
import msgspec
from multidict import CIMultiDict

from tokenbook.proxy.http.messages import SMALL_BYTES, HttpConnection, Malformed, Writes, text_of

log = logging.getLogger(__name__)


class ReplyHead(msgspec.Struct, gc=False):
    status: int
    reason: str
    headers: CIMultiDict[str]
    # False for a reply that ends by closing its connection.
    marks_its_end: bool


class Listener(Protocol):
    def reply_began(self, head: ReplyHead) -> None:
        """One of the next two follows at once."""

    def reply_continued(self, data: bytes) -> None: ...

    def reply_ended(self, data: bytes, is_broken: bool) -> None:
        """With no `reply_began` before it, there was no answer."""

    def fail(self) -> None:
        """One of the others has raised."""


class ProviderConnection(HttpConnection):
    def __init__(
        self,
        transport: asyncio.Transport,
        writes: Writes,
        idle: "list[ProviderConnection]",
        on_lost: Callable[[], object],
    ) -> None:
        super().__init__(writes)
        self.transport, self.idle_since = transport, 0.0
        self._idle, self._on_lost = idle, on_lost
        self._time = asyncio.get_running_loop().time
        self._parser = httptools.HttpResponseParser(self)
        # Harmless here, as the caller gets framing of our own.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._listener: Listener | None = None
        self._reason = b""
        self._new_head: ReplyHead | None = None
        self._is_bodiless = self._is_ended = self.is_reusable = self._ends_by_closing = False
        self._is_paused = self._is_lost = self._is_replying = self._is_upload = False
        # uvloop drops what TLS has read ahead of a paused reader, if the provider then closes.
        if limit_read_ahead := getattr(transport, "set_read_buffer_limits", None):
            limit_read_ahead(high=1)
        transport.set_protocol(self)

    def send(self, head: bytes, body: bytes, listener: Listener) -> None:
        self._listener, self._is_bodiless = listener, head.startswith(b"HEAD ")
        self._is_ended = self.is_reusable = self._ends_by_closing = self._is_replying = False
        self._is_upload = len(body) > SMALL_BYTES
        if self._is_upload:  # Not copied to join it to its head.
            self.transport.writelines((head, body))
        else:
            self.writes.soon(self.transport, head + body)

    def set_reading(self, is_wanted: bool) -> None:
        self._is_paused = not is_wanted
        super().set_reading(is_wanted)

    def release(self) -> None:
        """Keep it for another request, or drop it so that the provider stops."""
        self._listener = None
        if self.is_reusable and not self.transport.get_write_buffer_size():
            if self._is_paused:
                self.set_reading(True)
            self.idle_since = self._time()
            self._idle.append(self)
        else:
            self.drop()

    def drop(self) -> None:
        self.is_reusable = False
        if not self._is_lost:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        if (listener := self._listener) is None:  # Such as a 408 on an idle connection.
            self.drop()
            return
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
            data, is_broken = self._take_body(), False
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, Malformed):
            data, is_broken, self.is_reusable = b"".join(self._parts), not self._is_ended, False
        try:
            if head := self._new_head:
                self._new_head = None
                listener.reply_began(head)
            if self._is_ended or is_broken:
                listener.reply_ended(b"" if self._is_bodiless else data, is_broken)
            elif self._is_replying:
                listener.reply_continued(data)
        except Exception:
            self._fail(listener)

    def on_message_begin(self) -> None:
        if self._is_ended:
            raise Malformed("a reply came that was not asked for")
        self._fields, self._reason = [], b""

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_headers_complete(self) -> None:
        headers, status = self._take_headers(), self._parser.get_status_code()
        if status < 200:
            return
        self._parts.clear()  # Of an interim reply.
        self._is_replying = True
        marks_its_end = "content-length" in headers or (
            headers.getall("transfer-encoding", ("",))[-1].lower().endswith("chunked")
        )
        self._new_head = ReplyHead(status, text_of(self._reason), headers, marks_its_end)
        self._ends_by_closing = not marks_its_end
        # The parser cannot be told that it answers a HEAD, so that connection is used no more.
        self._is_ended = self._is_bodiless

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            # A provider may refuse a large body before it has read it.
            is_read = status < 300 or not self._is_upload
            self._is_ended, self.is_reusable = True, is_read and self._parser.should_keep_alive()

    def eof_received(self) -> None:
        self.is_reusable = False

    def connection_lost(self, error: Exception | None) -> None:
        self.is_reusable, self._is_lost = False, True
        self._on_lost()
        del self._parser
        if listener := self._listener:
            try:
                listener.reply_ended(b"", is_broken=bool(error) or not self._ends_by_closing)
            except Exception:
                self._fail(listener)

    def _fail(self, listener: Listener) -> None:
        log.exception("The proxy failed on a reply.")
        listener.fail()
