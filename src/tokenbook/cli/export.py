"""`tokenbook export`"""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal, TextIO

import typer

from tokenbook.cli.options import Since, Until, Where, Zone, open_query
from tokenbook.cli.output import output_file, print_csv, print_csv_values, print_json_lines
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import PUBLIC_FIELDS
from tokenbook.reports.report import pruning_notes

Form = Literal["jsonl", "csv", "focus"]
_FORM_HELP = "jsonl is the one that `import` restores. [default: csv for a .csv file, else jsonl]"
_OUTPUT_HELP = "Write here, not to standard output. A name that ends in .gz is compressed."


def export(
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    form: Annotated[Form | None, typer.Option("--format", help=_FORM_HELP)] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)
    ] = None,
) -> None:
    """Write calls as JSON Lines, CSV or FOCUS, oldest first."""
    is_csv_file = output and output.name.lower().endswith((".csv", ".csv.gz"))
    with (
        open_query(None, where, since, until, zone) as (books, query),
        output_file(output, books.home) as file,
    ):
        remarks = _write(books.store, query, form or ("csv" if is_csv_file else "jsonl"), file)
        remarks += pruning_notes(books.store, query)
    for remark in remarks:
        print(remark, file=sys.stderr)


def _write(store: Store, query: Query, form: Form, file: TextIO) -> list[str]:
    # The readers of replies are slow to import, and no other command should wait for them.
    from tokenbook.render import focus
    from tokenbook.services.transfer import export_lines

    if form == "jsonl":
        with closing(export_lines(store, query)) as lines:  # Before the store, if a pipe breaks.
            print_json_lines(lines, file)
        return []
    if form == "csv":
        file.write("\ufeff")  # Without it, Excel takes the text for the system's old encoding.
        print_csv(PUBLIC_FIELDS, (call.to_json() for call in store.calls(query)), file)
        return []
    short = focus.OmittedCalls()
    print_csv_values(focus.COLUMNS, focus.focus_rows(store.calls(query), short), file)
    remarks = (
        (short.unknown, "left out, as the cost is unknown", "cost_status=unknown"),
        (short.partial, "there only in part, as the cost is a lower bound", "cost_status=partial"),
        (short.subscription, "left out, as subscription use is no charge", "billing=subscription"),
    )
    return [
        f"{count:,} {'call is' if count == 1 else 'calls are'} {fate}. "
        f"See `tokenbook calls --where {condition}`."
        for count, fate, condition in remarks
        if count
    ]
