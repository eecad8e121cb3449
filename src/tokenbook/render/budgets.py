"""Renders the status of budgets, and the history of alerts, as text."""

from collections.abc import Iterable
from datetime import tzinfo
from typing import Any

from tokenbook.alerts.alert import Alert, Delivery
from tokenbook.budgets.status import Allowance, BudgetStatus
from tokenbook.config.sections import Budget
from tokenbook.model.money import usd_text
from tokenbook.model.periods import from_ms
from tokenbook.render.tables import UNKNOWN_CELL, TextColumn, format_amounts, print_table, printable
from tokenbook.reports.queries import UNTAGGED_LABEL


def alerts_text(alerts: Iterable[Alert], zone: tzinfo) -> str:
    blocks = []
    for alert in alerts:
        lines = [*alert.body.split("\n"), *map(_delivery_text, alert.deliveries)]
        time = from_ms(alert.time_ms).astimezone(zone)
        blocks.append("\n    ".join([f"{time:%Y-%m-%d %H:%M}  {alert.title}", *lines]))
    return "\n\n".join(blocks)


def _delivery_text(delivery: Delivery) -> str:
    if delivery.delivered_ms:
        return f"Sent to {delivery.channel}."
    failure = f": on attempt {delivery.attempts:,}, {delivery.failure}" if delivery.failure else ""
    return f"Not yet sent to {delivery.channel}{failure}."


def alert_json(alert: Alert) -> dict[str, Any]:
    return {
        "id": alert.id,
        "time": from_ms(alert.time_ms),
        **{name: getattr(alert, name) for name in ("rule", "level", "title", "body", "status")},
        "deliveries": [
            {
                "channel": delivery.channel,
                "attempts": delivery.attempts,
                "delivered_at": delivery.delivered_ms and from_ms(delivery.delivered_ms),
                "failure": delivery.failure,
            }
            for delivery in alert.deliveries
        ],
    }


_PERIODS = {"day": "a day", "week": "a week", "month": "a month", "total": "in all"}
_AMOUNTS = ("spent", "assumed", "held", "remaining", "forecast")


def budget_limit_text(budget: Budget) -> str:
    """Describe a budget, as in "$5 a day for each user, where feature=chat"."""
    each = f" for each {budget.per}" if budget.per else ""
    conditions = ", ".join(
        f"{name}{'!=' if is_negated else '='}{'|'.join(v or UNTAGGED_LABEL for v in values)}"
        for name, values, is_negated in budget.conditions()
    )
    limit = f"${usd_text(budget.limit_nanos)} {_PERIODS[budget.period]}"
    return limit + each + (f", where {conditions}" if conditions else "")


def used_percent(allowance: Allowance) -> str:
    """Round down, so that 100% appears only when the allowance is used up."""
    limit = allowance.limit_nanos
    return f"{allowance.used_nanos * 100 // limit:,}%" if limit else UNKNOWN_CELL


def print_budget_status(status: BudgetStatus, max_rows: int | None) -> None:
    budget, shown = status.budget, status.allowances[:max_rows]
    period_end = f", until the end of {status.last_day}" if status.last_day else ""
    action = "Blocks" if budget.action == "block" else "Alerts"
    print(printable(f"{budget.name}: {budget_limit_text(budget)}{period_end}. {action}."))
    columns = []
    if budget.per:
        values = [printable(allowance.value or UNTAGGED_LABEL) for allowance in shown]
        columns.append(TextColumn(budget.per, values, numeric=False, shrinks=True))
    for name in _AMOUNTS:
        nanos = [getattr(allowance, f"{name}_nanos") for allowance in shown]
        cells = [
            cell.replace("unknown", UNKNOWN_CELL).replace("$-", "-$")
            for cell in format_amounts(nanos)
        ]
        columns.append(TextColumn(name, cells))
    columns.append(TextColumn("used", list(map(used_percent, shown))))
    columns.append(
        TextColumn("not priced", [f"{a.not_priced or '':}" for a in shown], expendable=1)
    )
    print_table(columns)
    if left_out := len(status.allowances) - len(shown):
        print(f"And {left_out:,} more. --all shows them.")
