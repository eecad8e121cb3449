"""Cuts the time that bills cover into the shortest periods that their lines allow."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from decimal import Decimal

import msgspec

from tokenbook.model.periods import DAY_MS
from tokenbook.providers.bills import Bill, BillLine, billing_day, billing_period

CENT_NANOS = 10**7
# Even a bill with every digit differs from us by the rounding of each call's lines.
FINEST_NANOS = 1000
# How long after a day ends it is no surprise that there is no bill for it.
_LAG_MS = 2 * DAY_MS

Span = tuple[int, int]


class Period(msgspec.Struct, eq=False):
    start_ms: int
    end_ms: int
    # None for a recent day that no bill covers yet.
    bill: Bill | None
    is_open: bool
    # It was unfinished when its bill was taken, and the provider must have finished it since.
    is_outdated: bool = False
    costs: list[BillLine] = []
    counts: list[BillLine] = []
    # The step that the bill's amounts are rounded to.
    step_nanos: int = FINEST_NANOS


class Calendar:
    def __init__(self, periods: list[Period]) -> None:
        self.periods = sorted(periods, key=lambda period: period.start_ms)
        self._starts = [period.start_ms for period in self.periods]

    def at(self, time_ms: int) -> Period | None:
        place = bisect_right(self._starts, time_ms) - 1
        return self.periods[place] if place >= 0 and time_ms < self.periods[place].end_ms else None


def days_in(span: Span, provider: str) -> Iterator[Span]:
    start_ms, end_ms = span
    while start_ms < end_ms:
        day = billing_day(provider, start_ms)
        following = min(billing_period(provider, day, day)[1], end_ms)
        yield start_ms, following
        start_ms = following


def cut_periods(bills: Sequence[Bill], span: Span, provider: str, now_ms: int) -> Calendar:
    periods = [
        period
        for bill in bills
        if bill.holds == "costs"
        for period in _periods(bill, span, provider)
    ]
    for period in periods:
        if period.bill and period.is_open:
            period.is_outdated = max(period.end_ms, period.bill.obtained_ms) <= now_ms - _LAG_MS
    billed = Calendar(periods)
    # With no bill at all, there is nothing for the last days to be behind.
    for start_ms, end_ms in days_in(span, provider) if periods else ():
        if now_ms - _LAG_MS < end_ms and start_ms <= now_ms and not billed.at(start_ms):
            periods.append(Period(start_ms, end_ms, None, is_open=True))
    calendar = Calendar(periods)
    _add_counts(calendar, [bill for bill in bills if bill.holds == "counts"], provider)
    return calendar


def _periods(bill: Bill, span: Span, provider: str) -> list[Period]:
    usage = [line for line in bill.lines if line.category == "usage"]
    spans = {(line.start_ms, line.end_ms) for line in usage}
    spans.update(days_in((max(bill.start_ms, span[0]), min(bill.end_ms, span[1])), provider))
    step = _step_nanos([line for line in usage if line.cost_nanos])
    calendar = Calendar(
        [
            Period(start, end, bill, _is_open(bill, end), step_nanos=step)
            for start, end in joined(spans, touching=False)
            # An amount for a longer time than was asked about cannot be shared out.
            if span[0] <= start and end <= span[1]
        ]
    )
    for line in usage:
        if line.cost_nanos is not None and (period := calendar.at(line.start_ms)):
            period.costs.append(line)
    return calendar.periods


def joined(spans: set[Span], touching: bool) -> list[Span]:
    """Spans that overlap become one; with `touching`, so do those that only meet."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1] + touching:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _is_open(bill: Bill, end_ms: int) -> bool:
    return bill.open_from_ms is not None and bill.open_from_ms < end_ms


def _step_nanos(lines: list[BillLine]) -> int:
    """The coarsest step that every amount is a multiple of, up to a cent or one won or yen."""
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
            return max(int(step), FINEST_NANOS)
    return FINEST_NANOS


def _add_counts(calendar: Calendar, bills: list[Bill], provider: str) -> None:
    """A period gets its counts only if they are for the whole of it, and for no more."""
    covered = joined({(bill.start_ms, bill.end_ms) for bill in bills}, touching=True)
    spoiled = set()
    for bill in bills:
        for line in bill.lines:
            if period := calendar.at(line.start_ms):
                period.counts.append(line)
            if not period or period.end_ms < line.end_ms:
                days = days_in((line.start_ms, line.end_ms), provider)
                spoiled |= {calendar.at(start_ms) for start_ms, _ in days}
        # Counts that were taken before the day was over say nothing of costs taken after it.
        spoiled |= {
            period
            for period in calendar.periods
            if period.start_ms < bill.end_ms
            and bill.start_ms < period.end_ms
            and _is_open(bill, period.end_ms)
            and not period.is_open
        }
    for period in calendar.periods:
        whole = any(start <= period.start_ms and period.end_ms <= end for start, end in covered)
        if period in spoiled or not whole:
            period.counts = []
