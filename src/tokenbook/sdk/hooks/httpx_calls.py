"""Hooks httpx2 and httpx, and with them the OpenAI, Anthropic and Google SDKs.

The hook wraps the step that sends a single request, since `send` follows redirects and answers auth
challenges. It meters there if the transport is the stock one, or sends by means of its own. Any
other may answer without sending, as mocks and caches do, and `httpcore_calls.py` meters beneath it.
"""

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any, NamedTuple, Self

from tokenbook.config.settings import Account
from tokenbook.metering.admission import RejectionResponse
from tokenbook.sdk import instrument, read_ahead
from tokenbook.sdk.attempt import Attempt, begin_attempt, current_attempt
from tokenbook.sdk.code_location import Location, calling_code
from tokenbook.sdk.hooks import httpx_transports
from tokenbook.sdk.hooks.aiohttp_calls import was_sent as aiohttp_was_sent
from tokenbook.sdk.instrument import Method, Patches
from tokenbook.sdk.outgoing import RequestReaders
from tokenbook.sdk.process import is_in_event_loop
from tokenbook.sdk.routing import Origin, edit_headers
from tokenbook.sdk.tag_scope import setting


class Sender(NamedTuple):
    """What httpcore's hook needs to know of a request that is passing through a transport."""

    httpx: ModuleType
    client: Any
    home: Path | None
    account: Account | None
    caller: Location | None


sender: ContextVar[Sender] = ContextVar("tokenbook_sender")

_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")


class _MeteredStream:
    """Wraps a response's stream, and feeds each chunk to the attempt."""

    _stream: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _own_socket(extensions: dict[str, Any]) -> Any:
    is_shared = extensions.get("http_version") == b"HTTP/2"
    return None if is_shared else extensions["network_stream"].get_extra_info("socket")


class _SyncMeteredStream(_MeteredStream):
    def __init__(self, client: Any, response: Any, attempt: Attempt) -> None:
        stream, extensions = response.stream, response.extensions
        find_socket = partial(_own_socket, extensions) if "network_stream" in extensions else None
        metered = read_ahead.MeteredChunks(attempt, iter(stream), find_socket)
        self._stream, self._attempt, self._metered = stream, attempt, metered
        attempt.close_connection = stream.close
        attempt.read_by(metered)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._metered)

    def close(self) -> None:
        attempt = self._attempt
        attempt.abandon()
        if ahead := attempt.read_ahead:
            ahead.close_after(self._stream.close)
        else:
            self._stream.close()


class _AsyncMeteredStream(_MeteredStream):
    """This is not an async generator, because the event loop would have to track each one."""

    _has_ended = _is_reading = False
    # The task that reads ahead, and a queue of what it has read.
    _task: Any = None
    _read_ahead: Any = None

    def __init__(self, client: Any, response: Any, attempt: Attempt) -> None:
        self._stream, self._extensions = response.stream, response.extensions
        self._client_id, self._attempt = id(client), attempt
        self._chunks = aiter(self._stream)
        self._loop = is_in_event_loop() and sys.modules["asyncio"].get_running_loop()
        attempt.read_by(self)

    def __aiter__(self) -> Self:
        return self

    def read_ahead(self) -> bool:
        """Go on reading in a task. Returns False, since that needs the event loop to run."""
        if not (self._read_ahead or self._is_reading) and self._can_read_ahead():
            self._read_ahead = sys.modules["asyncio"].Queue()
            self._task = read_ahead.start_task(self._read_on(self._read_ahead), self._client_id)
        return False

    async def __anext__(self) -> bytes:
        while self._read_ahead:
            result: bytes | Exception | None = await self._read_ahead.get()
            if isinstance(result, bytes):
                return result
            self._read_ahead = None
            if result:
                raise result
        data = await self._read()
        if self._attempt.awaits_usage or self._attempt.is_read_to_end:
            self.read_ahead()
        return data

    def _can_read_ahead(self) -> bool:
        """A stream that the program's own code produces may not work in another task."""
        uses_aiohttp = "aiohttp" in type(getattr(self._stream, "_stream", None)).__name__.lower()
        is_own_loop = self._loop and self._loop is sys.modules["asyncio"]._get_running_loop()
        return bool(is_own_loop) and (uses_aiohttp or "network_stream" in self._extensions)

    async def _read_on(self, results: Any) -> None:
        try:
            while self._attempt.awaits_usage or self._attempt.is_read_to_end:
                results.put_nowait(await self._read())
        except Exception as error:  # This includes the end of the stream.
            results.put_nowait(error)
        finally:
            results.put_nowait(None)

    async def _read(self) -> bytes:
        while not self._has_ended:
            self._is_reading = True
            try:
                data = self._attempt.feed(await anext(self._chunks))
            except StopAsyncIteration:
                data, self._has_ended = self._attempt.stop_if_cut() or self._attempt.end(), True
            except BaseException as error:
                if not (isinstance(error, Exception) and (last := self._attempt.stop_if_cut())):
                    self._attempt.interrupted(error)
                    raise
                data = last
            finally:
                self._is_reading = False
                if self._attempt.is_stopped:
                    await self._close()
                    self._has_ended = True
            if self._attempt.sink.has_unsent_result:
                await self._attempt.sink.send_result()
            if data:
                return data
        raise StopAsyncIteration

    async def aclose(self) -> None:
        try:
            if self._task:
                if not self._attempt.awaits_usage:  # There is nothing to wait for.
                    sys.modules["asyncio"].Task.cancel(self._task)
                await read_ahead.finish_tasks(self._task)
        finally:
            await self._close()

    async def _close(self) -> None:
        if not self._has_ended:
            self._attempt.abandon()
            if hasattr(self._chunks, "aclose") and not self._chunks.ag_running:
                await self._chunks.aclose()
        await self._stream.aclose()
        if self._attempt.sink.has_unsent_result:
            await self._attempt.sink.send_result()


@cache
def _stream_type(httpx: ModuleType, metered: type) -> type:
    """Add httpx's stream class as a base, since httpx checks for it."""
    base = httpx.SyncByteStream if metered is _SyncMeteredStream else httpx.AsyncByteStream
    return type(metered.__name__, (metered, base), {})


def send_metered(
    httpx: ModuleType, send: Method, client: Any, request: Any, attempt: Attempt | None
) -> Any:
    if attempt is None:
        return send(request)
    if attempt.pending:
        attempt.admit()
    if attempt.rejection:
        return build_rejection(httpx, request, attempt.rejection)
    sent = _amended_copy(httpx, request, attempt) if attempt.header_edits else request
    token = current_attempt.set(attempt)
    try:
        response = send(sent)
    except BaseException as error:
        _end_failed(attempt, error)
        raise
    finally:
        current_attempt.reset(token)
    return _attach_meter(httpx, client, request, response, attempt, _SyncMeteredStream)


async def asend_metered(
    httpx: ModuleType, send: Method, client: Any, request: Any, attempt: Attempt | None
) -> Any:
    if attempt is None:
        return await send(request)
    if attempt.pending:
        await attempt.admit_async()
    if attempt.rejection:
        return build_rejection(httpx, request, attempt.rejection)
    sent = _amended_copy(httpx, request, attempt) if attempt.header_edits else request
    token = current_attempt.set(attempt)
    try:
        response = await send(sent)
    except BaseException as error:
        _end_failed(attempt, error)
        if attempt.sink.has_unsent_result and isinstance(error, Exception):
            await attempt.sink.send_result()
        raise
    finally:
        try:  # noqa: SIM105 (This is faster than `suppress`.)
            current_attempt.reset(token)
        except ValueError:  # A collected coroutine ends in another context.
            pass
    return _attach_meter(httpx, client, request, response, attempt, _AsyncMeteredStream)


def build_rejection(httpx: ModuleType, request: Any, rejection: RejectionResponse) -> Any:
    status, headers, body = rejection
    response = httpx.Response(status, headers=headers, content=body, request=request)
    response.elapsed = timedelta(0)
    return response


def _begin(
    httpx: ModuleType, client: Any, request: Any, home: Path | None, account: Account | None
) -> tuple[Attempt | None, Sender | None]:
    """Return the attempt if it is metered here, and the sender unless the transport is stock."""
    transport = client._transport_for_url(request.url)
    method = "handle_request" if isinstance(client, httpx.Client) else "handle_async_request"
    if httpx_transports.is_direct(transport, method) and not sender.get(None):
        attempt = begin_attempt(home, READERS, request, None, account)
        if attempt and attempt.pending and instrument.tracking:
            attempt.has_own_socket = not getattr(transport._pool, "_http2", True)
        return attempt, None
    is_routed = hasattr(client, "tokenbook_router")
    if is_routed and not instrument.tracking:  # `http_client()` needs no `track()`.
        instrument.forward_tags()
    # aiohttp's hook knows nothing of `http_client()`, and cannot read the fields of httpx's forms.
    aiohttp_meters = not is_routed and type(request.stream).__name__ == "ByteStream"
    attempt = None
    if httpx_transports.sends_unseen(httpx, transport, aiohttp_meters):
        attempt = begin_attempt(home, READERS, request, current_attempt.get(), account)
    return attempt, Sender(httpx, client, home, account, calling_code())


def send_tracked(
    httpx: ModuleType,
    send: Method,
    client: Any,
    request: Any,
    home: Path | None,
    account: Account | None = None,
) -> Any:
    attempt, sending = _begin(httpx, client, request, home, account)
    if sending is None:
        return send_metered(httpx, send, client, request, attempt)
    with setting(sender, sending):
        return send_metered(httpx, send, client, request, attempt)


async def asend_tracked(
    httpx: ModuleType,
    send: Method,
    client: Any,
    request: Any,
    home: Path | None,
    account: Account | None = None,
) -> Any:
    attempt, sending = _begin(httpx, client, request, home, account)
    if sending is None:
        return await asend_metered(httpx, send, client, request, attempt)
    with setting(sender, sending):
        return await asend_metered(httpx, send, client, request, attempt)


def hook(httpx: ModuleType, patches: Patches) -> None:
    def around(tracked: Method, send: Method) -> Method:
        def send_request(client: Any, request: Any) -> Any:
            # `http_client()` meters its requests itself.
            if hasattr(client, "tokenbook_router") or not patches.is_installed:
                return send(client, request)
            return tracked(httpx, MethodType(send, client), client, request, patches.home)

        return send_request

    for client, tracked in (httpx.Client, send_tracked), (httpx.AsyncClient, asend_tracked):
        patches.decorate(client, "_send_single_request", partial(around, tracked))
    for name in ("close", "__exit__"):
        patches.decorate(httpx.Client, name, read_ahead.after_threads)
    for name in ("aclose", "__aexit__"):
        patches.decorate(httpx.AsyncClient, name, read_ahead.after_tasks)


def _request_line(request: Any) -> tuple[str, Origin, str]:
    url = request.url._uri_reference
    return request.method, (url.scheme, url.host, url.port), f"{url.path}?{url.query or ''}"


def _headers(message: Any) -> dict[str, str]:
    # Each entry is a name, its lower case and a value.
    headers = {}
    for _, name, value in message.headers._list:
        headers[name.decode("latin-1")] = value.decode("latin-1")
    return headers


def _body(request: Any) -> bytes | dict[str, Any]:
    """Read the body, unless it is a stream, which reading would consume."""
    if type(stream := request.stream).__name__ == "ByteStream":
        body: bytes = stream._stream
        return body
    form = getattr(stream, "fields", ())
    return {field.name: field.value for field in form if hasattr(field, "value")}


READERS = RequestReaders(_request_line, _headers, _body, can_stop_streams=True)


def _amended_copy(httpx: ModuleType, request: Any, attempt: Attempt) -> Any:
    """Edit a copy, because a retry or a redirect starts again from the original request."""
    amended = object.__new__(type(request))
    vars(amended).update(vars(request))
    amended.headers = request.headers.copy()
    edit_headers(amended.headers, attempt.header_edits)
    if attempt.body is not None:
        amended.stream, amended._content = httpx.ByteStream(attempt.body), attempt.body
    return amended


def _end_failed(attempt: Attempt, error: BaseException) -> None:
    if type(error).__name__ != "ConnectionNotAvailable":  # httpcore goes on to another connection.
        attempt.interrupted(error, was_sent(error))


def was_sent(error: BaseException) -> bool:
    # The SDKs' aiohttp transport reports a connection that broke after sending as ConnectTimeout.
    if (cause := error.__cause__) and type(cause).__module__.startswith("aiohttp."):
        return aiohttp_was_sent(cause)
    return type(error).__name__ not in _NEVER_SENT


def _attach_meter(
    httpx: ModuleType,
    client: Any,
    request: Any,
    response: Any,
    attempt: Attempt,
    metered_type: type,
) -> Any:
    response.request = request
    if not attempt.needs_response:
        return response
    headers = _headers(response)
    is_read = hasattr(response, "_content")  # For example, from a cache or a mock transport.
    if is_read:
        headers.pop("content-encoding", None)
    attempt.begin_response(response.status_code, headers, httpx.DecodingError)
    if attempt.response_edits:
        edit_headers(response.headers, attempt.response_edits)
    if is_read:
        response._content = attempt.feed(response.content) + attempt.end()
    else:
        response.stream = _stream_type(httpx, metered_type)(client, response, attempt)
    return response
