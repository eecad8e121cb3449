"""The HTTP client: one upstream connection that sends a request and streams the response back."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

import httptools
import msgspec
from multidict import CIMultiDict

from tokenbook.proxy.http import messages
from tokenbook.proxy.http.idle import IdleConnections, stated_timeout
from tokenbook.proxy.http.messages import HttpConnection, MalformedMessage, WriteBatcher
from tokenbook.proxy.http.sockets import undelivered_bytes

# More than TLS writes of its own accord, as when it closes.
_MORE_THAN_TLS_BYTES = 256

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
        """Take the head. The connection's listener, which this may change, then gets the body."""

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
        idle: "IdleConnections[UpstreamConnection]",
        on_lost: Callable[[], object],
    ) -> None:
        super().__init__(writes)
        self.transport, self.idle_since = transport, 0.0
        self._idle, self._on_lost = idle, on_lost
        self.idle_timeout: float | None = None
        # Whether the host closed the connection before it can have had all of the request.
        self.was_closed_unread = False
        # Counts the reads, so that a silent host can be told from a busy one.
        self.reads = self._request_size = 0
        self._parser = httptools.HttpResponseParser(self)
        # Leniency is safe here, because the response is framed again for the caller.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self.listener: ResponseListener | None = None
        self._reason = b""
        self._new_head: ResponseHead | None = None
        self._is_head_request = self._is_ended = self.is_reusable = self._ends_by_closing = False
        self._was_paused = self._is_lost = self._has_response = self._has_large_body = False
        # If the server closes while reading is paused, uvloop drops what TLS has read ahead.
        if limit_read_ahead := getattr(transport, "set_read_buffer_limits", None):
            limit_read_ahead(high=1)
        transport.set_protocol(self)

    def send(self, head: bytes, body: bytes, listener: ResponseListener) -> None:
        self.listener, self._is_head_request = listener, head.startswith(b"HEAD ")
        self._is_ended = self.is_reusable = self._ends_by_closing = self._has_response = False
        self._request_size = len(head) + len(body)
        self._has_large_body = len(body) > messages.SMALL_BYTES
        if self._has_large_body:  # Avoid copying a large body just to join it to the head.
            self.writes.soon(self.transport, (head, body))
        else:
            self.writes.soon(self.transport, head + body)

    def set_reading(self, enabled: bool) -> None:
        self._was_paused |= not enabled
        super().set_reading(enabled)

    def release(self) -> None:
        """Return the connection to the idle pool, or close it so that the server stops sending."""
        self.listener = None
        # After a pause, the host has counted the connection as idle for an unknown time.
        if self.is_reusable and not (self._was_paused or self.transport.get_write_buffer_size()):
            self._idle.add(self)
        else:
            self.drop()

    def drop(self) -> None:
        self.is_reusable = False
        if not self._is_lost:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        if (listener := self.listener) is None:  # For example, a 408 on an idle connection.
            self._note_close()
            self.drop()
            return
        self.reads += 1
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
            data, is_broken = self._take_body(), False
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, MalformedMessage):
            data, is_broken, self.is_reusable = b"".join(self._parts), not self._is_ended, False
        try:
            if head := self._new_head:
                self._new_head = None
                if head.status == 408 and self._is_request_undelivered():
                    self.was_closed_unread, self.is_reusable = True, False
                    listener.response_ended(b"", is_broken=True)
                    return
                listener.response_started(head)
                if self.listener is None:
                    return
                listener = self.listener
            if self._is_ended or is_broken:
                listener.response_ended(b"" if self._is_head_request else data, is_broken)
            elif self._has_response:
                listener.response_data(data)
        except Exception:
            self._fail(self.listener or listener)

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
        if "keep-alive" in headers:
            self.idle_timeout = stated_timeout(headers["keep-alive"])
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
        if self.listener and not self._has_response:
            self.was_closed_unread = self._is_request_undelivered()
        self._note_close()

    def _note_close(self) -> None:
        """Report how long the host kept the connection, unless it closed during a response."""
        is_reused = self.listener and self.idle_since and not self._has_response
        if is_reused or (self.is_reusable and not self.listener):
            self._idle.closed_by_host(self._idle.time() - self.idle_since)
        self.is_reusable = False

    def _is_request_undelivered(self) -> bool:
        """Call this when the host has sent something, which acknowledges all that it had received.

        A reset acknowledges nothing, so it proves nothing.
        """
        enough = min(self._request_size, _MORE_THAN_TLS_BYTES)
        return self.writes.cancel(self.transport) or undelivered_bytes(self.transport) >= enough

    def connection_lost(self, error: Exception | None) -> None:
        self._note_close()
        self.was_closed_unread |= self.writes.cancel(self.transport)
        self._is_lost = True
        self._on_lost()
        del self._parser
        if listener := self.listener:
            try:
                listener.response_ended(b"", is_broken=bool(error) or not self._ends_by_closing)
            except Exception:
                self._fail(listener)

    def _fail(self, listener: ResponseListener) -> None:
        log.exception("The proxy failed on a response.")
        listener.fail()
