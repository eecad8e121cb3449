"""Hooks urllib3, and so requests and boto3. Each of its own retries is a request here."""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from http import HTTPStatus
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from tokenbook.metering.limits import RejectionResponse
from tokenbook.sdk.attempt import Attempt, RequestReaders, attempt_for, sending
from tokenbook.sdk.patches import Method, Patches
from tokenbook.sdk.routing import Origin

# The pool, the method, the URL and the other arguments.
_Request = tuple[Any, str, str, dict[str, Any]]


class _Tap:
    """The meter of one response, which the program may read decoded or as it came."""

    def __init__(self, attempt: Attempt, response: Any, damaged: type[Exception]) -> None:
        self.attempt, self._damaged = attempt, damaged
        self._head: tuple[int, dict[str, str]] | None = response.status, _headers(response.headers)
        # What a rewritten read gave beyond the amount that was asked for.
        self.spare = b""
        self._is_reading = False
        if attempt.body is not None:
            self.begin(is_decoded=False)
            for name in attempt.REWRITTEN_HEADERS if attempt.rewrites else ():
                response.headers.pop(name, None)  # urllib3 then leaves the decoding to us.

    def begin(self, is_decoded: bool) -> None:
        if self._head:
            (status, headers), self._head = self._head, None
            if is_decoded:
                headers.pop("content-encoding", None)
            self.attempt.answered(status, headers, self._damaged)

    def passed(self, read: Callable[[], bytes]) -> bytes | None:
        """The next bytes for the program, which may be none; None at the reply's end."""
        self._is_reading = True
        try:
            chunk = read()
        except BaseException as error:
            self.attempt.interrupted(error)
            raise
        finally:
            self._is_reading = False
        return self.attempt.feed(chunk) if chunk else None

    def abandon(self) -> None:
        if not self._is_reading:  # urllib3 closes a reply that breaks before it raises.
            self.begin(is_decoded=False)
            self.attempt.abandon()


@cache
def _tapped_response_type(plain: Any) -> type:
    def tap_of(response: Any, decode_content: bool | None) -> _Tap:
        tap: _Tap = response._tokenbook_tap
        tap.begin(response.decode_content if decode_content is None else decode_content)
        return tap

    def pull(response: Any, tap: _Tap, read: Callable[[], bytes], amount: int | None) -> bytes:
        data, is_whole = tap.spare, amount is None
        while amount != 0 and (is_whole or not data):
            chunk = tap.passed(read)
            data += chunk or b""
            is_plain = "content-encoding" not in response.headers
            if chunk is None or is_whole or (response.length_remaining == 0 and is_plain):
                data += tap.attempt.end()
                break
        size = len(data) if amount is None else amount
        tap.spare = data[size:]
        return data[:size]

    def read(
        response: Any,
        amt: int | None = None,
        decode_content: bool | None = None,
        cache_content: bool = False,
    ) -> bytes:
        amt = None if amt and amt < 0 else amt
        own_read = partial(plain.read, response, amt, decode_content)
        data = pull(response, tap_of(response, decode_content), own_read, amt)
        if cache_content and amt is None:
            response._body = data
        return data

    def read1(response: Any, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        own_read = partial(plain.read1, response, amt, decode_content)
        most = 2**62 if amt is None or amt < 0 else amt
        return pull(response, tap_of(response, decode_content), own_read, most)

    def read_chunked(
        response: Any, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        tap = tap_of(response, bool(decode_content))
        chunks = filter(None, plain.read_chunked(response, amt, decode_content))
        try:
            while (chunk := tap.passed(partial(next, chunks, b""))) is not None:
                if chunk:
                    yield chunk
        except GeneratorExit:
            tap.abandon()  # urllib3 drops the connection when its own generator is closed.
            raise
        if rest := tap.attempt.end():
            yield rest

    def stream(response: Any, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        yield from plain.stream(response, amt, decode_content)
        if amt != 0:  # urllib3 stops at a closed connection, without the read that shows the end.
            tap = tap_of(response, decode_content)
            rest, tap.spare = tap.spare + tap.attempt.end(), b""
            if rest:
                yield rest

    def drain_conn(response: Any) -> None:
        plain.drain_conn(response)
        response._tokenbook_tap.abandon()

    def close(response: Any) -> None:
        response._tokenbook_tap.abandon()
        plain.close(response)

    methods = (read, read1, read_chunked, stream, drain_conn, close)
    return type(plain.__name__, (plain,), {method.__name__: method for method in methods})


def hook(urllib3: ModuleType, patches: Patches) -> None:
    if urllib3.__version__.startswith("1."):
        raise ImportError("2.0 or later is needed")
    errors = urllib3.exceptions

    def was_sent(error: BaseException) -> bool:
        # Only a certificate that is not trusted is both.
        failed_handshake = isinstance(error, ValueError) and isinstance(error, OSError)
        return not (failed_handshake or isinstance(error, errors.ConnectTimeoutError))

    def around(send: Method) -> Method:
        def tracked(pool: Any, connection: Any, method: str, url: str, **options: Any) -> Any:
            attempt = attempt_for(
                patches.home, _READERS, (pool, method, url, options), sending.get()
            )
            if attempt is None:
                return send(pool, connection, method, url, **options)
            if attempt.denial:
                return _denied(urllib3, attempt.denial, (pool, method, url, options))
            preloads = options.get("preload_content", True)
            options = _amended(options, attempt) | {"preload_content": False}
            try:
                response = send(pool, connection, method, url, **options)
            except BaseException as error:
                attempt.interrupted(error, was_sent(error))
                raise
            if not isinstance(response, urllib3.HTTPResponse):  # A recording's stand-in.
                attempt.end("unreadable_reply")
                return response
            if attempt.is_metered:
                own_type: Any = type(response)
                response._tokenbook_tap = _Tap(attempt, response, errors.DecodeError)
                response.__class__ = _tapped_response_type(own_type)
            if preloads:
                response.read(cache_content=True)
            return response

        return tracked

    patches.wrap(urllib3.HTTPConnectionPool, "_make_request", around)


def _denied(urllib3: ModuleType, denial: RejectionResponse, request: _Request) -> Any:
    pool, method, url, options = request
    response = urllib3.HTTPResponse(
        io.BytesIO(denial.body),
        denial.headers | {"content-length": str(len(denial.body))},
        denial.status,
        reason=HTTPStatus(denial.status).phrase,
        preload_content=options.get("preload_content", True),
        retries=options.get("retries"),
        request_method=method,
        request_url=url,
    )
    # Where the reply would have given the connection back once it was read.
    if connection := options.get("response_conn"):
        pool._put_conn(connection)
    return response


def _line(request: _Request) -> tuple[str, Origin, str]:
    pool, method, url, _ = request
    if url.startswith("/"):
        return method.upper(), (pool.scheme, pool.host, pool.port), url
    whole = urlsplit(url)  # The pool is an outbound proxy's.
    origin = whole.scheme, whole.hostname or "", whole.port
    return method.upper(), origin, f"{whole.path}?{whole.query}"


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _headers(headers: Any) -> dict[str, str]:
    return {_text(name).lower(): _text(value) for name, value in (headers or {}).items()}


def _body(request: _Request) -> bytes:
    body = request[3].get("body")
    if isinstance(body, io.BytesIO):  # As boto3 gives InvokeModel's.
        return body.getvalue()
    if isinstance(body, str):
        return body.encode(errors="replace")
    return bytes(body) if isinstance(body, (bytes, bytearray)) else b""


_READERS = RequestReaders(_line, lambda request: _headers(request[3].get("headers")), _body)


def _amended(options: dict[str, Any], attempt: Attempt) -> dict[str, Any]:
    edits = attempt.header_edits
    if not edits:
        return options
    given = (options.get("headers") or {}).items()
    headers = {name: value for name, value in given if _text(name).lower() not in edits}
    headers |= {name: value for name, value in edits.items() if value is not None}
    body = options.get("body") if attempt.body is None else attempt.body
    return options | {"headers": headers, "body": body}
