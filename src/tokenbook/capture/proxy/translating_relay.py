"""A relay whose reply is metered as the provider sent it, and then passed on in OpenAI's shape."""

from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.http import RawResponseMessage

from tokenbook.capture.chat.answer import stream_headers, whole_answer
from tokenbook.capture.headers import CALL_ID_HEADER
from tokenbook.capture.proxy.headers import reply_headers
from tokenbook.capture.proxy.relay import Relay
from tokenbook.translate.exchange import Translation
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.reply import MAX_BODY_BYTES


class TranslatingRelay(Relay):
    error_shape = "openai"

    def __init__(
        self, translation: Translation, streams: bool, request: web.BaseRequest, *more: Any
    ) -> None:
        super().__init__(request, *more)
        self._translation, self._streams = translation, streams

    async def _pass_on(
        self, head: RawResponseMessage, content: aiohttp.StreamReader
    ) -> web.StreamResponse:
        native, call, translation = reply_headers(head.headers), self._call, self._translation
        assert call is not None
        call.capture.begin_reply(head.code, native)
        body = _Body(native.get("content-encoding"))
        if not (self._streams and head.code == 200):
            failure = await self._pump(head, content, body.keep)
            status, headers, answer = whole_answer(
                translation,
                head.code,
                native,
                None if failure or body.is_lost else bytes(body.kept),
            )
            headers[CALL_ID_HEADER] = call.id
            return web.Response(status=status, headers=headers, body=answer)

        headers = stream_headers(translation, native) | {CALL_ID_HEADER: call.id}
        response, stream = web.StreamResponse(headers=headers), translation.stream()
        await self._begin(response)
        write = self._request.writer.write

        async def pass_on(chunk: bytes) -> None:
            if events := stream.feed(body.decoded(chunk)):
                await write(events)

        # A break is told in an error event, which says more than a broken connection would.
        failure = await self._pump(head, content, pass_on)
        if (rest := stream.close(cut=bool(failure) or body.is_lost)) and not self._caller_left:
            try:
                await write(rest)
            except ConnectionError:
                self._caller_left = True
        return response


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
            if not self.is_lost:
                return self._decompressor.feed(chunk) if self._decompressor else chunk
        except Undecodable:
            self.is_lost = True
        return b""

    async def keep(self, chunk: bytes) -> None:
        self.kept += self.decoded(chunk)
        self.is_lost |= len(self.kept) > MAX_BODY_BYTES
