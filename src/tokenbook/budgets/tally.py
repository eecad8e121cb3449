"""Counts budgets' spend in a ledger that others write to meanwhile, and keeps what still holds.

A period is cut in three: the finished days, the hours since, and the last hour or so. A part is
counted again only when its calls change, which for the first two is seldom.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import pairwise

import msgspec

from tokenbook.budgets.follow import by_key, grouping
from tokenbook.budgets.scope import Scope
from tokenbook.core.periods import HOUR_MS, day_start_ms, from_ms
from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.store import Store

# Nearly every call has ended this long after it began.
_SETTLING_MS = HOUR_MS // 4
# A call that is dated ahead of our clock counts within this long of its time.
_TICK_MS = 5000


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
        scopes: Collection[Scope],
        kept_scope_ids: Collection[str],
        end_ms: int,
        held: Mapping[str, int],
    ) -> dict[str, tuple[int, int | None]]:
        """The spend and expiry of each allowance; of a kept scope, the change since the last time.

        It leaves out the calls from `end_ms` on, and those in `held`, which has their times.
        """
        settled_ms = end_ms - _SETTLING_MS
        starts = {scope: scope.period_at(settled_ms).starts_ms or 0 for scope in scopes}
        # Before the sums, so that a call which comes between them is counted at the next time.
        marks = store.hour_marks(min(starts.values()), end_ms) if starts else {}
        parts, spend, hour_ms = {}, Counter[str](), settled_ms // HOUR_MS * HOUR_MS
        for scope, start_ms in starts.items():
            # Not every zone's day ends with an hour.
            day = from_ms(hour_ms - HOUR_MS).astimezone(scope.zone).date()
            cuts = [max(ms, start_ms) for ms in (0, day_start_ms(day, scope.zone), hour_ms)]
            for number, (first_ms, until_ms) in enumerate(pairwise([*cuts, end_ms])):
                hours = range(first_ms // HOUR_MS, -(-until_ms // HOUR_MS))
                left_out = {call for call, ms in held.items() if first_ms <= ms < until_ms}
                own_marks = {hour: mark for hour, mark in marks.items() if hour in hours}
                stamp = str(scope.zone), first_ms, until_ms // _TICK_MS, own_marks, left_out
                old = new = self._parts.get((scope.id, number), _Part())
                if stamp != old.stamp:
                    query = Query(
                        grouping(scope), zone=scope.zone, start_ms=first_ms, end_ms=until_ms
                    )
                    found = store.spend(query, left_out) if first_ms < until_ms else {}
                    new = _Part(stamp, self._by_key(scope, found))
                parts[scope.id, number] = new
                if scope.id not in kept_scope_ids:
                    spend.update(new.nanos)
                elif new is not old:
                    spend.update(new.nanos)
                    spend.subtract(old.nanos)
        self._parts = parts
        return {key: (nanos, self._expiries[_period(key)]) for key, nanos in spend.items() if nanos}

    def _by_key(self, scope: Scope, found: Mapping[Group, int]) -> Counter[str]:
        amounts = Counter[str]()
        for key, nanos, expires_ms in by_key(scope, found.items()):
            amounts[key] += nanos
            self._expiries[_period(key)] = expires_ms
        return amounts


def _period(key: str) -> str:
    return key[: key.index(" ", key.index(" ") + 1)]
