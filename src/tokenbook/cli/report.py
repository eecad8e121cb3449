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
from tokenbook.reports.report import Line, Report, build_report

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
    for field, prefix in (("cost_status", ""), ("subscription_status", "subscription_")):
        counts = figures.pop(field)
        figures |= {f"{prefix}{status}_calls": number for status, number in counts.items()}
    return figures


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
    total = found.total.totals
    has_spend = not 0 < total.calls == total.subscription_calls
    if total.subscription_calls:
        columns += _subscription_columns(lines, has_spend)
    if has_spend:
        statuses = [row["cost_status"] for row in figures]
        columns.append(Column("cost ", _marked([line.cost_nanos for line in lines], statuses)))
    if len(found.lines) > 1:
        sums = [line.totals for line in found.lines]
        bars = tables.bars([t.cost_nanos if has_spend else t.subscription_nanos for t in sums])
        columns.append(Column("", [*bars, ""], numeric=False, expendable=1))
    tables.print_table(columns, has_total=len(lines) > 1)
    print(f"\n{_certainty(total) if has_spend else 'None of this is spend.'}")
    if found.query.since or found.query.until or set(found.query.by) & set(PERIODS):
        print(f"Times are in {found.query.zone}.")
    for note in found.notes:
        print(note)


def _marked(amounts: list[int | None], statuses: list[dict[str, int]]) -> list[str]:
    """Each amount, with a mark for how sure the calls in it are."""
    return [
        text + certainty_mark(nanos is not None and n["partial"] + n["unknown"], n["estimated"])
        for text, nanos, n in zip(tables.amounts(amounts), amounts, statuses, strict=True)
    ]


def _subscription_columns(lines: list[Line], has_spend: bool) -> list[Column]:
    calls = [line.totals.subscription_calls for line in lines]
    worths = _marked(
        [line.subscription_nanos for line in lines], [line.subscription_status for line in lines]
    )
    worth = Column("worth ", [text if n else "" for text, n in zip(worths, calls, strict=True)])
    count = Column("subscription", [f"{n:,}" if n else "" for n in calls], expendable=3)
    return [count, worth] if has_spend else [worth]


def _certainty(total: Totals) -> str:
    if total.priced == total.calls:
        return f"Every {'billed ' if total.subscription_calls else ''}call is priced."
    meanings = {"unknown": total.unknown, "partial": total.partial, "estimated": total.estimated}
    counts = ", ".join(f"{number:,} {status}" for status, number in meanings.items() if number)
    return (
        f"Not priced: {total.calls - total.priced:,} of {total.calls:,} calls ({counts}).\n"
        "+ marks a lower bound and ~ an estimate. `tokenbook doctor` gives the reasons."
    )
