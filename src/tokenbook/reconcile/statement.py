"""A month's chargeback: each account's spend by feature, user or tag, summing to its invoice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.bills import stored_bills
from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.store import Store
from tokenbook.model.bills import billing_day, billing_period, billing_zone
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.periods import DAY_MS, day_start_ms, from_ms
from tokenbook.reconcile.statement_figures import Denomination, Spend, apportioned
from tokenbook.reconcile.statement_invoice import Basis, Invoice, Span, invoice_of, with_late_lines

_BILLED = Filter("billing", ("billed",))
# How far from its invoice's month a line is looked for.
_LATE_MS = 366 * DAY_MS


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    """What is asked for. Both days are included."""

    first: date
    last: date
    by: tuple[str, ...]
    # The user's own, for the bridge.
    zone: tzinfo
    money: Denomination = Denomination()
    # Added where a bill states no tax.
    vat_percent: Decimal | None = None
    providers: tuple[str, ...] = ()

    @property
    def local_span(self) -> Span:
        after = self.last + timedelta(1)
        return day_start_ms(self.first, self.zone), day_start_ms(after, self.zone)


class Share(msgspec.Struct, frozen=True):
    group: Group
    spend: Spend
    # None if the cost of none of its calls is known.
    amount: Decimal | None


class Step(msgspec.Struct, frozen=True):
    """The calls that are in one of the two months only. Those that leave are negative."""

    span: Span
    is_added: bool
    spend: Spend
    amount: Decimal | None


class Section(msgspec.Struct, frozen=True, kw_only=True):
    """One account's invoice month. Amounts are rounded, and in the statement's currency."""

    provider: str
    account: str
    span: Span
    basis: Basis
    shares: list[Share]
    spend: Spend
    ledger: Decimal | None
    # None with no bill.
    remainder: Decimal | None
    before_vat: Decimal | None
    # None if no tax is stated.
    vat: Decimal | None
    is_vat_computed: bool
    bridge: list[Step]
    local_ledger: Decimal | None
    notes: list[str]

    @property
    def total(self) -> Decimal | None:
        return None if self.before_vat is None else self.before_vat + (self.vat or 0)


class Statement(msgspec.Struct, frozen=True):
    terms: Terms
    sections: list[Section]

    @property
    def is_invoiced(self) -> bool:
        return all(section.basis == "invoice" for section in self.sections)

    def shares(self) -> list[Share]:
        """Each group over all providers."""
        found: defaultdict[Group, list[Share]] = defaultdict(list)
        for section in self.sections:
            for share in section.shares:
                found[share.group].append(share)
        return _dearest_first(
            Share(group, sum((s.spend for s in parts), Spend()), known_sum(s.amount for s in parts))
            for group, parts in found.items()
        )


def known_sum(amounts: Iterable[Decimal | None]) -> Decimal | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known[1:], known[0]) if known else None


def _dearest_first(shares: Iterable[Share]) -> list[Share]:
    return sorted(shares, key=lambda share: (-share.spend.nanos, str(share.group)))


def build_statement(store: Store, terms: Terms) -> Statement:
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


def _section(store: Store, terms: Terms, provider: str, account: str, invoice: Invoice) -> Section:
    accounts = (account, "") if account == DEFAULT_ACCOUNT else (account,)
    where = _BILLED, Filter("provider", (provider,)), Filter("account", accounts)
    query = Query(terms.by, where, terms.first, terms.last, billing_zone(provider))
    money, notes = terms.money, list(invoice.notes)
    spends = {group: Spend.of(totals) for group, totals in store.totals(query).items()}
    spend = sum(spends.values(), Spend())
    amounts = apportioned([money.exact(part.nanos) for part in spends.values()], money.places)
    shares = [
        Share(group, part, amount if part.is_known else None)
        for (group, part), amount in zip(spends.items(), amounts, strict=True)
    ]
    ledger = money.of(spend.nanos)
    before_vat, remainder, vat = ledger if spend.is_known else None, None, None
    if invoice.basis != "no bill":
        before_vat, vat = invoice.amounts(money)
        notes += invoice.remainder_notes(money)
        unbilled = sum((_days_spend(store, query, provider, gap) for gap in invoice.gaps), Spend())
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
    return Section(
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


def _days_spend(store: Store, query: Query, provider: str, span: Span) -> Spend:
    since, until = billing_day(provider, span[0]), billing_day(provider, span[1] - 1)
    found = store.totals(replace(query, by=(), since=since, until=until))
    return sum(map(Spend.of, found.values()), Spend())


def _bridge(store: Store, terms: Terms, query: Query, span: Span, nanos: int) -> Iterator[Step]:
    """From the ledger's figure for the invoice month to its figure for the local one."""
    local = terms.local_span
    for edge, is_added in ((0, local[0] < span[0]), (1, local[1] > span[1])):
        start_ms, end_ms = sorted((span[edge], local[edge]))
        if start_ms == end_ms:
            continue
        # A query takes whole days, so the calls of those hours are picked out one by one.
        since, until = from_ms(start_ms).date(), from_ms(end_ms - 1).date()
        calls = store.calls(Query((), query.where, since, until))
        spend = sum((Spend.of_call(c) for c in calls if start_ms <= c.time_ms < end_ms), Spend())
        if spend.calls:
            before, nanos = nanos, nanos + (spend.nanos if is_added else -spend.nanos)
            # As a difference of rounded sums, the steps arrive at the rounded local figure.
            amount = terms.money.of(nanos) - terms.money.of(before)
            yield Step((start_ms, end_ms), is_added, spend, amount if spend.is_known else None)
