"""What is planted in the demo, and where it shows."""

from datetime import date, timedelta
from typing import NamedTuple

from tokenbook.demo.features import SPIKE


class Find(NamedTuple):
    what: str
    page: str
    command: str


def things_to_find(today: date) -> list[Find]:
    spike = today - timedelta(SPIKE)
    return [
        Find(
            f"Who caused the spike on {spike}?",
            "Overview",
            f"report --by user,feature --since {spike} --until {spike}",
        ),
        Find("Why is spend up?", "Insights", "explain"),
        Find("What should be cut first?", "Insights", "savings"),
        Find("Which budget is about to run out?", "Budgets", "budgets"),
        Find(
            "Why is OpenAI's bill above the ledger?",
            "Bills",
            "reconcile openai --since 30d --no-fetch",
        ),
        Find("Which model has no price?", "Prices", "doctor"),
    ]
