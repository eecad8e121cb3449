"""`tokenbook report`"""

import sys
from typing import Annotated, Literal

import typer

from tokenbook.cli.first_call import print_no_calls
from tokenbook.cli.options import Since, Until, Where, Zone, open_query
from tokenbook.cli.output import print_csv, print_json
from tokenbook.model.call import FIELD_DIMENSIONS, PERIOD_DIMENSIONS
from tokenbook.render import tables
from tokenbook.render.report import flat_table, report_text
from tokenbook.reports.queries import DEFAULT_GROUPING
from tokenbook.reports.report import Report, build_report, pruning_notes

_DIMENSIONS = ", ".join([*PERIOD_DIMENSIONS, *FIELD_DIMENSIONS])
_BY_HELP = f"Any of {_DIMENSIONS} and tag:NAME. [default: day,model]"


def report(
    by: Annotated[list[str] | None, typer.Option(metavar="FIELD_DIMENSIONS", help=_BY_HELP)] = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    form: Annotated[Literal["table", "json", "csv"], typer.Option("--format")] = "table",
) -> None:
    """Total the calls, grouped as you choose."""
    with open_query(by or [DEFAULT_GROUPING], where, since, until, zone) as (books, query):
        found = build_report(books.store, query, books.prices.catalog)
        if form == "json":
            print_json(found.to_json())
        elif form == "csv":
            print_csv(*flat_table(found))
            for note in found.notes:
                print(note, file=sys.stderr)
        elif found.lines:
            print_report(found)
        else:
            print_no_calls(books.store)
            for note in pruning_notes(books.store, query):
                print(note)


def print_report(found: Report) -> None:
    print(report_text(found, tables.terminal_width()))
