"""Lays a statement out as the tables of lines that the terminal and the workbook both show."""

from collections.abc import Iterator
from datetime import tzinfo
from decimal import Decimal
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Group
from tokenbook.model.call import DEFAULT_ACCOUNT, UNTAGGED_LABEL
from tokenbook.model.periods import from_ms
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.statement.result import (
    Adjustment,
    Amounts,
    CallSpend,
    Division,
    InvoiceBasis,
    Statement,
    StatementSection,
)
from tokenbook.reconcile.statement.terms import StatementOptions
from tokenbook.tables.currencies import USD

LineKind = Literal["spend", "remainder", "exchange", "subtotal", "vat", "total", "bridge"]
_TOTAL_LABELS: dict[InvoiceBasis, str] = {
    "invoice": "Invoice total",
    "unfinished bill": "Total so far (bill not final)",
    "part of a bill": "Total (billed in part)",
    "no bill": "Total (ledger only, no bill)",
}
_MISSING_AMOUNT_TEXTS = {"remainder": "no bill", "vat": "not stated"}
_ALLOCATED_TITLES, _ADJUSTED_TITLE = ("direct", "remainder", "exchange", "VAT"), "incl. adjustment"
PART_TITLES = (*_ALLOCATED_TITLES, _ADJUSTED_TITLE)


class StatementLine(msgspec.Struct, frozen=True, gc=False):
    """One row. Only a `spend` line has a group."""

    kind: LineKind
    label: str
    amounts: Amounts
    spend: CallSpend | None = None
    group: Group = ()

    @property
    def total(self) -> Decimal | str:
        total = self.amounts.total
        return _MISSING_AMOUNT_TEXTS.get(self.kind, "unknown") if total is None else total


class LineTable(msgspec.Struct, frozen=True):
    """Lines that end in their total, with what to print above and below them."""

    heading: str
    # What the labels are, such as the fields of the groups.
    label_title: str
    lines: list[StatementLine]
    intro: str = ""
    notes: list[str] = []
    # The part of each line, by its kind and group, that adjusts earlier months.
    adjusted: dict[tuple[LineKind, Group], Decimal] = {}

    def amount_columns(self, options: StatementOptions) -> dict[str, list[Decimal | str]]:
        """Return the columns by title, with a text for each missing amount. Totals come last."""
        columns: dict[str, list[Decimal | str]] = {}
        if options.allocate and self.lines[0].kind != "bridge":
            for title in _ALLOCATED_TITLES:
                cells = [getattr(line.amounts, title.lower()) for line in self.lines]
                if title == "direct" or any(cell is not None for cell in cells):
                    missing = "unknown" if title == "direct" else ""
                    columns[title] = [missing if cell is None else cell for cell in cells]
        if self.adjusted:
            columns[_ADJUSTED_TITLE] = [
                self.adjusted.get((x.kind, x.group), "") for x in self.lines
            ]
        total = f"total {options.currency.code}" if columns else options.currency.code
        return columns | {total: [line.total for line in self.lines]}


def title(options: StatementOptions) -> str:
    by, currency = ", ".join(options.by), _currency_text(options.currency)
    only = "".join(
        f"{' and '.join(filter(None, f.values)) or UNTAGGED_LABEL}, "
        for f in options.where
        if not f.exclude
    )
    return f"Statement for {only}{options.month}, by {by}, in {currency}"


def _currency_text(currency: DisplayCurrency) -> str:
    rate = "" if currency.code == USD else f" at {currency.per_usd:,f} to the US dollar"
    return currency.code + rate


def remarks(statement: Statement) -> Iterator[str]:
    """Yield what a reader needs to know about the whole statement."""
    options = statement.options
    if statement.closed_at:
        yield f"The month was closed on {statement.closed_at.astimezone(options.zone):%Y-%m-%d}."
    for each in options.where:
        values = " or ".join(value or UNTAGGED_LABEL for value in each.values)
        yield f"Only calls whose {each.dimension} is {'not ' * each.exclude}{values}."
    if options.allocate:
        yield "Each line has its direct cost, and its share of the rest of the invoice."
    elif options.where:
        yield "These are direct costs, with no share of the bills' remainder or VAT."


def account_label(owner: StatementSection | Adjustment) -> str:
    return owner.provider + ("" if owner.account == DEFAULT_ACCOUNT else f" {owner.account}")


def _span_text(span: tuple[int, int], zone: tzinfo) -> str:
    start, end = (f"{from_ms(time_ms).astimezone(zone):%Y-%m-%d %H:%M}" for time_ms in span)
    return f"{start} to {end} {zone}"


def _share_lines(division: Division) -> Iterator[StatementLine]:
    for share in division.shares:
        label = " / ".join(UNTAGGED_LABEL if part is None else str(part) for part in share.group)
        yield StatementLine("spend", label, share.amounts, share.spend, share.group)


def _invoice_lines(
    division: Division, options: StatementOptions, remainder: str, total: str
) -> list[StatementLine]:
    """`remainder` and `total` are labels."""
    lines, rest, amounts = list(_share_lines(division)), division.rest, division.amounts
    if options.allocate or options.where:
        return [*lines, StatementLine("total", total, amounts, division.spend)]
    lines.append(StatementLine("remainder", remainder, Amounts(remainder=rest.remainder)))
    if rest.exchange is not None:
        exchange = Amounts(exchange=rest.exchange)
        lines.append(StatementLine("exchange", "Exchange difference", exchange))
    return [
        *lines,
        StatementLine("subtotal", "Before VAT", Amounts(amounts.before_vat), division.spend),
        StatementLine("vat", "VAT", Amounts(vat=rest.vat)),
        StatementLine("total", total, amounts),
    ]


def _total_label(label: str, sections: list[StatementSection], options: StatementOptions) -> str:
    if options.where:
        is_final = not options.allocate or all(s.basis == "invoice" for s in sections)
        label = "Total" if is_final else "Total (not all invoiced)"
    # The total is then more than the invoice.
    return label + ", plus computed VAT" * any(section.is_vat_computed for section in sections)


def section_table(section: StatementSection, options: StatementOptions) -> LineTable:
    total = _total_label(_TOTAL_LABELS[section.basis], [section], options)
    lines = _invoice_lines(section.division, options, "Remainder of the bill", total)
    own = _span_text(section.span, billing_zone(section.provider))
    if section.span != options.month.span(options.zone):
        own += f", which is {_span_text(section.span, options.zone)}"
    intro, by = f"Invoice month: {own}.", " / ".join(options.by)
    return LineTable(account_label(section), by, lines, intro, section.notes)


def bridge_table(section: StatementSection, options: StatementOptions) -> LineTable | None:
    if options.where or section.span == options.month.span(options.zone):
        return None
    ledger, spend = Amounts(section.division.amounts.direct), section.division.spend
    if not section.division.shares:
        ledger = Amounts(options.currency.rounded(0))
    lines = [StatementLine("bridge", "Ledger, invoice month", ledger, spend)]
    for step in section.bridge:
        label = f"{'Plus' if step.is_added else 'Less'} {_span_text(step.span, options.zone)}"
        lines.append(StatementLine("bridge", label, Amounts(step.amount), step.spend))
    label = f"Ledger, {options.month} in {options.zone}"
    lines.append(StatementLine("bridge", label, Amounts(section.local_ledger)))
    return LineTable("", "from the invoice month to your month", lines)


def adjustment_lines(division: Division) -> list[StatementLine]:
    """Only what has changed gets a line."""
    rest = division.rest
    others = (
        StatementLine("remainder", "Remainder of the bill", Amounts(remainder=rest.remainder)),
        StatementLine("exchange", "Exchange difference", Amounts(exchange=rest.exchange)),
        StatementLine("vat", "VAT", Amounts(vat=rest.vat)),
    )
    return [*_share_lines(division), *(line for line in others if line.amounts)]


def adjustment_table(adjustment: Adjustment, options: StatementOptions) -> LineTable:
    division, month = adjustment.division, adjustment.month
    lines = [
        *adjustment_lines(division),
        StatementLine("total", "Adjustment", division.amounts, division.spend),
    ]
    intro = f"What has changed since {month} was closed, in {_currency_text(adjustment.currency)}."
    heading = f"{account_label(adjustment)}: adjustment for {month}"
    return LineTable(heading, " / ".join(options.by), lines, intro, adjustment.notes)


def summary_table(statement: Statement) -> LineTable:
    """All the accounts together, with the adjustments."""
    options, division = statement.options, statement.invoices
    label = "Total of the invoices" if statement.is_invoiced else "Total (not all invoiced)"
    notes, parts = [], {}
    if statement.adjustments:
        adjusted = statement.adjusted
        # Only this month's calls are counted.
        amounts = [replace(share, spend=CallSpend()) for share in adjusted.shares]
        division = Division.sum((division, Division(amounts, adjusted.rest)))
        label = f"{label}, with adjustments" if statement.sections else "Total of the adjustments"
        months = ", ".join(dict.fromkeys(str(each.month) for each in statement.adjustments))
        notes = [f"The amounts include the adjustments for {months}, which are also shown apart."]
        own = _invoice_lines(adjusted, options, "", "")
        parts = {(x.kind, x.group): x.total for x in own if isinstance(x.total, Decimal)}
    total = _total_label(label, statement.sections, options)
    lines = _invoice_lines(division, options, "Remainder of the bills", total)
    return LineTable("All providers", " / ".join(options.by), lines, notes=notes, adjusted=parts)


def detail_tables(statement: Statement) -> Iterator[LineTable]:
    options = statement.options
    for section in statement.sections:
        table = section_table(section, options)
        if bridge := bridge_table(section, options):
            yield replace(table, notes=[])
            table = replace(bridge, notes=table.notes)
        yield table
    for adjustment in statement.adjustments:
        yield adjustment_table(adjustment, options)
