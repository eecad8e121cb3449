"""A statement's lines, in the words that its table, CSV and workbook share."""

from collections.abc import Iterable, Iterator
from datetime import tzinfo
from decimal import Decimal
from typing import Literal

import msgspec

from tokenbook.ledger.query import Group
from tokenbook.model.bills import billing_zone
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.periods import from_ms
from tokenbook.reconcile.currencies import USD
from tokenbook.reconcile.statement import Section, Share, Statement, Terms, known_sum
from tokenbook.reconcile.statement_figures import Spend
from tokenbook.reconcile.statement_invoice import Basis, Span
from tokenbook.reports.queries import UNTAGGED_LABEL

_TOTALS: dict[Basis, str] = {
    "invoice": "Invoice total",
    "unfinished bill": "Total so far (bill not final)",
    "part of a bill": "Total (billed in part)",
    "no bill": "Total (ledger only, no bill)",
}


class Line(msgspec.Struct, frozen=True):
    kind: Literal["spend", "remainder", "subtotal", "vat", "total", "bridge"]
    label: str
    amount: Decimal | None
    spend: Spend | None = None
    group: Group = ()


def heading(terms: Terms) -> str:
    money = terms.money
    rate = "" if money.currency == USD else f" at {money.per_usd:,f} to the US dollar"
    return f"Statement for {terms.first:%Y-%m}, by {', '.join(terms.by)}, in {money.currency}{rate}"


def account_name(section: Section) -> str:
    return section.provider + ("" if section.account == DEFAULT_ACCOUNT else f" {section.account}")


def span_text(span: Span, zone: tzinfo) -> str:
    start, end = (f"{from_ms(time_ms).astimezone(zone):%Y-%m-%d %H:%M}" for time_ms in span)
    return f"{start} to {end} {zone}"


def boundaries(section: Section, terms: Terms) -> str:
    own, local = (span_text(section.span, z) for z in (billing_zone(section.provider), terms.zone))
    also = "" if section.span == terms.local_span else f", which is {local}"
    return f"Invoice month: {own}{also}."


def _share_lines(shares: Iterable[Share]) -> Iterator[Line]:
    for share in shares:
        label = " / ".join(UNTAGGED_LABEL if part is None else str(part) for part in share.group)
        yield Line("spend", label, share.amount, share.spend, share.group)


def _total_label(label: str, sections: Iterable[Section]) -> str:
    """With VAT that no bill states, the total is more than the invoice."""
    return f"{label}, plus computed VAT" if any(s.is_vat_computed for s in sections) else label


def section_lines(section: Section) -> list[Line]:
    return [
        *_share_lines(section.shares),
        Line("remainder", "Remainder of the bill", section.remainder),
        Line("subtotal", "Before VAT", section.before_vat, section.spend),
        Line("vat", "VAT", section.vat),
        Line("total", _total_label(_TOTALS[section.basis], [section]), section.total),
    ]


def summary_lines(statement: Statement) -> list[Line]:
    sections = statement.sections
    spend = sum((section.spend for section in sections), Spend())
    label = "Total of the invoices" if statement.is_invoiced else "Total (not all invoiced)"
    return [
        *_share_lines(statement.shares()),
        Line("remainder", "Remainder of the bills", known_sum(s.remainder for s in sections)),
        Line("subtotal", "Before VAT", known_sum(s.before_vat for s in sections), spend),
        Line("vat", "VAT", known_sum(s.vat for s in sections)),
        Line("total", _total_label(label, sections), known_sum(s.total for s in sections)),
    ]


def bridge_lines(section: Section, terms: Terms) -> list[Line]:
    if section.span == terms.local_span:
        return []
    lines = [Line("bridge", "Ledger, invoice month", section.ledger, section.spend)]
    for step in section.bridge:
        label = f"{'Plus' if step.is_added else 'Less'} {span_text(step.span, terms.zone)}"
        lines.append(Line("bridge", label, step.amount, step.spend))
    label = f"Ledger, {terms.first:%Y-%m} in {terms.zone}"
    return [*lines, Line("bridge", label, section.local_ledger)]
