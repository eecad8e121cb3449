"""What `tokenbook.report` and `tokenbook.savings` share: their arguments, and their mapping."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, tzinfo
from decimal import Decimal
from html import escape
from importlib import import_module
from typing import Any

from tokenbook.ledger.query import Query
from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.model.periods import load_zone
from tokenbook.render import report as report_table
from tokenbook.render.savings import savings_text
from tokenbook.reports.queries import DEFAULT_GROUPING, parse_query
from tokenbook.reports.report import Report, build_report
from tokenbook.reports.savings.result import Savings
from tokenbook.sdk.instrument import ledger_home
from tokenbook.sdk.tag_scope import format_tag_value
from tokenbook.services.context import AppContext, open_context
from tokenbook.services.reports import find_savings

Day = str | date | None
Where = Mapping[str, object] | str | Iterable[str]


class Answer(Mapping[str, Any]):
    _items: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


@contextmanager
def open_query(
    by: Iterable[str], since: Day, until: Day, where: Where, tz: str | tzinfo | None
) -> Iterator[tuple[AppContext, Query]]:
    """The books have this process's latest calls too."""
    if process := sys.modules.get("tokenbook.sdk.process"):
        process.flush_journals()
    with open_context(ledger_home()) as books:
        zone = load_zone(str(tz) if tz else books.prices.settings.timezone)
        yield books, parse_query(zone, by, _conditions(where), _day(since), _day(until))


def _day(given: Day) -> str | None:
    if isinstance(given, datetime):
        raise InputError("A report covers whole days. Pass a date, as datetime.date() gives.")
    return None if given is None else str(given)


def _conditions(where: Where) -> Iterable[str]:
    if not isinstance(where, Mapping):
        return [where] if isinstance(where, str) else where
    conditions = []
    for name, given in where.items():
        values = given if isinstance(given, (list, tuple, set, frozenset)) else [given]
        if not values:
            raise InputError(f"where[{name!r}] lists no value.")
        conditions += [f"{name}={format_tag_value(name, value) or ''}" for value in values]
    return conditions


def _with_decimals(row: dict[str, Any]) -> dict[str, Any]:
    amounts = (name for name in row if name.endswith("_usd") and ":" not in name)
    return row | {name: Decimal(row[name]) for name in amounts if row[name] is not None}


class PythonReport(Answer):
    """The keys of the command's JSON, as items and as attributes. Amounts are Decimals."""

    def __init__(self, found: Report) -> None:
        self._found = found
        document = found.to_json()
        self.rows = [_with_decimals(row) for row in document["rows"]]
        self.total = _with_decimals(document["total"])
        self.timezone: str = document["timezone"]
        self.notes: list[str] = document["notes"]
        self._items = document | {"rows": self.rows, "total": self.total}

    def to_json(self) -> dict[str, Any]:
        """What `tokenbook report --format json` prints, with amounts as text."""
        return self._found.to_json()

    def to_dataframe(self) -> Any:
        """A pandas DataFrame of the rows. Amounts stay Decimals, and an unknown count is NA."""
        try:
            pandas = import_module("pandas")
        except ImportError:
            raise TokenbookError("to_dataframe() needs pandas. Install it first.") from None
        names, rows = report_table.flat_table(self._found)
        frame = pandas.DataFrame(list(map(_with_decimals, rows)), columns=names, dtype=object)
        figures = names[len(self._found.query.by) :]
        return frame.astype({name: "Int64" for name in figures if not name.endswith("_usd")})

    def __repr__(self) -> str:
        return report_table.report_text(self._found) if self.rows else "No calls."

    def _repr_html_(self) -> str:
        if not self.rows:
            return "<p>No calls.</p>"
        columns = report_table.report_columns(self._found)
        sides = ["right" if column.numeric else "left" for column in columns]

        def line(tag: str, cells: Iterable[str]) -> str:
            pairs = zip(sides, map(escape, cells), strict=True)
            return "".join(f'<{tag} style="text-align:{s}">{text}</{tag}>' for s, text in pairs)

        head = line("th", (column.title for column in columns))
        lines = [line("td", cells) for cells in zip(*(c.cells for c in columns), strict=True)]
        body = "".join(f"<tr>{cells}</tr>" for cells in lines)
        remarks = "".join(f"<p>{escape(r)}</p>" for r in report_table.report_notes(self._found))
        # The classes keep a notebook from reading what lies between two $ signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{remarks}</div>"
        )


def report(
    by: str | Iterable[str] = DEFAULT_GROUPING,
    *,
    since: Day = None,
    until: Day = None,
    where: Where = (),
    tz: str | tzinfo | None = None,
) -> PythonReport:
    """Total the ledger's calls as `tokenbook report` does, this process's latest included.

    `where` maps a field to a value, a list of values or None, or has the command's conditions.
    """
    names = [by] if isinstance(by, str) else by
    with open_query(names, since, until, where, tz) as (books, query):
        return PythonReport(build_report(books.store, query, books.prices.catalog))


def _with_nested_decimals(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _with_nested_decimals(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nested_decimals, value))
    return Decimal(value) if name.endswith("_usd") and value is not None else value


class PythonSavings(Answer):
    """The keys of the command's JSON. Amounts are Decimals."""

    def __init__(self, found: Savings) -> None:
        self._found = found
        self._items = _with_nested_decimals(found.to_json())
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
