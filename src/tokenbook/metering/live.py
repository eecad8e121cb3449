"""Meters a call in flight, and journals its result before the last bytes are passed on."""

import logging
import os
from collections.abc import Callable, Sequence
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.errors import Rejection
from tokenbook.model.holds import Remaining
from tokenbook.pricing.book import PriceBook
from tokenbook.wire.response import ResponseReader
from tokenbook.wire.routes import api_named
from tokenbook.wire.stream_errors import with_error_event
from tokenbook.wire.usage_reader import UsageResult

if TYPE_CHECKING:
    from tokenbook.metering.growth import GrowingHold

log = logging.getLogger(__name__)


class _Serials:
    """A counter that starts at a random number, and restarts in a forked child."""

    def __init__(self) -> None:
        self.restart()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.restart)

    def restart(self) -> None:
        self.take = count(int.from_bytes(os.urandom(7)) >> 5).__next__


_serials = _Serials()


def new_call_id(time_ms: int) -> str:
    # The time comes first, so that ids sort by time and are cheap to index.
    return (time_ms << 52 | _serials.take()).to_bytes(12).hex()


class RecordSink(Protocol):
    """Where live records are written: a journal, or a wrapper around one."""

    @property
    def writer(self) -> str | None: ...

    @property
    def is_behind(self) -> bool: ...

    def append(self, record: Call) -> None: ...

    def append_or_keep(self, record: Call) -> None: ...


class StreamStop(NamedTuple):
    """Why a limit ended a stream, and whether its last bytes tell the caller so."""

    error: Rejection
    has_error_event: bool


class LiveCall:
    """A call whose start record has been written. Feed it the response, then finish it."""

    # Set if a limit would have rejected the call, but it was already under way.
    rejection: Rejection | None = None
    # The answer is over and its usage is about to arrive, so it is worth reading on for a moment.
    awaits_usage = False
    # Set if the call's budget had little room, so that its response should be read without delay.
    is_tight = False
    # What its limits had left when it was admitted, and its latest result.
    remaining: Sequence[Remaining] = ()
    result: Call | None = None
    _last_chunk = b""

    def __init__(
        self,
        journal: RecordSink,
        book: PriceBook,
        start: Call,
        meter: ResponseMeter,
        settle: Callable[[Call], None] | None = None,
    ) -> None:
        """`settle` replaces the call's budget hold with its cost, and is given each result."""
        self.id, self.meter, self.output_cap = start.id, meter, start.output_cap
        self._journal, self._book, self._start, self._settle = journal, book, start, settle
        self.growing_hold: GrowingHold | None = None
        # Set when a limit has ended the stream. Close its connection, and pass on nothing more.
        self.stopped: StreamStop | None = None
        self._revision = FIRST_RESULT
        self._recorded: tuple[UsageResult, str | None] | None = None
        self._events_seen = 0
        self._first_token_ms: int | None = None
        # The time spent reasoning so far, and when the current part of it began, if any.
        self._silent_ms = 0
        self._silent_since_ms: int | None = 0
        self._finished = False
        self._sent_at = perf_counter()

    @property
    def has_hold(self) -> bool:
        return self._settle is not None

    @property
    def is_answered(self) -> bool:
        """Whether the final usage has arrived, so that only a stream's closing bytes remain."""
        return self._recorded is not None and self._recorded[0].usage_status == "final"

    @property
    def awaits_terminal_event(self) -> bool:
        reader = self.meter.reader
        stream = reader.usage_reader if reader and reader.is_stream else None
        return stream is not None and not (stream.ended or stream.complete)

    def feed(self, chunk: bytes) -> bytes:
        """Read the next bytes of the response, and return those that can now be passed on."""
        reader = self.meter.reader
        if reader is None:
            return chunk
        chunk = reader.feed(chunk)
        if reader.events_read != self._events_seen:
            self._events_seen = reader.events_read
            state = reader.usage_reader
            if self._first_token_ms is None and state.has_output:
                self._first_token_ms = self._elapsed_ms()
            self.awaits_usage = state.awaits_usage
            is_silent = not state.has_output if state.is_reasoning is None else state.is_reasoning
            if is_silent != (self._silent_since_ms is not None):
                self._silent_ms = self._silence_ms()
                self._silent_since_ms = self._elapsed_ms() if is_silent else None
            # An SDK stops reading at the terminal event, so do not wait for the stream to close.
            if state.ended or state.complete or state.nested:
                self._record()
        if hold := self.growing_hold:
            self._last_chunk = chunk or self._last_chunk
            if error := hold.check(reader):
                return self._stop(reader, chunk, error)
        return chunk

    def stop_if_cut(self) -> bytes | None:
        """If a limit closed the connection while nothing read it, return the last bytes to pass."""
        hold, reader, passed = self.growing_hold, self.meter.reader, self._last_chunk
        if not (hold and hold.cut_with and reader) or hold.is_closed:
            return None
        if passed.endswith((b"\n\n", b"\n\r\n")):
            return self._stop(reader, passed, hold.cut_with)[len(passed) :]
        self.stopped = StreamStop(hold.cut_with, False)
        self.finish(hold.cut_with.code)
        return b""

    def _stop(self, reader: ResponseReader, chunk: bytes, error: Rejection) -> bytes:
        last = None
        if reader.passes_plain_events:
            last = with_error_event(chunk, api_named(self._start.api), error)
            if last is None:
                return chunk
        self.stopped = StreamStop(error, last is not None)
        self.finish(error.code)
        return last or chunk

    def finish(self, failure: str | None = None, was_sent: bool = True) -> bytes:
        """End the call and return any bytes held back. `failure` names what cut it short."""
        if self._finished:
            return b""
        self._finished, self.awaits_usage = True, False
        if hold := self.growing_hold:
            if hold.cut_with and not hold.is_closed:
                self.meter.assumed_tokens = round(hold.assumed_tokens)
            self.growing_hold = None
            hold.close()
        self.meter.failure, self.meter.was_sent = failure, was_sent
        reader = self.meter.reader
        try:
            return reader.close(cut=failure is not None) if reader else b""
        finally:  # Otherwise an error in a reader would leave the call in flight and its hold open.
            self._record()

    def _elapsed_ms(self) -> int:
        return round((perf_counter() - self._sent_at) * 1000)

    def _silence_ms(self) -> int:
        since_ms = self._silent_since_ms
        return self._silent_ms + (0 if since_ms is None else self._elapsed_ms() - since_ms)

    def _result_record(self, usage: UsageResult) -> Call | None:
        self.meter.silent_ms = self._silence_ms()
        return self.meter.result_record(
            self._book, self._start, usage, self._revision, self._elapsed_ms(), self._first_token_ms
        )

    def _record(self) -> None:
        try:
            for nested in self.meter.take_nested_records(self._book, self._start):
                self._journal.append_or_keep(nested)
            self._write(self.meter.usage_result())
        except Exception:
            # A bug in metering must not cost the caller a response that has been paid for.
            log.exception("A call could not be metered; its usage is recorded as missing.")
            self._write(UsageResult("missing", "tokenbook failed to meter the response"))

    def _write(self, usage: UsageResult) -> None:
        failure = None if usage.usage_status == "final" else self.meter.failure
        if (usage, failure) == self._recorded:
            return
        record = self.result = self._result_record(usage)
        self._recorded = usage, failure
        self._revision += 1
        if record:
            # Settle first: once the ledger has the result, the hold may already be gone.
            if self._settle:
                self._settle(record)
            self._journal.append_or_keep(record)
