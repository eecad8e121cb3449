"""Which two periods `explain` compares."""

from datetime import date, datetime, time, timedelta

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Query
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.model.periods import period_days, to_ms
from tokenbook.reports.arguments import days_named

# Up to this day of a month, its few hours say more about the weekday than about the month.
_TOO_EARLY = 2


class Comparison(msgspec.Struct, frozen=True):
    before: Query
    after: Query
    # How much of each has passed, by the wall clock.
    lengths: tuple[timedelta, timedelta]
    note: str | None = None
    # What to compare instead if neither period has a call.
    otherwise: "Comparison | None" = None


def compared(query: Query, against: str | None = None, now: datetime | None = None) -> Comparison:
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
        whole, begun = (compared(replace(query, until=day), now=now) for day in (until, today))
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
    return Comparison(before, after, (before_length, _length(since, until, clock)))


def _days_of_range(text: str, query: Query) -> tuple[date, date]:
    start, dots, end = text.partition("..")
    return days_named(start, query.zone)[0], days_named(end if dots else start, query.zone)[1]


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
