"""How a refused call's row says which limit turned it down."""

from tokenbook.core.budget import Budget
from tokenbook.core.money import usd_text


def refusal_note(budget: Budget) -> str:
    """Its `usage_note`. The limit is in it, so that it says nothing of one raised later."""
    return f"refused by the ${usd_text(budget.limit_nanos)} budget {budget.name!r}"
