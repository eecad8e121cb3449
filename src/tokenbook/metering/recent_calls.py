"""Keeps each model's recent complete calls, which estimates learn from.

A process remembers its own calls. It asks the ledger only when it needs an estimate and has few.
"""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from tokenbook.model.call import Call
from tokenbook.model.periods import DAY_MS, now_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.history import ModelHistory
from tokenbook.providers.registry import undated_name
from tokenbook.wire.bounds import UNSEEN_INPUT_TOKENS

if TYPE_CHECKING:
    from tokenbook.ledger.store import Store

KEPT_CALLS = 50
KEPT_MS = 30 * DAY_MS
# A model's first calls are all measured, and then one in this many.
FIRST_MEASURED, MEASURED_EVERY = 3, 24
# How long a call waits for the ledger, and how long the ledger's answer is used.
WAIT_SECONDS, FRESH_SECONDS = 0.25, 300
# A busy model's samples are this far apart, after a burst that takes up this much time in advance.
_SAMPLE_GAP_SECONDS, _SAMPLE_BURST_SECONDS = 0.5, 10
_MAX_MODELS = 500
_FIRST_STORED_GUESS = 2000

log = logging.getLogger(__name__)


class _Model:
    """The calls of one model."""

    def __init__(self) -> None:
        self.own: deque[Call] = deque(maxlen=KEPT_CALLS)
        # The latest measured calls, which a busy model's others would push out.
        self.measured: deque[Call] = deque(maxlen=KEPT_CALLS // MEASURED_EVERY)
        self.sample_at = float("-inf")
        self.stored: list[Call] = []
        self.count = 0
        self.stored_guess = 0
        self.stale_at = 0.0


class RecentCalls:
    """The recent complete calls of one home folder."""

    def __init__(self, home: Path, is_import: bool = False) -> None:
        """An import learns only from earlier ones, so that the order of its lines is irrelevant."""
        self._home, self._before_ms = home, now_ms() if is_import else None
        self._model = lru_cache(_MAX_MODELS)(lambda provider, name: _Model())

    def should_measure(self, call: Call) -> bool:
        """Count a complete call, and return whether to compare its counts with its size."""
        model = self._model(call.provider, undated_name(call.model or ""))
        model.count += 1
        if model.count > FIRST_MEASURED and model.count % MEASURED_EVERY:
            return False
        if self._before_ms is None:  # An import must not depend on its own speed.
            if (now := monotonic()) < model.sample_at:
                return False
            model.sample_at = max(model.sample_at, now - _SAMPLE_BURST_SECONDS)
            model.sample_at += _SAMPLE_GAP_SECONDS
        return True

    def add(self, call: Call, asked_model: str | None) -> None:
        """Remember a complete call, also by the name that a call with no response would have."""
        if self._before_ms is None:
            for name in {undated_name(call.model or ""), undated_name(asked_model or "")}:
                model = self._model(call.provider, name)
                model.own.append(call)
                if call.likely_basis and not call.client_reported:
                    model.measured.append(call)

    def history(self, book: PriceBook, call: Call) -> ModelHistory:
        name = undated_name(call.model or "")
        model = self._model(call.provider, name)

        def load(store: "Store") -> None:
            span = now_ms() - KEPT_MS, self._before_ms
            calls = store.complete_calls(call.provider, name, *span, KEPT_CALLS)
            model.stored = [each for each in calls if undated_name(each.model or "") == name]

        if name and len(model.own) < KEPT_CALLS and monotonic() >= model.stale_at:
            model.stale_at = monotonic() + FRESH_SECONDS
            self._read_ledger(book, load)
        calls = {each.id: each for each in (*model.stored, *model.own.copy())}.values()
        # What one key's holder reports must not lower the estimates of another's calls.
        trusted = [each for each in calls if not each.client_reported or each.key == call.key]
        latest = {each.id: each for each in trusted[-KEPT_CALLS:]}
        older = [each for each in model.measured.copy() if each.id not in latest]
        return ModelHistory([*older, *latest.values()])

    def stored_tokens(self, book: PriceBook, history: ModelHistory, response_id: str) -> int | None:
        """Return the size of the conversation that a response ended, or of a stored cache."""
        found = [call for call in history.calls if call.response_id == response_id]
        if not found:
            self._read_ledger(book, lambda store: found.extend(store.find(response_id)))
        for call in found:
            if cached := [line.context_tokens for line in call.charges if line.kind == "storage"]:
                return cached[0]
            if call.input_tokens is not None:
                return call.input_tokens + (call.output_tokens or 0) - (call.reasoning_tokens or 0)
        return None

    def guess_stored_tokens(self, call: Call, history: ModelHistory) -> int:
        """Guess the size of stored input that no call has shown.

        With nothing to go by, the guess doubles with each call, so that a program whose streams
        never show their usage still comes to the notice of its budgets.
        """
        if (usual := history.usual_stored_tokens(call.model)) is not None:
            return usual
        model = self._model(call.provider, undated_name(call.model or ""))
        guess = min(max(2 * model.stored_guess, _FIRST_STORED_GUESS), UNSEEN_INPUT_TOKENS)
        if self._before_ms is None:
            model.stored_guess = guess
        return max(guess, history.usual("input_tokens") or 0)

    def _read_ledger(self, book: PriceBook, read: "Callable[[Store], None]") -> None:
        """Run `read` in a thread. If that is slow or fails, the estimate does without it."""
        home, service = self._home, book.settings.store_service
        if sys.is_finalizing():
            return

        def run() -> None:
            try:
                with open_store(home, book.reprice, service) as store:
                    read(store)
            except Exception as error:
                log.debug("An estimate could not use the ledger's recent calls: %s", error)

        with suppress(OSError, ImportError, RuntimeError):
            from tokenbook.ledger.location import LEDGER_FILE

            if service or (home / LEDGER_FILE).exists():
                from tokenbook.ledger.opening import open_store

                thread = threading.Thread(target=run, name="tokenbook-history", daemon=True)
                thread.start()
                thread.join(WAIT_SECONDS if self._before_ms is None else None)


@cache
def recent_calls(home: Path) -> RecentCalls:
    return RecentCalls(home)
