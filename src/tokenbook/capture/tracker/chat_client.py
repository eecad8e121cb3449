"""`tokenbook.http_client`: OpenAI's SDK reaches every provider, with no server between."""

import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from tokenbook.capture.chat.answer import stream_headers, whole_answer
from tokenbook.capture.tracker.chat_requests import ChatRequests, Native
from tokenbook.capture.tracker.clients.httpx_calls import metered_async, metered_sync
from tokenbook.translate.exchange import Stream, Translation


class _Events:
    """A native stream, as OpenAI's."""

    def __init__(self, native: Any, stream: Stream) -> None:
        self._native, self._stream = native, stream


class _SyncEvents(_Events):
    def __iter__(self) -> Iterator[bytes]:
        yield from filter(None, map(self._stream.feed, self._native.iter_bytes()))
        yield self._stream.close(cut=False)

    def close(self) -> None:
        self._native.close()


class _AsyncEvents(_Events):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._native.aiter_bytes():
            if events := self._stream.feed(chunk):
                yield events
        yield self._stream.close(cut=False)

    async def aclose(self) -> None:
        await self._native.aclose()


def _library_of(base: type) -> ModuleType:
    """httpx2, or httpx under an older SDK."""
    names = (kind.__module__.partition(".")[0] for kind in base.__mro__)
    return sys.modules[next(name for name in names if name.startswith("httpx"))]


def _streamed(httpx: ModuleType, request: Any, reply: Any, made: Translation, kind: type) -> Any:
    headers, events = stream_headers(made, reply.headers), kind(reply, made.stream())
    return httpx.Response(200, headers=headers, stream=events, request=request)


def _whole(httpx: ModuleType, request: Any, reply: Any, made: Translation) -> Any:
    status, headers, body = whole_answer(made, reply.status_code, reply.headers, reply.content)
    answer = httpx.Response(status, headers=headers, content=body, request=request)
    answer.elapsed = reply.elapsed
    return answer


@cache
def _sync_client_type() -> Any:
    base: Any = import_module("openai").DefaultHttpxClient
    httpx = _library_of(base)
    events = type("Events", (_SyncEvents, httpx.SyncByteStream), {})

    class Client(base):  # type: ignore[misc]
        tokenbook_requests: ChatRequests

        def _send_single_request(self, request: Any) -> Any:
            native = self.tokenbook_requests.native(httpx, request)
            if not isinstance(native, Native):
                return native
            send = base._send_single_request
            reply = metered_sync(httpx, send, self, native.request, native.attempt)
            if native.translation is None:
                reply.request = request
                return reply
            if native.streams and reply.status_code == 200:
                return _streamed(httpx, request, reply, native.translation, events)
            try:
                reply.read()
            finally:
                reply.close()
            return _whole(httpx, request, reply, native.translation)

    return Client


@cache
def _async_client_type() -> Any:
    base: Any = import_module("openai").DefaultAsyncHttpxClient
    httpx = _library_of(base)
    events = type("Events", (_AsyncEvents, httpx.AsyncByteStream), {})

    class AsyncClient(base):  # type: ignore[misc]
        tokenbook_requests: ChatRequests

        async def _send_single_request(self, request: Any) -> Any:
            native = self.tokenbook_requests.native(httpx, request)
            if not isinstance(native, Native):
                return native
            send = base._send_single_request
            reply = await metered_async(httpx, send, self, native.request, native.attempt)
            if native.translation is None:
                reply.request = request
                return reply
            if native.streams and reply.status_code == 200:
                return _streamed(httpx, request, reply, native.translation, events)
            try:
                await reply.aread()
            finally:
                await reply.aclose()
            return _whole(httpx, request, reply, native.translation)

    return AsyncClient


def http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """For `openai.OpenAI(http_client=...)`: sends each chat to its model's provider, and books it.

    `keys` has an API key for each provider or account. Other keywords are the HTTP client's own.
    """
    return _made(_sync_client_type(), keys, options)


def async_http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """As `http_client`, for `openai.AsyncOpenAI`."""
    return _made(_async_client_type(), keys, options)


def _made(kind: Any, keys: Mapping[str, str] | None, options: dict[str, Any]) -> Any:
    requests = ChatRequests(keys or {})
    client = kind(**options)
    client.tokenbook_requests = requests
    return client
