"""Tells a command's user that it touches a closed month, and what adjustment follows."""

from collections.abc import Mapping
from datetime import UTC
from decimal import Decimal
from typing import Any

import msgspec

from tokenbook.ledger.store import Store
from tokenbook.model.errors import count_text
from tokenbook.model.months import Month
from tokenbook.model.periods import HOUR_MS, SLOT_MS
from tokenbook.providers.bills import billing_zone
from tokenbook.providers.registry import PROVIDERS
from tokenbook.reconcile.corrections import NEAR_MS
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.hints import SpanMs
from tokenbook.reconcile.statement.closed import ClosedMonths
from tokenbook.reconcile.statement.invoices import load_invoice, surrounding_span
from tokenbook.reconcile.statement.result import Division
from tokenbook.reconcile.statement.terms import StatementOptions


class ClosedMonthNotice(msgspec.Struct, frozen=True):
    """The amounts are the month's whole adjustment so far. In a preview, they are what it adds."""

    month: str
    # The first open month, whose statement has the adjustment.
    adjusted_in: str
    # That of the close.
    currency: str
    # The change in the cost of calls, and in the invoices with VAT. None if it is not known yet.
    calls: Decimal | None
    total: Decimal | None
    message: str


class ClosedMonthWatch:
    """Make one before a change to calls, and ask for its `notices` afterwards."""

    def __init__(self, store: Store) -> None:
        self._store, self._closed = store, ClosedMonths(store)
        self._before = {month: self._state(month) for month in sorted(self._closed.closes)}

    def _state(self, month: Month) -> Any:
        return self._store.hour_versions(*surrounding_span(month))

    def notices(self) -> list[ClosedMonthNotice]:
        notices = []
        for month, before in self._before.items():
            if (after := self._state(month)) != before:
                notice, is_adjusted = self._describe(month)
                notices += [notice] * (is_adjusted or self._is_inside(month, before, after))
        return notices

    def _is_inside(self, month: Month, before: Any, after: Any) -> bool:
        """A change next to the month may be on no invoice of it."""
        start_ms, end_ms = month.span(UTC)
        return any(
            start_ms <= hour * HOUR_MS < end_ms for hour, _ in before.items() ^ after.items()
        )

    def adjusted(self) -> list[ClosedMonthNotice]:
        """Describe every month that has an adjustment, whatever caused it."""
        return [notice for notice, is_adjusted in map(self._describe, self._before) if is_adjusted]

    def _currency(self, month: Month) -> DisplayCurrency:
        close = self._closed.closes[month]
        return DisplayCurrency(close.currency, close.rate)

    def _describe(self, month: Month) -> tuple[ClosedMonthNotice, bool]:
        closed, currency = self._closed, self._currency(month)
        options = StatementOptions(month=month, by=("provider",), zone=UTC, currency=currency)
        change = closed.pending(month)
        adjustments = list(closed.adjustments(options, month, *change)) if change else []
        adjusted = Division.sum(each.division for each in adjustments)
        amounts, unknown = adjusted.amounts, adjusted.spend.unknown
        calls, total = (x or currency.rounded(0) for x in (amounts.direct, amounts.total))
        later = closed.first_open_after(month)
        if adjustments:
            effect = f"Its adjustment in {later} is now {_signed(total, currency)}"
            if calls != total:
                rest = f"{_signed(total - calls, currency)} for the rest of the bill"
                effect += f": {_signed(calls, currency)} for calls, and {rest}"
            effect += _unknown_text(unknown)
        else:
            effect = f"Its totals need no adjustment. What moves between groups shows in {later}"
        return self._notice(month, calls, total, effect), bool(adjustments)

    def for_cost_changes(self, nanos: Mapping[tuple[str, int], int]) -> list[ClosedMonthNotice]:
        """Preview changes of cost, which are summed by provider and slot."""
        notices, providers = [], {provider for provider, _ in nanos}
        for month in self._before:
            spans = {provider: month.span(billing_zone(provider)) for provider in providers}
            inside = [
                change
                for (provider, slot), change in nanos.items()
                if spans[provider][0] <= slot * SLOT_MS < spans[provider][1]
            ]
            if inside:
                currency, later = self._currency(month), self._closed.first_open_after(month)
                amount = _signed(calls := currency.rounded(sum(inside)), currency)
                effect = f"This would be an adjustment of {amount} for calls in {later}"
                notices.append(self._notice(month, calls, None, effect))
        return notices

    def for_period(self, span: SpanMs, provider: str | None = None) -> list[ClosedMonthNotice]:
        """Preview a change whose amount is not known by month."""
        zones, notices = set(map(billing_zone, [provider] if provider else PROVIDERS)), []
        for month in self._before:
            if any(start < span[1] and span[0] < end for start, end in map(month.span, zones)):
                later = self._closed.first_open_after(month)
                effect = f"What this changes in it would be an adjustment in {later}"
                notices.append(self._notice(month, None, None, effect))
        return notices

    def _notice(
        self, month: Month, calls: Decimal | None, total: Decimal | None, effect: str
    ) -> ClosedMonthNotice:
        message = f"{month} is closed, so its statement stays as it is. {effect}."
        later, code = self._closed.first_open_after(month), self._currency(month).code
        return ClosedMonthNotice(str(month), str(later), code, calls, total, message)


class ClosedBillWatch(ClosedMonthWatch):
    """The same for a change to one account's bills, of a period or next to it."""

    def __init__(self, store: Store, provider: str, account: str, span: SpanMs) -> None:
        self._account, self._span = (provider, account), span
        super().__init__(store)

    def _state(self, month: Month) -> Any:
        start_ms, end_ms = surrounding_span(month)
        # A bill can correct one of another month, or have lines on another month's invoice.
        is_near = start_ms - NEAR_MS < self._span[1] and self._span[0] < end_ms + NEAR_MS
        return is_near and load_invoice(self._store, month, *self._account).amounts

    def _is_inside(self, month: Month, before: Any, after: Any) -> bool:
        return True


def _unknown_text(calls: int) -> str:
    return f". That leaves out {count_text(calls)} whose cost is unknown" if calls > 0 else ""


def _signed(amount: Decimal, currency: DisplayCurrency) -> str:
    return "+" * (amount > 0) + currency.with_code(amount)
