"""`tokenbook.savings`: the command's findings, for a program or a notebook."""

from datetime import tzinfo
from decimal import Decimal
from typing import Any

from tokenbook.render.savings import savings_text
from tokenbook.reports.savings.result import Savings
from tokenbook.sdk.python_answers import Answer, Day, Where, open_query
from tokenbook.services.reports import find_savings


def _with_decimals(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _with_decimals(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_decimals, value))
    return Decimal(value) if name.endswith("_usd") and value is not None else value


class PythonSavings(Answer):
    """The keys of the command's JSON. Amounts are Decimals."""

    def __init__(self, found: Savings) -> None:
        self._found = found
        self._items = _with_decimals(found.to_json())
        self.findings: list[dict[str, Any]] = self._items["findings"]
        # The finding to try first, where the JSON has only its name.
        self.first = next((f for f in self.findings if f["lever"] == self["first"]), None)

    def to_json(self) -> dict[str, Any]:
        """What `tokenbook savings --format json` prints, with amounts as text."""
        return self._found.to_json()

    def __repr__(self) -> str:
        return savings_text(self._found) if self._found.models.lines else "No calls."


def savings(
    *,
    since: Day = None,
    until: Day = None,
    where: Where = (),
    tz: str | tzinfo | None = None,
) -> PythonSavings:
    """Find what to cut first as `tokenbook savings` does. The arguments are those of `report`."""
    with open_query((), since, until, where, tz) as (books, query):
        return PythonSavings(find_savings(books, query))
