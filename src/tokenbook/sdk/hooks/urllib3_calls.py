"""Hooks urllib3, and with it requests and boto3. Each of urllib3's retries is a separate call."""

import io
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from http import HTTPStatus
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from tokenbook.metering.admission import RejectionResponse
from tokenbook.sdk.attempt import Attempt, begin_attempt, current_attempt
from tokenbook.sdk.instrument import Method, Patches
from tokenbook.sdk.outgoing import RequestReaders
from tokenbook.sdk.read_ahead import MeteredChunks, ReadAhead
from tokenbook.sdk.routing import Origin, edit_headers, edited_pairs, header_text

# The pool, the method, the URL and the other arguments.
_Request = tuple[Any, str, str, dict[str, Any]]
_HEADER_FIELDS = {"CaseInsensitiveDict": "_store", "HTTPHeaderDict": "_container"}


class _MeteredBody:
    """Meters one response body, which the program may read either decoded or raw."""

    def __init__(self, attempt: Attempt, response: Any, decode_error: type[Exception]) -> None:
        self.attempt, self._decode_error = attempt, decode_error
        self._head: tuple[int, dict[str, str]] | None = response.status, _headers(response.headers)
        # Bytes that a rewritten read produced beyond the requested amount.
        self.surplus = b""
        self._reading_thread: int | None = None
        if attempt.body is not None:
            self.begin(is_decoded=False)
            # Without its content-encoding, urllib3 leaves the body encoded.
            edit_headers(response.headers, attempt.response_edits)

    def begin(self, is_decoded: bool) -> None:
        if self._head:
            (status, headers), self._head = self._head, None
            self._is_decoded = is_decoded
            if is_decoded:
                headers.pop("content-encoding", None)
            self.attempt.begin_response(status, headers, self._decode_error)

    def read_plain(self, read: Callable[[], bytes]) -> bytes:
        self._reading_thread = threading.get_ident()
        try:
            return read()
        finally:
            self._reading_thread = None

    def read_next(self, read: Callable[[], bytes]) -> bytes | None:
        """Return the next bytes for the program, possibly empty, or None at the end."""
        try:
            chunk = self.read_plain(read)
        except BaseException as error:
            self.attempt.interrupted(error)
            raise
        return self.attempt.feed(chunk) if chunk else None

    def abandon(self, response: Any, plain: Any) -> None:
        # urllib3 closes a broken response before it raises.
        if self._reading_thread == threading.get_ident():
            return
        self.begin(is_decoded=False)
        attempt = self.attempt
        if attempt.awaits_usage and not (attempt.read_ahead or self._reading_thread):
            # `read` does not read ahead by itself, because it decides by what is left to read.
            read = partial(plain.read1, response, 2**16, self._is_decoded)
            ReadAhead(
                attempt, iter(partial(self.read_plain, read), b""), partial(_socket, response)
            )
        attempt.abandon()


def _socket(response: Any) -> Any:
    return response._fp.fp.raw._sock


@cache
def _metered_response_type(plain: Any) -> type:
    def metered_body(response: Any, decode_content: bool | None) -> _MeteredBody:
        body: _MeteredBody = response._tokenbook_body
        body.begin(response.decode_content if decode_content is None else decode_content)
        return body

    def pull(response: Any, read: Method, amount: int | None, decode_content: bool | None) -> bytes:
        body = metered_body(response, decode_content)
        data, reads_all = body.surplus, amount is None
        while amount != 0 and (reads_all or not data):
            chunk = body.read_next(read)
            data += chunk or b""
            is_plain = "content-encoding" not in response.headers
            if chunk is None or reads_all or (response.length_remaining == 0 and is_plain):
                data += body.attempt.end()
                break
        size = len(data) if amount is None else amount
        body.surplus = data[size:]
        return data[:size]

    def read(
        response: Any,
        amt: int | None = None,
        decode_content: bool | None = None,
        cache_content: bool = False,
    ) -> bytes:
        amt = None if amt and amt < 0 else amt
        plain_read = partial(plain.read, response, amt, decode_content)
        data = pull(response, plain_read, amt, decode_content)
        if cache_content and amt is None:
            response._body = data
        return data

    def read1(response: Any, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        plain_read = partial(plain.read1, response, amt, decode_content)
        return pull(response, plain_read, 2**62 if amt is None or amt < 0 else amt, decode_content)

    def read_chunked(
        response: Any, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        body = metered_body(response, bool(decode_content))
        chunks = filter(None, plain.read_chunked(response, amt, decode_content))
        read = partial(body.read_plain, partial(next, chunks, b""))
        metered = MeteredChunks(body.attempt, iter(read, b""), partial(_socket, response))
        body.attempt.read_by(metered)
        return iter(metered)

    def stream(response: Any, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        yield from plain.stream(response, amt, decode_content)
        if amt != 0:  # urllib3 stops at a closed connection without a final empty read.
            body = metered_body(response, decode_content)
            rest, body.surplus = body.surplus + body.attempt.end(), b""
            if rest:
                yield rest

    def drain_conn(response: Any) -> None:
        plain.drain_conn(response)
        response._tokenbook_body.abandon(response, plain)

    def close(response: Any) -> None:
        response._tokenbook_body.abandon(response, plain)
        plain.close(response)

    methods = (read, read1, read_chunked, stream, drain_conn, close)
    return type(plain.__name__, (plain,), {method.__name__: method for method in methods})


def hook(urllib3: ModuleType, patches: Patches) -> None:
    if urllib3.__version__.startswith("1."):
        raise ImportError("2.0 or later is needed")
    errors = urllib3.exceptions

    def was_sent(error: BaseException) -> bool:
        # Only a certificate verification error is both.
        failed_handshake = isinstance(error, ValueError) and isinstance(error, OSError)
        return not (failed_handshake or isinstance(error, errors.ConnectTimeoutError))

    def around_request(send: Method) -> Method:
        def make_request(pool: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
            if "real_connection" in vars(conn):  # This is vcrpy's stand-in for a connection.
                _meter_beneath_recorder(around_request, pool, conn.real_connection)
                return send(pool, conn, method, url, **options)
            request = pool, method, url, options
            attempt = begin_attempt(patches.home, READERS, request, current_attempt.get())
            if attempt is None:
                return send(pool, conn, method, url, **options)
            if attempt.pending:
                attempt.admit()
            if attempt.rejection:
                return _rejection_response(urllib3, attempt.rejection, request)
            preloads = options.get("preload_content", True)
            options = amended_options(options, attempt) | {"preload_content": False}
            try:
                response = send(pool, conn, method, url, **options)
            except BaseException as error:
                attempt.interrupted(error, was_sent(error))
                raise
            if not isinstance(response, urllib3.HTTPResponse):  # A stub.
                attempt.end("unreadable_reply")
                return response
            if attempt.needs_response:
                plain_type: Any = type(response)
                response._tokenbook_body = _MeteredBody(attempt, response, errors.DecodeError)
                response.__class__ = _metered_response_type(plain_type)
            if preloads:
                response.read(cache_content=True)
            return response

        return make_request

    # Not with wrapt, whose import would load asyncio into programs that use requests or boto3.
    patches.decorate(urllib3.HTTPConnectionPool, "_make_request", around_request)


def _meter_beneath_recorder(
    around_request: Callable[[Method], Method], pool: Any, real: Any
) -> None:
    """Meter only what vcrpy sends, so that it records what the program sent and received."""
    kind = type(real)

    def exchange(pool: Any, real: Any, method: str, url: str, **options: Any) -> Any:
        kind.request(real, method, url, **options)
        return kind.getresponse(real)

    def request(method: str, url: str, body: Any = None, headers: Any = None, **more: Any) -> None:
        response = around_request(exchange)(
            pool, real, method, url, body=body, headers=headers, **more
        )
        real.getresponse = lambda: response

    real.request = request


def _rejection_response(
    urllib3: ModuleType, rejection: RejectionResponse, request: _Request
) -> Any:
    pool, method, url, options = request
    response = urllib3.HTTPResponse(
        io.BytesIO(rejection.body),
        rejection.headers | {"content-length": str(len(rejection.body))},
        rejection.status,
        reason=HTTPStatus(rejection.status).phrase,
        preload_content=options.get("preload_content", True),
        retries=options.get("retries"),
        request_method=method,
        request_url=url,
    )
    # A real response would return its connection to the pool once it had been read.
    if connection := options.get("response_conn"):
        pool._put_conn(connection)
    return response


def _request_line(request: _Request) -> tuple[str, Origin, str]:
    pool, method, url, _ = request
    if url.startswith("/"):
        return method.upper(), (pool.scheme, pool.host, pool.port), url
    parts = urlsplit(url)  # The pool is an outbound proxy's.
    origin = parts.scheme, parts.hostname or "", parts.port
    return method.upper(), origin, f"{parts.path}?{parts.query}"


def _headers(headers: Any) -> dict[str, str]:
    # Reading what requests and urllib3 store, a name and its values, saves a call for each header.
    field = _HEADER_FIELDS.get(type(headers).__name__)
    stored = getattr(headers, field, None) if field else None
    found = {}
    for entry in stored.values() if isinstance(stored, dict) else (headers or {}).items():
        name, value = entry[0], entry[-1]
        if type(name) is not str or type(value) is not str:
            name, value = header_text(name), header_text(value)
        found[name.lower()] = value
    return found


def _body(request: _Request) -> bytes:
    body = request[3].get("body")
    if isinstance(body, io.BytesIO):  # boto3 passes InvokeModel's body like this.
        return body.getvalue()
    if isinstance(body, str):
        return body.encode(errors="replace")
    return bytes(body) if isinstance(body, (bytes, bytearray)) else b""


READERS = RequestReaders(_request_line, lambda request: _headers(request[3].get("headers")), _body)


def amended_options(options: dict[str, Any], attempt: Attempt) -> dict[str, Any]:
    edits = attempt.header_edits
    if not edits:
        return options
    headers = dict(edited_pairs((options.get("headers") or {}).items(), edits))
    body = options.get("body") if attempt.body is None else attempt.body
    return options | {"headers": headers, "body": body}
