"""Which two periods `explain` compares."""

from datetime import date, datetime, time, timedelta

import msgspec
from msgspec.structs import replace

from tokenbook.budgets.status import pace_window
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.model.periods import day_start_ms, forecast_nanos, from_ms, period_days, to_ms
from tokenbook.reports.queries import parse_days
from tokenbook.reports.rankings import total_line
from tokenbook.reports.report import ReportLine

# Up to this day of a month, its few hours say more about the weekday than about the month.
_TOO_EARLY = 2


class PeriodComparison(msgspec.Struct, frozen=True):
    before: Query
    after: Query
    # How much of each has passed, by the wall clock.
    lengths: tuple[timedelta, timedelta]
    note: str | None = None
    # What to compare instead if neither period has a call.
    otherwise: "PeriodComparison | None" = None


def choose_periods(
    query: Query, against: str | None = None, now: datetime | None = None
) -> PeriodComparison:
    """The query's period and `against`; by default, this month and as much of the last."""
    if periods := query.dimensions.intersection(PERIOD_DIMENSIONS).difference(query.by):
        raise InputError(
            f"A condition on the {min(periods)} cannot hold in both periods. "
            "Choose them with --since, --until and --against."
        )
    clock = (now or datetime.now(query.zone)).astimezone(query.zone).replace(tzinfo=None)
    today = clock.date()
    until = query.until or today
    if not (query.since or query.until or against) and today.day <= _TOO_EARLY:
        until = today - timedelta(today.day)
        note = f"{today:%B} has only just begun, so this is {until:%B} against the month before."
        whole, begun = (
            choose_periods(replace(query, until=day), now=now) for day in (until, today)
        )
        return replace(whole, note=note, otherwise=begun)
    since = query.since or until.replace(day=1)
    after = replace(query, by=(), since=since, until=until)
    is_running, end_ms = since <= today <= until, None
    if against:
        first, last = _days_of_range(against, query)
    else:
        first, last, is_as_far = _earlier(since, until, today if is_running else None)
        if is_running and is_as_far:
            end_ms = to_ms(datetime.combine(last, clock.time(), query.zone))
    before = replace(after, since=first, until=last, end_ms=end_ms)
    before_length = _length(first, last, clock)
    if end_ms is not None:
        before_length = _length(first, last, datetime.combine(last, clock.time()))
    return PeriodComparison(before, after, (before_length, _length(since, until, clock)))


def _days_of_range(text: str, query: Query) -> tuple[date, date]:
    start, dots, end = text.partition("..")
    return parse_days(start, query.zone)[0], parse_days(end if dots else start, query.zone)[1]


def _earlier(since: date, until: date, today: date | None) -> tuple[date, date, bool]:
    """The first and last day of the like period before, and whether it gets as far.

    `today` is given while the period runs.
    """
    reached = today or until
    if since.day != 1:
        length = until - since + timedelta(1)
        return since - length, reached - length, True
    year, month = divmod(2 * _month_number(since) - _month_number(reached) - 1, 12)
    first, month_end = date(year, month + 1, 1), since - timedelta(1)
    is_whole = not today and until == period_days("month", until)[1]
    if is_whole or reached.day > month_end.day:
        return first, month_end, False
    return first, month_end.replace(day=reached.day), True


def _month_number(day: date) -> int:
    return day.year * 12 + day.month - 1


def _length(first: date, last: date, clock: datetime) -> timedelta:
    start, end = (datetime.combine(day, time()) for day in (first, last + timedelta(1)))
    return (clock if start <= clock < end else end) - start


class PeriodTotal(msgspec.Struct, frozen=True):
    query: Query
    line: ReportLine


class MonthOutlook(msgspec.Struct, frozen=True):
    month: PeriodTotal
    last_month: PeriodTotal
    # The days that set the pace.
    recent: PeriodTotal
    forecast_nanos: int | None


def month_outlook(store: Store, query: Query, now_ms: int) -> MonthOutlook:
    """Of the calls that the query's filters keep. Its dates play no part."""

    query = replace(query, end_ms=None)

    def stretch(since: date, until: date) -> PeriodTotal:
        days = replace(query, since=since, until=until)
        return PeriodTotal(days, total_line(store, days))

    today = from_ms(now_ms).astimezone(query.zone).date()
    first, last = period_days("month", today)
    month = stretch(first, last)
    window, paced_ms = pace_window(store, query, now_ms)
    recent = stretch(window.since or today, today)
    spent, paced, forecast = month.line.cost_nanos, recent.line.cost_nanos, None
    if spent is not None and paced is not None:
        left_ms = day_start_ms(last + timedelta(1), query.zone) - now_ms
        forecast = forecast_nanos(spent, left_ms, paced, paced_ms)
    return MonthOutlook(
        month, stretch(*period_days("month", first - timedelta(1))), recent, forecast
    )


def change_nanos(before: ReportLine, after: ReportLine) -> int | None:
    was, now = before.cost_nanos, after.cost_nanos
    return None if was is None or now is None else now - was


def period_before(store: Store, query: Query, now_ms: int) -> PeriodTotal | None:
    """What `explain` compares the query's days with. None if they have no like before them."""
    if (
        not query.since
        or query.end_ms is not None
        or query.dimensions.intersection(PERIOD_DIMENSIONS)
    ):
        return None
    before = choose_periods(query, now=from_ms(now_ms)).before
    return PeriodTotal(before, total_line(store, before))
