"""Renders a report as a terminal table, or as flat rows for a spreadsheet."""

from collections.abc import Iterator
from typing import Any

from tokenbook.ledger.query import Totals
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.render import tables
from tokenbook.render.tables import TextColumn, certainty_sign
from tokenbook.reports.queries import UNTAGGED_LABEL
from tokenbook.reports.report import Report, ReportLine

# Each column's title, field, formatter and `expendable` rank.
_TOKEN_COLUMNS = (
    ("input", "input_tokens", tables.format_short_count, 2),
    ("cached", "cache_read_tokens", tables.format_short_count, 6),
    ("output", "output_tokens", tables.format_short_count, 2),
    ("reasoning", "reasoning_tokens", tables.format_short_count, 7),
    ("errors", "errors", tables.format_count, 4),
    ("latency", "mean_latency_ms", tables.format_duration, 5),
    ("1st token", "mean_first_token_ms", tables.format_duration, 8),
)


def flat_table(report: Report) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the column names and the rows, without the total."""
    by = report.query.by
    rows = [
        dict(zip(by, line.group, strict=True)) | _flatten(line.figures()) for line in report.lines
    ]
    return [*by, *_flatten(report.total.figures())], rows


def _flatten(figures: dict[str, Any]) -> dict[str, Any]:
    for field, prefix in (("cost_status", ""), ("subscription_status", "subscription_")):
        counts = figures.pop(field)
        figures |= {f"{prefix}{status}_calls": number for status, number in counts.items()}
    return figures


def group_label(dimension: str, value: object) -> str:
    if value is not None:
        return tables.printable(value)
    is_tag = dimension in ("feature", "user", "session") or dimension.startswith(TAG_PREFIX)
    return UNTAGGED_LABEL if is_tag else "(none)"


def report_text(report: Report, max_width: int | None = None) -> str:
    table = tables.table_text(report_columns(report), has_total(report), max_width)
    return "\n".join([table, "", *report_notes(report)])


def has_total(report: Report) -> bool:
    return bool(report.query.by and report.lines)


def report_columns(report: Report) -> list[TextColumn]:
    lines = [*report.lines, report.total] if report.query.by else [report.total]
    figures = [line.figures() for line in lines]
    columns = []
    for index, name in enumerate(report.query.by):
        labels = [group_label(name, line.group[index]) for line in report.lines]
        labels.append("" if index else "total")
        title = tables.printable(name)
        columns.append(
            TextColumn(title, labels, numeric=False, shrinks=name not in PERIOD_DIMENSIONS)
        )
    columns.append(TextColumn("calls", [tables.format_count(line.totals.calls) for line in lines]))
    for title, name, format_cell, expendable in _TOKEN_COLUMNS:
        if figures[-1][name] is not None:
            columns.append(
                TextColumn(title, [format_cell(row[name]) for row in figures], True, expendable)
            )
    if report.total.totals.priced < report.total.totals.calls:
        not_priced = [line.totals.calls - line.totals.priced for line in lines]
        columns.append(
            TextColumn("not priced", [f"{n:,}" if n else "" for n in not_priced], True, 3)
        )
    total = report.total.totals
    has_spend = _has_spend(total)
    if total.subscription_calls:
        columns += _subscription_columns(lines, has_spend)
    if has_spend:
        statuses = [row["cost_status"] for row in figures]
        columns.append(
            TextColumn(
                "cost ", amounts_with_certainty([line.cost_nanos for line in lines], statuses)
            )
        )
    if len(report.lines) > 1:
        sums = [line.totals for line in report.lines]
        bars = tables.bars([t.cost_nanos if has_spend else t.subscription_nanos for t in sums])
        columns.append(TextColumn("", [*bars, ""], numeric=False, expendable=1))
    return columns


def report_notes(report: Report) -> Iterator[str]:
    total = report.total.totals
    yield _pricing_summary(total) if _has_spend(total) else "None of this is spend."
    if report.query.since or report.query.until or set(report.query.by) & set(PERIOD_DIMENSIONS):
        yield f"Times are in {report.query.zone}."
    yield from report.notes


def _has_spend(total: Totals) -> bool:
    return not 0 < total.calls == total.subscription_calls


def amounts_with_certainty(amounts: list[int | None], statuses: list[dict[str, int]]) -> list[str]:
    """Format each amount, with a sign if it is a lower bound or an estimate."""
    return [
        text + certainty_sign(nanos is not None and n["partial"] + n["unknown"], n["estimated"])
        for text, nanos, n in zip(tables.format_amounts(amounts), amounts, statuses, strict=True)
    ]


def _subscription_columns(lines: list[ReportLine], has_spend: bool) -> list[TextColumn]:
    calls = [line.totals.subscription_calls for line in lines]
    values = amounts_with_certainty(
        [line.subscription_nanos for line in lines], [line.subscription_status for line in lines]
    )
    list_value = TextColumn(
        "list value ", [text if n else "" for text, n in zip(values, calls, strict=True)]
    )
    count = TextColumn("subscription", [f"{n:,}" if n else "" for n in calls], expendable=3)
    return [count, list_value] if has_spend else [list_value]


def _pricing_summary(total: Totals) -> str:
    if total.priced == total.calls:
        return f"Every {'billed ' if total.subscription_calls else ''}call is priced."
    by_status = {"unknown": total.unknown, "partial": total.partial, "estimated": total.estimated}
    counts = ", ".join(f"{number:,} {status}" for status, number in by_status.items() if number)
    return (
        f"Not priced: {total.calls - total.priced:,} of {total.calls:,} calls ({counts}).\n"
        "+ marks a lower bound and ~ an estimate. `tokenbook doctor` gives the reasons."
    )
