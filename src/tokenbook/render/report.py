"""Renders a report as a table for people, or as flat rows for a spreadsheet."""

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Query
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX, UNTAGGED_LABEL
from tokenbook.model.errors import count_text
from tokenbook.model.money import to_nanos
from tokenbook.render import tables
from tokenbook.render.tables import TextColumn, certainty_sign
from tokenbook.reports.report import (
    REPORTED_COST,
    UNANSWERED_NOTE,
    Report,
    ReportFigures,
    ReportRow,
    StatusCounts,
)

if TYPE_CHECKING:
    from tokenbook.reconcile.display_currency import DisplayCurrency

# Each column's title, its figure, its formatter, and how soon a narrow terminal drops it.
_TOKEN_COLUMNS = (
    ("input", "input_tokens", tables.format_short_count, 2),
    ("cached", "cache_read_tokens", tables.format_short_count, 6),
    ("output", "output_tokens", tables.format_short_count, 2),
    ("reasoning", "reasoning_tokens", tables.format_short_count, 7),
    ("errors", "errors", tables.format_count, 4),
    ("latency", "mean_latency_ms", tables.format_duration, 5),
    ("1st token", "mean_first_token_ms", tables.format_duration, 8),
)


def flat_table(report: Report, query: Query) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the column names and the rows, without the total."""
    columns, rows = flat_rows(report.rows, report.total, query)
    if report.provider_report_usd is not None:
        columns.append(REPORTED_COST)
        for row, report_row in zip(rows, report.rows, strict=True):
            row[REPORTED_COST] = report_row[REPORTED_COST]
    return columns, rows


def flat_rows(
    rows: Sequence[ReportRow], total: ReportFigures, query: Query
) -> tuple[list[str], list[dict[str, Any]]]:
    paths = _flat_paths(type(total))
    columns, values = [*query.by, *paths], attrgetter(*paths.values())
    flat = (zip(columns, row.group + values(row.figures), strict=True) for row in rows)
    return columns, list(map(dict, flat))


def _flat_paths(figures: type[ReportFigures]) -> dict[str, str]:
    """Return each column's name, and the path of its attribute."""
    fields = {field.name: field.type for field in msgspec.structs.fields(figures)}
    paths = {name: name for name, kind in fields.items() if kind is not StatusCounts}
    for name in [name for name in fields if name not in paths]:
        prefix = name.removesuffix("status").removesuffix("cost_")
        paths |= {f"{prefix}{s}_calls": f"{name}.{s}" for s in StatusCounts.__struct_fields__}
    # These come last, so that the older columns keep their places in a spreadsheet.
    last = {name: paths.pop(name) for name in ("likely_usd", "likely_calls", "cost_per_call_usd")}
    return paths | last


def group_label(dimension: str, value: object) -> str:
    if value is not None:
        return tables.printable(value)
    is_tag = dimension in ("feature", "user", "session") or dimension.startswith(TAG_PREFIX)
    return UNTAGGED_LABEL if is_tag else "(none)"


def report_text(
    report: Report, query: Query, width: int | None = None, second: "DisplayCurrency | None" = None
) -> str:
    columns = report_columns(report, query, second)
    table = tables.table_text(columns, bool(query.by and report.rows), width)
    return "\n".join([table, "", *report_notes(report, query, second)])


def report_columns(
    report: Report, query: Query, second: "DisplayCurrency | None" = None
) -> list[TextColumn]:
    total, groups = report.total, [row.figures for row in report.rows]
    rows = [*groups, total] if query.by else [total]
    columns = group_columns(report.rows, query)
    columns.append(TextColumn("calls", _cells(rows, "calls", tables.format_count)))
    for title, name, format_cell, expendable in _TOKEN_COLUMNS:
        if getattr(total, name) is not None:
            columns.append(
                TextColumn(title, _cells(rows, name, format_cell), expendable=expendable)
            )
    if total.not_priced:
        cells = [f"{row.not_priced:,}" if row.not_priced else "" for row in rows]
        columns.append(TextColumn("not priced", cells, expendable=3))

    def add(column: TextColumn, *names: str) -> None:
        columns.append(column)
        if second:
            texts = second.parts_and_sum(*([getattr(row, n) for row in groups] for n in names))
            columns.append(_converted_column(column, texts[-len(rows) :], second.code))

    has_spend = _has_spend(total)
    if total.subscription_calls:
        count, value = _subscription_columns(rows)
        columns += [count] * has_spend
        add(value, "subscription_list_usd")
    if has_spend:
        columns += [_per_call_column(rows)] * (total.calls > 1)
        add(cost_column(rows), "cost_usd")
    if report.provider_report_usd is not None:
        parts = [row[REPORTED_COST] for row in report.rows] if query.by else []
        parts.append(report.provider_report_usd)
        texts = zip(tables.format_usd_amounts(parts), parts, strict=True)
        columns.append(TextColumn("from reports", [text if part else "" for text, part in texts]))
    if total.likely_calls:
        add(_likely_column(rows), "likely_usd", "cost_usd")
    if len(groups) > 1:
        amounts = (row.cost_usd if has_spend else row.subscription_list_usd for row in groups)
        bars = tables.bars([to_nanos(amount) if amount else 0 for amount in amounts])
        columns.append(TextColumn("", [*bars, ""], numeric=False, expendable=1))
    return columns


def _cells(rows: Sequence[ReportFigures], name: str, text: Callable[[Any], str]) -> list[str]:
    """In a long table most values repeat, and each is formatted once."""
    return list(map(cache(text), map(attrgetter(name), rows)))


def group_columns(rows: Sequence[ReportRow], query: Query) -> list[TextColumn]:
    """Return a column for each grouped field, with a last cell for the total."""
    columns = []
    for index, name in enumerate(query.by):
        labels = [group_label(name, row.group[index]) for row in rows]
        labels.append("" if index else "total")
        shrinks = name not in PERIOD_DIMENSIONS
        columns.append(TextColumn(tables.printable(name), labels, numeric=False, shrinks=shrinks))
    return columns


def _converted_column(dollars: TextColumn, texts: list[str], code: str) -> TextColumn:
    """Each cell keeps the sign of certainty that ends the cell in dollars."""
    pairs = zip(texts, dollars.cells, strict=True)
    cells = [text + cell[-1] if "$" in cell else cell for text, cell in pairs]
    return replace(dollars, title=f"in {code} ", cells=cells)


def report_notes(
    report: Report, query: Query, second: "DisplayCurrency | None" = None
) -> Iterator[str]:
    if _has_spend(report.total):
        yield _certainty_note(report.total)
    elif not any(note.startswith(UNANSWERED_NOTE) for note in report.notes):
        yield "None of this is spend."
    if calls := report.total.likely_calls:
        yield f"`likely` is the cost with estimates for {count_text(calls)} without complete usage."
    if query.since or query.until or set(query.by) & set(PERIOD_DIMENSIONS):
        yield f"Times are in {query.zone}."
    if second:
        yield f"{second.code} is {second.at_rate}."
    yield from report.notes


def _has_spend(total: ReportFigures) -> bool:
    return not 0 < total.calls == total.subscription_calls


def cost_column(rows: Sequence[ReportFigures]) -> TextColumn:
    costs, statuses = [row.cost_usd for row in rows], [row.cost_status for row in rows]
    return TextColumn("cost ", _with_certainty(costs, statuses))


def _per_call_column(rows: Sequence[ReportFigures]) -> TextColumn:
    """Calls of unknown cost are not in the mean, so only partial ones make it a lower bound."""
    amounts = [row.cost_per_call_usd for row in rows]
    cells = [
        f"{tables.UNKNOWN_CELL} "
        if amount is None
        else text + certainty_sign(row.cost_status.partial, row.cost_status.estimated)
        for text, amount, row in zip(tables.format_usd_amounts(amounts), amounts, rows, strict=True)
    ]
    return TextColumn("per call ", cells, expendable=3)


def _likely_column(rows: Sequence[ReportFigures]) -> TextColumn:
    """An amount is a lower bound if some of its calls have neither a cost nor an estimate."""
    texts = tables.format_usd_amounts([row.likely_usd for row in rows])
    signs = (
        certainty_sign(
            row.likely_usd is not None and row.cost_status.incomplete > row.likely_calls,
            row.likely_calls or row.cost_status.estimated,
        )
        for row in rows
    )
    return TextColumn("likely ", [text + sign for text, sign in zip(texts, signs, strict=True)])


def _with_certainty(amounts: list[Decimal | None], statuses: list[StatusCounts]) -> list[str]:
    """Format each amount, followed by + if it is a lower bound or ~ if it is an estimate."""
    texts = tables.format_usd_amounts(amounts)
    return [
        text + certainty_sign(amount is not None and status.incomplete, status.estimated)
        for text, amount, status in zip(texts, amounts, statuses, strict=True)
    ]


def _subscription_columns(rows: list[ReportFigures]) -> tuple[TextColumn, TextColumn]:
    calls = [row.subscription_calls for row in rows]
    amounts = [row.subscription_list_usd for row in rows]
    texts = _with_certainty(amounts, [row.subscription_status for row in rows])
    value = TextColumn("list value ", [t if n else "" for t, n in zip(texts, calls, strict=True)])
    count = TextColumn("subscription", [f"{n:,}" if n else "" for n in calls], expendable=3)
    return count, value


def _certainty_note(total: ReportFigures) -> str:
    if not total.not_priced:
        return f"Every {'billed ' if total.subscription_calls else ''}call is priced."
    by_status = ((s, getattr(total.cost_status, s)) for s in ("unknown", "partial", "estimated"))
    counts = ", ".join(f"{count:,} {status}" for status, count in by_status if count)
    legend = "+ marks a lower bound and ~ an estimate. `tokenbook doctor` gives the reasons."
    return f"Not priced: {total.not_priced:,} of {count_text(total.calls)} ({counts}).\n{legend}"
