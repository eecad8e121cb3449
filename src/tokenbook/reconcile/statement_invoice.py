"""What the stored bills say of one invoice month, and how much of it they leave open."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenbook.model.bills import Bill, BillLine, billing_day, days_text
from tokenbook.reconcile.statement_figures import Denomination

Span = tuple[int, int]
Basis = Literal["invoice", "unfinished bill", "part of a bill", "no bill"]


class Invoice(msgspec.Struct, frozen=True):
    span: Span
    basis: Basis
    lines: list[BillLine]
    # The times for which there is no bill.
    gaps: list[Span]
    notes: list[str]

    def amounts(self, money: Denomination) -> tuple[Decimal, Decimal | None]:
        """Before VAT, and the VAT if any is stated. Together they are the rounded total."""
        total = _sum(self.lines, money)
        taxes = [line for line in self.lines if line.category == "tax"]
        return (total - _sum(taxes, money), _sum(taxes, money)) if taxes else (total, None)

    def remainder_notes(self, money: Denomination) -> Iterator[str]:
        for category, what in (("other", "charges that are not calls"), ("credit", "credits")):
            if amount := _sum((line for line in self.lines if line.category == category), money):
                yield f"The remainder includes {what}: {money.text(amount)}."
        own = [line for line in self.lines if line.currency == money.currency]
        if shift := _sum(own, money) - money.of(sum(line.cost_nanos or 0 for line in own)):
            yield (
                f"The bill is in {money.currency} at a rate other than {money.per_usd:,f}, "
                f"which changes its total by {money.text(shift)}."
            )


def _sum(lines: Iterable[BillLine], money: Denomination) -> Decimal:
    """What was billed in the statement's currency is taken as billed, and never converted."""
    total, dollar_nanos = Fraction(0), 0
    for line in lines:
        if line.currency is None:
            dollar_nanos += line.cost_nanos or 0
        elif line.currency == money.currency and line.amount is not None:
            total += Fraction(line.amount)
        else:
            total += money.exact(line.cost_nanos or 0)
    # An invoice in dollars is for whole cents, and that is the figure which finance converts.
    dollars = Denomination().of(dollar_nanos)
    return money.rounded(total + Fraction(dollars) * Fraction(money.per_usd))


def invoice_of(stored: Sequence[Bill], provider: str, span: Span) -> Invoice:
    start_ms, end_ms = span
    bills: list[Bill] = []
    lines: list[BillLine] = []
    notes: list[str] = []
    is_whole = True
    for bill in stored:
        if bill.holds != "costs" or bill.end_ms <= start_ms or bill.start_ms >= end_ms:
            continue
        near = [line for line in bill.lines if line.start_ms < end_ms and line.end_ms > start_ms]
        across = [line for line in near if line.start_ms < start_ms or line.end_ms > end_ms]
        for line in across[:1]:
            is_whole = False
            notes.append(
                f"{line.item!r} in {bill.source} is one figure for "
                f"{days_text(provider, line.start_ms, line.end_ms)}. It cannot be cut at the "
                "month's edge, and is left out."
            )
        if not any(line.category == "usage" for line in across):
            bills.append(bill)
            lines += [line for line in near if line not in across]
    gaps = _gaps(bills, span)
    if not bills:
        notes.append(
            f"No bill is stored for this month, so these are the ledger's figures alone. "
            f"`tokenbook reconcile {provider}` takes one."
        )
        return Invoice(span, "no bill", [], gaps, notes)
    notes.insert(0, f"The bill is from {', '.join(dict.fromkeys(b.source for b in bills))}.")
    notes += dict.fromkeys(note for bill in bills for note in bill.notes)
    if gaps:
        days = ", ".join(days_text(provider, *gap) for gap in gaps)
        notes.append(
            f"No bill covers {days}. Those days are at the ledger's figures, so the total is not "
            "an invoice's. If a file was the whole month's bill, give it to `tokenbook reconcile` "
            "again with --since, --until and --whole-period."
        )
    opens = [b.open_from_ms for b in bills if b.open_from_ms and b.open_from_ms < end_ms]
    if opens:
        day = billing_day(provider, max(min(opens), start_ms))
        notes.append(f"The provider had not finished the days from {day}, so the bill may grow.")
    basis: Basis = "unfinished bill" if opens else "invoice"
    return Invoice(span, "part of a bill" if gaps or not is_whole else basis, lines, gaps, notes)


def with_late_lines(invoice: Invoice, others: Iterable[Bill], month: str) -> Invoice:
    """Each line goes to the month whose invoice the provider has put it on."""
    kept = [line for line in invoice.lines if line.invoice_month is None]
    late = [line for bill in others for line in bill.lines if line.invoice_month == month]
    if invoice.basis == "no bill" or (len(kept) == len(invoice.lines) and not late):
        return invoice
    note = (
        "The remainder follows the invoice in which the provider put usage that it reported late."
    )
    return replace(invoice, lines=kept + late, notes=[*invoice.notes, note])


def _gaps(bills: Iterable[Bill], span: Span) -> list[Span]:
    gaps, (reached_ms, end_ms) = [], span
    for bill in sorted(bills, key=lambda bill: bill.start_ms):
        if bill.start_ms > reached_ms:
            gaps.append((reached_ms, bill.start_ms))
        reached_ms = max(reached_ms, bill.end_ms)
    return [*gaps, (reached_ms, end_ms)] if reached_ms < end_ms else gaps
