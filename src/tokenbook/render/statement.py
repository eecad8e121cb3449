"""Renders a statement as terminal tables, or as rows for CSV and JSON.

In the rows, totals go in a `memo` column, so that summing `amount` counts nothing twice.
"""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from tokenbook.model.periods import from_ms
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.statement.result import Statement, StatementSection
from tokenbook.reconcile.statement.terms import StatementOptions
from tokenbook.render import statement_lines as layout
from tokenbook.render.statement_lines import LineTable, StatementLine
from tokenbook.render.tables import TextColumn, printable, table_text

_Row = dict[str, Any]
ALLOCATED_PARTS = ("direct", "remainder", "exchange")


class StatementDocument(msgspec.Struct, frozen=True):
    """A statement's JSON. `lines` are the rows of its CSV, in which an empty cell is null."""

    month: str
    currency: str
    rate: Decimal
    # Both with VAT. None if the amount is unknown, or there is none.
    invoices: Decimal | None
    adjustments: Decimal | None
    lines: list[dict[str, Any]]


def statement_text(statement: Statement, max_width: int | None) -> str:
    options, tables = statement.options, list(layout.detail_tables(statement))
    if len(statement.sections) + len(statement.adjustments) != 1:
        tables.append(layout.summary_table(statement))
    paragraphs = [_paragraph(layout.title(options), *layout.remarks(statement))]
    for table in tables:
        paragraphs.append(_paragraph(table.heading, table.intro))
        paragraphs += _table_text(table, options, max_width), _paragraph(*table.notes)
    return "\n\n".join(filter(None, paragraphs))


def _paragraph(*lines: str) -> str:
    return "\n".join(map(printable, filter(None, lines)))


def _table_text(table: LineTable, options: StatementOptions, max_width: int | None) -> str:
    lines, labels = table.lines, [printable(line.label) for line in table.lines]
    columns = [
        TextColumn(table.label_title, labels, numeric=False, shrinks=True),
        TextColumn("calls", [f"{x.spend.calls:,}" if x.spend else "" for x in lines]),
        TextColumn("not priced", [f"{x.spend.not_priced:,}" if x.spend else "" for x in lines]),
    ]
    for title, cells in table.amount_columns(options).items():
        columns.append(TextColumn(title, [x if isinstance(x, str) else f"{x:,f}" for x in cells]))
    return table_text(columns, True, max_width)


def _row(line: StatementLine, options: StatementOptions, currency: DisplayCurrency) -> _Row:
    row: _Row = {"line": line.kind, "description": line.label}
    row |= dict(zip(options.by, line.group, strict=False))
    if line.kind in ("subtotal", "total", "bridge"):
        row["memo"] = line.amounts.total
    else:
        row |= {"amount": line.amounts.before_vat, "vat": line.amounts.vat}
    if line.spend and line.kind == "spend":
        row |= {"calls": line.spend.calls, "not_priced": line.spend.not_priced}
        if options.allocate:
            row |= {part: getattr(line.amounts, part) for part in ALLOCATED_PARTS}
    return row | {"currency": currency.code, "rate": currency.per_usd}


def _columns(options: StatementOptions) -> list[str]:
    figures = "calls", "not_priced", *ALLOCATED_PARTS * options.allocate, "amount", "vat", "memo"
    return ["line", "description", *options.by, *figures, "currency", "rate"]


def _section_rows(section: StatementSection, options: StatementOptions) -> Iterator[_Row]:
    zone = billing_zone(section.provider)
    start, end = (from_ms(time_ms).astimezone(zone).isoformat() for time_ms in section.span)
    shared = {"provider": section.provider, "account": section.account, "basis": section.basis}
    period = {"from": start, "to": end, "invoice_rate": section.invoice_rate}
    table, bridge = layout.section_table(section, options), layout.bridge_table(section, options)
    for line in (*table.lines, *(bridge.lines if bridge else ())):
        yield _row(line, options, options.currency) | shared | period
    for note in (table.intro, *table.notes):
        yield {"line": "note", "description": note} | shared


def detail_sheet(statement: Statement) -> tuple[list[str], list[_Row]]:
    """Return the columns and rows of the CSV."""
    options = statement.options
    rows = [row for section in statement.sections for row in _section_rows(section, options)]
    for each in statement.adjustments:
        shared = {"provider": each.provider, "account": each.account, "adjusts": str(each.month)}
        for line in layout.adjustment_lines(each.division):
            kinds = {"line": "adjustment", "adjusted_line": line.kind}
            rows.append(_row(line, options, each.currency) | shared | kinds)
        rows += ({"line": "note", "description": note} | shared for note in each.notes)
    last = "basis", "from", "to", "invoice_rate", "adjusts", "adjusted_line"
    return list(dict.fromkeys(["provider", "account", *_columns(options), *last])), rows


def summary_sheet(statement: Statement) -> tuple[list[str], list[_Row]]:
    options, lines = statement.options, layout.summary_table(statement).lines
    return _columns(options), [_row(line, options, options.currency) for line in lines]


def statement_document(statement: Statement) -> StatementDocument:
    (columns, rows), options = detail_sheet(statement), statement.options
    empty = dict.fromkeys(columns)
    totals = statement.invoices.amounts.total, statement.adjusted.amounts.total
    currency = options.currency.code, options.currency.per_usd
    return StatementDocument(str(options.month), *currency, *totals, [empty | row for row in rows])
