"""What every rule works with: a view of the ledger at one time."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from functools import cached_property
from math import inf

import msgspec

from tokenbook.alerts.state import AlertState
from tokenbook.budgets.pace import RecentDays
from tokenbook.budgets.ranking import fullest_status
from tokenbook.budgets.rejected_calls import rejected_values
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.shared_sums import with_shared_sums
from tokenbook.budgets.status import BudgetStatus, budget_status
from tokenbook.budgets.terms import LoggedTerms
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import BILLED_ONLY, Filter, Group, Query, Totals
from tokenbook.ledger.store import Store
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.money import usd
from tokenbook.model.periods import DAY_MS, HOUR_MS, day_start_ms, from_ms
from tokenbook.model.units import USD, Unit, format_amount, format_share
from tokenbook.pricing.book import PriceBook
from tokenbook.reconcile.display_currency import second_currency

DAY, WEEK = timedelta(1), timedelta(7)
TIME_FORMAT = "%Y-%m-%d %H:%M %Z"
# A call is dated at its start but stored at its end, and throttling can delay an alert an hour.
_OVERLAP_MS = 2 * HOUR_MS
_MAX_LOOKBACK_MS = 7 * DAY_MS


def dedup_key(*parts: object) -> str:
    return msgspec.json.encode(parts).decode()


def has_forecast_alerts(budget: Budget) -> bool:
    """One person's week does not predict their month."""
    return budget.period in ("week", "month") and budget.per not in ("user", "session")


class RuleContext:
    """The ledger, the settings and the alert history as of one check."""

    def __init__(self, store: Store, prices: PriceBook, state: AlertState, now_ms: int) -> None:
        self.store, self.prices, self.now_ms, self._state = store, prices, now_ms, state
        settings = prices.settings
        self.options, self.budgets, self.zone = settings.alerts, settings.budgets, settings.zone
        self._second = second_currency(settings.dashboard, None, None)
        self.today = self.day_of(now_ms)
        last_check_ms = min(state.last_check_ms() or now_ms, now_ms)
        # Rules ignore events before this time.
        self.recent_from_ms = max(last_check_ms - _OVERLAP_MS, now_ms - _MAX_LOOKBACK_MS)

    def new_keys(self, dedup_keys: Iterable[str]) -> set[str]:
        return self._state.new_keys(dedup_keys, self.now_ms)

    def was_raised(self, key: str) -> bool:
        return not self.new_keys([key])

    def money(self, amount: int, unit: Unit = USD) -> str:
        """Format an amount for a sentence. Dollars are followed by the second currency, if any."""
        return format_amount(amount, unit) + self._converted(unit, amount)

    def share(self, part: int, whole: int, unit: Unit) -> str:
        return format_share(part, whole, unit) + self._converted(unit, part, whole)

    def _converted(self, unit: Unit, *nanos: int) -> str:
        if self._second is None or unit != USD:
            return ""
        return f" ({' of '.join(map(self._second.text, map(usd, nanos)))})"

    def local_time(self, time_ms: int) -> datetime:
        return from_ms(time_ms).astimezone(self.zone)

    def day_of(self, time_ms: int) -> date:
        return self.local_time(time_ms).date()

    def start_ms(self, day: date) -> int:
        return day_start_ms(day, self.zone)

    def end_ms(self, day: date) -> int:
        return self.start_ms(day + DAY)

    def recent_days(self) -> list[date]:
        first = self.day_of(self.recent_from_ms)
        return [first + timedelta(number) for number in range((self.today - first).days + 1)]

    def window(self, start_ms: int, *where: Filter, end_ms: int | None = None) -> CallWindow:
        """Return the calls from `start_ms` until `end_ms` or now, whichever is earlier."""
        next_ms = self.now_ms + 1
        return CallWindow(self.store, start_ms, min(end_ms or next_ms, next_ms), *where)

    def totals(
        self, by: list[str], since: date, until: date, *where: Filter
    ) -> dict[Group, Totals]:
        return self.store.totals(Query(tuple(by), where, since, until, self.zone))

    def total(self, since: date, until: date, *where: Filter) -> Totals:
        return self.totals([], since, until, *where).get((), Totals())

    @cached_property
    def budget_statuses(self) -> list[BudgetStatus]:
        """The status of each budget period that has just ended, and then of each current one."""
        scopes = [BudgetScope(budget, self.zone) for budget in self.budgets]
        store = with_shared_sums(self.store)
        recent = RecentDays(store, self.zone, self.now_ms)
        current = [self._current_status(store, scope, recent) for scope in scopes]
        ended = []
        for scope in scopes:
            if scope.window_ms:
                last_ms = self.now_ms - scope.window_ms
                ended.append(budget_status(store, scope, last_ms, {}, is_past=True))
        for day in self.recent_days()[:-1]:
            end_ms = self.end_ms(day)
            recent = RecentDays(store, self.zone, end_ms - 1)
            for scope, status in zip(scopes, current, strict=True):
                if scope.window_ms:
                    continue
                anchors = {None, *(allowance.anchor for allowance in status.allowances)}
                if status.left_out:
                    anchors |= LoggedTerms(store.changes, scope, end_ms).limits_and_anchors()[1]
                if any(scope.period_at(end_ms - 1, each).resets_ms == end_ms for each in anchors):
                    past = budget_status(store, scope, end_ms - 1, {}, is_past=True, recent=recent)
                    over = [each for each in past.allowances if each.period.resets_ms == end_ms]
                    ended.append(msgspec.structs.replace(past, allowances=over, resets_ms=end_ms))
        return ended + current

    def _current_status(self, store: Store, scope: BudgetScope, recent: RecentDays) -> BudgetStatus:
        """Allowances below every threshold are left out, unless their forecast may alert."""
        if has_forecast_alerts(scope.budget):
            return budget_status(store, scope, self.now_ms, {}, recent=recent)
        rejected = rejected_values(store, scope, self.now_ms, self.recent_from_ms)
        share = min(scope.budget.thresholds, default=inf) / 100
        return fullest_status(
            store, scope, self.now_ms, {}, 1, also=rejected, recent=recent, from_share=share
        )

    @cached_property
    def spend_by_day(self) -> dict[date, Totals]:
        """Billed totals since two weeks before the recent days, without days that cost nothing."""
        totals = self.totals(["day"], self.recent_days()[0] - 2 * WEEK, self.today, BILLED_ONLY)
        return {date.fromisoformat(str(day)): t for (day,), t in totals.items() if t.cost_nanos}

    def has_baseline(self, day: date) -> bool:
        """Whether spend began at least a week earlier. Fewer days could all be a weekend."""
        return any(earlier <= day - WEEK for earlier in self.spend_by_day)
