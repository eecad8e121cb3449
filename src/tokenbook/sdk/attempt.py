"""One HTTP request of the program and its reply. Nothing here raises on account of the book."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenbook.config.settings import Account
from tokenbook.metering.limits import RejectionResponse, rejection_response
from tokenbook.metering.live import LiveCall
from tokenbook.metering.recorder import inspect_request
from tokenbook.metering.request_info import CALL_ID_HEADER, PAGES_HEADER
from tokenbook.model.errors import InputError, Rejection
from tokenbook.sdk.diagnostics import log_error, warn_once
from tokenbook.sdk.outgoing import Headers, Outgoing, recognise
from tokenbook.sdk.process import unfinished
from tokenbook.sdk.routing import Origin
from tokenbook.wire.compression import Undecodable
from tokenbook.wire.request import form_as_json_fields

# The attempt whose transport is running. Another library may be that transport.
sending: ContextVar["Attempt | None"] = ContextVar("tokenbook_sending", default=None)


class RequestReaders(NamedTuple):
    """How to read one library's request. The last two are used only if it may be a call."""

    # Its method, its origin, and its path with the query.
    line: Callable[[Any], tuple[str, Origin, str]]
    headers: Callable[[Any], Headers]
    # Its bytes, or the text fields of a form whose parts have not been joined yet.
    body: Callable[[Any], bytes | dict[str, Any]]
    # Whether its hook sees to an attempt that `must_begin`.
    may_defer: bool = False


class Attempt:
    # The headers that stop being true of a reply when a chunk is withheld from it.
    REWRITTEN_HEADERS = ("content-length", "content-encoding")

    _call: LiveCall | None = None
    # To be sent in place of the request's own, if usage had to be asked for.
    body: bytes | None = None
    # Set when a limit turns the request down. It is then answered with this, and not sent.
    denial: RejectionResponse | None = None
    # Whether `feed` returns other bytes than it is given.
    rewrites = False
    # Whether its reply is wanted: for its usage, or for the id that the proxy gives it.
    is_metered = False
    # How the transport's latest try ended: its status, or its error and whether it was sent.
    latest_try: int | tuple[BaseException, bool] | None = None
    # Set where its hold may take a round trip, which must not stop an event loop.
    must_begin = False
    _has_tried = _is_cancelled = False

    def __init__(
        self, outgoing: Outgoing, path: str, query: str, body: bytes | None, may_defer: bool
    ) -> None:
        self.header_edits, self._keeper = outgoing.header_edits, outgoing.keeper
        self._path = path
        self._is_for_own_proxy = outgoing.is_for_own_proxy
        to, endpoint, headers = outgoing.route.to, outgoing.route.endpoint, outgoing.headers
        if endpoint is None or body is None:
            self.is_metered = outgoing.is_for_own_proxy and bool(self._keeper.listeners)
            return
        encoding = headers.get("content-encoding")
        try:
            asked, amended = inspect_request(to, endpoint, body, encoding, headers)
        except InputError as error:
            warn_once(f"{PAGES_HEADER}: {error}.")
            del headers[PAGES_HEADER]
            asked, amended = inspect_request(to, endpoint, body, encoding, headers)
        if amended and not outgoing.is_signed:
            self.body = amended
            self.header_edits |= {"content-encoding": None, "content-length": str(len(amended))}
        self._asked = to, endpoint, asked, headers, query, outgoing.tags, body
        self.must_begin = may_defer and self._keeper.may_wait_for_hold()
        if not self.must_begin:
            self._begin()
        self.is_metered = True
        if asked.stream or endpoint.streams:
            unfinished.add(self)

    def _begin(self) -> None:
        try:
            self._call = self._keeper.door().begin_call(*self._asked)
        except Rejection as denied:
            self.denial = rejection_response(denied, self._asked[0].provider.error_shape)

    def begin(self) -> None:
        self.must_begin = False
        try:
            self._begin()
        except Exception as error:
            log_error(error)
        if self._is_cancelled:
            self.end("caller_left", was_sent=False)

    async def begin_in_thread(self) -> None:
        asyncio = sys.modules.get("asyncio")
        if not (asyncio and asyncio._get_running_loop()):  # Under trio.
            return self.begin()
        try:
            await asyncio.to_thread(self.begin)
        except RuntimeError:  # The loop's threads have been shut down.
            self.begin()
        except BaseException:
            self._is_cancelled = True  # Whichever of the two comes last frees the hold.
            self.end("caller_left", was_sent=False)
            raise

    def begins_try(self, path: str) -> bool:
        """Whether a transport is sending this request. If it has before, that try is a row."""
        if path != self._path:
            return False
        if self._has_tried and (call := self._call):
            ended, self.latest_try = self.latest_try, None
            if isinstance(ended, tuple):
                self.interrupted(*ended)
            elif ended:
                call.capture.begin_reply(ended, {})
            self.abandon()
            self._begin()
        self._has_tried = True
        return True

    def answered(self, status: int, headers: Headers, damaged: type[Exception]) -> None:
        """`headers` must name the encoding of the bytes that will be fed."""
        self._damaged = damaged
        if self._is_for_own_proxy and CALL_ID_HEADER in headers:
            self._keeper.follow(headers[CALL_ID_HEADER])
        if call := self._call:
            try:
                call.capture.begin_reply(status, headers, self.body is not None)
                self.rewrites = bool(call.capture.reader and call.capture.reader.rewrites)
            except Exception as error:
                log_error(error)

    def feed(self, chunk: bytes) -> bytes:
        """The bytes to pass on. Raises `damaged` only where the library itself would fail."""
        try:
            return self._call.feed(chunk) if self._call else chunk
        except Undecodable as error:
            self.end("upstream_broke")
            raise self._damaged(str(error)) from None
        except Exception as error:
            log_error(error)
            return chunk

    def end(self, failure: str | None = None, was_sent: bool = True) -> bytes:
        """With no `failure`, the reply has come whole. Returns any bytes that were held back."""
        call, self._call, self.latest_try = self._call, None, None
        try:
            return call.finish(failure, was_sent) if call else b""
        except Exception as error:
            log_error(error)
            return b""

    def abandon(self) -> None:
        """The program will read no more. An SDK stops so at a stream's terminal event."""
        if call := self._call:
            reader = call.capture.reader
            self.end(None if reader and reader.format.ended else "caller_left")

    def interrupted(self, error: BaseException, was_sent: bool = True) -> None:
        if not was_sent:
            self.end("upstream_unreachable", was_sent)
        elif not isinstance(error, Exception):  # Cancelled, closed or interrupted.
            self.abandon()
        else:
            timed_out = isinstance(error, TimeoutError) or "Timeout" in type(error).__name__
            self.end("timeout" if timed_out else "upstream_broke")

    __del__ = abandon


def _as_json(form: dict[str, Any]) -> bytes:
    fields = {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in form.items()
    }
    return msgspec.json.encode(form_as_json_fields(fields))


def attempt_for(
    home: Path | None,
    read: RequestReaders,
    request: Any,
    outer: Attempt | None = None,
    account: Account | None = None,
) -> Attempt | None:
    """Books a call's start. None for other traffic, and for what `outer` is metering already."""
    if home is None:
        return None
    try:
        method, origin, target = read.line(request)
        path, _, query = target.partition("?")
        if outer and outer.begins_try(path):
            return outer if outer.denial else None
        outgoing = recognise(home, method, origin, path, read.headers, request, account)
        if outgoing is None:
            return None
        body = read.body(request) if outgoing.route.endpoint else None
        body = _as_json(body) if isinstance(body, dict) else body
        return Attempt(outgoing, path, query, body, read.may_defer)
    except Exception as error:
        log_error(error)
        return None
