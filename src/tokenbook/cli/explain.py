"""`tokenbook explain`"""

from datetime import datetime
from typing import Annotated

import typer

from tokenbook.cli.first_call import print_no_calls
from tokenbook.cli.options import Since, TableOrJson, Until, Where, Zone, open_query
from tokenbook.cli.output import print_json
from tokenbook.ledger.query import Query
from tokenbook.render import tables

_AGAINST_HELP = (
    "The period to compare with: 2026-11, a day, or 2026-11-01..2026-11-15. "
    "By default, the like one just before."
)


def explain(
    since: Since = None,
    until: Until = None,
    against: Annotated[str | None, typer.Option(metavar="PERIOD", help=_AGAINST_HELP)] = None,
    where: Where = None,
    top: Annotated[
        int, typer.Option(min=1, max=1000, help="How many features, users and models to name.")
    ] = 5,
    zone: Zone = None,
    form: TableOrJson = "table",
) -> None:
    """Say why spend changed: this month against the last, or any two periods."""
    from tokenbook.render.explain import explanation_text
    from tokenbook.reports import explain as explaining
    from tokenbook.reports.comparison import choose_periods

    with open_query(None, where, since, until, zone) as (books, query):
        comparison = choose_periods(query, against)
        if form == "table" and not books.store.time_span(Query()):
            print_no_calls(books.store)
            return
        found = explaining.explain(books.store, books.prices, comparison, top)
    if form == "json":
        print_json(found.to_json())
    else:
        print(explanation_text(found, tables.terminal_width()))
        if comparison.note in found.notes:
            month = f"{datetime.now(query.zone):%Y-%m}"
            print(f"For this month so far: tokenbook explain --since {month}")
