"""What every rule is given."""

from collections.abc import Iterable
from datetime import date, timedelta
from functools import cached_property

import msgspec

from tokenbook.alerts.state import AlertState
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.status import BudgetStatus, budget_status
from tokenbook.config.settings import Settings
from tokenbook.ledger.query import Filter, Group, Query, Totals
from tokenbook.ledger.store import Store
from tokenbook.model.call import BILLED
from tokenbook.model.periods import DAY_MS, HOUR_MS, day_start_ms, from_ms, period_days

SPEND = Filter("billing", (BILLED,))
WEEK = timedelta(7)
# A call is dated at its start but stored at its end, and an alert may have to wait an hour.
_OVERLAP_MS = 2 * HOUR_MS
_LONGEST_CATCH_UP_MS = 7 * DAY_MS


def dedup_key(*parts: object) -> str:
    return msgspec.json.encode(parts).decode()


class RuleContext:
    def __init__(self, store: Store, settings: Settings, state: AlertState, now_ms: int) -> None:
        self.store, self.settings, self.now_ms, self._state = store, settings, now_ms, state
        self.tuning, self.zone = settings.alerts, settings.zone
        self.today = self.day_of(now_ms)
        self.last_check_ms = min(state.last_check_ms() or now_ms, now_ms)
        # What happened before this is old news.
        self.news_from_ms = max(self.last_check_ms - _OVERLAP_MS, now_ms - _LONGEST_CATCH_UP_MS)

    def untold(self, facts: Iterable[str]) -> set[str]:
        return self._state.untold(facts, self.now_ms)

    def is_told(self, name: str) -> bool:
        return not self.untold([name])

    def day_of(self, time_ms: int) -> date:
        return from_ms(time_ms).astimezone(self.zone).date()

    def start_ms(self, day: date) -> int:
        return day_start_ms(day, self.zone)

    def end_ms(self, day: date) -> int:
        return self.start_ms(day + timedelta(1))

    def days_with_news(self) -> list[date]:
        first = self.day_of(self.news_from_ms)
        return [first + timedelta(number) for number in range((self.today - first).days + 1)]

    def totals(
        self, by: Iterable[str], since: date, until: date, *where: Filter
    ) -> dict[Group, Totals]:
        return self.store.totals(Query(tuple(by), where, since, until, self.zone))

    def total(self, since: date, until: date, *where: Filter) -> Totals:
        return self.totals((), since, until, *where).get((), Totals())

    @cached_property
    def standings(self) -> list[BudgetStatus]:
        """Those of the periods that have just ended, and then the present ones."""
        budgets = self.settings.budgets
        moments = [
            (budget, self.end_ms(day) - 1)
            for day in self.days_with_news()[:-1]
            for budget in budgets
            if budget.period != "total" and period_days(budget.period, day)[1] == day
        ] + [(budget, self.now_ms) for budget in budgets]
        return [
            budget_status(self.store, BudgetScope(b, self.zone), at_ms, {}) for b, at_ms in moments
        ]

    @cached_property
    def spend_by_day(self) -> dict[date, Totals]:
        """From two weeks before the news begins. Days with no cost are left out."""
        found = self.totals(["day"], self.days_with_news()[0] - 2 * WEEK, self.today, SPEND)
        return {date.fromisoformat(str(day)): t for (day,), t in found.items() if t.cost_nanos}

    def has_norm(self, day: date) -> bool:
        """Whether spend began a week before: fewer days may be all weekend, or have none."""
        return any(earlier <= day - WEEK for earlier in self.spend_by_day)
