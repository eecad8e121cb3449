"""Describes budgets in words, for the command line and the dashboard."""

from decimal import Decimal

from tokenbook.config.sections import Budget
from tokenbook.model.money import usd_text
from tokenbook.render.tables import UNKNOWN_CELL
from tokenbook.reports.queries import UNTAGGED_LABEL

_PERIODS = {"day": "a day", "week": "a week", "month": "a month", "total": "in total"}


def budget_limit_text(budget: Budget) -> str:
    """Return text such as "$5 a day for each user, where feature=chat"."""
    each = f" for each {budget.per}" if budget.per else ""
    conditions = ", ".join(
        f"{name}{'!=' if excludes else '='}{'|'.join(v or UNTAGGED_LABEL for v in values)}"
        for name, values, excludes in budget.conditions()
    )
    limit = f"${usd_text(budget.limit_nanos)} {_PERIODS[budget.period]}"
    return limit + each + (f", where {conditions}" if conditions else "")


def used_percent(used_usd: Decimal, limit_usd: Decimal) -> str:
    """The percentage is rounded down, so that 100% means that nothing is left."""
    return f"{used_usd * 100 // limit_usd:,}%" if limit_usd else UNKNOWN_CELL
