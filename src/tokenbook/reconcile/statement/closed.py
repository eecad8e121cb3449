"""Reads closed months, and works out their adjustments.

A close is an entry in the change log that names a frozen state: the month's calls, invoices and
rules. It also names a new state of each earlier month whose adjustment it took. An adjustment is
then the difference between two statements of one month, for any grouping.
"""

from collections.abc import Iterator
from decimal import Decimal
from itertools import groupby

import msgspec
from msgspec.structs import replace

from tokenbook.config.run_time import CLOSE
from tokenbook.ledger.frozen import read_parts
from tokenbook.ledger.store import Store
from tokenbook.model.errors import Conflict
from tokenbook.model.months import Month
from tokenbook.model.periods import DAY_MS, HOUR_MS, from_ms
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.statement.build import MonthData, build_sections
from tokenbook.reconcile.statement.invoices import Invoice, load_invoices, surrounding_span
from tokenbook.reconcile.statement.result import Adjustment, Division, Statement
from tokenbook.reconcile.statement.terms import AllocationRules, StatementOptions
from tokenbook.tables.currencies import USD

STATE_PREFIX, STATE_PART = "month-", "state"


class MonthState(msgspec.Struct, frozen=True):
    """A month at one moment."""

    # By UTC day: the id of its frozen calls, and the version that the ledger gave them.
    day_ids: dict[int, str]
    versions: dict[int, int]
    invoices: list[Invoice]
    rules: AllocationRules


class Close(msgspec.Struct, frozen=True, kw_only=True):
    """The value of a month's entry in the change log. It has no user's name."""

    timezone: str
    currency: str
    rate: Decimal
    invoice_rates: dict[str, Decimal]
    vat_percent: Decimal | None
    # The open items of the checklist.
    accepted: list[str]
    # The id of a `MonthState` for this month, and for each earlier one that had changed.
    states: dict[str, str]


def day_versions(store: Store, month: Month) -> dict[int, int]:
    hours = sorted(store.hour_versions(*surrounding_span(month)).items())
    days = groupby(hours, lambda hour: hour[0] * HOUR_MS // DAY_MS)
    return {day: sum(version for _, version in own) for day, own in days}


class ClosedMonths:
    """The closes that a ledger had when this was made."""

    def __init__(self, store: Store) -> None:
        self._store = store
        store.changes.fetch_new()
        changes = sorted(store.changes.page(CLOSE), key=lambda change: change.number)
        # In the order in which they were closed.
        self.closes = {Month.parse(change.name): change.decode(Close) for change in changes}
        self.closed_at = {Month.parse(change.name): from_ms(change.time_ms) for change in changes}

    def first_open_after(self, month: Month) -> Month:
        return self.first_open_after(month.next) if month.next in self.closes else month.next

    def adjusted_in(self, month: Month) -> list[Month]:
        """Return the closed months whose adjustments an open month takes."""
        return [each for each in sorted(self.closes) if self.first_open_after(each) == month]

    def state(self, id_: str) -> MonthState:
        state: MonthState = read_parts(self._store, id_, [STATE_PART], MonthState)[STATE_PART]
        return state

    def last_state(self, month: Month, before: Month | None = None) -> MonthState:
        """Return a closed month as statements have shown it, up to the close of `before`."""
        ids: list[str] = []
        for closed, close in self.closes.items():
            if closed == before:
                break
            ids += filter(None, [close.states.get(str(month))])
        return self.state(ids[-1])

    def frozen(self, state: MonthState) -> MonthData:
        from tokenbook.ledger.frozen_calls import FrozenCalls  # NumPy is slow to import.

        calls = FrozenCalls(self._store, state.day_ids.values())
        return MonthData(calls, state.invoices, state.rules)

    def pending(self, month: Month) -> tuple[MonthData, MonthData] | None:
        """Return a closed month as last shown and as it is now, or None if it has not changed."""
        state, invoices = self.last_state(month), load_invoices(self._store, month)
        if (day_versions(self._store, month), invoices) == (state.versions, state.invoices):
            return None
        return self.frozen(state), MonthData(self._store, invoices, state.rules)

    def changes_in(self, month: Month) -> Iterator[tuple[Month, MonthData, MonthData]]:
        """Yield each earlier month that this one's statement may adjust, before and after."""
        if close := self.closes.get(month):
            for name, id_ in sorted(close.states.items()):
                if (earlier := Month.parse(name)) != month:
                    before = self.frozen(self.last_state(earlier, month))
                    yield earlier, before, self.frozen(self.state(id_))
        else:
            for earlier in self.adjusted_in(month):
                if change := self.pending(earlier):
                    yield earlier, *change

    def data(self, month: Month, rules: AllocationRules) -> MonthData:
        """`rules` apply to an open month. A closed one has those that it was closed with."""
        if close := self.closes.get(month):
            return self.frozen(self.state(close.states[str(month)]))
        return MonthData(self._store, load_invoices(self._store, month), rules)

    def statement(self, options: StatementOptions, data: MonthData) -> Statement:
        month = options.month
        if close := self.closes.get(month):
            _require_same_terms(options, close)
            options = _with_terms(options, close)
        changes = self.changes_in(month)
        adjustments = [each for change in changes for each in self.adjustments(options, *change)]
        sections = build_sections(data, options)
        return Statement(options, sections, adjustments, self.closed_at.get(month))

    def adjustments(
        self, options: StatementOptions, month: Month, before: MonthData, after: MonthData
    ) -> Iterator[Adjustment]:
        close = self.closes[month]
        own = _with_terms(replace(options, month=month), close)
        old, new = (
            {(s.provider, s.account): s.division for s in build_sections(data, own)}
            for data in (before, after)
        )
        notes = []
        if (code := options.currency.code) not in (USD, close.currency):
            notes.append(f"{month} was closed with no rate for {code}, so this month's is used.")
        lost_bills = _wholly_billed(before) - _wholly_billed(after)
        for account in sorted({*old, *new}):
            both = Division.sum((new.get(account, Division()), -old.get(account, Division())))
            shares = [s for s in both.shares if s.amounts or s.spend.calls or s.spend.not_priced]
            if shares or both.rest:
                division, is_lost = Division(shares, both.rest), account in lost_bills
                lost = [f"The whole bill for {month} is no longer stored."] if is_lost else []
                yield Adjustment(month, *account, own.currency, division, is_lost, notes + lost)


def _wholly_billed(data: MonthData) -> set[tuple[str, str]]:
    return {(invoice.provider, invoice.account) for invoice in data.invoices if invoice.is_whole}


def _with_terms(options: StatementOptions, close: Close) -> StatementOptions:
    """The terms that a month was closed on take the place of those in the options."""
    vat_percent = options.vat_percent if close.vat_percent is None else close.vat_percent
    options = replace(options, vat_percent=vat_percent, invoice_rates={})
    if options.currency.code != close.currency:
        return options
    currency = DisplayCurrency(close.currency, close.rate)
    return replace(options, currency=currency, invoice_rates=close.invoice_rates)


def _require_same_terms(options: StatementOptions, close: Close) -> None:
    closed, month = _with_terms(options, close), options.month
    if closed.currency != options.currency:
        terms, option = f"at {close.rate:,f} {close.currency} to the US dollar", "--rate"
    elif options.vat_percent not in (None, closed.vat_percent):
        terms, option = f"with VAT at {close.vat_percent}%", "--vat-percent"
    elif not options.invoice_rates.items() <= closed.invoice_rates.items():
        terms, option = "with other rates for its invoices", "--invoice-rate"
    else:
        return
    raise Conflict(f"{month} was closed {terms}, and its statement cannot change. Omit {option}.")
