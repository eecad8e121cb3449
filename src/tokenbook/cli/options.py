"""The options that choose calls, shared by the commands that read the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import typer

from tokenbook.config.home import default_home
from tokenbook.ledger.query import Query
from tokenbook.model.periods import load_zone
from tokenbook.reports.queries import parse_query
from tokenbook.services.context import AppContext, open_context

_DATES = "2026-12-20, 2026-12, today, yesterday, or 7d for seven days ago"
Since = Annotated[str | None, typer.Option(metavar="DATE", help=f"The first day: {_DATES}.")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="The last day, included.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIELD=VALUE",
        help="Keep these calls; != leaves them out, and no value means untagged. Repeatable.",
    ),
]
Zone = Annotated[
    str | None, typer.Option("--tz", metavar="ZONE", help="Whose midnight cuts the days.")
]
TableOrJson = Annotated[Literal["table", "json"], typer.Option("--format")]


@contextmanager
def open_query(
    by: list[str] | None = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    zone: Zone = None,
) -> Iterator[tuple[AppContext, Query]]:
    with open_context(default_home()) as books:
        days_in = load_zone(zone or books.prices.settings.timezone)
        yield books, parse_query(days_in, by or (), where or (), since, until)
