"""Budgets that pass a threshold, refuse a call, or are on course to run over."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from tokenbook.alerts.alert import FOREVER_MS, PendingAlert
from tokenbook.alerts.context import RuleContext, dedup_key
from tokenbook.alerts.text import MOST_LISTED, counted, doubts, format_usd, listed, quoted
from tokenbook.budgets.rejections import EXCEEDED
from tokenbook.budgets.status import Allowance, BudgetStatus
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Filter
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.periods import from_ms

# One person's week says little of their month.
_TOO_ERRATIC_TO_FORECAST = ("user", "session")
_REFUSED = Filter("error", (EXCEEDED,))
_MOST_REFUSALS = 50_000


def check_thresholds(moment: RuleContext) -> Iterator[PendingAlert]:
    for standing in moment.standings:
        budget, limit = standing.budget, standing.budget.limit_nanos
        prefix, percents = _identity("threshold", standing), sorted(set(budget.thresholds))
        reached = {
            f"{prefix}{percent}{allowance.value!r}": (allowance, percent)
            for allowance in standing.allowances
            for percent in percents
            if allowance.used_nanos > 0 and allowance.used_nanos * 100 >= percent * limit
        }
        if not (new := moment.untold(reached)):
            continue
        # Fullest first, and of the thresholds that one allowance has passed, the highest.
        highest = {found[0].value: found for name, found in reached.items() if name in new}
        allowances = [allowance for allowance, _ in highest.values()]
        at = Counter(percent for _, percent in highest.values())
        if len(at) > 1:
            title = f"{_who(budget, allowances)} reached {min(at)}% or more"
            parts = (f"{at[percent]:,} at {percent}%" for percent in sorted(at)[::-1][:MOST_LISTED])
            summary = [f"{', '.join(parts)}."]
        else:
            title, summary = f"{_who(budget, allowances)} reached {max(at)}%", []
        yield _finding(
            standing,
            PendingAlert(
                rule="threshold",
                level="critical" if max(at) >= 100 else "warning",
                title=title,
                lines=summary + _use(moment, standing, allowances),
                facts=list(new),
            ),
        )


def check_rejections(moment: RuleContext) -> Iterator[PendingAlert]:
    """A block budget stops short of its limit, so it may never reach 100%."""
    for standing in moment.standings:
        budget = standing.budget
        if budget.action != "block":
            continue
        start_ms, end_ms = moment.news_from_ms, moment.now_ms + 1
        if standing.first_day and standing.resets_ms:
            start_ms = max(start_ms, moment.start_ms(standing.first_day))
            end_ms = min(end_ms, standing.resets_ms)
        calls = _refused_by(budget, CallWindow(moment.store, start_ms, end_ms, _REFUSED))
        prefix = _identity("refusal", standing)
        refused = {f"{prefix}{value!r}": value for value in calls}
        if not (new := moment.untold(refused)):
            continue
        calls = Counter({refused[name]: calls[refused[name]] for name in new})
        allowances = [allowance for allowance in standing.allowances if allowance.value in calls]
        title = f"Budget {quoted(budget.name)} is refusing calls"
        if budget.per:
            title += f" for {_values(budget, list(calls))}"
        lines = [
            f"{counted(calls.total(), 'call')} could have cost more than was left.",
            *_use(moment, standing, allowances),
        ]
        yield _finding(
            standing,
            PendingAlert(
                rule="refusal", level="critical", title=title, lines=lines, facts=list(new)
            ),
        )


def _refused_by(budget: Budget, span: CallWindow) -> Counter[str | None]:
    calls: Counter[str | None] = Counter()
    found = span.counts(
        ["rejected_by", "rejected_limit_nanos", budget.per or "error"], _MOST_REFUSALS
    )
    for (name, limit_nanos, value), count in found.items():
        if (name, limit_nanos) == (budget.name, budget.limit_nanos):
            calls[str(value) if budget.per and value else None] += count
    return calls


def check_forecasts(moment: RuleContext) -> Iterator[PendingAlert]:
    for standing in moment.standings:
        budget, limit = standing.budget, standing.budget.limit_nanos
        if (
            budget.period not in ("week", "month")
            or budget.per in _TOO_ERRATIC_TO_FORECAST
            or _has_ended(moment, standing)
            or not moment.has_norm(moment.today)
        ):
            continue
        prefix = _identity("forecast", standing)
        over = {
            f"{prefix}{allowance.value!r}": allowance
            for allowance in standing.allowances
            if allowance.used_nanos < limit
            and (allowance.forecast_nanos or 0) * 100 > moment.tuning.forecast_percent * limit
        }
        if not (new := moment.untold(over)):
            continue
        allowances = [allowance for name, allowance in over.items() if name in new]
        most = max(allowance.forecast_nanos or 0 for allowance in allowances)
        title = (
            f"{_who(budget, allowances)} on course for {'up to ' * (len(new) > 1)}"
            f"{format_usd(most)} of {format_usd(limit)}"
        )
        lines = ["That is at the pace of the last seven days.", *_use(moment, standing, allowances)]
        yield _finding(
            standing, PendingAlert(rule="forecast", title=title, lines=lines, facts=list(new))
        )


def _identity(rule: str, standing: BudgetStatus) -> str:
    """With the limit in it, so that another limit arms the rule again."""
    budget = standing.budget
    return dedup_key(
        rule, budget.name, budget.period, standing.period, budget.per, budget.limit_nanos
    )


def _finding(standing: BudgetStatus, found: PendingAlert) -> PendingAlert:
    if standing.budget.per:
        found = replace(found, subject=dedup_key(found.rule, standing.budget.name, standing.period))
    return found if standing.resets_ms else replace(found, quiet_ms=FOREVER_MS)


def _has_ended(moment: RuleContext, standing: BudgetStatus) -> bool:
    return standing.resets_ms is not None and standing.resets_ms <= moment.now_ms


def _values(budget: Budget, values: list[str | None]) -> str:
    per = budget.per or ""
    noun = f"{quoted(per.removeprefix(TAG_PREFIX))} tag" if per.startswith(TAG_PREFIX) else per
    if len(values) > 1:
        return counted(len(values), noun)
    return f"{noun} {quoted(values[0])}" if values[0] else f"calls with no {noun}"


def _who(budget: Budget, allowances: list[Allowance]) -> str:
    name = f"Budget {quoted(budget.name)}"
    return f"{name}: {_values(budget, [a.value for a in allowances])}" if budget.per else name


def _use(moment: RuleContext, standing: BudgetStatus, allowances: list[Allowance]) -> list[str]:
    budget, lines = standing.budget, []
    for allowance in allowances[:MOST_LISTED]:
        line = f"{format_usd(allowance.used_nanos)} of {format_usd(budget.limit_nanos)} used"
        if allowance.assumed_nanos:
            line += f", {format_usd(allowance.assumed_nanos)} of it assumed"
        lines.append(f"{quoted(allowance.value)}: {line}." if budget.per else f"{line}.")
    lines = listed(lines, len(allowances)) + doubts(sum(a.not_priced for a in allowances))
    if standing.resets_ms is None:
        return [*lines, "It never resets."]
    resets = from_ms(standing.resets_ms).astimezone(moment.zone)
    verb = "ended" if _has_ended(moment, standing) else "resets"
    return [*lines, f"The period {standing.period} {verb} at {resets:%Y-%m-%d %H:%M %Z}."]
