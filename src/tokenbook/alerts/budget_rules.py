"""Rules for budgets that reach a threshold, reject a call, or are forecast to be exceeded."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from tokenbook.alerts.alert import FOREVER_MS, AlertLevel, PendingAlert
from tokenbook.alerts.context import (
    MAX_LISTED,
    RuleContext,
    dedup_key,
    format_count,
    format_usd,
    quote,
    truncate_list,
    unpriced_note,
)
from tokenbook.budgets.rejections import EXCEEDED
from tokenbook.budgets.status import Allowance, BudgetStatus
from tokenbook.config.sections import Budget, RuleName
from tokenbook.ledger.query import Filter
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.periods import from_ms

# One person's week does not predict their month.
_TOO_ERRATIC_TO_FORECAST = ("user", "session")
_REJECTED = Filter("error", (EXCEEDED,))
_MAX_REJECTIONS = 50_000


def check_thresholds(context: RuleContext) -> Iterator[PendingAlert]:
    for status in context.budget_statuses:
        budget, limit = status.budget, status.budget.limit_nanos
        prefix, percents = _key_prefix("threshold", status), sorted(set(budget.thresholds))
        reached = {
            f"{prefix}{percent}{allowance.value!r}": (allowance, percent)
            for allowance in status.allowances
            for percent in percents
            if allowance.used_nanos > 0 and allowance.used_nanos * 100 >= percent * limit
        }
        if not (new := context.new_keys(reached)):
            continue
        # Keep the highest new threshold of each allowance. The fullest allowances come first.
        highest = {pair[0].value: pair for name, pair in reached.items() if name in new}
        allowances = [allowance for allowance, _ in highest.values()]
        counts = Counter(percent for _, percent in highest.values())
        if len(counts) > 1:
            title = f"{_describe_budget(budget, allowances)} reached {min(counts)}% or more"
            parts = (
                f"{counts[percent]:,} at {percent}%"
                for percent in sorted(counts)[::-1][:MAX_LISTED]
            )
            summary = [f"{', '.join(parts)}."]
        else:
            title, summary = f"{_describe_budget(budget, allowances)} reached {max(counts)}%", []
        lines = summary + _usage_lines(context, status, allowances)
        level: AlertLevel = "critical" if max(counts) >= 100 else "warning"
        yield _budget_alert(status, "threshold", level, title, lines, new)


def check_rejections(context: RuleContext) -> Iterator[PendingAlert]:
    """A blocking budget stops short of its limit, so the 100% threshold may never fire."""
    for status in context.budget_statuses:
        budget = status.budget
        if budget.action != "block":
            continue
        start_ms, end_ms = context.recent_from_ms, context.now_ms + 1
        if status.first_day and status.resets_ms:
            start_ms = max(start_ms, context.start_ms(status.first_day))
            end_ms = min(end_ms, status.resets_ms)
        calls = _count_rejections(budget, CallWindow(context.store, start_ms, end_ms, _REJECTED))
        prefix = _key_prefix("refusal", status)
        rejected = {f"{prefix}{value!r}": value for value in calls}
        if not (new := context.new_keys(rejected)):
            continue
        calls = Counter({rejected[name]: calls[rejected[name]] for name in new})
        allowances = [allowance for allowance in status.allowances if allowance.value in calls]
        title = f"Budget {quote(budget.name)} is rejecting calls"
        if budget.per:
            title += f" for {_describe_values(budget, list(calls))}"
        lines = [
            f"{format_count(calls.total(), 'call')} could have cost more than was left.",
            *_usage_lines(context, status, allowances),
        ]
        yield _budget_alert(status, "refusal", "critical", title, lines, new)


def _count_rejections(budget: Budget, window: CallWindow) -> Counter[str | None]:
    calls: Counter[str | None] = Counter()
    groups = window.counts(
        ["rejected_by", "rejected_limit_nanos", budget.per or "error"], _MAX_REJECTIONS
    )
    for (name, limit_nanos, value), count in groups.items():
        if (name, limit_nanos) == (budget.name, budget.limit_nanos):
            calls[str(value) if budget.per and value else None] += count
    return calls


def check_forecasts(context: RuleContext) -> Iterator[PendingAlert]:
    for status in context.budget_statuses:
        budget, limit = status.budget, status.budget.limit_nanos
        if (
            budget.period not in ("week", "month")
            or budget.per in _TOO_ERRATIC_TO_FORECAST
            or _has_ended(context, status)
            or not context.has_baseline(context.today)
        ):
            continue
        prefix = _key_prefix("forecast", status)
        over = {
            f"{prefix}{allowance.value!r}": allowance
            for allowance in status.allowances
            if allowance.used_nanos < limit
            and (allowance.forecast_nanos or 0) * 100 > context.options.forecast_percent * limit
        }
        if not (new := context.new_keys(over)):
            continue
        allowances = [allowance for name, allowance in over.items() if name in new]
        highest_forecast = max(allowance.forecast_nanos or 0 for allowance in allowances)
        title = (
            f"{_describe_budget(budget, allowances)} on course for {'up to ' * (len(new) > 1)}"
            f"{format_usd(highest_forecast)} of {format_usd(limit)}"
        )
        lines = [
            "That is at the pace of the last seven days.",
            *_usage_lines(context, status, allowances),
        ]
        yield _budget_alert(status, "forecast", "warning", title, lines, new)


def _key_prefix(rule: str, status: BudgetStatus) -> str:
    """Include the limit in the key, so that changing the limit lets the rule fire again."""
    budget = status.budget
    return dedup_key(
        rule, budget.name, budget.period, status.period, budget.per, budget.limit_nanos
    )


def _budget_alert(
    status: BudgetStatus,
    rule: RuleName,
    level: AlertLevel,
    title: str,
    lines: list[str],
    keys: set[str],
) -> PendingAlert:
    subject = dedup_key(rule, status.budget.name, status.period) if status.budget.per else None
    alert = PendingAlert(
        rule=rule, level=level, title=title, lines=lines, dedup_keys=list(keys), subject=subject
    )
    return alert if status.resets_ms else replace(alert, quiet_ms=FOREVER_MS)


def _has_ended(context: RuleContext, status: BudgetStatus) -> bool:
    return status.resets_ms is not None and status.resets_ms <= context.now_ms


def _describe_values(budget: Budget, values: list[str | None]) -> str:
    per = budget.per or ""
    noun = f"{quote(per.removeprefix(TAG_PREFIX))} tag" if per.startswith(TAG_PREFIX) else per
    if len(values) > 1:
        return format_count(len(values), noun)
    return f"{noun} {quote(values[0])}" if values[0] else f"calls with no {noun}"


def _describe_budget(budget: Budget, allowances: list[Allowance]) -> str:
    name = f"Budget {quote(budget.name)}"
    return (
        f"{name}: {_describe_values(budget, [a.value for a in allowances])}" if budget.per else name
    )


def _usage_lines(
    context: RuleContext, status: BudgetStatus, allowances: list[Allowance]
) -> list[str]:
    budget, lines = status.budget, []
    for allowance in allowances[:MAX_LISTED]:
        line = f"{format_usd(allowance.used_nanos)} of {format_usd(budget.limit_nanos)} used"
        if allowance.assumed_nanos:
            line += f", {format_usd(allowance.assumed_nanos)} of it assumed"
        lines.append(f"{quote(allowance.value)}: {line}." if budget.per else f"{line}.")
    lines = truncate_list(lines, len(allowances)) + unpriced_note(
        sum(a.not_priced for a in allowances)
    )
    if status.resets_ms is None:
        return [*lines, "It never resets."]
    resets = from_ms(status.resets_ms).astimezone(context.zone)
    verb = "ended" if _has_ended(context, status) else "resets"
    return [*lines, f"The period {status.period} {verb} at {resets:%Y-%m-%d %H:%M %Z}."]
