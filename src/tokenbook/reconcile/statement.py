"""A month's chargeback: each account's spend by feature, user or tag, summing to its invoice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from math import floor
from operator import add, neg
from typing import Literal

import msgspec
from msgspec.structs import astuple, replace

from tokenbook.ledger.bills import stored_bills
from tokenbook.ledger.query import Filter, Group, Query, Totals
from tokenbook.ledger.store import Store
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.periods import DAY_MS, day_start_ms, from_ms
from tokenbook.providers.bills import (
    Bill,
    BillLine,
    billing_day,
    billing_period,
    billing_zone,
    days_text,
)
from tokenbook.reconcile.currencies import USD, minor_places, round_half_up


class CallSpend(msgspec.Struct, frozen=True):
    calls: int = 0
    # Estimated, a lower bound, or unknown.
    not_priced: int = 0
    unknown: int = 0
    nanos: int = 0

    @classmethod
    def of(cls, totals: Totals) -> "CallSpend":
        return cls(totals.calls, totals.calls - totals.priced, totals.unknown, totals.cost_nanos)

    @classmethod
    def of_call(cls, call: Call) -> "CallSpend":
        is_priced, nanos = call.cost_status == "priced", call.cost_nanos
        calls = call.weight
        return cls(calls, calls * (not is_priced), calls * (nanos is None), nanos or 0)

    @property
    def is_known(self) -> bool:
        return not 0 < self.calls == self.unknown

    def __add__(self, other: "CallSpend") -> "CallSpend":
        return CallSpend(*map(add, astuple(self), astuple(other)))

    def __neg__(self) -> "CallSpend":
        return CallSpend(*map(neg, astuple(self)))


class StatementCurrency(msgspec.Struct, frozen=True):
    currency: str = USD
    per_usd: Decimal = Decimal(1)

    @property
    def places(self) -> int:
        return minor_places(self.currency)

    def exact(self, nanos: int) -> Fraction:
        return Fraction(nanos, NANOS_PER_USD) * Fraction(self.per_usd)

    def rounded(self, amount: Fraction) -> Decimal:
        return round_half_up(amount, self.places)

    def of(self, nanos: int) -> Decimal:
        return self.rounded(self.exact(nanos))

    def text(self, amount: Decimal | None) -> str:
        return "unknown" if amount is None else f"{amount:,f} {self.currency}"


def apportioned(amounts: Sequence[Fraction], places: int) -> list[Decimal]:
    """Each is rounded down or up, so that together they make their rounded sum.

    Rounded one by one, ten thousand users at a third of a cent would come to nothing.
    """
    scaled = [amount * 10**places for amount in amounts]
    units = [floor(amount) for amount in scaled]
    left_over = int(round_half_up(sum(scaled, Fraction(0)), 0)) - sum(units)
    for index in sorted(range(len(units)), key=lambda i: units[i] - scaled[i])[:left_over]:
        units[index] += 1
    return [Decimal(count).scaleb(-places) for count in units]


Span = tuple[int, int]
InvoiceBasis = Literal["invoice", "unfinished bill", "part of a bill", "no bill"]


class Invoice(msgspec.Struct, frozen=True):
    span: Span
    basis: InvoiceBasis
    lines: list[BillLine]
    # The times for which there is no bill.
    gaps: list[Span]
    notes: list[str]

    def amounts(self, money: StatementCurrency) -> tuple[Decimal, Decimal | None]:
        """Before VAT, and the VAT if any is stated. Together they are the rounded total."""
        total = _sum(self.lines, money)
        taxes = [line for line in self.lines if line.category == "tax"]
        return (total - _sum(taxes, money), _sum(taxes, money)) if taxes else (total, None)

    def remainder_notes(self, money: StatementCurrency) -> Iterator[str]:
        for category, what in (("other", "charges that are not calls"), ("credit", "credits")):
            if amount := _sum((line for line in self.lines if line.category == category), money):
                yield f"The remainder includes {what}: {money.text(amount)}."
        own = [line for line in self.lines if line.currency == money.currency]
        if shift := _sum(own, money) - money.of(sum(line.cost_nanos or 0 for line in own)):
            yield (
                f"The bill is in {money.currency} at a rate other than {money.per_usd:,f}, "
                f"which changes its total by {money.text(shift)}."
            )


def _sum(lines: Iterable[BillLine], money: StatementCurrency) -> Decimal:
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
    dollars = StatementCurrency().of(dollar_nanos)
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
    basis: InvoiceBasis = "unfinished bill" if opens else "invoice"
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


_BILLED = Filter("billing", ("billed",))
# How far from its invoice's month a line is looked for.
_LATE_MS = 366 * DAY_MS


class StatementOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What is asked for. Both days are included."""

    first: date
    last: date
    by: tuple[str, ...]
    # The user's own, for the bridge.
    zone: tzinfo
    money: StatementCurrency = StatementCurrency()
    # Added where a bill states no tax.
    vat_percent: Decimal | None = None
    providers: tuple[str, ...] = ()

    @property
    def local_span(self) -> Span:
        after = self.last + timedelta(1)
        return day_start_ms(self.first, self.zone), day_start_ms(after, self.zone)


class GroupShare(msgspec.Struct, frozen=True):
    group: Group
    spend: CallSpend
    # None if the cost of none of its calls is known.
    amount: Decimal | None


class BridgeStep(msgspec.Struct, frozen=True):
    """The calls that are in one of the two months only. Those that leave are negative."""

    span: Span
    is_added: bool
    spend: CallSpend
    amount: Decimal | None


class StatementSection(msgspec.Struct, frozen=True, kw_only=True):
    """One account's invoice month. Amounts are rounded, and in the statement's currency."""

    provider: str
    account: str
    span: Span
    basis: InvoiceBasis
    shares: list[GroupShare]
    spend: CallSpend
    ledger: Decimal | None
    # None with no bill.
    remainder: Decimal | None
    before_vat: Decimal | None
    # None if no tax is stated.
    vat: Decimal | None
    is_vat_computed: bool
    bridge: list[BridgeStep]
    local_ledger: Decimal | None
    notes: list[str]

    @property
    def total(self) -> Decimal | None:
        return None if self.before_vat is None else self.before_vat + (self.vat or 0)


class Statement(msgspec.Struct, frozen=True):
    terms: StatementOptions
    sections: list[StatementSection]

    @property
    def is_invoiced(self) -> bool:
        return all(section.basis == "invoice" for section in self.sections)

    def shares(self) -> list[GroupShare]:
        """Each group over all providers."""
        found: defaultdict[Group, list[GroupShare]] = defaultdict(list)
        for section in self.sections:
            for share in section.shares:
                found[share.group].append(share)
        return _dearest_first(
            GroupShare(
                group,
                sum((s.spend for s in parts), CallSpend()),
                known_sum(s.amount for s in parts),
            )
            for group, parts in found.items()
        )


def known_sum(amounts: Iterable[Decimal | None]) -> Decimal | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known[1:], known[0]) if known else None


def _dearest_first(shares: Iterable[GroupShare]) -> list[GroupShare]:
    return sorted(shares, key=lambda share: (-share.spend.nanos, str(share.group)))


def build_statement(store: Store, terms: StatementOptions) -> Statement:
    # No two zones are two days apart.
    since, until = terms.first - timedelta(2), terms.last + timedelta(2)
    nearby = Query(("provider", "account"), (_BILLED,), since, until, terms.zone)
    accounts = {
        (str(name), str(account or DEFAULT_ACCOUNT)) for name, account in store.totals(nearby)
    }
    bills = stored_bills(store, None, None, day_start_ms(since), day_start_ms(until))
    accounts.update((bill.provider, bill.account) for bill in bills)
    sections = []
    for provider, account in sorted(accounts):
        if provider in (terms.providers or (provider,)):
            span = billing_period(provider, terms.first, terms.last)
            # Whether a total stands for its days depends on the exact period.
            own = stored_bills(store, provider, account, *span)
            invoice = invoice_of(own, provider, span)
            if not any(bill.is_total for bill in own):  # A total is the invoice as it stands.
                around = span[0] - _LATE_MS, span[1] + _LATE_MS
                others = stored_bills(store, provider, account, *around)
                invoice = with_late_lines(invoice, others, f"{terms.first:%Y-%m}")
            section = _section(store, terms, provider, account, invoice)
            if section.shares or section.bridge or section.basis != "no bill":
                sections.append(section)
    billed = {section.provider for section in sections if section.basis != "no bill"}
    for section in sections:
        if section.basis == "no bill" and section.provider in billed:
            section.notes.append(
                "If this account is on another's invoice, it is in that remainder too. "
                "`projects` in the settings divides one invoice between accounts."
            )
    return Statement(terms, sections)


def _section(
    store: Store, terms: StatementOptions, provider: str, account: str, invoice: Invoice
) -> StatementSection:
    accounts = (account, "") if account == DEFAULT_ACCOUNT else (account,)
    where = _BILLED, Filter("provider", (provider,)), Filter("account", accounts)
    query = Query(terms.by, where, terms.first, terms.last, billing_zone(provider))
    money, notes = terms.money, list(invoice.notes)
    spends = {group: CallSpend.of(totals) for group, totals in store.totals(query).items()}
    spend = sum(spends.values(), CallSpend())
    amounts = apportioned([money.exact(part.nanos) for part in spends.values()], money.places)
    shares = [
        GroupShare(group, part, amount if part.is_known else None)
        for (group, part), amount in zip(spends.items(), amounts, strict=True)
    ]
    ledger = money.of(spend.nanos)
    before_vat, remainder, vat = ledger if spend.is_known else None, None, None
    if invoice.basis != "no bill":
        before_vat, vat = invoice.amounts(money)
        notes += invoice.remainder_notes(money)
        unbilled = sum(
            (_days_spend(store, query, provider, gap) for gap in invoice.gaps), CallSpend()
        )
        before_vat += money.of(unbilled.nanos)
        remainder = before_vat - ledger
        if unbilled.calls:
            worth = money.text(money.of(unbilled.nanos) if unbilled.is_known else None)
            notes.append(f"The days with no bill have {unbilled.calls:,} of the calls: {worth}.")
    stated_vat = vat
    if vat is None and terms.vat_percent is not None and before_vat is not None:
        vat = money.rounded(Fraction(before_vat) * Fraction(terms.vat_percent) / 100)
        notes.append(f"VAT is computed at {terms.vat_percent}%, and is not from a bill.")
    bridge = list(_bridge(store, terms, query, invoice.span, spend.nanos))
    local = sum((step.spend if step.is_added else -step.spend for step in bridge), spend)
    return StatementSection(
        provider=provider,
        account=account,
        span=invoice.span,
        basis=invoice.basis,
        shares=_dearest_first(shares),
        spend=spend,
        ledger=ledger if spend.is_known else None,
        remainder=remainder,
        before_vat=before_vat,
        vat=vat,
        is_vat_computed=vat is not stated_vat,
        bridge=bridge,
        local_ledger=money.of(local.nanos) if local.is_known else None,
        notes=notes,
    )


def _days_spend(store: Store, query: Query, provider: str, span: Span) -> CallSpend:
    since, until = billing_day(provider, span[0]), billing_day(provider, span[1] - 1)
    found = store.totals(replace(query, by=(), since=since, until=until))
    return sum(map(CallSpend.of, found.values()), CallSpend())


def _bridge(
    store: Store, terms: StatementOptions, query: Query, span: Span, nanos: int
) -> Iterator[BridgeStep]:
    """From the ledger's figure for the invoice month to its figure for the local one."""
    local = terms.local_span
    for edge, is_added in ((0, local[0] < span[0]), (1, local[1] > span[1])):
        start_ms, end_ms = sorted((span[edge], local[edge]))
        if start_ms == end_ms:
            continue
        # A query takes whole days, so the calls of those hours are picked out one by one.
        since, until = from_ms(start_ms).date(), from_ms(end_ms - 1).date()
        calls = store.calls(Query((), query.where, since, until))
        spend = sum(
            (CallSpend.of_call(c) for c in calls if start_ms <= c.time_ms < end_ms), CallSpend()
        )
        if spend.calls:
            before, nanos = nanos, nanos + (spend.nanos if is_added else -spend.nanos)
            # As a difference of rounded sums, the steps arrive at the rounded local figure.
            amount = terms.money.of(nanos) - terms.money.of(before)
            yield BridgeStep(
                (start_ms, end_ms), is_added, spend, amount if spend.is_known else None
            )
