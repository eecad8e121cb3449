"""Totals what a process has spent since `track()`, in a bounded amount of memory."""

import threading
from array import array
from decimal import Decimal
from typing import TYPE_CHECKING

from tokenbook.model.call import Call
from tokenbook.model.merge import merge
from tokenbook.model.money import optional_usd
from tokenbook.model.periods import DAY_MS, now_ms
from tokenbook.model.usage import SETTLED
from tokenbook.sdk.scope_cost import CostTotals, Spent

if TYPE_CHECKING:
    from tokenbook.sdk.state import TrackerState

# Up to this many records are kept whole. Then the older half is reduced to its totals.
_MAX_RECORDS = 1000
_MAX_REMEMBERED_RESPONSES = 100_000
# Those that `tokenbook run` adds, which get every record too. They are set as the process starts.
run_collectors: list[Spent] = []


class _RecentSpend(Spent):
    """Like a block's `Spent`, but its `calls` are only the latest."""

    def __init__(self) -> None:
        super().__init__(lambda: True)
        self._earlier = CostTotals()
        # Hashes of the earlier calls' response ids, since fetching a response again costs nothing.
        self._counted = array("q")
        self._reducing = threading.RLock()
        self._room = _MAX_RECORDS

    def add_record(self, record: Call, state: "TrackerState") -> None:
        if not record.creates and record.response_id and hash(record.response_id) in self._counted:
            self._records.pop(record.id, None)
            return
        Spent.add_record(self, record, state)
        # A call never waits here. The next one will do the work.
        if len(self._records) > self._room and self._reducing.acquire(blocking=False):
            try:
                self._reduce(state)
            finally:
                self._reducing.release()

    def add_proxied_call(self, call_id: str, state: "TrackerState") -> None:
        if len(self._proxied_ids) < _MAX_REMEMBERED_RESPONSES:
            super().add_proxied_call(call_id, state)
        else:
            self._earlier += CostTotals(calls=1, not_priced=1, incomplete=1)

    def _reduce(self, state: "TrackerState") -> None:
        self._room = 2**62  # A finalizer may end another call on this thread meanwhile.
        records = list(self._records.copy().values())
        latest = {record.id for record in records[-_MAX_RECORDS // 2 :]}
        ended = []
        for row in merge(records, state.prices.reprice):
            call, own = row.call, row.records or (row.call,)
            # A background response or a batch may still get its usage.
            is_open = call.response_id and call.usage_status != "final"
            may_change = is_open and call.recorded_ms > now_ms() - DAY_MS
            if call.usage_status == "pending" or may_change or any(r.id in latest for r in own):
                continue
            ended += [call] if call.usage_status != SETTLED else []
            for record in own:
                self._records.pop(record.id, None)
        self._earlier += CostTotals.of(ended)
        self._counted.extend([hash(call.response_id) for call in ended])
        del self._counted[:-_MAX_REMEMBERED_RESPONSES]
        self._room = max(2 * len(self._records), _MAX_RECORDS)

    def totals(self) -> CostTotals:
        with self._reducing:
            return super().totals() + self._earlier


class ProcessSpend:
    """What `track().spent` is: this process's calls since tracking began, whenever it is read."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.collector: Spent = _RecentSpend()
        self.collectors = self.collector, *run_collectors

    @property
    def cost_usd(self) -> Decimal | None:
        """The sum of the known costs, or None if that is zero and something may have been spent."""
        return optional_usd(self.collector.totals().known_nanos)

    @property
    def call_count(self) -> int:
        return self.collector.totals().calls

    @property
    def not_priced(self) -> int:
        """The number of calls whose cost is unknown, a lower bound or an estimate."""
        return self.collector.not_priced

    def __repr__(self) -> str:
        return repr(self.collector)
