"""A call in flight: journalled before it is sent, and again before its end is passed on."""

import logging
import os
from collections.abc import Callable
from itertools import count
from time import perf_counter
from typing import Protocol

from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.errors import Rejection
from tokenbook.wire.usage_reader import UsageResult

log = logging.getLogger(__name__)


class _Serials:
    """Counts on from a random start, which a forked child draws again."""

    def __init__(self) -> None:
        self.draw()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.draw)

    def draw(self) -> None:
        self.take = count(int.from_bytes(os.urandom(7)) >> 5).__next__


_serials = _Serials()


def new_call_id(time_ms: int) -> str:
    # The time comes first so that ids sort by it, which keeps their index cheap to add to.
    return (time_ms << 52 | _serials.take()).to_bytes(12).hex()


class RecordSink(Protocol):
    """A journal, or something in front of one."""

    @property
    def writer(self) -> str | None: ...

    @property
    def is_behind(self) -> bool: ...

    def append(self, record: Call) -> None: ...

    def append_or_keep(self, record: Call) -> None: ...


class LiveCall:
    # For a call that was under way already: why a limit would have turned it down.
    rejection: Rejection | None = None

    def __init__(
        self,
        journal: RecordSink,
        start: Call,
        capture: ResponseMeter,
        settle: Callable[[Call], None] | None = None,
    ) -> None:
        """The start record has been written. `settle` is told of each result."""
        self.id = start.id
        self.capture = capture
        self._journal = journal
        self._start = start
        self._revision = FIRST_RESULT
        self._recorded: tuple[UsageResult, str | None] | None = None
        self._events_seen = 0
        self._first_token_ms: int | None = None
        self._finished = False
        self._settle = settle
        self._sent_at = perf_counter()

    @property
    def has_hold(self) -> bool:
        return self._settle is not None

    @property
    def is_answered(self) -> bool:
        """Whether a stream's last word has come, so that the rest is only its closing bytes."""
        return self._recorded is not None and self._recorded[0].usage_status == "final"

    @property
    def awaits_terminal_event(self) -> bool:
        reader = self.capture.reader
        return bool(
            reader
            and reader.is_stream
            and not (reader.usage_reader.ended or reader.usage_reader.complete)
        )

    def feed(self, chunk: bytes) -> bytes:
        """Read the next bytes of the reply, and return the ones that may now be passed on."""
        reader = self.capture.reader
        if reader is None:
            return chunk
        chunk = reader.feed(chunk)
        if reader.events_read != self._events_seen:
            self._events_seen = reader.events_read
            if self._first_token_ms is None and reader.usage_reader.has_output:
                self._first_token_ms = self._elapsed_ms()
            # An SDK stops reading at the terminal event, so the stream's close is too late.
            if (
                reader.usage_reader.ended
                or reader.usage_reader.complete
                or reader.usage_reader.nested
            ):
                self._record()
        return chunk

    def finish(self, failure: str | None = None, was_sent: bool = True) -> bytes:
        """End the call, with the name of what cut it if anything did. Returns held-back bytes."""
        if self._finished:
            return b""
        self._finished = True
        self.capture.failure, self.capture.was_sent = failure, was_sent
        reader = self.capture.reader
        try:
            return reader.close(cut=failure is not None) if reader else b""
        finally:  # Or a fault of a reader's would leave the call in flight, and its hold open.
            self._record()

    def _elapsed_ms(self) -> int:
        return round((perf_counter() - self._sent_at) * 1000)

    def _record(self) -> None:
        try:
            for part in self.capture.take_parts(self._start):
                self._journal.append_or_keep(part)
            self._write(self.capture.reading())
        except Exception:
            # A fault of ours must not cost the caller a reply that has been paid for.
            log.exception("A call could not be metered; its row is marked.")
            self._write(UsageResult("missing", "tokenbook failed to meter the reply"))

    def _write(self, reading: UsageResult) -> None:
        failure = None if reading.usage_status == "final" else self.capture.failure
        if (reading, failure) == self._recorded:
            return
        record = self.capture.result(
            self._start, reading, self._revision, self._elapsed_ms(), self._first_token_ms
        )
        self._recorded = reading, failure
        self._revision += 1
        if record:
            if self._settle:  # First: once the ledger has the result, the hold may be gone.
                self._settle(record)
            self._journal.append_or_keep(record)
