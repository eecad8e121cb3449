"""A statement's lines, in the words that its table, CSV and workbook share."""

import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import tzinfo
from decimal import Decimal
from typing import Any, Literal

import msgspec

from tokenbook.ledger.query import Group
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.periods import from_ms
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.currencies import USD
from tokenbook.reconcile.statement import (
    CallSpend,
    GroupShare,
    InvoiceBasis,
    Span,
    Statement,
    StatementOptions,
    StatementSection,
    known_sum,
)
from tokenbook.render.tables import TextColumn, format_count, printable, table_text
from tokenbook.reports.queries import UNTAGGED_LABEL

_TOTALS: dict[InvoiceBasis, str] = {
    "invoice": "Invoice total",
    "unfinished bill": "Total so far (bill not final)",
    "part of a bill": "Total (billed in part)",
    "no bill": "Total (ledger only, no bill)",
}


class StatementLine(msgspec.Struct, frozen=True):
    kind: Literal["spend", "remainder", "subtotal", "vat", "total", "bridge"]
    label: str
    amount: Decimal | None
    spend: CallSpend | None = None
    group: Group = ()


def heading(terms: StatementOptions) -> str:
    money = terms.money
    rate = "" if money.currency == USD else f" at {money.per_usd:,f} to the US dollar"
    return f"Statement for {terms.first:%Y-%m}, by {', '.join(terms.by)}, in {money.currency}{rate}"


def account_name(section: StatementSection) -> str:
    return section.provider + ("" if section.account == DEFAULT_ACCOUNT else f" {section.account}")


def span_text(span: Span, zone: tzinfo) -> str:
    start, end = (f"{from_ms(time_ms).astimezone(zone):%Y-%m-%d %H:%M}" for time_ms in span)
    return f"{start} to {end} {zone}"


def boundaries(section: StatementSection, terms: StatementOptions) -> str:
    own, local = (span_text(section.span, z) for z in (billing_zone(section.provider), terms.zone))
    also = "" if section.span == terms.local_span else f", which is {local}"
    return f"Invoice month: {own}{also}."


def _share_lines(shares: Iterable[GroupShare]) -> Iterator[StatementLine]:
    for share in shares:
        label = " / ".join(UNTAGGED_LABEL if part is None else str(part) for part in share.group)
        yield StatementLine("spend", label, share.amount, share.spend, share.group)


def _total_label(label: str, sections: Iterable[StatementSection]) -> str:
    """With VAT that no bill states, the total is more than the invoice."""
    return f"{label}, plus computed VAT" if any(s.is_vat_computed for s in sections) else label


def section_lines(section: StatementSection) -> list[StatementLine]:
    return [
        *_share_lines(section.shares),
        StatementLine("remainder", "Remainder of the bill", section.remainder),
        StatementLine("subtotal", "Before VAT", section.before_vat, section.spend),
        StatementLine("vat", "VAT", section.vat),
        StatementLine("total", _total_label(_TOTALS[section.basis], [section]), section.total),
    ]


def summary_lines(statement: Statement) -> list[StatementLine]:
    sections = statement.sections
    spend = sum((section.spend for section in sections), CallSpend())
    label = "Total of the invoices" if statement.is_invoiced else "Total (not all invoiced)"
    return [
        *_share_lines(statement.shares()),
        StatementLine(
            "remainder", "Remainder of the bills", known_sum(s.remainder for s in sections)
        ),
        StatementLine("subtotal", "Before VAT", known_sum(s.before_vat for s in sections), spend),
        StatementLine("vat", "VAT", known_sum(s.vat for s in sections)),
        StatementLine("total", _total_label(label, sections), known_sum(s.total for s in sections)),
    ]


def bridge_lines(section: StatementSection, terms: StatementOptions) -> list[StatementLine]:
    if section.span == terms.local_span:
        return []
    lines = [StatementLine("bridge", "Ledger, invoice month", section.ledger, section.spend)]
    for step in section.bridge:
        label = f"{'Plus' if step.is_added else 'Less'} {span_text(step.span, terms.zone)}"
        lines.append(StatementLine("bridge", label, step.amount, step.spend))
    label = f"Ledger, {terms.first:%Y-%m} in {terms.zone}"
    return [*lines, StatementLine("bridge", label, section.local_ledger)]


Sheet = tuple[list[str], list[dict[str, Any]]]
_COLUMN_OF = {"spend": "amount", "remainder": "amount", "vat": "vat"}
_MONEY = ("amount", "vat", "memo")
_WIDEST = 48


def _columns(terms: StatementOptions) -> list[str]:
    return ["line", "description", *terms.by, "calls", "not_priced", *_MONEY, "currency", "rate"]


def _row(line: StatementLine, terms: StatementOptions) -> dict[str, Any]:
    row: dict[str, Any] = {"line": line.kind, "description": line.label}
    row |= dict(zip(terms.by, line.group, strict=False))
    if line.spend and line.kind == "spend":
        row |= {"calls": line.spend.calls, "not_priced": line.spend.not_priced}
    row[_COLUMN_OF.get(line.kind, "memo")] = line.amount
    return row | {"currency": terms.money.currency, "rate": terms.money.per_usd}


def detail_sheet(statement: Statement) -> Sheet:
    columns = ["provider", "account", *_columns(statement.terms), "basis", "from", "to"]
    return list(dict.fromkeys(columns)), list(_detail_rows(statement))


def _detail_rows(statement: Statement) -> Iterator[dict[str, Any]]:
    terms = statement.terms
    for section in statement.sections:
        zone = billing_zone(section.provider)
        start, end = (from_ms(time_ms).astimezone(zone).isoformat() for time_ms in section.span)
        whose = {"provider": section.provider, "account": section.account, "basis": section.basis}
        for line in (*section_lines(section), *bridge_lines(section, terms)):
            yield _row(line, terms) | whose | {"from": start, "to": end}
        for note in (boundaries(section, terms), *section.notes):
            yield {"line": "note", "description": note} | whose


def workbook(statement: Statement) -> bytes:
    import openpyxl  # Slow to import.

    terms, book = statement.terms, openpyxl.Workbook()
    summary = [_row(line, terms) for line in summary_lines(statement)]
    book.active.title = f"{terms.first:%Y-%m}"
    book.properties.title, book.properties.creator = heading(terms), "tokenbook"
    _fill(book.active, *detail_sheet(statement), terms.money.places)
    _fill(book.create_sheet("All providers"), _columns(terms), summary, terms.money.places)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


def _fill(sheet: Any, columns: Sequence[str], rows: list[dict[str, Any]], places: int) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font

    money_format, bold = f"#,##0.{'0' * places}".rstrip("."), Font(bold=True)
    sheet.freeze_panes = "A2"
    for place, name in enumerate(columns, 1):
        for number, row in enumerate([{name: name}, *rows], 1):
            cell, value = sheet.cell(number, place), row.get(name)
            if isinstance(value, str):
                cell.value = printable(value) if ILLEGAL_CHARACTERS_RE.search(value) else value
                # Or a tag that begins with = would be a formula.
                cell.data_type, cell.number_format = "s", "@"
            elif value is not None:
                cell.value = value
                cell.number_format = money_format if name in _MONEY else "General"
            if number == 1 or row["line"] == "total":
                cell.font = bold
        widest = max(len(str(row.get(name) or "")) for row in [{name: name}, *rows])
        sheet.column_dimensions[cell.column_letter].width = min(widest + 5, _WIDEST)


_ABSENT = {"remainder": "no bill", "vat": "not stated"}


def statement_text(statement: Statement, room: int | None) -> str:
    terms = statement.terms
    by, currency = " / ".join(terms.by), terms.money.currency
    parts = [heading(terms)]
    for section in statement.sections:
        parts.append(f"{printable(account_name(section))}\n{boundaries(section, terms)}")
        parts.append(_table(section_lines(section), by, currency, room))
        if bridge := bridge_lines(section, terms):
            parts.append(_table(bridge, "bridge to your month", currency, room))
        parts.append("\n".join(map(printable, section.notes)))
    if len(statement.sections) > 1:
        parts += ["All providers", _table(summary_lines(statement), by, currency, room)]
    return "\n\n".join(parts)


def _table(lines: Sequence[StatementLine], title: str, currency: str, room: int | None) -> str:
    amounts = [
        _ABSENT.get(line.kind, "unknown") if line.amount is None else f"{line.amount:,f}"
        for line in lines
    ]
    columns = [
        TextColumn(title, [printable(line.label) for line in lines], numeric=False, shrinks=True),
        TextColumn(
            "calls", [format_count(line.spend.calls) if line.spend else "" for line in lines]
        ),
        TextColumn(
            "not priced", [format_count(x.spend.not_priced) if x.spend else "" for x in lines]
        ),
        TextColumn(currency, amounts),
    ]
    return table_text(columns, True, room)
