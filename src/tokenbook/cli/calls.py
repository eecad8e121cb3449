"""`tokenbook calls`"""

import sys
from datetime import tzinfo
from typing import Annotated, Literal

import typer

from tokenbook.cli.first_call import print_no_calls
from tokenbook.cli.options import Since, Until, Where, Zone, open_query
from tokenbook.cli.output import print_csv, print_json_lines
from tokenbook.model.call import PUBLIC_FIELDS, SUBSCRIPTION, Call
from tokenbook.render import tables
from tokenbook.render.tables import TextColumn, certainty_sign
from tokenbook.reports.report import pruning_notes

TABLE_ROWS = 25
_LIMIT_HELP = f"Only this many, the latest. [default: {TABLE_ROWS} in a table, otherwise all]"


def calls(
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    limit: Annotated[int | None, typer.Option(min=1, max=10**9, help=_LIMIT_HELP)] = None,
    form: Annotated[Literal["table", "jsonl", "csv"], typer.Option("--format")] = "table",
) -> None:
    """List calls, oldest first."""
    with open_query(None, where, since, until, zone) as (books, query):
        store = books.store
        if form == "jsonl":
            print_json_lines(call.to_json() for call in store.calls(query, limit))
        elif form == "csv":
            print_csv(PUBLIC_FIELDS, (call.to_json() for call in store.calls(query, limit)))
        elif latest := list(store.calls(query, limit or TABLE_ROWS)):
            _print_calls(latest, query.zone)
            (matching,) = store.sums(query, ("calls",))[()]
            if matching > (shown := sum(call.weight for call in latest)):
                print(f"\nThe latest {shown:,} of {matching:,}. --limit shows more.")
        else:
            print_no_calls(store)
        for note in pruning_notes(store, query):
            print(note, file=sys.stderr)


def _remark(call: Call) -> str:
    if call.usage_status == "pending":
        return call.usage_note or "in flight"
    error = call.error and " ".join(str(part) for part in (call.status, call.error) if part)
    pruned = f"summary of {call.summarizes:,}" if call.summarizes else None
    return "; ".join(filter(None, (pruned, _worth(call), error, call.usage_note, call.cost_note)))


def _worth(call: Call) -> str | None:
    if call.billing != SUBSCRIPTION:
        return None
    mark = certainty_sign(call.list_status == "partial", call.list_status == "estimated")
    return f"subscription, worth {tables.format_amounts([call.list_nanos])[0]}{mark}".rstrip()


def _print_calls(found: list[Call], zone: tzinfo) -> None:
    def text(title: str, values: list[str | None], expendable: int = 0) -> TextColumn:
        cells = [tables.printable(value or "") for value in values]
        return TextColumn(title, cells, numeric=False, expendable=expendable, shrinks=True)

    costs = tables.format_amounts([call.cost_nanos for call in found])
    marks = [
        certainty_sign(c.cost_status == "partial", c.cost_status == "estimated") for c in found
    ]
    times = [f"{call.time.astimezone(zone):%Y-%m-%d %H:%M:%S}" for call in found]
    columns = [
        TextColumn("id", [call.id for call in found], numeric=False),
        TextColumn("time", times, numeric=False, expendable=1),
        text("model", [call.model for call in found]),
        text("feature", [call.feature for call in found], 2),
        text("user", [call.user for call in found], 4),
        TextColumn(
            "input", [tables.format_count(call.input_tokens) for call in found], expendable=3
        ),
        TextColumn(
            "output", [tables.format_count(call.output_tokens) for call in found], expendable=3
        ),
        TextColumn("cost ", [cost + mark for cost, mark in zip(costs, marks, strict=True)]),
        text("note", [_remark(call) for call in found]),
    ]
    tables.print_table(column for column in columns if any(column.cells))
