"""`tokenbook report`"""

import sys
from typing import Annotated, Any, Literal

import typer

from tokenbook.cli import tables
from tokenbook.cli.first_call import print_no_calls
from tokenbook.cli.machine_output import print_csv, print_json
from tokenbook.cli.options import Since, Until, Where, Zone, open_query
from tokenbook.cli.tables import Column, certainty_mark
from tokenbook.ledger.query import FIELDS, PERIODS, TAG_PREFIX, Totals
from tokenbook.reports.arguments import UNTAGGED_LABEL
from tokenbook.reports.report import Report, build_report

_BY_HELP = f"Any of {', '.join([*PERIODS, *FIELDS])} and tag:NAME. [default: day,model]"
# The title, the figure, how to write it, and how readily it gives way in a narrow terminal.
_TOKEN_COLUMNS = (
    ("input", "input_tokens", tables.short_count, 2),
    ("cached", "cache_read_tokens", tables.short_count, 6),
    ("output", "output_tokens", tables.short_count, 2),
    ("reasoning", "reasoning_tokens", tables.short_count, 7),
    ("errors", "errors", tables.count, 4),
    ("latency", "mean_latency_ms", tables.duration, 5),
    ("1st token", "mean_first_token_ms", tables.duration, 8),
)


def report(
    by: Annotated[list[str] | None, typer.Option(metavar="FIELDS", help=_BY_HELP)] = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    form: Annotated[Literal["table", "json", "csv"], typer.Option("--format")] = "table",
) -> None:
    """Total the calls, grouped as you choose."""
    with open_query(by or ["day,model"], where, since, until, zone) as (books, query):
        found = build_report(books.store, query, books.prices.catalog)
        if form == "json":
            print_json(found.to_json())
        elif form == "csv":
            _print_as_csv(found)
            for note in found.notes:
                print(note, file=sys.stderr)
        elif found.lines:
            print_report(found)
        else:
            print_no_calls(books.store)


def _flat(figures: dict[str, Any]) -> dict[str, Any]:
    counts = figures.pop("cost_status")
    return figures | {f"{status}_calls": number for status, number in counts.items()}


def _print_as_csv(found: Report) -> None:
    by = found.query.by
    rows = [dict(zip(by, line.group, strict=True)) | _flat(line.figures()) for line in found.lines]
    print_csv([*by, *_flat(found.total.figures())], rows)


def _label(dimension: str, value: object) -> str:
    if value is not None:
        return tables.printable(value)
    is_tag = dimension in ("feature", "user", "session") or dimension.startswith(TAG_PREFIX)
    return UNTAGGED_LABEL if is_tag else "(none)"


def print_report(found: Report) -> None:
    lines = [*found.lines, found.total] if found.query.by else [found.total]
    figures = [line.figures() for line in lines]
    columns = []
    for index, name in enumerate(found.query.by):
        labels = [_label(name, line.group[index]) for line in found.lines]
        labels.append("" if index else "total")
        title = tables.printable(name)
        columns.append(Column(title, labels, numeric=False, shrinks=name not in PERIODS))
    columns.append(Column("calls", [tables.count(line.totals.calls) for line in lines]))
    for title, name, write, expendable in _TOKEN_COLUMNS:
        if figures[-1][name] is not None:
            columns.append(Column(title, [write(row[name]) for row in figures], True, expendable))
    if found.total.totals.priced < found.total.totals.calls:
        unsure = [line.totals.calls - line.totals.priced for line in lines]
        columns.append(Column("not priced", [f"{n:,}" if n else "" for n in unsure], True, 3))
    costs = tables.amounts([line.cost_nanos for line in lines])
    marks = [
        certainty_mark(line.cost_nanos is not None and t.partial + t.unknown, t.estimated)
        for line in lines
        for t in [line.totals]
    ]
    columns.append(Column("cost ", [cost + mark for cost, mark in zip(costs, marks, strict=True)]))
    if len(found.lines) > 1:
        bars = tables.bars([line.totals.cost_nanos for line in found.lines])
        columns.append(Column("", [*bars, ""], numeric=False, expendable=1))
    tables.print_table(columns, has_total=len(lines) > 1)
    print(f"\n{_certainty(found.total.totals)}")
    if found.query.since or found.query.until or set(found.query.by) & set(PERIODS):
        print(f"Times are in {found.query.zone}.")
    for note in found.notes:
        print(note)


def _certainty(total: Totals) -> str:
    if total.priced == total.calls:
        return "Every call is priced."
    meanings = {"unknown": total.unknown, "partial": total.partial, "estimated": total.estimated}
    counts = ", ".join(f"{number:,} {status}" for status, number in meanings.items() if number)
    return (
        f"Not priced: {total.calls - total.priced:,} of {total.calls:,} calls ({counts}).\n"
        "+ marks a lower bound and ~ an estimate. `tokenbook doctor` gives the reasons."
    )
