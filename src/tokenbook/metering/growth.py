"""Keeps a stream's hold ahead of its output, and says when the stream has to end.

How far ahead depends on how fast the model has streamed in this process. Until that is known a
stream has its full hold, since a very fast host could finish before it could be stopped.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import NamedTuple

from tokenbook.metering.waiting import counter_threads
from tokenbook.model.errors import Rejection
from tokenbook.model.holds import ALL_TOKENS, StreamTerms, Verdict
from tokenbook.model.usage import RequestBounds
from tokenbook.wire.bounds import UnsentRequest
from tokenbook.wire.response import ResponseReader


class Reader(NamedTuple):
    """What reads a stream, and so how long its output can go unnoticed."""

    # The output to hold beyond what has been read.
    ahead_seconds: float
    min_ahead_tokens: int
    # The longest that it takes to notice output and close the connection.
    stop_seconds: float
    # Other code can keep it from reading, so a quiet stream says nothing of the model's speed.
    can_be_blocked: bool


OWN_READER = Reader(2, 2048, 0.1, False)
PROGRAMS_LOOP = Reader(90, 8192, 60, True)
# The program's event loop, with a thread that can close the connection while the loop is blocked.
WATCHED_LOOP = Reader(2, 2048, 0.5, True)
# A stream that is not being read is taken to write at least this fast.
_MIN_UNREAD_RATE = 100.0
# And this much faster than was measured, since a short sample is seldom exact.
_UNREAD_MARGIN = 1.2
# After a longer pause in reading, output that is still unread would make a model seem slow.
_PAUSE_SECONDS = 0.5
# A sample of a model's speed must be this long or this large.
_SAMPLE_SECONDS, _SAMPLE_TOKENS = 0.2, 1000
# A model that has given no sample in this long is taken to have an ordinary speed.
MEASURE_SECONDS = 1.5
_HALF_LIFE_SECONDS = 60
_RETRY_SECONDS = 0.05
_MAX_UNMEASURED_BYTES = 2**15
# Output is counted without a tokenizer, so a tenth is added.
_MARGIN = 1.1
_CAP_MARGIN = 1.05


def can_hold_grow(request: UnsentRequest, bounds: RequestBounds) -> bool:
    """Whether the stream shows its cost as it runs, and closing it stops that cost."""
    output, options = bounds.output, request.options
    if not (output and output.streams and output.answers == 1) or options.runs_in_background:
        return False
    if "image" in options.media or "audio" in options.media:
        return False  # These are not measured as text is.
    is_shown = not output.reasons_unseen or output.thinking_budget > 0
    return is_shown or request.guesses.output_tokens is not None


class Speed:
    """The fastest that a model has streamed lately."""

    def __init__(self) -> None:
        self._peak, self._peak_at = 0.0, monotonic()
        self._ordinary_from: float | None = None
        # The latest speed that leaves out the wait for the first token.
        self.writing_rate = 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens and (seconds >= _SAMPLE_SECONDS or tokens >= _SAMPLE_TOKENS):
            rate = tokens / max(seconds, 0.001)
            self._peak, self._peak_at = max(rate, self._rate), monotonic()

    def finished(self, tokens: int, seconds: float) -> None:
        self.observe(tokens, seconds)
        if seconds < _SAMPLE_SECONDS:  # The host is quick, so go on measuring.
            self._ordinary_from = None

    @property
    def _rate(self) -> float:
        return float(self._peak * 0.5 ** ((monotonic() - self._peak_at) / _HALF_LIFE_SECONDS))

    def tokens_in(self, seconds: float) -> int:
        return min(round(self._rate * seconds), ALL_TOKENS)

    def tokens_ahead(self, reader: Reader) -> int:
        return max(self.tokens_in(reader.ahead_seconds), reader.min_ahead_tokens)

    def terms(self, reader: Reader, chosen_tokens: int | None) -> StreamTerms:
        """`chosen_tokens` is the setting `output_tokens`, which replaces all measuring."""
        if chosen_tokens:
            return StreamTerms(chosen_tokens)
        ahead = self.tokens_ahead(reader)
        if self._peak:
            return StreamTerms(ahead, self.tokens_in(reader.stop_seconds))
        self._ordinary_from = self._ordinary_from or monotonic() + MEASURE_SECONDS
        return StreamTerms(ahead, None, reader.can_be_blocked or monotonic() < self._ordinary_from)


@lru_cache(maxsize=1024)
def speed_of(provider: str, account: str | None, model: str | None) -> Speed:
    return Speed()


def _stop_error(failure: Exception | None) -> Rejection:
    from tokenbook.budgets import rejections  # Most programs have no limit.

    return rejections.for_stopped_stream(failure)


class GrowingHold:
    """One stream's hold. It is resized in another thread, so that the stream never waits."""

    # The error that the counters last gave, if they did.
    _failure: Exception | None = None
    # The output that the stream is taken to have, while its reader is behind.
    assumed_tokens = 0.0
    # Set when the connection has to be closed without the reader.
    cut_with: Rejection | None = None
    is_closed = False
    # The output and the time from which the stream's own speed is measured.
    _first_output: tuple[int, float] | None = None
    _unread_rate = _MIN_UNREAD_RATE

    def __init__(
        self,
        speed: Speed,
        reader: Reader,
        verdict: Verdict,
        is_first: bool,
        resize: Callable[[int], int],
    ) -> None:
        """`resize` asks to hold this much output, and returns how much is held now."""
        self._speed, self._reader, self._resize = speed, reader, resize
        self._held = ALL_TOKENS if verdict.held_tokens is None else verdict.held_tokens
        # With a hold below the lowest cap, a wide margin would end the stream before it had begun.
        has_margin = self._held >= reader.min_ahead_tokens // 2
        self._stop_seconds = (reader if has_margin else OWN_READER).stop_seconds
        # Some hosts ignore a cap, and this one stands for all that is left.
        self._max_tokens = round((verdict.start.output_cap or ALL_TOKENS) * _CAP_MARGIN)
        self._began = monotonic()
        # When the last chunk was read, and since when there has been no pause.
        self._read_at = self._steady_from = float("-inf")
        self._shown = self._measure_at_bytes = 0
        self._ask_at = 0.0
        self._is_oversized, self._is_denied = is_first, False
        self._resizing = threading.Lock()
        self._timer: threading.Timer | None = None
        if is_first and not reader.can_be_blocked:  # A silent stream has no chunks to act on.
            self._timer = threading.Timer(MEASURE_SECONDS, self._ask)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        self.is_closed = True
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def assume_output(self, seconds: float) -> None:
        """Allow for what the model may have written in a time in which nothing was read."""
        speed = self._speed
        known = max(self.assumed_tokens, self._shown / _MARGIN)
        self._unread_rate = max(self._unread_rate, speed.writing_rate, speed.tokens_in(1))
        self.assumed_tokens = known + self._unread_rate * _UNREAD_MARGIN * seconds
        spare = self._held - self.assumed_tokens * _MARGIN
        if self._is_denied and spare <= speed.tokens_in(self._stop_seconds / 2):
            self.cut_with = _stop_error(self._failure)
        elif spare <= speed.tokens_ahead(self._reader) // 2:
            self._ask()

    def caught_up(self) -> None:
        """The reader has seen all the output again, so what was held for a guess is given back."""
        if self.assumed_tokens:
            self.assumed_tokens, self._is_oversized = 0, True

    def check(self, reader: ResponseReader) -> Rejection | None:
        """Call this after each chunk. Returns the error to end the stream with, if it must end."""
        output, state, now = reader.output, reader.usage_reader, monotonic()
        if state.ended or state.complete or state.finish_reason:  # Nothing more will be billed.
            self.close()
            return None
        if self._reader.can_be_blocked and now - self._read_at > _PAUSE_SECONDS:
            self._steady_from = now
        self._read_at = now
        if output.event_bytes < self._measure_at_bytes and not self._is_oversized:
            return None
        speed, seconds = self._speed, now - self._began
        tokens = reader.shown_output().tokens
        if self._reader is WATCHED_LOOP and (self.assumed_tokens or not self._first_output):
            is_up_to_date = tokens and not self.assumed_tokens
            self._first_output, self._steady_from = (tokens, now) if is_up_to_date else None, now
        if is_steady := now - self._steady_from >= _SAMPLE_SECONDS:
            speed.observe(tokens, seconds)
            if self._first_output:
                first_tokens, first_at = self._first_output
                speed.writing_rate = (tokens - first_tokens) / (now - first_at)
        self._shown = round(tokens * _MARGIN)
        spare = self._held - self._shown - speed.tokens_ahead(self._reader) // 2
        # No event has more tokens than bytes.
        self._measure_at_bytes = output.event_bytes + min(
            spare, self._max_tokens - tokens, _MAX_UNMEASURED_BYTES
        )
        if tokens > self._max_tokens:
            return _stop_error(None)
        unread = speed.tokens_in(self._stop_seconds / 2)
        if self._is_denied and self._shown + unread >= self._held:
            return _stop_error(self._failure)
        is_measured = tokens and is_steady and seconds >= _SAMPLE_SECONDS
        if spare <= 0 or (self._is_oversized and is_measured):
            self._ask()
        return None

    def _ask(self) -> None:
        if monotonic() >= self._ask_at and self._resizing.acquire(blocking=False):
            self._is_oversized = False
            self._cancel_timer()
            with suppress(RuntimeError):  # The program is exiting.
                counter_threads().submit(self._resize_now)
                return
            self._resize_now()

    def _resize_now(self) -> None:
        written = max(self._shown, round(self.assumed_tokens * _MARGIN))
        wanted = min(written + self._speed.tokens_ahead(self._reader), ALL_TOKENS)
        self._held = min(self._held, wanted)
        try:
            self._held, self._failure = self._resize(wanted), None
        except Exception as error:
            self._failure = error
        finally:
            self._is_denied, self._measure_at_bytes = self._held < wanted, 0
            self._ask_at = monotonic() + _RETRY_SECONDS if self._is_denied else 0
            self._resizing.release()
