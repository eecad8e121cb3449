"""Hooks httpx2 and httpx, and so the OpenAI, Anthropic and Google SDKs.

The hook is on the step that sends one request. `send` is too high: it follows redirects and
answers challenges. A transport is too low, as programs bring their own; the stock ones are only
watched, to find the retries that such a transport makes.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from itertools import chain
from types import ModuleType
from typing import Any, Self

from tokenbook.metering.limits import RejectionResponse
from tokenbook.sdk.attempt import Attempt, RequestReaders, attempt_for, sending
from tokenbook.sdk.hooks.aiohttp_calls import was_sent as aiohttp_was_sent
from tokenbook.sdk.patches import Method, Patches
from tokenbook.sdk.routing import Origin

_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")


class _Tap:
    """A reply's stream, with the meter in it."""

    def __init__(self, stream: Any, attempt: Attempt) -> None:
        self._stream, self._attempt = stream, attempt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _SyncTap(_Tap):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                if passed := self._attempt.feed(chunk):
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
    """Not a generator, which the event loop would have to keep a list of."""

    _chunks: Any = None
    _has_ended = False

    def __aiter__(self) -> Self:
        self._chunks = aiter(self._stream)
        return self

    async def __anext__(self) -> bytes:
        while not self._has_ended:
            try:
                passed = self._attempt.feed(await anext(self._chunks))
            except StopAsyncIteration:
                passed, self._has_ended = self._attempt.end(), True
            except BaseException as error:
                self._attempt.interrupted(error)
                raise
            if passed:
                return passed
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if not self._has_ended:
            self._attempt.abandon()
            if hasattr(self._chunks, "aclose") and not self._chunks.ag_running:
                await self._chunks.aclose()
        await self._stream.aclose()


@cache
def _tap_type(tap: type, stream: type) -> type:
    """httpx takes only streams of its own types."""
    return type(tap.__name__, (tap, stream), {})


def metered_sync(
    httpx: ModuleType, send: Method, client: Any, request: Any, attempt: Attempt | None
) -> Any:
    if attempt is None:
        return send(client, request)
    if attempt.must_begin:
        attempt.begin()
    if attempt.denial:
        return _denied(httpx, request, attempt.denial)
    sent = _amended(httpx, request, attempt) if attempt.header_edits else request
    is_stock = type(client._transport) is httpx.HTTPTransport and not client._mounts
    token = None if is_stock and not sending.get() else sending.set(attempt)
    try:
        response = send(client, sent)
    except BaseException as error:
        attempt.interrupted(error, _was_sent(error))
        raise
    finally:
        if token:
            sending.reset(token)
    return _tapped(httpx, request, response, attempt, _tap_type(_SyncTap, httpx.SyncByteStream))


async def metered_async(
    httpx: ModuleType, send: Method, client: Any, request: Any, attempt: Attempt | None
) -> Any:
    if attempt is None:
        return await send(client, request)
    if attempt.must_begin:
        await attempt.begin_in_thread()
    if attempt.denial:
        return _denied(httpx, request, attempt.denial)
    sent = _amended(httpx, request, attempt) if attempt.header_edits else request
    is_stock = type(client._transport) is httpx.AsyncHTTPTransport and not client._mounts
    token = None if is_stock and not sending.get() else sending.set(attempt)
    try:
        response = await send(client, sent)
    except BaseException as error:
        attempt.interrupted(error, _was_sent(error))
        raise
    finally:
        if token:
            with suppress(ValueError):  # A coroutine that is collected ends in another context.
                sending.reset(token)
    return _tapped(httpx, request, response, attempt, _tap_type(_AsyncTap, httpx.AsyncByteStream))


def _denied(httpx: ModuleType, request: Any, denial: RejectionResponse) -> Any:
    status, headers, body = denial
    response = httpx.Response(status, headers=headers, content=body, request=request)
    response.elapsed = timedelta(0)
    return response


def _around_transport(httpx: ModuleType, handle: Method) -> Method:
    def watched(transport: Any, request: Any) -> Any:
        if not (attempt := _attempt_trying(request)):
            return handle(transport, request)
        if attempt.denial:
            return _denied(httpx, request, attempt.denial)
        with _noting_failure(attempt):
            response = handle(transport, request)
        attempt.latest_try = response.status_code
        return response

    return watched


def _around_async_transport(httpx: ModuleType, handle: Method) -> Method:
    async def watched(transport: Any, request: Any) -> Any:
        if not (attempt := _attempt_trying(request)):
            return await handle(transport, request)
        if attempt.denial:
            return _denied(httpx, request, attempt.denial)
        with _noting_failure(attempt):
            response = await handle(transport, request)
        attempt.latest_try = response.status_code
        return response

    return watched


def _attempt_trying(request: Any) -> Attempt | None:
    attempt = sending.get()
    return attempt if attempt and attempt.begins_try(request.url._uri_reference.path) else None


@contextmanager
def _noting_failure(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        attempt.latest_try = error, _was_sent(error)
        raise


def hook(httpx: ModuleType, patches: Patches) -> None:
    def around_send(metered: Method, send: Method) -> Method:
        def tracked(client: Any, request: Any) -> Any:
            if hasattr(client, "tokenbook_requests"):  # Our own client books what it sends.
                return send(client, request)
            return metered(
                httpx, send, client, request, attempt_for(patches.home, READERS, request)
            )

        return tracked

    patches.wrap(httpx.HTTPTransport, "handle_request", partial(_around_transport, httpx))
    patches.wrap(
        httpx.AsyncHTTPTransport, "handle_async_request", partial(_around_async_transport, httpx)
    )
    patches.wrap(httpx.Client, "_send_single_request", partial(around_send, metered_sync))
    patches.wrap(httpx.AsyncClient, "_send_single_request", partial(around_send, metered_async))


def _line(request: Any) -> tuple[str, Origin, str]:
    url = request.url._uri_reference
    return request.method, (url.scheme, url.host, url.port), f"{url.path}?{url.query or ''}"


def _headers(message: Any) -> dict[str, str]:
    # Each entry is a name, the same in lower case, and a value. One decoding is four times faster.
    texts = b"\0".join(chain.from_iterable(message.headers._list)).decode("latin-1").split("\0")
    return dict(zip(texts[1::3], texts[2::3], strict=False))


def _body(request: Any) -> bytes | dict[str, Any]:
    """A body that is a stream is left unread: reading it would use it up."""
    if type(request.stream).__name__ == "ByteStream":
        return b"".join(request.stream)
    form = getattr(request.stream, "fields", ())
    return {field.name: field.value for field in form if hasattr(field, "value")}


READERS = RequestReaders(_line, _headers, _body, may_defer=True)


def _amended(httpx: ModuleType, request: Any, attempt: Attempt) -> Any:
    """A copy, since a retry or a redirect begins again from the program's own."""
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


def _was_sent(error: BaseException) -> bool:
    # The SDKs' aiohttp transport calls a connection that broke after sending a ConnectTimeout.
    if (cause := error.__cause__) and type(cause).__module__.startswith("aiohttp."):
        return aiohttp_was_sent(cause)
    return type(error).__name__ not in _NEVER_SENT


def _tapped(httpx: ModuleType, request: Any, response: Any, attempt: Attempt, tap: type) -> Any:
    response.request = request
    if not attempt.is_metered:
        return response
    headers = _headers(response)
    is_read = hasattr(response, "_content")  # As from a cache, or a transport for tests.
    if is_read:
        headers.pop("content-encoding", None)
    attempt.answered(response.status_code, headers, httpx.DecodingError)
    if attempt.rewrites:
        for name in attempt.REWRITTEN_HEADERS:
            response.headers.pop(name, None)
    if is_read:
        response._content = attempt.feed(response.content) + attempt.end()
    else:
        response.stream = tap(response.stream, attempt)
    return response
