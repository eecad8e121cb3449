"""Carries one request to its provider and the reply back, past the meter."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web
from aiohttp.http import RawResponseMessage
from multidict import CIMultiDict

from tokenbook.capture.headers import CALL_ID_HEADER
from tokenbook.capture.live import LiveCall
from tokenbook.capture.proxy import upstream
from tokenbook.capture.proxy.echoes import reply_without_key
from tokenbook.capture.proxy.headers import reply_headers
from tokenbook.capture.proxy.targets import Target
from tokenbook.capture.proxy.upstream import Upstream
from tokenbook.wire.compression import Undecodable
from tokenbook.wire.error_shapes import error_body

# How long a reply is waited for once its caller has gone.
ABANDONED_CALL_SECONDS = 3600


def json_response(status: int, body: bytes) -> web.Response:
    return web.Response(status=status, body=body, content_type="application/json")


def error_response(shape: str, status: int, code: str, message: str) -> web.Response:
    return json_response(status, error_body(shape, status, code, message))


class Relay:
    # Whose errors the caller reads, if not the provider's.
    error_shape: str | None = None

    def __init__(
        self,
        request: web.BaseRequest,
        call: LiveCall | None,
        withhold_usage: bool,
        outlives_caller: bool,
    ) -> None:
        self._request = request
        self._call = call
        self._withhold_usage = withhold_usage
        self._outlives_caller = outlives_caller
        self._task = asyncio.current_task()
        self._caller_left = False
        self._deadline: asyncio.TimerHandle | None = None

    def caller_left(self) -> None:
        self._caller_left = True
        if self._task is None:
            return
        if self._outlives_caller:
            self._deadline = asyncio.get_running_loop().call_later(
                ABANDONED_CALL_SECONDS, self._task.cancel
            )
        elif self._call and self._call.is_answered:
            # Only the closing bytes remain, and reading them saves the connection for reuse.
            self._deadline = asyncio.get_running_loop().call_later(1, self._task.cancel)
        else:
            self._task.cancel()

    async def run(
        self,
        provider: Upstream,
        path: str,
        headers: CIMultiDict[str],
        body: bytes,
        lent_key: str | None,
    ) -> web.StreamResponse:
        connection = content = None
        try:
            try:
                connection = await provider.connect()
                method = self._request.method
                head, content = await provider.send(connection, method, path, headers, body)
            except upstream.FAILURES as error:
                return self._unanswered(provider.target, error, was_sent=connection is not None)
            if lent_key and head.code >= 300:
                return await self._pass_on(*await reply_without_key(head, content, lent_key))
            return await self._pass_on(head, content)
        finally:
            if connection:
                upstream.let_go(connection, content is not None and content.is_eof())
            if self._deadline:
                self._deadline.cancel()
            if self._call:  # Does nothing unless the relay was cancelled.
                failure = "caller_left" if self._caller_left else "proxy_stopped"
                self._call.finish(failure, was_sent=connection is not None)

    def _unanswered(self, target: Target, error: BaseException, was_sent: bool) -> web.Response:
        code = "upstream_broke" if was_sent else "upstream_unreachable"
        outcome = "did not answer, and may have billed the call" if was_sent else "is unreachable"
        message = f"{target.url.host} {outcome}: {upstream.describe(error)}."
        response = error_response(
            self.error_shape or target.provider.error_shape, 502, code, message
        )
        if call := self._call:
            call.finish(code, was_sent)
            response.headers[CALL_ID_HEADER] = call.id
        return response

    async def _pass_on(
        self, head: RawResponseMessage, content: aiohttp.StreamReader
    ) -> web.StreamResponse:
        call = self._call
        headers = reply_headers(head.headers)
        if call:
            headers[CALL_ID_HEADER] = call.id
            call.capture.begin_reply(head.code, headers, self._withhold_usage)
            if call.capture.reader and call.capture.reader.rewrites:
                headers.popall("content-length", None)
                headers.popall("content-encoding", None)
        if content.is_eof() and "content-length" in headers and not content.exception():
            # The whole reply came with its headers, so it can leave with them in one write.
            body = content.read_nowait()
            if call:
                call.feed(body)
                call.finish()
            return web.Response(status=head.code, reason=head.reason, headers=headers, body=body)
        response = web.StreamResponse(status=head.code, reason=head.reason, headers=headers)
        await self._begin(response)
        if await self._pump(head, content, self._request.writer.write):
            # Closed with no last chunk, so that the caller sees the break too.
            self._request.protocol.force_close()
        return response

    async def _begin(self, response: web.StreamResponse) -> None:
        try:
            await response.prepare(self._request)
        except ConnectionError:
            self._caller_left = True

    def _last_bytes(self, content: aiohttp.StreamReader) -> bytes:
        chunk = upstream.received_before_break(content)
        try:
            return self._call.feed(chunk) if self._call else chunk
        except Undecodable:
            return b""

    async def _pump(
        self,
        head: RawResponseMessage,
        content: aiohttp.StreamReader,
        write: Callable[[bytes], Awaitable[None]],
    ) -> str | None:
        """Returns the name of what broke the reply, if anything did."""
        call, marks_its_end = self._call, head.chunked or "content-length" in head.headers
        failure = None
        ended = False
        while not ended:
            try:
                chunk = await content.readany()
                ended = content.at_eof()
                if call:
                    chunk = call.feed(chunk)
            except (*upstream.FAILURES, Undecodable):
                chunk, ended, failure = self._last_bytes(content), True, "upstream_broke"
            if ended and call:
                # A reply that ends by closing its connection ends no differently when it breaks.
                if not marks_its_end and call.awaits_terminal_event:
                    failure = "upstream_broke"
                chunk += call.finish(failure)
            if chunk and not self._caller_left:
                try:
                    # Waits while the caller's socket is full, which in turn stops the upstream.
                    await write(chunk)
                except ConnectionError:
                    self._caller_left = True
        return failure
