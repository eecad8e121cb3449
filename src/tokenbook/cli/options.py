"""The options that choose calls, shared by the commands that read the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tokenbook.core.home import default_home
from tokenbook.core.periods import zone_named
from tokenbook.core.settings_file import load_settings
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.operations.books import open_books
from tokenbook.reports.arguments import parse_query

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


@contextmanager
def open_query(
    by: list[str] | None = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    zone: Zone = None,
) -> Iterator[tuple[Store, Query]]:
    home = default_home()
    settings = load_settings(home)
    query = parse_query(zone_named(zone or settings.timezone), by or (), where or (), since, until)
    with open_books(home, settings) as store:
        yield store, query
