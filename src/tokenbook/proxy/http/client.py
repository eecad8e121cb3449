"""The HTTP client: one upstream connection that sends a request and streams the response back."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

import httptools
import msgspec
from multidict import CIMultiDict

from tokenbook.proxy.http import messages
from tokenbook.proxy.http.messages import HttpConnection, MalformedMessage, WriteBatcher

log = logging.getLogger(__name__)


class ResponseHead(msgspec.Struct, gc=False):
    """The status line and headers of a response."""

    status: int
    reason: str
    headers: CIMultiDict[str]
    # False if the response has neither a length nor chunks, and ends when its connection closes.
    is_delimited: bool


class ResponseListener(Protocol):
    """Receives a response as it arrives."""

    def response_started(self, head: ResponseHead) -> None:
        """Take the head. `response_data` or `response_ended` is always called right after."""

    def response_data(self, data: bytes) -> None: ...

    def response_ended(self, data: bytes, is_broken: bool) -> None:
        """Take the last bytes. If `response_started` was not called, no response arrived."""

    def fail(self) -> None:
        """Clean up after one of the other methods has raised."""


class UpstreamConnection(HttpConnection):
    """A keep-alive connection that carries one request at a time."""

    def __init__(
        self,
        transport: asyncio.Transport,
        writes: WriteBatcher,
        idle: "list[UpstreamConnection]",
        on_lost: Callable[[], object],
    ) -> None:
        super().__init__(writes)
        self.transport, self.idle_since = transport, 0.0
        self._idle, self._on_lost = idle, on_lost
        self._time = asyncio.get_running_loop().time
        self._parser = httptools.HttpResponseParser(self)
        # Leniency is safe here, because the response is framed again for the caller.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._listener: ResponseListener | None = None
        self._reason = b""
        self._new_head: ResponseHead | None = None
        self._is_head_request = self._is_ended = self.is_reusable = self._ends_by_closing = False
        self._is_paused = self._is_lost = self._has_response = self._has_large_body = False
        # If the server closes while reading is paused, uvloop drops what TLS has read ahead.
        if limit_read_ahead := getattr(transport, "set_read_buffer_limits", None):
            limit_read_ahead(high=1)
        transport.set_protocol(self)

    def send(self, head: bytes, body: bytes, listener: ResponseListener) -> None:
        self._listener, self._is_head_request = listener, head.startswith(b"HEAD ")
        self._is_ended = self.is_reusable = self._ends_by_closing = self._has_response = False
        self._has_large_body = len(body) > messages.SMALL_BYTES
        if self._has_large_body:  # Avoid copying a large body just to join it to the head.
            self.transport.writelines((head, body))
        else:
            self.writes.soon(self.transport, head + body)

    def set_reading(self, enabled: bool) -> None:
        self._is_paused = not enabled
        super().set_reading(enabled)

    def release(self) -> None:
        """Return the connection to the idle pool, or close it so that the server stops sending."""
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
        if (listener := self._listener) is None:  # For example, a 408 on an idle connection.
            self.drop()
            return
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
            data, is_broken = self._take_body(), False
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, MalformedMessage):
            data, is_broken, self.is_reusable = b"".join(self._parts), not self._is_ended, False
        try:
            if head := self._new_head:
                self._new_head = None
                listener.response_started(head)
            if self._is_ended or is_broken:
                listener.response_ended(b"" if self._is_head_request else data, is_broken)
            elif self._has_response:
                listener.response_data(data)
        except Exception:
            self._fail(listener)

    def on_message_begin(self) -> None:
        if self._is_ended:
            raise MalformedMessage("a response arrived without a request")
        self._fields, self._reason = [], b""

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_headers_complete(self) -> None:
        headers, status = self._take_headers(), self._parser.get_status_code()
        if status < 200:
            return
        self._parts.clear()  # Discard any body of an interim (1xx) response.
        self._has_response = True
        is_delimited = "content-length" in headers or (
            headers.getall("transfer-encoding", ("",))[-1].lower().endswith("chunked")
        )
        reason = messages.decode_text(self._reason)
        self._new_head = ResponseHead(status, reason, headers, is_delimited)
        self._ends_by_closing = not is_delimited
        # The parser does not know that the request was a HEAD, so the connection is not reused.
        self._is_ended = self._is_head_request

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            # A server may reject a large body before it has read all of it.
            was_body_read = status < 300 or not self._has_large_body
            self.is_reusable = was_body_read and self._parser.should_keep_alive()
            self._is_ended = True

    def eof_received(self) -> None:
        self.is_reusable = False

    def connection_lost(self, error: Exception | None) -> None:
        self.is_reusable, self._is_lost = False, True
        self._on_lost()
        del self._parser
        if listener := self._listener:
            try:
                listener.response_ended(b"", is_broken=bool(error) or not self._ends_by_closing)
            except Exception:
                self._fail(listener)

    def _fail(self, listener: ResponseListener) -> None:
        log.exception("The proxy failed on a response.")
        listener.fail()
