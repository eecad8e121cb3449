"""Reads the sums that many budgets or allowances need in one query, instead of one for each."""

from collections import defaultdict
from collections.abc import Collection, KeysView, Sequence
from functools import cache
from typing import Any, cast

from msgspec.structs import replace

from tokenbook.budgets.scope import SHARED, BudgetScope, PeriodRange
from tokenbook.budgets.status import Allowance
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.reader import CallReader, Sums
from tokenbook.ledger.store import Store


class _RememberingStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.budget_use, self._sums = cache(store.budget_use), cache(store.sums)

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        return self._sums(query, tuple(measures))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def with_shared_sums(store: Store) -> Store:
    """For one look at all the budgets, since those with the same fields and period ask alike."""
    return cast("Store", _RememberingStore(store))


def spanning(periods: Collection[PeriodRange]) -> PeriodRange:
    """The days from the first of one budget's periods to the last."""
    ordered = sorted(periods, key=lambda period: period.span_ms)
    return replace(ordered[0], last_day=ordered[-1].last_day)


class MatchingCalls:
    """Counts each allowance's calls that meet some filters, in its own one of the `periods`."""

    def __init__(
        self,
        store: CallReader,
        scope: BudgetScope,
        where: tuple[Filter, ...],
        periods: set[PeriodRange],
    ) -> None:
        self._is_by_day = len(periods) > 1
        by = scope.dimensions + ("day",) * self._is_by_day
        query = scope.during(Query(by, where, zone=scope.zone), spanning(periods))
        self._parts = defaultdict[str, list[tuple[object, int]]](list)
        for value, day, (calls,) in scope.allowances_in(store.sums(query, ("calls",)).items()):
            self._parts[value].append((day and day[0], calls))

    @property
    def values(self) -> KeysView[str]:
        """The allowances that have such calls in any of the periods."""
        return self._parts.keys()

    def count(self, allowance: Allowance) -> int:
        parts = self._parts.get(allowance.value or SHARED, ())
        first, last = str(allowance.period.first_day), str(allowance.period.last_day)
        return sum(n for day, n in parts if not self._is_by_day or first <= str(day) <= last)
