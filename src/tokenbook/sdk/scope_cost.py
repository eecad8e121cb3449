"""What the calls inside a `tags` block cost."""

from decimal import Decimal
from typing import TYPE_CHECKING

from tokenbook.model.call import Call
from tokenbook.model.merge import merge
from tokenbook.model.money import usd, usd_text
from tokenbook.model.usage import SETTLED
from tokenbook.sdk import instrument
from tokenbook.sdk.diagnostics import warn_once

if TYPE_CHECKING:
    from tokenbook.sdk.process import TrackerState


class ScopeCost:
    """Can be read at any time. It follows a call that ends after its block does."""

    def __init__(self, is_tracked: bool = False) -> None:
        self._records: dict[str, Call] = {}
        # The ids of the proxy's rows that have to be looked up, until their last word has come.
        self._followed: set[str] = set()
        self._books: TrackerState | None = None
        self._was_tracking = is_tracked or instrument.tracking is not None
        # Set when some of the block's work has gone to another process.
        self.has_left_process = False

    def note(self, record: Call, books: "TrackerState") -> None:
        self._books = books
        self._records[record.id] = record

    def follow(self, call_id: str, books: "TrackerState") -> None:
        self._books = books
        self._followed.add(call_id)

    @property
    def calls(self) -> list[Call]:
        """Oldest first, as the ledger has them: polls of one reply are one call."""
        if self.has_left_process:
            warn_once("a block's cost leaves out calls in other processes. report() has them all.")
        if self._books is None:
            if not (self._was_tracking or instrument.tracking):
                warn_once(
                    "a block's cost was read, but nothing is tracked. Call tokenbook.track()."
                )
            return []
        for call_id, found in (
            self._books.find(list(self._followed)).items() if self._followed else ()
        ):
            self._records.update((call.id, call) for call in found)
            if all(call.usage_status != "pending" for call in found):
                self._followed.discard(call_id)
        rows = merge(self._records.copy().values(), self._books.prices.reprice)
        calls = (row.call for row in rows if row.call.usage_status != SETTLED)
        return sorted(calls, key=lambda call: call.time_ms)

    @property
    def cost_usd(self) -> Decimal | None:
        """The sum of what is known; None if there may be calls and no cost is known."""
        nanos = self._nanos()
        return None if nanos is None else usd(nanos)

    @property
    def not_priced(self) -> int:
        """The number of calls whose cost is unknown, a lower bound or an estimate."""
        return sum(call.cost_status != "priced" for call in self.calls)

    def _nanos(self) -> int | None:
        costs = [call.cost_nanos for call in self.calls]
        known = [nanos for nanos in costs if nanos is not None]
        may_have_calls = costs or self._followed or self.has_left_process
        return sum(known) if known or not may_have_calls else None

    def __repr__(self) -> str:
        calls, nanos = len(self.calls), self._nanos()
        cost = "an unknown cost" if nanos is None else f"${usd_text(nanos)}"
        doubt = f", {self.not_priced:,} not priced" if self.not_priced else ""
        doubt += ", and any in other processes" if self.has_left_process else ""
        return f"{cost} in {calls:,} call{'s' * (calls != 1)}{doubt}"
