"""Budgets as text."""

from tokenbook.budgets.status import Allowance, BudgetStatus
from tokenbook.config.sections import Budget
from tokenbook.model.money import usd_text
from tokenbook.render.tables import NOT_KNOWN, Column, amounts, print_table, printable
from tokenbook.reports.queries import UNTAGGED_LABEL

_PERIODS = {"day": "a day", "week": "a week", "month": "a month", "total": "in all"}
_AMOUNTS = ("spent", "assumed", "held", "remaining", "forecast")


def terms(budget: Budget) -> str:
    """As in "$5 a day for each user, where feature=chat"."""
    each = f" for each {budget.per}" if budget.per else ""
    conditions = ", ".join(
        f"{name}{'!=' if leaves_out else '='}{'|'.join(v or UNTAGGED_LABEL for v in values)}"
        for name, values, leaves_out in budget.conditions()
    )
    limit = f"${usd_text(budget.limit_nanos)} {_PERIODS[budget.period]}"
    return limit + each + (f", where {conditions}" if conditions else "")


def used_percent(allowance: Allowance) -> str:
    """Rounded down, so that 100% means used up."""
    limit = allowance.limit_nanos
    return f"{allowance.used_nanos * 100 // limit:,}%" if limit else NOT_KNOWN


def print_standing(standing: BudgetStatus, most: int | None) -> None:
    budget, shown = standing.budget, standing.allowances[:most]
    ends = f", until the end of {standing.last_day}" if standing.last_day else ""
    action = "Blocks" if budget.action == "block" else "Alerts"
    print(printable(f"{budget.name}: {terms(budget)}{ends}. {action}."))
    columns = []
    if budget.per:
        values = [printable(allowance.value or UNTAGGED_LABEL) for allowance in shown]
        columns.append(Column(budget.per, values, numeric=False, shrinks=True))
    for name in _AMOUNTS:
        nanos = [getattr(allowance, f"{name}_nanos") for allowance in shown]
        cells = [cell.replace("unknown", NOT_KNOWN).replace("$-", "-$") for cell in amounts(nanos)]
        columns.append(Column(name, cells))
    columns.append(Column("used", list(map(used_percent, shown))))
    columns.append(Column("not priced", [f"{a.not_priced or '':}" for a in shown], expendable=1))
    print_table(columns)
    if left_out := len(standing.allowances) - len(shown):
        print(f"And {left_out:,} more. --all shows them.")
