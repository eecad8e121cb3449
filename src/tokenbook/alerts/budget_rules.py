"""Rules for budgets that reach a threshold, reject a call, or are forecast to be exceeded."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from tokenbook.alerts.alert import FOREVER_MS, MAX_LISTED, AlertLevel, PendingAlert
from tokenbook.alerts.context import TIME_FORMAT, RuleContext, dedup_key
from tokenbook.alerts.wording import format_usd, quote, truncate_list, unpriced_note
from tokenbook.budgets.rejections import EXCEEDED
from tokenbook.budgets.status import Allowance, BudgetStatus
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Filter
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.errors import count_text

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
        highest = {pair[0].value: pair for key, pair in reached.items() if key in new}
        allowances = [allowance for allowance, _ in highest.values()]
        counts = Counter(percent for _, percent in highest.values())
        title = f"{_describe_budget(budget, allowances)} reached {min(counts)}%"
        lines = _usage_lines(context, status, allowances)
        if len(counts) > 1:
            title += " or more"
            listed = sorted(counts, reverse=True)[:MAX_LISTED]
            lines.insert(0, ", ".join(f"{counts[p]:,} at {p}%" for p in listed) + ".")
        level: AlertLevel = "critical" if max(counts) >= 100 else "warning"
        yield _for_budget(status, PendingAlert("threshold", title, lines, list(new), level))


def check_rejections(context: RuleContext) -> Iterator[PendingAlert]:
    """A blocking budget stops short of its limit, so the 100% threshold may never fire."""
    for status in context.budget_statuses:
        budget = status.budget
        if budget.action != "block":
            continue
        start_ms = context.recent_from_ms
        if status.first_day and status.resets_ms:
            start_ms = max(start_ms, context.start_ms(status.first_day))
        window = context.window(start_ms, _REJECTED, end_ms=status.resets_ms)
        calls = _count_rejections(budget, window)
        prefix = _key_prefix("refusal", status)
        rejected = {f"{prefix}{value!r}": value for value in calls}
        if not (new := context.new_keys(rejected)):
            continue
        calls = Counter({rejected[key]: calls[rejected[key]] for key in new})
        allowances = [allowance for allowance in status.allowances if allowance.value in calls]
        title = f"Budget {quote(budget.name)} is rejecting calls"
        if budget.per:
            title += f" for {_describe_values(budget, list(calls))}"
        lines = [f"{count_text(calls.total())} could have cost more than was left."]
        lines += _usage_lines(context, status, allowances)
        yield _for_budget(status, PendingAlert("refusal", title, lines, list(new), "critical"))


def _count_rejections(budget: Budget, window: CallWindow) -> Counter[str | None]:
    calls: Counter[str | None] = Counter()
    fields = ["rejected_by", "rejected_limit_nanos", budget.per or "error"]
    for (name, limit_nanos, value), count in window.counts(fields, _MAX_REJECTIONS).items():
        if (name, limit_nanos) == (budget.name, budget.limit_nanos):
            calls[str(value) if budget.per and value else None] += count
    return calls


def check_forecasts(context: RuleContext) -> Iterator[PendingAlert]:
    for status in context.budget_statuses:
        budget, limit = status.budget, status.budget.limit_nanos
        if budget.period not in ("week", "month") or budget.per in _TOO_ERRATIC_TO_FORECAST:
            continue
        if _has_ended(context, status) or not context.has_baseline(context.today):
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
        allowances = [allowance for key, allowance in over.items() if key in new]
        highest = format_usd(max(allowance.forecast_nanos or 0 for allowance in allowances))
        amount = f"{'up to ' * (len(new) > 1)}{highest} of {format_usd(limit)}"
        title = f"{_describe_budget(budget, allowances)} on course for {amount}"
        lines = ["That is at the pace of the last seven days."]
        lines += _usage_lines(context, status, allowances)
        yield _for_budget(status, PendingAlert("forecast", title, lines, list(new)))


def _key_prefix(rule: str, status: BudgetStatus) -> str:
    """Include the limit in the key, so that changing the limit lets the rule fire again."""
    budget, period = status.budget, status.period
    return dedup_key(rule, budget.name, budget.period, period, budget.per, budget.limit_nanos)


def _for_budget(status: BudgetStatus, alert: PendingAlert) -> PendingAlert:
    if status.budget.per:
        alert = replace(alert, subject=dedup_key(alert.rule, status.budget.name, status.period))
    return alert if status.resets_ms else replace(alert, quiet_ms=FOREVER_MS)


def _has_ended(context: RuleContext, status: BudgetStatus) -> bool:
    return status.resets_ms is not None and status.resets_ms <= context.now_ms


def _describe_values(budget: Budget, values: list[str | None]) -> str:
    per = budget.per or ""
    noun = f"{quote(per.removeprefix(TAG_PREFIX))} tag" if per.startswith(TAG_PREFIX) else per
    if len(values) > 1:
        return count_text(len(values), noun)
    return f"{noun} {quote(values[0])}" if values[0] else f"calls with no {noun}"


def _describe_budget(budget: Budget, allowances: list[Allowance]) -> str:
    name, values = f"Budget {quote(budget.name)}", [allowance.value for allowance in allowances]
    return f"{name}: {_describe_values(budget, values)}" if budget.per else name


def _usage_lines(
    context: RuleContext, status: BudgetStatus, allowances: list[Allowance]
) -> list[str]:
    budget, lines = status.budget, []
    for allowance in allowances[:MAX_LISTED]:
        line = f"{format_usd(allowance.used_nanos)} of {format_usd(budget.limit_nanos)} used"
        if allowance.assumed_nanos:
            line += f", {format_usd(allowance.assumed_nanos)} of it assumed"
        lines.append(f"{quote(allowance.value)}: {line}." if budget.per else f"{line}.")
    lines = truncate_list(lines, len(allowances))
    lines += unpriced_note(sum(allowance.not_priced for allowance in allowances))
    if status.resets_ms is None:
        return [*lines, "It never resets."]
    resets = context.local_time(status.resets_ms)
    verb = "ended" if _has_ended(context, status) else "resets"
    return [*lines, f"The period {status.period} {verb} at {resets:{TIME_FORMAT}}."]
