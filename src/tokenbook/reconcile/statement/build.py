"""Builds the sections of a month's statement: each account's invoice, divided among groups."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Protocol

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import BILLED_ONLY, Filter, Query
from tokenbook.ledger.reader import Sums
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.currencies import round_half_up
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.hints import SpanMs
from tokenbook.reconcile.statement.allocation import Allocator
from tokenbook.reconcile.statement.invoices import (
    Invoice,
    missing_invoice,
    sum_amounts,
    surrounding_span,
)
from tokenbook.reconcile.statement.result import (
    SPEND_MEASURES,
    Amounts,
    BridgeStep,
    CallSpend,
    StatementSection,
)
from tokenbook.reconcile.statement.terms import (
    AllocationRules,
    StatementOptions,
    account_name,
)


class CallSums(Protocol):
    """The ledger's calls as they are now, or as they were frozen."""

    def sums(self, query: Query, measures: Sequence[str]) -> Sums: ...


class MonthData(msgspec.Struct, frozen=True):
    """Everything that a month's statement is worked out from, besides its options."""

    calls: CallSums
    invoices: list[Invoice]
    rules: AllocationRules


def account_query(provider: str, account: str, span: SpanMs, by: tuple[str, ...] = ()) -> Query:
    accounts = (account, "") if account == DEFAULT_ACCOUNT else (account,)
    where = BILLED_ONLY, Filter("provider", (provider,)), Filter("account", accounts)
    return Query(by, where, start_ms=span[0], end_ms=span[1])


def build_sections(data: MonthData, options: StatementOptions) -> list[StatementSection]:
    start_ms, end_ms = surrounding_span(options.month)
    nearby = Query(("provider", "account"), (BILLED_ONLY,), start_ms=start_ms, end_ms=end_ms)
    spenders = ((str(p), str(a or DEFAULT_ACCOUNT)) for p, a in data.calls.sums(nearby, ["calls"]))
    invoices = {account: missing_invoice(*account) for account in spenders}
    invoices |= {(invoice.provider, invoice.account): invoice for invoice in data.invoices}
    billed = {invoice.provider for invoice in data.invoices if invoice.basis != "no bill"}
    sections = []
    for (provider, _), invoice in sorted(invoices.items()):
        if provider not in (options.providers or (provider,)):
            continue
        section = _build_section(data, options, invoice)
        if invoice.basis == "no bill" and provider in billed:
            section.notes.append(
                "If this account is on another's invoice, it is in that remainder too. "
                "`projects` in the settings divides one invoice between accounts."
            )
        has_bill = invoice.basis != "no bill" and not options.where
        if section.division.shares or section.bridge or has_bill:
            sections.append(section)
    return sections


def _spend(calls: CallSums, invoice: Invoice, span: SpanMs) -> CallSpend:
    sums = calls.sums(account_query(invoice.provider, invoice.account, span), SPEND_MEASURES)
    return sum(map(CallSpend.from_sums, sums.values()), CallSpend())


def _build_section(
    data: MonthData, options: StatementOptions, invoice: Invoice
) -> StatementSection:
    provider, account, currency = invoice.provider, invoice.account, options.currency
    span = options.month.span(billing_zone(provider))
    allocator = Allocator(options, data.rules, provider, account)
    sums = data.calls.sums(account_query(provider, account, span, allocator.fields), SPEND_MEASURES)
    spends = {cell: CallSpend.from_sums(own) for cell, own in sums.items()}
    spend = sum(spends.values(), CallSpend())
    paid_at = options.invoice_rates.get(account_name(provider, account), currency.per_usd)
    amounts = Amounts(currency.rounded(spend.nanos) if spend.is_known else None)
    notes: list[str] = []
    if invoice.basis != "no bill":
        unbilled = sum(
            (_spend(data.calls, invoice, s) for s in invoice.unbilled_spans), CallSpend()
        )
        amounts = _billed_amounts(invoice, currency, paid_at, amounts.direct, unbilled.nanos)
        notes += _amount_notes(invoice, currency, unbilled)
    rate = _invoice_rate(invoice, currency.code) or paid_at
    if amounts.exchange:
        rates = f"{rate:,f} {currency.code} to the US dollar, and the statement's is"
        notes.append(f"The invoice's rate is {rates} {currency.per_usd:,f}.")
    stated_vat = amounts.vat
    if stated_vat is None and options.vat_percent is not None and amounts.before_vat is not None:
        exact_vat = Fraction(amounts.before_vat) * Fraction(options.vat_percent) / 100
        amounts = replace(amounts, vat=round_half_up(exact_vat, currency.places))
    division = allocator.divide(spends, amounts)
    section = StatementSection(
        provider=provider,
        account=account,
        span=span,
        basis=invoice.basis,
        division=division,
        invoice_rate=rate,
        is_vat_computed=amounts.vat is not stated_vat and division.amounts.vat is not None,
        # One group's sheet has nothing about the whole invoice.
        notes=[*([] if options.where else [*invoice.notes, *notes]), *allocator.notes],
    )
    if section.is_vat_computed:
        section.notes.append(f"VAT is computed at {options.vat_percent}%, and is not from a bill.")
    if options.where:
        return section
    bridge = list(_bridge_steps(data.calls, options, invoice, span, spend.nanos))
    local = sum((step.spend if step.is_added else -step.spend for step in bridge), spend)
    local_ledger = currency.rounded(local.nanos) if local.is_known else None
    return replace(section, bridge=bridge, local_ledger=local_ledger)


def _billed_amounts(
    invoice: Invoice,
    currency: DisplayCurrency,
    paid_at: Decimal,
    direct: Decimal | None,
    unbilled_nanos: int,
) -> Amounts:
    paid_in = replace(currency, per_usd=paid_at)
    vat = sum_amounts(invoice.of("tax"), paid_in)
    paid = sum_amounts(invoice.amounts, paid_in) - vat  # The two then add up to the rounded total.
    has_own_rate = paid_at != currency.per_usd or any(
        round_half_up(Fraction(each.amount) - currency.exact(each.nanos), currency.places)
        for each in invoice.amounts
        if each.currency == currency.code
    )
    untaxed = (each for each in invoice.amounts if each.category != "tax")
    converted = sum_amounts(untaxed, currency, as_billed=False) if has_own_rate else paid
    remainder = converted + currency.rounded(unbilled_nanos) - (direct or 0)
    return Amounts(direct, remainder, paid - converted or None, vat if invoice.of("tax") else None)


def _invoice_rate(invoice: Invoice, code: str) -> Decimal | None:
    """Return the average rate of an invoice in this currency."""
    native = [each for each in invoice.amounts if each.currency == code]
    if not (nanos := sum(each.nanos for each in native)):
        return None
    rate = Fraction(sum(each.amount for each in native)) / DisplayCurrency().exact(nanos)
    return Decimal(f"{round_half_up(rate, 4).normalize():f}")


def _amount_notes(
    invoice: Invoice, currency: DisplayCurrency, unbilled: CallSpend
) -> Iterator[str]:
    if other := sum_amounts(invoice.of("other"), currency, as_billed=False):
        yield f"The remainder includes charges that are not calls: {currency.with_code(other)}."
    if credit := sum_amounts(invoice.of("credit"), currency, as_billed=False):
        yield f"The remainder includes credits: {currency.with_code(credit)}."
    if unbilled.calls:
        cost = currency.with_code(currency.rounded(unbilled.nanos) if unbilled.is_known else None)
        yield f"The days with no bill have {unbilled.calls:,} of the calls: {cost}."


def _bridge_steps(
    calls: CallSums, options: StatementOptions, invoice: Invoice, span: SpanMs, nanos: int
) -> Iterator[BridgeStep]:
    """Yield the steps from the ledger's amount for the invoice month to that for the local one."""
    local = options.month.span(options.zone)
    for edge, is_added in ((0, local[0] < span[0]), (1, local[1] > span[1])):
        start_ms, end_ms = sorted((span[edge], local[edge]))
        if start_ms < end_ms and (spend := _spend(calls, invoice, (start_ms, end_ms))).calls:
            before, nanos = nanos, nanos + (spend.nanos if is_added else -spend.nanos)
            # Each step is a difference of rounded sums, so the steps add up to the rounded result.
            amount = options.currency.rounded(nanos) - options.currency.rounded(before)
            known = amount if spend.is_known else None
            yield BridgeStep((start_ms, end_ms), is_added, spend, known)
