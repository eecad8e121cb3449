"""Counts the calls that each allowance has recently rejected because too little was left."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from tokenbook.budgets.scope import SHARED, BudgetScope, PeriodRange
from tokenbook.budgets.status import Allowance, BudgetStatus, default_allowance
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Filter
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.errors import EXCEEDED, RATE_LIMITED, UNPRICED
from tokenbook.model.periods import HOUR_MS

_REJECTED = Filter("error", (EXCEEDED, RATE_LIMITED))
_MAX_REJECTIONS = 50_000


def recent_rejections(
    store: CallReader, scope: BudgetScope, status: BudgetStatus, since_ms: int, now_ms: int
) -> Iterator[tuple[Allowance, int]]:
    """Count only those in an allowance's period and under its present limit and credit."""
    budget, default = scope.budget, scope.period_at(now_ms)
    known = {allowance.value or SHARED: allowance for allowance in status.allowances}

    def recent_part(period: PeriodRange) -> tuple[int, int]:
        # Any of a rate limit's short periods counts.
        start_ms, end_ms = (PeriodRange() if scope.window_ms else period).span_ms
        return max(start_ms, since_ms), min(end_ms, now_ms + 1)

    periods = {allowance.period for allowance in status.allowances}
    is_current = status.resets_ms == default.resets_ms
    fields = ["rejected_by", "rejected_limit_nanos", budget.per or "error"]
    for span in set(map(recent_part, periods | {default} if is_current else periods)):
        counts = CallWindow(store, *span, _REJECTED).counts(fields, _MAX_REJECTIONS)
        for (name, limit_nanos, found), count in counts.items():
            value = str(found or SHARED) if budget.per else SHARED
            allowance = known.get(value) or default_allowance(scope, value, default)
            terms = budget.name, allowance.total_nanos, recent_part(allowance.period)
            if (name, limit_nanos, span) == terms and (is_current or value in known):
                yield allowance, count


def rejected_values(
    store: CallReader, scope: BudgetScope, now_ms: int, since_ms: int | None = None
) -> set[str]:
    """The `per` values of the calls that any limit has rejected, by default in the last hour."""
    since_ms = now_ms - HOUR_MS if since_ms is None else since_ms
    window, per = CallWindow(store, since_ms, now_ms + 1, _REJECTED), scope.budget.per
    if not per or scope.budget.action != "block":
        return set()
    return {str(value or SHARED) for (value,) in window.counts([per], _MAX_REJECTIONS)}


def rejected_as_unpriced(store: CallReader, budget: Budget, now_ms: int) -> int:
    """Count the calls that a budget rejected in the last hour because their cost was unknown."""
    if budget.action != "block":
        return 0
    window = CallWindow(store, now_ms - HOUR_MS, now_ms + 1, Filter("error", (UNPRICED,)))
    return window.counts(["rejected_by"], _MAX_REJECTIONS).get((budget.name,), 0)


def with_rejections(
    store: CallReader,
    scope: BudgetScope,
    status: BudgetStatus,
    now_ms: int,
    values: Collection[str] | None,
) -> BudgetStatus:
    """Put first the allowances that rejected calls in the last hour, of these `values` or all."""
    if scope.budget.action != "block":
        return status
    allowances = {allowance.value: allowance for allowance in status.allowances}
    for allowance, count in recent_rejections(store, scope, status, now_ms - HOUR_MS, now_ms):
        if values is None or (allowance.value or SHARED) in values:
            allowances.setdefault(allowance.value, allowance).rejected_calls += count
    ordered = sorted(allowances.values(), key=lambda allowance: -allowance.rejected_calls)
    return replace(status, allowances=ordered)
