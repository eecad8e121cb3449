"""Exports calls as JSON Lines, CSV or FOCUS."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, Literal, TextIO, cast

import msgspec

from tokenbook.importers.exports import export_line
from tokenbook.ledger.parallel import map_spans
from tokenbook.ledger.query import Query
from tokenbook.ledger.records import RecordStore
from tokenbook.ledger.rows import RepriceEntry, records_of
from tokenbook.ledger.transfer import dump_rows
from tokenbook.model.call import PUBLIC_FIELDS, Call
from tokenbook.model.merge import Row
from tokenbook.model.money import encode_json
from tokenbook.model.usage import SETTLED
from tokenbook.render import machine

if TYPE_CHECKING:  # A worker starts sooner without it.
    from tokenbook.services.context import AppContext

RowWithHistory = tuple[Row, list[RepriceEntry]]
# Its records are JSON already, since decoding them may change which defaults are left out.
_EncodedRow = tuple[Call, list[bytes], list[RepriceEntry]]
_Piece = str | _EncodedRow


def export_calls(
    context: "AppContext", query: Query, file_format: Literal["jsonl", "csv", "focus"], file: TextIO
) -> list[str]:
    """Write the matching calls to a file, and return notes on what the export leaves out."""
    from tokenbook.reports.report import pruning_notes

    store, notes = context.store, []
    if file_format == "jsonl":
        # If a pipe breaks, the generator must be closed before the store is.
        with store.reading(), closing(map_spans(store, query, _json_pieces, _Piece)) as pieces:
            _print_pieces(pieces, file)
    elif file_format == "csv":
        file.write(machine.BYTE_ORDER_MARK)
        with store.reading(), closing(map_spans(store, query, _csv_texts, str)) as texts:
            machine.print_csv_texts(PUBLIC_FIELDS, texts, file)
    else:
        notes = _export_focus(context, query, file)
    return [*notes, *pruning_notes(store, query)]


def _csv_texts(store: RecordStore, query: Query) -> Iterator[str]:
    return machine.csv_texts(map(Call.public_values, store.calls(query)))


def _json_pieces(store: RecordStore, query: Query) -> Iterator[_Piece]:
    """Yield a span's lines as text. Those at either end stay rows.

    A settled batch job goes into the line beside it, which may be in another span.
    """
    waiting: list[RowWithHistory] = []
    calls, is_first = 0, True
    with closing(dump_rows(store, query)) as rows:
        for each in rows:
            if each[0].call.usage_status != SETTLED:
                if calls == machine.LINES_AT_ONCE:
                    if is_first:
                        yield from map(_encode_row, waiting)
                    else:
                        yield machine.json_lines(list(export_lines(waiting)))
                    waiting, calls, is_first = [], 0, False
                calls += 1
            waiting.append(each)
    yield from map(_encode_row, waiting)


def _encode_row(whole: RowWithHistory) -> _EncodedRow:
    row, history = whole
    return row.call, list(map(encode_json, records_of([row]))), history


def _print_pieces(pieces: Iterable[_Piece], file: TextIO) -> None:
    for kind, run in groupby(pieces, type):
        if kind is str:
            file.writelines(cast(Iterable[str], run))
        else:
            rows = (
                (Row(call, cast(Any, tuple(map(msgspec.Raw, records)))), history)
                for call, records, history in cast(Iterable[_EncodedRow], run)
            )
            machine.print_json_lines(export_lines(rows), file)


def export_lines(rows: Iterable[RowWithHistory]) -> Iterator[msgspec.Struct]:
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


def _export_focus(context: "AppContext", query: Query, file: TextIO) -> list[str]:
    from tokenbook.reconcile.statement.corrections import cost_changes
    from tokenbook.render import focus
    from tokenbook.render.focus_corrections import correction_rows

    store, omitted = context.store, focus.OmittedCalls()
    with store.reading():
        changes = list(cost_changes(store, query))
        corrections = (map(row.get, focus.COLUMNS) for row in correction_rows(changes))
        rows = focus.focus_rows(store.calls(query), context.prices, omitted)
        machine.print_csv_values(focus.COLUMNS, chain(rows, corrections), file)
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
