"""`tokenbook.savings`: the command's findings, for a program or a notebook."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, tzinfo
from decimal import Decimal
from typing import Any

from tokenbook.capture.tracker.switch import home_in_use
from tokenbook.core.periods import zone_named
from tokenbook.operations.books import open_books
from tokenbook.operations.savings import find_savings
from tokenbook.reports.arguments import parse_query
from tokenbook.reports.savings.result import Savings
from tokenbook.views.python_report import _conditions, _day
from tokenbook.views.savings import savings_text


def _with_decimals(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _with_decimals(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_decimals, value))
    return Decimal(value) if name.endswith("_usd") and value is not None else value


class PythonSavings(Mapping[str, Any]):
    """The keys of the command's JSON. Amounts are Decimals."""

    def __init__(self, found: Savings) -> None:
        self._found = found
        self._items: dict[str, Any] = _with_decimals(found.to_json())
        self.findings: list[dict[str, Any]] = self._items["findings"]
        # The finding to try first, where the JSON has only its name.
        self.first = next((f for f in self.findings if f["lever"] == self["first"]), None)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def to_json(self) -> dict[str, Any]:
        """What `tokenbook savings --format json` prints, with amounts as text."""
        return self._found.to_json()

    def __repr__(self) -> str:
        return savings_text(self._found) if self._found.models.lines else "No calls."


def savings(
    *,
    since: str | date | None = None,
    until: str | date | None = None,
    where: Mapping[str, object] | str | Iterable[str] = (),
    tz: str | tzinfo | None = None,
) -> PythonSavings:
    """Find what to cut first as `tokenbook savings` does. The arguments are those of `report`."""
    if process := sys.modules.get("tokenbook.capture.tracker.process"):
        process.flush_journals()
    with open_books(home_in_use()) as books:
        zone = zone_named(str(tz) if tz else books.prices.settings.timezone)
        query = parse_query(zone, (), _conditions(where), _day(since), _day(until))
        return PythonSavings(find_savings(books, query))
