"""Counts budgets' spend in a ledger that others write to meanwhile, and keeps what still holds.

A period is cut in three: the finished days, the hours since, and the last hour or so. A part is
counted again only when its calls change, which for the first two is seldom.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import pairwise

import msgspec

from tokenbook.budgets.follow import by_key, grouping
from tokenbook.budgets.scope import BudgetScope
from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.store import Store
from tokenbook.model.periods import HOUR_MS, day_start_ms, from_ms

# Nearly every call has ended this long after it began.
_SETTLING_MS = HOUR_MS // 4
# A call that is dated ahead of our clock counts within this long of its time.
_TICK_MS = 5000
# A query has room for no more. Of the rest, one that is stored during a count is in it and held
# too, until the next.
_MOST_LEFT_OUT = 100_000


class _Part(msgspec.Struct, frozen=True):
    # All that its count depends on.
    stamp: object = None
    nanos: Mapping[str, int] = {}


class Tally:
    def __init__(self) -> None:
        self._parts: dict[tuple[str, int], _Part] = {}
        self._expiries: dict[str, int | None] = {}

    def recount(
        self,
        store: Store,
        scopes: Collection[BudgetScope],
        kept_scope_ids: Collection[str],
        end_ms: int,
        held: Mapping[str, int],
        ended_ms: Collection[int],
    ) -> dict[str, tuple[int, int | None]]:
        """The spend and expiry of each allowance; of a kept scope, the change since the last time.

        It leaves out the calls from `end_ms` on, and those in `held`, which has their times.
        `ended_ms` has the times of the calls whose holds this count is to replace.
        """
        cuts = {scope: _cuts(scope, end_ms) for scope in scopes}
        # Before the sums, so that a call which comes between them is counted at the next time.
        marks = store.hour_versions(min(own[0] for own in cuts.values()), end_ms) if cuts else {}
        parts, spend = {}, Counter[str]()
        for scope in scopes:
            for number, span in enumerate(pairwise(cuts[scope])):
                old = self._parts.get((scope.id, number), _Part())
                # Such a call may have been in the last marks, and yet after the last sum's end.
                known = _Part() if any(span[0] <= ms < span[1] for ms in ended_ms) else old
                new = parts[scope.id, number] = self._part(store, scope, span, marks, held, known)
                if scope.id not in kept_scope_ids:
                    spend.update(new.nanos)
                elif new is not old:
                    spend.update(new.nanos)
                    spend.subtract(old.nanos)
        self._parts = parts
        return {key: (nanos, self._expiries[_period(key)]) for key, nanos in spend.items() if nanos}

    def _part(
        self,
        store: Store,
        scope: BudgetScope,
        span: tuple[int, int],
        marks: Mapping[int, int],
        held: Mapping[str, int],
        old: _Part,
    ) -> _Part:
        start_ms, end_ms = span
        hours = range(start_ms // HOUR_MS, -(-end_ms // HOUR_MS))
        left_out = {call for call, time_ms in held.items() if start_ms <= time_ms < end_ms}
        own_marks = {hour: mark for hour, mark in marks.items() if hour in hours}
        stamp = str(scope.zone), start_ms, end_ms // _TICK_MS, own_marks, left_out
        if stamp == old.stamp:
            return old
        query = Query(grouping(scope), zone=scope.zone, start_ms=start_ms, end_ms=end_ms)
        found = store.spend(query, [*left_out][:_MOST_LEFT_OUT]) if start_ms < end_ms else {}
        return _Part(stamp, self._by_key(scope, found))

    def _by_key(self, scope: BudgetScope, found: Mapping[Group, int]) -> Counter[str]:
        amounts = Counter[str]()
        for key, nanos, expires_ms in by_key(scope, found.items()):
            amounts[key] += nanos
            self._expiries[_period(key)] = expires_ms
        return amounts


def _cuts(scope: BudgetScope, end_ms: int) -> list[int]:
    settled_ms = end_ms - _SETTLING_MS
    start_ms, hour_ms = scope.period_at(settled_ms).starts_ms or 0, settled_ms // HOUR_MS * HOUR_MS
    # An hour earlier still, as not every zone's day ends with an hour.
    day_ms = day_start_ms(from_ms(hour_ms - HOUR_MS).astimezone(scope.zone).date(), scope.zone)
    return [start_ms, max(start_ms, day_ms), max(start_ms, hour_ms), end_ms]


def _period(key: str) -> str:
    return key[: key.index(" ", key.index(" ") + 1)]
