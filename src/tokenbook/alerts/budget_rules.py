"""Rules for budgets that reach a threshold, reject a call, or are forecast to be exceeded."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tokenbook.alerts.alert import FOREVER_MS, MAX_LISTED, AlertLevel, PendingAlert
from tokenbook.alerts.context import TIME_FORMAT, RuleContext, dedup_key, has_forecast_alerts
from tokenbook.alerts.wording import quote, truncate_list, unpriced_note
from tokenbook.budgets.amounts import Amounts
from tokenbook.budgets.rejected_calls import recent_rejections
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.status import Allowance, BudgetStatus, fullest_first
from tokenbook.config.sections import Budget
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.errors import count_text
from tokenbook.model.money import encode_json
from tokenbook.model.periods import from_ms
from tokenbook.model.units import USD


def check_thresholds(context: RuleContext) -> Iterator[PendingAlert]:
    for status in context.budget_statuses:
        budget, percents = status.budget, sorted(set(status.budget.thresholds))
        reached = {
            _key("threshold", budget, allowance, percent): (allowance, percent)
            for allowance in status.allowances
            for percent in percents
            if 0 < allowance.used_nanos * 100 >= percent * allowance.total_nanos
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
        alert = PendingAlert("threshold", title, lines, list(new), level)
        yield _for_budget(status, alert, highest.values())


def check_rejections(context: RuleContext) -> Iterator[PendingAlert]:
    """A blocking budget stops short of its limit, so the 100% threshold may never fire."""
    for status in context.budget_statuses:
        budget = status.budget
        if budget.action != "block" or (budget.is_rate_limit and _has_ended(context, status)):
            continue
        rejected, counts = dict[str, Allowance](), Counter[str]()
        scope, span = BudgetScope(budget, context.zone), (context.recent_from_ms, context.now_ms)
        for allowance, count in recent_rejections(context.store, scope, status, *span):
            rejected[key := _key("refusal", budget, allowance)] = allowance
            counts[key] += count
        if not (new := context.new_keys(rejected)):
            continue
        allowances = sorted((rejected[key] for key in new), key=fullest_first)
        title = f"Budget {quote(budget.name)} is rejecting calls"
        if budget.per:
            title += f" for {_describe_values(budget, [each.value for each in allowances])}"
        calls, verb = sum(counts[key] for key in new), "cost" if budget.unit == USD else "used"
        lines = [f"{count_text(calls)} could have {verb} more than was left."]
        lines += _usage_lines(context, status, allowances)
        alert = PendingAlert("refusal", title, lines, list(new), "critical")
        yield _for_budget(status, alert, ((each, None) for each in allowances))


def check_forecasts(context: RuleContext) -> Iterator[PendingAlert]:
    for status in context.budget_statuses:
        budget, percent = status.budget, context.options.forecast_percent
        if not has_forecast_alerts(budget):
            continue
        if _has_ended(context, status) or not context.has_baseline(context.today):
            continue
        over = {
            _key("forecast", budget, allowance): allowance
            for allowance in status.allowances
            if allowance.used_nanos < allowance.total_nanos
            and (allowance.forecast_nanos or 0) * 100 > percent * allowance.total_nanos
        }
        if not (new := context.new_keys(over)):
            continue
        allowances = [allowance for key, allowance in over.items() if key in new]
        worst = max(allowances, key=lambda allowance: allowance.forecast_nanos or 0)
        share = context.share(worst.forecast_nanos or 0, worst.total_nanos, budget.unit)
        amount = f"{'up to ' * (len(new) > 1)}{share}"
        title = f"{_describe_budget(budget, allowances)} on course for {amount}"
        lines = ["That is at the pace of the last seven days, without any one-off incident."]
        lines += _usage_lines(context, status, allowances)
        alert = PendingAlert("forecast", title, lines, list(new))
        yield _for_budget(status, alert, ((each, None) for each in allowances))


def _key(rule: str, budget: Budget, allowance: Allowance, percent: int | str = "") -> str:
    """Include the total in the key, so that a new limit or credit lets the rule fire again."""
    period, total = allowance.period.name, allowance.total_nanos
    if budget.is_rate_limit:  # It is reported once a day, and not for every minute.
        period = str(allowance.period.first_day)
    period += budget.unit * (budget.unit != USD)
    terms = dedup_key(rule, budget.name, budget.period, period, budget.per, total)
    return f"{terms}{percent}{allowance.value!r}"


def _for_budget(
    status: BudgetStatus, alert: PendingAlert, allowances: Iterable[tuple[Allowance, int | None]]
) -> PendingAlert:
    """Each allowance comes with the threshold that it has reached, if the alert is about that."""
    budget = status.budget
    lines = (_webhook_entry(budget, *each) for each in allowances)
    alert = replace(alert, budget=budget.name, allowances="\n".join(lines))
    if budget.per:
        period = status.first_day if budget.is_rate_limit else status.period
        alert = replace(alert, subject=dedup_key(alert.rule, budget.name, period))
    return alert if status.resets_ms else replace(alert, quiet_ms=FOREVER_MS)


def _webhook_entry(budget: Budget, allowance: Allowance, threshold: int | None) -> str:
    resets_ms = allowance.period.resets_ms
    entry = {
        "per": budget.per,
        "value": allowance.value,
        "threshold": threshold,
        "period": allowance.period.name,
        "resets_at": resets_ms and from_ms(resets_ms),
        "amounts": Amounts.of(allowance, budget.unit),
    }
    return encode_json(entry).decode()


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
        line = f"{context.share(allowance.used_nanos, allowance.total_nanos, budget.unit)} used"
        if allowance.total_nanos > allowance.limit_nanos:
            line += ", counting credit"
        if allowance.assumed_nanos:
            line += f", {context.money(allowance.assumed_nanos, budget.unit)} of it assumed"
        lines.append(f"{quote(allowance.value)}: {line}." if budget.per else f"{line}.")
    lines = truncate_list(lines, len(allowances))
    lines += unpriced_note(sum(allowance.not_priced for allowance in allowances))
    period, *others = {allowance.period for allowance in allowances}
    if period.resets_ms is None:
        return [*lines, "It never resets."]
    if others:
        return [*lines, "They have periods of their own."]
    resets = context.local_time(period.resets_ms)
    verb = "ended" if _has_ended(context, status) else "resets"
    return [*lines, f"The period {period.name} {verb} at {resets:{TIME_FORMAT}}."]
