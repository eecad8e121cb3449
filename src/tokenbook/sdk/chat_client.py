"""`tokenbook.http_client`: OpenAI's SDK reaches every provider, with no server between."""

import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from tokenbook.sdk.chat_requests import ChatRequests, Native
from tokenbook.sdk.clients.httpx_calls import metered_async, metered_sync
from tokenbook.translate.response import StreamTranslator
from tokenbook.translate.routing import stream_headers, whole_response


class _Events:
    """A native stream as OpenAI's, for either kind of client."""

    def __init__(self, native: Any, stream: StreamTranslator) -> None:
        self._native, self._stream = native, stream

    @property
    def elapsed(self) -> Any:
        return getattr(self._native.stream, "elapsed", None)

    def __iter__(self) -> Iterator[bytes]:
        yield from filter(None, map(self._stream.feed, self._native.iter_bytes()))
        yield self._stream.close(cut=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._native.aiter_bytes():
            if events := self._stream.feed(chunk):
                yield events
        yield self._stream.close(cut=False)

    def close(self) -> None:
        self._native.close()

    async def aclose(self) -> None:
        await self._native.aclose()


@cache
def _events_type(httpx: ModuleType) -> type:
    return type("Events", (_Events, httpx.SyncByteStream, httpx.AsyncByteStream), {})


def _is_read_whole(native: Native, reply: Any) -> bool:
    return native.translation is not None and not (native.streams and reply.status_code == 200)


def _answer(httpx: ModuleType, request: Any, native: Native, reply: Any) -> Any:
    """What the SDK gets for its own request."""
    made = native.translation
    if made is None:
        if native.request.url != request.url and reply.is_redirect:
            # It would be followed from the SDK's own address, and with the SDK's own key.
            reply.headers.pop("location", None)
        reply.request = request
        return reply
    if not _is_read_whole(native, reply):
        headers = stream_headers(made, reply.headers)
        events = _events_type(httpx)(reply, made.stream())
        return httpx.Response(200, headers=headers, stream=events, request=request)
    status, headers, body = whole_response(made, reply.status_code, reply.headers, reply.content)
    answer = httpx.Response(status, headers=headers, content=body, request=request)
    answer.elapsed = reply.elapsed
    return answer


def _library_of(base: type) -> ModuleType:
    """httpx2, or httpx under an older SDK."""
    names = (kind.__module__.partition(".")[0] for kind in base.__mro__)
    return sys.modules[next(name for name in names if name.startswith("httpx"))]


class _Sync:
    def _send_single_request(self: Any, request: Any) -> Any:
        httpx, send = self._tokenbook_httpx, self._tokenbook_base._send_single_request
        native = self.tokenbook_requests.native(httpx, request)
        if not isinstance(native, Native):
            return native
        reply = metered_sync(httpx, send, self, native.request, native.attempt)
        if _is_read_whole(native, reply):
            with closing(reply):
                reply.read()
        return _answer(httpx, request, native, reply)


class _Async:
    async def _send_single_request(self: Any, request: Any) -> Any:
        httpx, send = self._tokenbook_httpx, self._tokenbook_base._send_single_request
        native = self.tokenbook_requests.native(httpx, request)
        if not isinstance(native, Native):
            return native
        reply = await metered_async(httpx, send, self, native.request, native.attempt)
        if _is_read_whole(native, reply):
            async with aclosing(reply):
                await reply.aread()
        return _answer(httpx, request, native, reply)


@cache
def _client_type(sender: type, sdk_name: str) -> type:
    """The SDK's own client, which is imported only when one is asked for."""
    base = getattr(import_module("openai"), sdk_name)
    known = {"_tokenbook_base": base, "_tokenbook_httpx": _library_of(base)}
    return type(sdk_name.removeprefix("Default"), (sender, base), known)


def http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """For `openai.OpenAI(http_client=...)`: sends each chat to its model's provider, and books it.

    `keys` has an API key for each provider or account. Other keywords are the HTTP client's own.
    """
    return _made(_client_type(_Sync, "DefaultHttpxClient"), keys, options)


def async_http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """As `http_client`, for `openai.AsyncOpenAI`."""
    return _made(_client_type(_Async, "DefaultAsyncHttpxClient"), keys, options)


def _made(kind: Any, keys: Mapping[str, str] | None, options: dict[str, Any]) -> Any:
    requests = ChatRequests(keys or {})
    client = kind(**options)
    client.tokenbook_requests = requests
    return client
