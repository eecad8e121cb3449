"""`tokenbook.report`: the command's report, for a program or a notebook."""

from collections.abc import Iterable
from datetime import tzinfo
from decimal import Decimal
from html import escape
from importlib import import_module
from typing import Any

from tokenbook.model.errors import TokenbookError
from tokenbook.render import report as report_table
from tokenbook.reports.queries import DEFAULT_GROUPING
from tokenbook.reports.report import Report, build_report
from tokenbook.sdk.python_answers import Answer, Day, Where, open_query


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
