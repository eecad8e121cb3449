"""Hooks httpx2 and httpx, and so the OpenAI, Anthropic and Google SDKs.

The hook is on the step that sends one request. `send` is too high: it follows redirects and
answers challenges. A transport is too low: programs bring their own.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tokenbook.capture.tracker.clients.aiohttp_calls import was_sent as aiohttp_was_sent
from tokenbook.capture.tracker.clients.guard import attempt_for, is_sending
from tokenbook.capture.tracker.patches import Method, Patches

if TYPE_CHECKING:
    from tokenbook.capture.tracker.attempt import Attempt

_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")


class _Tap:
    """A reply's stream, with the meter in it."""

    def __init__(self, stream: Any, attempt: "Attempt", damaged: type[Exception]) -> None:
        self._stream, self._attempt, self._damaged = stream, attempt, damaged

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _passed(self, chunk: bytes) -> bytes:
        try:
            return self._attempt.feed(chunk)
        except Exception as error:
            raise self._damaged(str(error)) from error


class _SyncTap(_Tap):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                if passed := self._passed(chunk):
                    yield passed
        except BaseException as error:
            self._attempt.interrupted(error)
            raise
        if rest := self._attempt.end():
            yield rest

    def close(self) -> None:
        self._attempt.abandon()
        self._stream.close()


class _AsyncTap(_Tap):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                if passed := self._passed(chunk):
                    yield passed
        except BaseException as error:
            self._attempt.interrupted(error)
            raise
        finally:
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
        if rest := self._attempt.end():
            yield rest

    async def aclose(self) -> None:
        self._attempt.abandon()
        await self._stream.aclose()


def hook(httpx: ModuleType, patches: Patches) -> None:
    sync_tap = type("SyncTap", (_SyncTap, httpx.SyncByteStream), {})
    async_tap = type("AsyncTap", (_AsyncTap, httpx.AsyncByteStream), {})

    def around_sync(send: Method) -> Method:
        def tracked(client: Any, request: Any) -> Any:
            attempt = attempt_for(patches, _begin, request)
            if attempt is None:
                return send(client, request)
            with _sending(attempt):
                response = send(client, _amended(httpx, request, attempt))
            return _tapped(httpx, request, response, attempt, sync_tap)

        return tracked

    def around_async(send: Method) -> Method:
        async def tracked(client: Any, request: Any) -> Any:
            attempt = attempt_for(patches, _begin, request)
            if attempt is None:
                return await send(client, request)
            with _sending(attempt):
                response = await send(client, _amended(httpx, request, attempt))
            return _tapped(httpx, request, response, attempt, async_tap)

        return tracked

    patches.wrap(httpx.Client, "_send_single_request", around_sync)
    patches.wrap(httpx.AsyncClient, "_send_single_request", around_async)


def _begin(request: Any) -> "Attempt | None":
    from tokenbook.capture.tracker.attempt import begin
    from tokenbook.capture.tracker.outgoing import origin_of

    url = request.url
    origin, target = origin_of(url.scheme, url.host, url.port), url.raw_path.decode()
    headers, body = partial(_headers, request), partial(_body, request)
    return begin(request.method, origin, target, headers, body)


def _headers(message: Any) -> dict[str, str]:
    return {name.decode().lower(): value.decode("latin-1") for name, value in message.headers.raw}


def _body(request: Any) -> bytes:
    """A body that is a stream is left unread: reading it would use it up."""
    if type(request.stream).__name__ == "ByteStream":
        return b"".join(request.stream)
    from tokenbook.capture.tracker.outgoing import as_json_request

    form = getattr(request.stream, "fields", ())
    return as_json_request({field.name: field.value for field in form if hasattr(field, "value")})


def _amended(httpx: ModuleType, request: Any, attempt: "Attempt") -> Any:
    """A copy, since a retry or a redirect begins again from the program's own."""
    if not attempt.header_edits:
        return request
    amended = object.__new__(type(request))
    vars(amended).update(vars(request))
    amended.headers = request.headers.copy()
    for name, value in attempt.header_edits.items():
        amended.headers.pop(name, None)
        if value is not None:
            amended.headers[name] = value
    if attempt.body is not None:
        amended.stream, amended._content = httpx.ByteStream(attempt.body), attempt.body
    return amended


@contextmanager
def _sending(attempt: "Attempt") -> Iterator[None]:
    token = is_sending.set(True)
    try:
        yield
    except BaseException as error:
        attempt.interrupted(error, _was_sent(error))
        raise
    finally:
        is_sending.reset(token)


def _was_sent(error: BaseException) -> bool:
    # The SDKs' aiohttp transport calls a connection that broke after sending a ConnectTimeout.
    if (cause := error.__cause__) and type(cause).__module__.startswith("aiohttp."):
        return aiohttp_was_sent(cause)
    return type(error).__name__ not in _NEVER_SENT


def _tapped(httpx: ModuleType, request: Any, response: Any, attempt: "Attempt", tap: type) -> Any:
    response.request = request
    if not attempt.is_metered:
        return response
    headers = _headers(response)
    is_read = hasattr(response, "_content")  # As from a cache, or a transport for tests.
    if is_read:
        headers.pop("content-encoding", None)
    attempt.answered(response.status_code, headers)
    if attempt.rewrites:
        for name in attempt.REWRITTEN_HEADERS:
            response.headers.pop(name, None)
    if is_read:
        response._content = attempt.feed(response.content) + attempt.end()
    else:
        response.stream = tap(response.stream, attempt, httpx.DecodingError)
    return response
