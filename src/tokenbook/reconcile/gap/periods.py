"""Divides the time that bills cover into the shortest periods that their lines allow."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

import msgspec

from tokenbook.model.money import CENT_NANOS
from tokenbook.model.periods import DAY_MS
from tokenbook.providers.bills import Bill, BillLine, billing_day, billing_period
from tokenbook.reconcile.hints import SpanMs

# Even an unrounded bill differs from the ledger by the rounding of each call's charges.
MIN_ROUNDING_NANOS = 1000
# For this long after a day ends, it is normal for the day to have no bill yet.
_BILLING_LAG_MS = 2 * DAY_MS


class BillPeriod(msgspec.Struct, eq=False):
    """One of the provider's days, or several days that a bill has one amount for."""

    start_ms: int
    end_ms: int
    # None for a recent day that no bill covers yet.
    bill: Bill | None
    # Whether the provider was still adding to it when the bill was obtained.
    is_open: bool
    # Whether it was open then, but must be final at the provider by now.
    is_outdated: bool = False
    costs: list[BillLine] = []
    counts: list[BillLine] = []
    # The bill's amounts are rounded to a multiple of this.
    step_nanos: int = MIN_ROUNDING_NANOS

    @property
    def span(self) -> SpanMs:
        return self.start_ms, self.end_ms

    @property
    def source(self) -> str | None:
        return self.bill.source if self.bill else None


class BillCalendar:
    """Periods that do not overlap, with lookup by time."""

    def __init__(self, periods: Iterable[BillPeriod]) -> None:
        self.periods = sorted(periods, key=lambda period: period.start_ms)
        self._starts = [period.start_ms for period in self.periods]

    def at(self, time_ms: int) -> BillPeriod | None:
        index = bisect_right(self._starts, time_ms) - 1
        return self.periods[index] if index >= 0 and time_ms < self.periods[index].end_ms else None

    def covers(self, start_ms: int, end_ms: int) -> bool:
        return bool(self.at(start_ms) and self.at(end_ms - 1))

    def within(self, span: SpanMs) -> "BillCalendar":
        """Return the periods in a span, or none if no bill covers any of them.

        An amount that reaches outside the span cannot be divided, so is left out.
        """
        inside = [p for p in self.periods if span[0] <= p.start_ms and p.end_ms <= span[1]]
        return BillCalendar(inside if any(period.bill for period in inside) else ())

    def gaps(self, days: Iterable[SpanMs]) -> list[SpanMs]:
        """Return the runs of these days that are in no period."""
        return _merge_spans({day for day in days if not self.at(day[0])}, touching=True)


def split_into_days(span: SpanMs, provider: str) -> Iterator[SpanMs]:
    start_ms, end_ms = span
    while start_ms < end_ms:
        day = billing_day(provider, start_ms)
        next_ms = min(billing_period(provider, day, day)[1], end_ms)
        yield start_ms, next_ms
        start_ms = next_ms


def build_calendar(bills: Sequence[Bill], span: SpanMs, provider: str, now_ms: int) -> BillCalendar:
    cost_bills = (bill for bill in bills if bill.holds == "costs")
    periods = [period for bill in cost_bills for period in _bill_periods(bill, span, provider)]
    recent_ms = now_ms - _BILLING_LAG_MS
    for period in periods:
        if period.bill and period.is_open:
            period.is_outdated = max(period.end_ms, period.bill.obtained_ms) <= recent_ms
    billed = BillCalendar(periods)
    # Recent days with no bill count as not yet billed.
    for start_ms, end_ms in split_into_days(span, provider):
        if recent_ms < end_ms and start_ms <= now_ms and not billed.at(start_ms):
            periods.append(BillPeriod(start_ms, end_ms, None, is_open=True))
    result = BillCalendar(periods)
    _add_counts(result, [bill for bill in bills if bill.holds == "counts"], provider)
    return result


def _bill_periods(bill: Bill, span: SpanMs, provider: str) -> list[BillPeriod]:
    usage = [line for line in bill.lines if line.category == "usage"]
    days = split_into_days((max(bill.start_ms, span[0]), min(bill.end_ms, span[1])), provider)
    spans = {(line.start_ms, line.end_ms) for line in usage}.union(days)
    step = _rounding_step_nanos([line for line in usage if line.cost_nanos])
    calendar = BillCalendar(
        BillPeriod(start, end, bill, _is_open(bill, end), step_nanos=step)
        for start, end in _merge_spans(spans, touching=False)
        if span[0] <= start and end <= span[1]
    )
    for line in usage:
        if line.cost_nanos is not None and (period := calendar.at(line.start_ms)):
            period.costs.append(line)
    return calendar.periods


def _merge_spans(spans: set[SpanMs], touching: bool) -> list[SpanMs]:
    """Merge spans that overlap. With `touching`, also merge those that only meet."""
    merged: list[SpanMs] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1] + touching:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _is_open(bill: Bill, end_ms: int) -> bool:
    return bill.open_from_ms is not None and bill.open_from_ms < end_ms


def _rounding_step_nanos(lines: list[BillLine]) -> int:
    """Return the largest step that divides every amount, up to one cent, won or yen."""
    foreign = [(line.amount, line.cost_nanos or 0) for line in lines if line.amount]
    if foreign:
        amount, nanos = max(foreign)
        amounts, unit_nanos = [amount for amount, _ in foreign], abs(nanos / amount)
    else:
        amounts = [Decimal(line.cost_nanos or 0) / CENT_NANOS for line in lines]
        unit_nanos = Decimal(CENT_NANOS)
    for places in range(8):
        step = unit_nanos.scaleb(-places)
        if step < 2 * CENT_NANOS and not any(amount.scaleb(places) % 1 for amount in amounts):
            return max(int(step), MIN_ROUNDING_NANOS)
    return MIN_ROUNDING_NANOS


def _add_counts(calendar: BillCalendar, bills: list[Bill], provider: str) -> None:
    """Give each period its counts, but only if they cover exactly that period."""
    covered = _merge_spans({(bill.start_ms, bill.end_ms) for bill in bills}, touching=True)
    unusable = set()
    for bill in bills:
        for line in bill.lines:
            if period := calendar.at(line.start_ms):
                period.counts.append(line)
            if not period or period.end_ms < line.end_ms:
                days = split_into_days((line.start_ms, line.end_ms), provider)
                unusable |= {calendar.at(start_ms) for start_ms, _ in days}
    for period in calendar.periods:
        start, end = period.span
        is_covered = any(first <= start and end <= last for first, last in covered)
        # Counts from before a day was final cannot be compared with its final costs.
        were_open = any(_is_open(b, end) for b in bills if start < b.end_ms and b.start_ms < end)
        if period in unusable or not is_covered or (were_open and not period.is_open):
            period.counts = []
