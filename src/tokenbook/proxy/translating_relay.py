"""A relay whose reply is metered as the provider sent it, and then passed on in OpenAI's shape."""

from typing import Any

from multidict import CIMultiDict

from tokenbook.metering.request_info import CALL_ID_HEADER
from tokenbook.proxy.http.client import ReplyHead
from tokenbook.proxy.relay import Relay
from tokenbook.translate.routing import stream_headers, whole_response
from tokenbook.translate.translation import Translation
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.response import MAX_BODY_BYTES


class TranslatingRelay(Relay):
    error_shape = "openai"

    def __init__(self, translation: Translation, streams: bool, *more: Any) -> None:
        super().__init__(*more)
        self._translation, self._streams = translation, streams

    def _begin(self, head: ReplyHead) -> None:
        assert self._call is not None
        native = head.headers
        native[CALL_ID_HEADER] = self._call.id
        self._call.capture.begin_reply(head.status, native)
        self._body = _Body(native.get("content-encoding"))
        self._stream = self._translation.stream() if self._streams and head.status == 200 else None
        if self._stream:
            self._exchange.begin(200, "OK", CIMultiDict(stream_headers(self._translation, native)))

    def _pass_on(self, data: bytes) -> None:
        if self._stream:
            self._exchange.write(self._translated(data))
        else:
            self._body.keep(data)

    def _end(self, data: bytes, is_broken: bool) -> None:
        body, head = self._body, self._head
        assert head is not None
        if self._stream:
            # A break is told in an error event, which says more than a broken connection would.
            events = self._translated(data)
            self._exchange.end(events + self._stream.close(cut=is_broken or body.is_lost))
        else:
            body.keep(data)
            whole = None if is_broken or body.is_lost else bytes(body.kept)
            self._exchange.respond(
                *whole_response(self._translation, head.status, head.headers, whole)
            )

    def _translated(self, data: bytes) -> bytes:
        return self._stream.feed(self._body.decoded(data)) if self._stream and data else b""


class _Body:
    """No compression is asked for, but a gateway on the way may add some."""

    def __init__(self, encoding: str | None) -> None:
        self.kept = bytearray()
        self.is_lost = False
        try:
            self._decompressor = decompressor_for(encoding, MAX_BODY_BYTES) if encoding else None
        except Undecodable:
            self.is_lost = True

    def decoded(self, chunk: bytes) -> bytes:
        try:
            if chunk and not self.is_lost:
                return self._decompressor.feed(chunk) if self._decompressor else chunk
        except Undecodable:
            self.is_lost = True
        return b""

    def keep(self, chunk: bytes) -> None:
        self.kept += self.decoded(chunk)
        self.is_lost |= len(self.kept) > MAX_BODY_BYTES
