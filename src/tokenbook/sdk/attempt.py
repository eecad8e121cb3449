"""Admits a program's outgoing HTTP request, and meters its response.

This is the part of tracking that all HTTP libraries share. A failure in metering is logged and
never raised into the program, but a call that a limit may cover is then rejected.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import msgspec

from tokenbook.config.settings import Account
from tokenbook.metering.admission import RejectionResponse, rejection_response
from tokenbook.metering.growth import OWN_READER, PROGRAMS_LOOP, WATCHED_LOOP
from tokenbook.metering.live import LiveCall, StreamStop
from tokenbook.metering.pending import PendingCall
from tokenbook.metering.recorder import CallRequest, inspect_request
from tokenbook.metering.request_info import (
    CALL_ID_HEADER,
    OUTPUT_CAP_HEADER,
    PAGES_HEADER,
)
from tokenbook.metering.tags import UNTAGGED
from tokenbook.model.errors import InputError
from tokenbook.providers.registry import DEFAULT_PROVIDER, provider_named
from tokenbook.sdk import instrument
from tokenbook.sdk.diagnostics import log_error, warn_once
from tokenbook.sdk.failures import failure_rejection, may_be_limited
from tokenbook.sdk.outgoing import Headers, OutgoingRequest, RequestReaders, classify_request
from tokenbook.sdk.process import (
    is_in_event_loop,
    open_calls,
)
from tokenbook.sdk.read_ahead import ReadAhead
from tokenbook.sdk.routing import HeaderEdits
from tokenbook.wire.compression import Undecodable
from tokenbook.wire.request import form_as_json_fields
from tokenbook.wire.routes import endpoint_for

# The attempt that is being sent. Its transport may be another hooked library.
current_attempt: ContextVar["Attempt | None"] = ContextVar("tokenbook_sending", default=None)


class StreamReader(Protocol):
    """What reads a response for a hook."""

    def read_ahead(self) -> bool:
        """Read on without the program if possible. True if that goes on while this thread waits."""


# The calls that have a hold, each with the thread that sent it.
_held: "weakref.WeakKeyDictionary[Attempt, int]" = weakref.WeakKeyDictionary()
# How long a thread waits if it may be waiting for a call that only it can finish.
_OWN_CALL_WAIT_SECONDS = 2


def _read_own_streams() -> bool:
    """Let this thread's unread streams end. False if one cannot while the thread is blocked."""
    own = [ref() for ref in _held.keyrefs()]
    mine = [each for each in own if each and _held.get(each) == threading.get_ident()]
    return all([attempt.read_to_end() for attempt in mine])  # noqa: C419


def _before_blocking(pending: PendingCall) -> None:
    if not _read_own_streams():
        pending.wait_seconds = min(pending.wait_seconds, _OWN_CALL_WAIT_SECONDS)


class Attempt:
    """One HTTP request and its response, from admission to the recorded result."""

    _call: LiveCall | None = None
    # The body to send instead of the program's, if usage was requested or a cap was set.
    body: bytes | None = None
    # The response to return, without sending the request, if a limit rejects it.
    rejection: RejectionResponse | None = None
    # Whether `feed` changes the bytes, and the changes to make to the response's headers.
    rewrites = False
    response_edits: HeaderEdits = {}
    # Whether the response is needed, for its usage or for the call id that a proxy adds.
    needs_response = False
    # How the transport's latest try ended: its status, or its error and whether it was sent.
    last_try: int | tuple[BaseException, bool] | None = None
    # Set if limits cover the call. The hook must then call `admit` or `admit_async`.
    pending: PendingCall | None = None
    # See `LiveCall.awaits_usage`, and the thread that is reading for that usage.
    awaits_usage = False
    read_ahead: ReadAhead | None = None
    # Whether to read the stream without waiting for the program, and whether a limit has ended it.
    is_read_to_end = is_stopped = False
    close_connection: Callable[[], None] | None = None
    _reader: "weakref.ref[StreamReader] | None" = None
    # Set if the hook will call `watch_connection` before the request is sent.
    has_own_socket = False
    _has_been_sent = _asks_for_usage = _is_held = False
    _output_cap: int | None = None

    def __init__(
        self, outgoing: OutgoingRequest, path: str, query: str, body: bytes | None, can_stop: bool
    ) -> None:
        self.header_edits, self.sink = outgoing.header_edits, outgoing.sink
        self._path, self._is_for_own_proxy = path, outgoing.is_for_own_proxy
        self._route, self._router = outgoing.route, outgoing.router
        to, endpoint, headers = outgoing.route.to, outgoing.route.endpoint, outgoing.headers
        if endpoint is None or body is None:
            self.needs_response = outgoing.is_for_own_proxy and bool(self.sink.scope_costs)
            return
        encoding = headers.get("content-encoding")
        try:
            fields, amended = inspect_request(to, endpoint, body, encoding, headers)
        except InputError as error:
            warn_once(f"{PAGES_HEADER}: {error}.")
            del headers[PAGES_HEADER]
            fields, amended = inspect_request(to, endpoint, body, encoding, headers)
        request = self._request = CallRequest(to, endpoint, fields, headers, query, UNTAGGED, body)
        request.may_cap, request.stream_reader = True, OWN_READER if can_stop else None
        if amended and not outgoing.is_signed:
            request.new_body, self._asks_for_usage = amended, True
        self._prepare()
        self.needs_response = True
        if request.streams:
            open_calls.add(self)

    def _prepare(self) -> None:
        call = self.sink.recorder().prepare_call(self._request)
        if isinstance(call, PendingCall):
            self.pending = call
        else:
            self._begin(call)

    def _begin(self, call: LiveCall) -> None:
        self._call, self._output_cap = call, call.output_cap or self._output_cap
        self._is_held = call.has_hold
        if self._is_held:
            _held[self] = threading.get_ident()
        if body := self._request.new_body:
            self.body = body
            self.header_edits = self.header_edits | {
                "content-encoding": None,
                "content-length": str(len(body)),
            }

    @property
    def call_id(self) -> str | None:
        """The id of its record, until the call ends."""
        return self._call.id if self._call else None

    def admit(self) -> None:
        """Wait for the call's hold, or set `rejection`."""
        pending, self.pending = self.pending, None
        assert pending is not None
        try:
            self._begin(pending.wait(_before_blocking))
        except Exception as error:
            self._reject(error)

    async def admit_async(self) -> None:
        assert self.pending is not None
        self.has_own_socket = self.has_own_socket and is_in_event_loop()
        self.pending.read_in_programs_loop(WATCHED_LOOP if self.has_own_socket else PROGRAMS_LOOP)
        if not is_in_event_loop():  # For example, under trio.
            return self.admit()
        pending, self.pending = self.pending, None
        try:
            self._begin(await pending.wait_async(_read_own_streams))
        except Exception as error:
            self._reject(error)

    def _reject(self, error: Exception) -> None:
        shape = self._request.to.provider.error_shape
        self.rejection = rejection_response(failure_rejection(error), shape)

    def watch_connection(self, network_stream: Any) -> None:
        """Let a limit close this async request's connection even while the loop is blocked."""
        if self.has_own_socket and self._call and (hold := self._call.growing_hold):
            from tokenbook.sdk.blocked_loop import watch_loop

            loop = sys.modules["asyncio"].get_running_loop()
            watch_loop(loop, hold, network_stream.get_extra_info("socket"))

    def stop_if_cut(self) -> bytes | None:
        """If that is why the response broke off, end it as a limit ends any stream."""
        if not (call := self._call) or (last := call.stop_if_cut()) is None or not call.stopped:
            return None
        try:
            self._stop(call.stopped)
        except Undecodable as error:
            raise self._decode_error(str(error)) from None
        return last

    def read_by(self, reader: StreamReader) -> None:
        """Note what reads the response. With little budget left, it reads ahead from the start."""
        if self._is_held and (call := self._call) and self._request.streams:
            self._reader = weakref.ref(reader)
            if call.is_tight:
                self.read_to_end()

    def read_to_end(self) -> bool:
        """Returns whether the call will end even if this thread now blocks."""
        if self._call and (reader := self._reader and self._reader()):
            self.is_read_to_end = True
            return reader.read_ahead()
        return self._call is None

    def start_transport_try(self, path: str) -> bool:
        """Return whether a transport is sending this request. Each retry becomes a new call."""
        if path != self._path:
            return False
        if self._has_been_sent and (call := self._call):
            ended, self.last_try = self.last_try, None
            if isinstance(ended, tuple):
                self.interrupted(*ended)
            elif ended:
                call.meter.begin_response(ended, {})
            self.abandon()
            # The transport sends the same bytes again, so they cannot be given another cap.
            request = self._request
            if self.body:
                request.body, request.headers = (
                    self.body,
                    {**request.headers, "content-encoding": ""},
                )
            request.may_cap = False
            self._prepare()
        self._has_been_sent = True
        return True

    def begin_response(self, status: int, headers: Headers, decode_error: type[Exception]) -> None:
        """`headers` must give the encoding of the bytes that will be passed to `feed`."""
        self._decode_error = decode_error
        if self._is_for_own_proxy and CALL_ID_HEADER in headers:
            self.sink.add_proxied_call(headers[CALL_ID_HEADER])
        if call := self._call:
            try:
                if 300 < status < 400 and "location" in headers:
                    self._router.note_redirect(self._route, status, headers["location"])
                call.meter.begin_response(status, headers, self._asks_for_usage)
                self.rewrites = bool(call.meter.reader and call.meter.reader.rewrites)
            except Exception as error:
                log_error(error)
        if self.rewrites:  # These become wrong when the usage chunk is removed.
            self.response_edits = {"content-length": None, "content-encoding": None}
        if self._output_cap:
            self.response_edits = {**self.response_edits, OUTPUT_CAP_HEADER: str(self._output_cap)}

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes to pass on. Raises `decode_error` only where the library would fail."""
        try:
            if call := self._call:
                chunk = call.feed(chunk)
                self.awaits_usage = call.awaits_usage
                if self.is_read_to_end and call.is_answered:
                    # The last bytes return the connection to its pool, so the program reads them.
                    self.is_read_to_end = False
                if call.stopped:
                    self._stop(call.stopped)
            return chunk
        except Undecodable as error:
            self.end("upstream_broke")
            raise self._decode_error(str(error)) from None
        except Exception as error:
            log_error(error)
            return chunk

    def _stop(self, stop: StreamStop) -> None:
        self.is_stopped, close = True, self.close_connection
        self.end()
        if close:
            close()
        if not stop.has_error_event:
            raise Undecodable(f"tokenbook: {stop.error}")

    def end(self, failure: str | None = None, was_sent: bool = True) -> bytes:
        """Record the result, with `failure` if the response was cut. Returns held-back bytes."""
        call, self._call, self.last_try, self.awaits_usage = self._call, None, None, False
        self.is_read_to_end, self.close_connection = False, None
        try:
            return call.finish(failure, was_sent) if call else b""
        except Exception as error:
            log_error(error)
            return b""

    def abandon(self) -> None:
        """End the call because the program stopped reading, as SDKs do at a terminal event."""
        if ahead := self.read_ahead:
            ahead.finish()
        if call := self._call:
            reader = call.meter.reader
            self.end(None if reader and reader.usage_reader.ended else "caller_left")

    def interrupted(self, error: BaseException, was_sent: bool = True) -> None:
        if not was_sent:
            self.end("upstream_unreachable", was_sent)
        elif not isinstance(error, Exception):  # Cancelled, closed or interrupted.
            self.abandon()
        else:
            timed_out = isinstance(error, TimeoutError) or "Timeout" in type(error).__name__
            self.end("timeout" if timed_out else "upstream_broke")

    __del__ = abandon


class RejectedAttempt(Attempt):
    """A call that the tracker failed on before it could be admitted."""

    def __init__(self, error: Exception, error_shape: str) -> None:
        self.header_edits = {}
        self.rejection = rejection_response(failure_rejection(error), error_shape)


def encode_form(form: dict[str, Any]) -> bytes:
    if not form:  # The body is a stream.
        return b""
    fields = {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in form.items()
    }
    return msgspec.json.encode(form_as_json_fields(fields))


def begin_attempt(
    home: Path | None,
    read: RequestReaders,
    request: Any,
    outer: Attempt | None = None,
    account: Account | None = None,
) -> Attempt | None:
    """Admit a request. Returns None for unrelated traffic, or if `outer` already meters it."""
    if home is None and (instrument.tracking or not instrument.forwards_tags):
        return None
    method, path, outgoing = "", "", None
    try:
        method, origin, target = read.line(request)
        path, _, query = target.partition("?")
        if outer and outer.start_transport_try(path):
            if outer.pending:
                outer.admit()
            return outer if outer.rejection else None
        outgoing = classify_request(home, method, origin, path, read, request, account)
        if outgoing is None:
            return None
        body = read.body(request) if outgoing.route.endpoint else None
        body = encode_form(body) if isinstance(body, dict) else body
        return Attempt(outgoing, path, query, body, read.can_stop_streams)
    except Exception as error:
        return _after_failure(error, home, method, path, outgoing)


def _after_failure(
    error: Exception, home: Path | None, method: str, path: str, outgoing: OutgoingRequest | None
) -> Attempt | None:
    """Let the request go on unmetered, unless it is a call that a limit may cover."""
    if outgoing:
        endpoint, provider = outgoing.route.endpoint, outgoing.route.to.provider
    else:  # Only its path can show that it is a call.
        endpoint = endpoint_for(DEFAULT_PROVIDER.name, method, path)
        endpoint = endpoint if endpoint and endpoint.reader else None
        provider = provider_named(endpoint.spec.maker) if endpoint else DEFAULT_PROVIDER
    is_covered = outgoing.may_be_covered if outgoing else None
    if home and endpoint and endpoint.creates and may_be_limited(home, is_covered):
        return RejectedAttempt(error, provider.error_shape)
    log_error(error)
    return None
