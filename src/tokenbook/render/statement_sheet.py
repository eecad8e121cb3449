"""A statement for spreadsheets. Totals have their own column, so that no sum is doubled."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from tokenbook.model.bills import billing_zone
from tokenbook.model.periods import from_ms
from tokenbook.reconcile.statement import Statement, Terms
from tokenbook.render import statement_lines as words
from tokenbook.render.statement_lines import Line
from tokenbook.render.tables import printable

Sheet = tuple[list[str], list[dict[str, Any]]]
_COLUMN_OF = {"spend": "amount", "remainder": "amount", "vat": "vat"}
_MONEY = ("amount", "vat", "memo")
_WIDEST = 48


def _columns(terms: Terms) -> list[str]:
    return ["line", "description", *terms.by, "calls", "not_priced", *_MONEY, "currency", "rate"]


def _row(line: Line, terms: Terms) -> dict[str, Any]:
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
        for line in (*words.section_lines(section), *words.bridge_lines(section, terms)):
            yield _row(line, terms) | whose | {"from": start, "to": end}
        for note in (words.boundaries(section, terms), *section.notes):
            yield {"line": "note", "description": note} | whose


def workbook(statement: Statement) -> bytes:
    import openpyxl  # Slow to import.

    terms, book = statement.terms, openpyxl.Workbook()
    summary = [_row(line, terms) for line in words.summary_lines(statement)]
    book.active.title = f"{terms.first:%Y-%m}"
    book.properties.title, book.properties.creator = words.heading(terms), "tokenbook"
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
