"""Exports calls as JSON Lines, CSV or FOCUS."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Literal, TextIO

import msgspec

from tokenbook.importers.exports import export_line
from tokenbook.ledger.query import Query
from tokenbook.ledger.rows import RepriceEntry
from tokenbook.ledger.transfer import dump_rows
from tokenbook.model.call import PUBLIC_FIELDS, Call
from tokenbook.model.merge import Row
from tokenbook.model.usage import SETTLED
from tokenbook.services.context import AppContext


def export_calls(
    context: AppContext, query: Query, file_format: Literal["jsonl", "csv", "focus"], file: TextIO
) -> list[str]:
    """Write the matching calls to a file, and return notes on what the export leaves out."""
    from tokenbook.render.machine import BYTE_ORDER_MARK, print_csv_values, print_json_lines
    from tokenbook.reports.report import pruning_notes

    store, notes = context.store, []
    if file_format == "jsonl":
        # If a pipe breaks, the generator must be closed before the store is.
        with closing(dump_rows(store, query)) as rows:
            print_json_lines(export_lines(rows), file)
    elif file_format == "csv":
        file.write(BYTE_ORDER_MARK)
        print_csv_values(PUBLIC_FIELDS, map(Call.public_values, store.calls(query)), file)
    else:
        notes = _export_focus(context, query, file)
    return [*notes, *pruning_notes(store, query)]


def export_lines(rows: Iterable[tuple[Row, list[RepriceEntry]]]) -> Iterator[msgspec.Struct]:
    """Yield one JSON object for each call, in the form that `import` restores."""
    # Settled batch jobs have no line of their own, so each line waits for those that follow it.
    previous = None
    settled: list[Call] = []
    for row, cost_changes in rows:
        if row.call.usage_status == SETTLED:
            settled += row.records or (row.call,)
            continue
        if previous:
            yield export_line(*previous, settled)
            settled = []
        previous = row, cost_changes
    if previous:
        yield export_line(*previous, settled)


def _export_focus(context: AppContext, query: Query, file: TextIO) -> list[str]:
    from tokenbook.reconcile.statement.corrections import cost_changes
    from tokenbook.render import focus
    from tokenbook.render.focus_corrections import correction_rows
    from tokenbook.render.machine import print_csv_values

    store, omitted = context.store, focus.OmittedCalls()
    with store.reading():
        changes = list(cost_changes(store, query))
        corrections = (map(row.get, focus.COLUMNS) for row in correction_rows(changes))
        rows = focus.focus_rows(store.calls(query), context.prices, omitted)
        print_csv_values(focus.COLUMNS, chain(rows, corrections), file)
    unbilled = "left out, as subscription use is not billed"
    notes = (
        (omitted.unknown, "left out, as the cost is unknown", "cost_status=unknown"),
        (omitted.partial, "incomplete, as the cost is a lower bound", "cost_status=partial"),
        (omitted.subscription, unbilled, "billing=subscription"),
    )
    return [
        f"{count:,} {'call is' if count == 1 else 'calls are'} {reason}. "
        f"See `tokenbook calls --where {condition}`."
        for count, reason, condition in notes
        if count
    ]
