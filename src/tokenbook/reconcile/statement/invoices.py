"""Works out each account's invoice for a month from the stored bills."""

from collections.abc import Iterable, Sequence
from datetime import UTC
from decimal import Decimal
from fractions import Fraction

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.bills import BillStore, stored_bills
from tokenbook.ledger.draft_bills import DraftBills
from tokenbook.model.months import Month
from tokenbook.model.periods import DAY_MS
from tokenbook.providers.bills import (
    Bill,
    BillCategory,
    BillLine,
    billing_days,
    billing_zone,
    days_text,
)
from tokenbook.reconcile.currencies import round_half_up
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.hints import SpanMs
from tokenbook.reconcile.statement.result import InvoiceBasis

# How far from the statement's month to search for lines that are on its invoice.
_LATE_LINE_SEARCH_MS = 366 * DAY_MS


class InvoiceAmount(msgspec.Struct, frozen=True):
    """The sum of an invoice's lines of one category and currency."""

    category: BillCategory
    # None for US dollars. `amount` is then 0.
    currency: str | None
    amount: Decimal
    nanos: int


class Invoice(msgspec.Struct, frozen=True):
    """What the stored bills say about one account's invoice month."""

    provider: str
    account: str
    basis: InvoiceBasis
    amounts: list[InvoiceAmount] = []
    unbilled_spans: list[SpanMs] = []
    notes: list[str] = []

    @property
    def is_whole(self) -> bool:
        return self.basis in ("invoice", "unfinished bill")

    def of(self, category: BillCategory) -> list[InvoiceAmount]:
        return [each for each in self.amounts if each.category == category]


def sum_amounts(
    amounts: Iterable[InvoiceAmount], currency: DisplayCurrency, as_billed: bool = True
) -> Decimal:
    """With `as_billed`, what was billed in this currency keeps its amount, whatever the rate."""
    total, dollar_nanos = Fraction(0), 0
    for each in amounts:
        if each.currency is None:
            dollar_nanos += each.nanos
        elif as_billed and each.currency == currency.code:
            total += Fraction(each.amount)
        else:
            total += currency.exact(each.nanos)
    # A dollar invoice is in whole cents, and that rounded amount is what finance converts.
    dollars = DisplayCurrency().rounded(dollar_nanos)
    return round_half_up(total + Fraction(dollars) * Fraction(currency.per_usd), currency.places)


def surrounding_span(month: Month) -> SpanMs:
    """One extra day at each end covers the month in every time zone."""
    start_ms, end_ms = month.span(UTC)
    return start_ms - DAY_MS, end_ms + DAY_MS


def load_invoices(store: BillStore, month: Month) -> list[Invoice]:
    """Return the invoice of each account that has a bill in the month or next to it."""
    start_ms, end_ms = surrounding_span(month)
    around = start_ms - _LATE_LINE_SEARCH_MS, end_ms + _LATE_LINE_SEARCH_MS
    read_once = DraftBills(store, store.read_bills(None, None, *around))
    nearby = read_once.read_bills(None, None, start_ms, end_ms)
    accounts = sorted({(bill.provider, bill.account) for bill in nearby})
    return [load_invoice(read_once, month, *account) for account in accounts]


def missing_invoice(provider: str, account: str, notes: Sequence[str] = ()) -> Invoice:
    problem = "No bill is stored for this month, so these are the ledger's figures alone."
    fix = f"Add one with `tokenbook reconcile {provider}`."
    return Invoice(provider, account, "no bill", notes=[*notes, f"{problem} {fix}"])


def load_invoice(store: BillStore, month: Month, provider: str, account: str) -> Invoice:
    span = month.span(billing_zone(provider))
    stored = stored_bills(store, provider, account, *span)
    bills, lines, notes = _lines_in_month(stored, provider, span)
    if not bills:
        return missing_invoice(provider, account, notes)
    invoice = _describe(bills, span, notes)
    if not any(bill.is_total for bill in stored):  # A total is already the whole invoice.
        # Usage that was reported late counts in the month whose invoice it is on.
        around = span[0] - _LATE_LINE_SEARCH_MS, span[1] + _LATE_LINE_SEARCH_MS
        others = stored_bills(store, provider, account, *around)
        late = [line for bill in others for line in bill.lines if line.invoice_month == str(month)]
        on_time = [line for line in lines if line.invoice_month is None]
        if late or len(on_time) < len(lines):
            lines = on_time + late
            invoice.notes.append(
                "Usage that the provider reported late is in the remainder of the month that "
                "invoiced it."
            )
    return replace(invoice, amounts=_sum_lines(lines))


def _sum_lines(lines: Iterable[BillLine]) -> list[InvoiceAmount]:
    sums: dict[tuple[BillCategory, str | None], tuple[Decimal, int]] = {}
    for line in lines:
        key = line.category, None if line.amount is None else line.currency
        amount, nanos = sums.get(key, (Decimal(0), 0))
        sums[key] = amount + (line.amount or 0), nanos + (line.cost_nanos or 0)
    return [InvoiceAmount(*key, *sums[key]) for key in sorted(sums, key=str)]


def _lines_in_month(
    stored: Sequence[Bill], provider: str, span: SpanMs
) -> tuple[list[Bill], list[BillLine], list[str]]:
    """Return the bills that can be used, their lines, and notes on the lines that are left out."""
    start_ms, end_ms = span
    bills: list[Bill] = []
    lines: list[BillLine] = []
    notes: list[str] = []
    for bill in stored:
        if bill.holds != "costs" or bill.end_ms <= start_ms or bill.start_ms >= end_ms:
            continue
        in_month = [x for x in bill.lines if x.start_ms < end_ms and x.end_ms > start_ms]
        crossing = [line for line in in_month if line.start_ms < start_ms or line.end_ms > end_ms]
        for line in crossing[:1]:
            notes.append(
                f"{line.item!r} in {bill.source} is one figure for "
                f"{days_text(provider, line.start_ms, line.end_ms)}. It cannot be cut at the "
                "month's edge, and is left out."
            )
        if not any(line.category == "usage" for line in crossing):
            bills.append(bill)
            lines += [line for line in in_month if line not in crossing]
    return bills, lines, notes


def _describe(bills: Sequence[Bill], span: SpanMs, left_out: list[str]) -> Invoice:
    provider, unbilled = bills[0].provider, _unbilled_spans(bills, span)
    notes = [f"The bill is from {', '.join(dict.fromkeys(b.source for b in bills))}.", *left_out]
    notes += dict.fromkeys(note for bill in bills for note in bill.notes)
    if unbilled:
        days = ", ".join(days_text(provider, *each) for each in unbilled)
        notes.append(
            f"No bill covers {days}. Those days use the ledger's figures, so the total is not "
            "an invoice's. If a file was the whole month's bill, give it to `tokenbook reconcile` "
            "again with --since, --until and --whole-period."
        )
    open_from = [b.open_from_ms for b in bills if b.open_from_ms and b.open_from_ms < span[1]]
    if open_from:
        day, _ = billing_days(provider, max(min(open_from), span[0]), span[1])
        notes.append(f"The provider had not finished the days from {day}, so the bill may grow.")
    basis: InvoiceBasis = "unfinished bill" if open_from else "invoice"
    if unbilled or left_out:
        basis = "part of a bill"
    return Invoice(provider, bills[0].account, basis, [], unbilled, notes)


def _unbilled_spans(bills: Iterable[Bill], span: SpanMs) -> list[SpanMs]:
    spans, (reached_ms, end_ms) = [], span
    for bill in sorted(bills, key=lambda bill: bill.start_ms):
        if bill.start_ms > reached_ms:
            spans.append((reached_ms, bill.start_ms))
        reached_ms = max(reached_ms, bill.end_ms)
    return [*spans, (reached_ms, end_ms)] if reached_ms < end_ms else spans
