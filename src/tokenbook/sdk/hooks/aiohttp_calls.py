"""Hooks aiohttp's client, which google-genai uses for async calls wherever it is installed."""

import inspect
import sys
from collections import deque
from functools import partial
from http import HTTPStatus
from types import ModuleType
from typing import Any

from tokenbook.metering.limits import RejectionResponse
from tokenbook.sdk.attempt import Attempt, RequestReaders, attempt_for, sending
from tokenbook.sdk.patches import Method, Patches
from tokenbook.sdk.routing import Origin

_REDIRECTS_WITH_BODY = (307, 308)


def was_sent(error: BaseException) -> bool:
    aiohttp = sys.modules["aiohttp"]
    unsent = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL
    return not isinstance(error, (*unsent, aiohttp.ClientHttpProxyError))


class _Holder:
    """A reader has no room for attributes, so its attempt rides first among its callbacks."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def __call__(self) -> None:
        """The reader calls this at its end, by when the attempt has ended."""


def _tapped_reader_type(aiohttp: ModuleType) -> type:
    plain: Any = aiohttp.StreamReader

    def attempt_of(reader: Any, is_last_use: bool = False) -> Attempt:
        if is_last_use:
            reader.__class__ = plain
        holder: _Holder = reader._eof_callbacks[0]
        return holder.attempt

    def feed_data(reader: Any, data: bytes, *more: Any) -> Any:
        try:
            data = attempt_of(reader).feed(bytes(data))
        except aiohttp.ClientPayloadError as error:
            return reader.set_exception(error)
        return plain.feed_data(reader, data, *more)

    def feed_eof(reader: Any) -> None:
        reader_attempt = attempt_of(reader, is_last_use=True)
        reader.feed_data(reader_attempt.end())
        reader.feed_eof()

    def set_exception(reader: Any, error: BaseException, *more: Any) -> None:
        attempt = attempt_of(reader, is_last_use=True)
        if type(error) is aiohttp.ClientConnectionError:  # The program let the reply go.
            attempt.abandon()
        else:
            attempt.interrupted(error)
        reader.set_exception(error, *more)

    methods = {"feed_data": feed_data, "feed_eof": feed_eof, "set_exception": set_exception}
    return type("StreamReader", (plain,), {"__slots__": (), **methods})


def hook(aiohttp: ModuleType, patches: Patches) -> None:
    if not hasattr(aiohttp, "ClientMiddlewareType"):
        raise ImportError("3.12 or later is needed")
    tapped_type = _tapped_reader_type(aiohttp)

    async def meter(is_decoded: bool, request: Any, send: Method) -> Any:
        attempt = attempt_for(patches.home, _READERS, request, sending.get())
        if attempt is None:
            return await send(request)
        if attempt.must_begin:
            await attempt.begin_in_thread()
        if attempt.denial:
            return _denied(aiohttp, request, attempt.denial)
        own_body = request.body
        try:
            await _amend(request, attempt)
            response = await send(request)
        except BaseException as error:
            attempt.interrupted(error, was_sent(error))
            raise
        if attempt.body is not None and response.status in _REDIRECTS_WITH_BODY:
            await request.update_body(own_body)
        if attempt.is_metered:
            _tap(response, attempt, is_decoded, tapped_type)
        return response

    def around(request: Method) -> Method:
        async def tracked(session: Any, *arguments: Any, **options: Any) -> Any:
            theirs, decodes = options.get("middlewares"), options.get("auto_decompress")
            ours = partial(meter, session.auto_decompress if decodes is None else decodes)
            # The last is the innermost, and sees each redirect and each retry.
            options["middlewares"] = (*(session._middlewares if theirs is None else theirs), ours)
            return await request(session, *arguments, **options)

        return tracked

    patches.wrap(aiohttp.ClientSession, "_request", around)


def _denied(aiohttp: ModuleType, request: Any, denial: RejectionResponse) -> Any:
    from multidict import CIMultiDict, CIMultiDictProxy

    loop, protocol = request.loop, aiohttp.base_protocol.BaseProtocol(request.loop)
    known = {
        "timer": aiohttp.helpers.TimerNoop(),
        "request_info": request.request_info,
        "traces": [],
        "loop": loop,
        "stream_writer": aiohttp.http.StreamWriter(protocol, loop),
    }
    # What it asks for differs between releases, and the rest may be None.
    names = list(inspect.signature(aiohttp.ClientResponse).parameters)[2:]
    response = request.response_class(
        request.method, request.original_url, **{name: known.get(name) for name in names}
    )
    response.version, response.status = request.version, denial.status
    response.reason = HTTPStatus(denial.status).phrase
    response._headers = CIMultiDictProxy(CIMultiDict(denial.headers))
    response._raw_headers = tuple((k.encode(), v.encode()) for k, v in denial.headers.items())
    response.content = aiohttp.StreamReader(protocol, 2**16, loop=loop)
    response.content.feed_data(denial.body)
    response.content._eof = True  # `feed_eof` would wake a connection, and there is none.
    return response


def _line(request: Any) -> tuple[str, Origin, str]:
    url = request.url
    return request.method, (url.scheme, url.host, url.port), url.raw_path_qs


def _headers(message: Any) -> dict[str, str]:
    return {name.lower(): value for name, value in message.headers.items()}


def _bytes_in(payload: Any) -> bytes:
    value = getattr(payload, "_value", None)
    return bytes(value) if isinstance(value, (bytes, bytearray, memoryview)) else b""


def _body(request: Any) -> bytes | dict[str, Any]:
    from aiohttp.multipart import MultipartWriter, parse_content_disposition

    if not isinstance(request.body, MultipartWriter):
        return _bytes_in(request.body)
    fields = {}
    for part, *_ in request.body:
        named = parse_content_disposition(part.headers.get("content-disposition"))[1]
        if "name" in named and "filename" not in named:
            fields[named["name"]] = _bytes_in(part)
    return fields


_READERS = RequestReaders(_line, _headers, _body, may_defer=True)


async def _amend(request: Any, attempt: Attempt) -> None:
    if attempt.body is not None:
        await request.update_body(attempt.body)
    for name, value in attempt.header_edits.items():
        if name != "content-length":  # aiohttp has set that, unless it sends in chunks.
            request.headers.popall(name, None)
            if value is not None:
                request.headers[name] = value


def _tap(response: Any, attempt: Attempt, is_decoded: bool, tapped_type: type) -> None:
    """Bytes are metered as they arrive, so a reply that is never read is booked too."""
    headers, reader = _headers(response), response.content
    if is_decoded:
        headers.pop("content-encoding", None)
    attempt.answered(response.status, headers, sys.modules["aiohttp"].ClientPayloadError)
    arrived = attempt.feed(b"".join(getattr(reader, "_buffer", ())))
    if error := reader.exception():
        attempt.interrupted(error)
    elif reader.is_eof():
        arrived += attempt.end()
    else:
        reader._eof_callbacks.insert(0, _Holder(attempt))
        reader.__class__ = tapped_type
    if attempt.rewrites:
        kept = response.headers.copy()
        for name in attempt.REWRITTEN_HEADERS:
            kept.popall(name, None)
        response._headers = response._cache["headers"] = type(response.headers)(kept)
        if reader.total_bytes:
            _replace_buffer(reader, arrived)


def _replace_buffer(reader: Any, data: bytes) -> None:
    reader._buffer = deque([data] if data else ())
    reader._size = reader.total_bytes = len(data)
    if reader._http_chunk_splits:
        reader._http_chunk_splits = deque([len(data)] if data else ())
