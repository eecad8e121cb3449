"""Converts time between milliseconds since the epoch, which the code uses, and days in a zone."""

import time
from calendar import monthrange
from datetime import UTC, date, datetime, timedelta, tzinfo

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
# Every zone's offset is a multiple of a quarter hour, so no hour or day begins inside a slot.
SLOT_MS = HOUR_MS // 4
# The periods of rate limits. They follow UTC, so that none is ever repeated or skipped.
WINDOW_MS = {"minute": MINUTE_MS, "hour": HOUR_MS}
# Later than any time.
NEVER_MS = 2**53
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_EARLIEST_MS, _LATEST_MS = 45 * 365 * DAY_MS, 230 * 365 * DAY_MS  # About 2015 and 2200.
# A forecast uses the spend of this many days. A whole week gives weekends their true weight.
PACE_DAYS = 7


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(moment: datetime) -> int:
    return (moment - EPOCH) // _MILLISECOND


def from_ms(ms: int) -> datetime:
    return EPOCH + ms * _MILLISECOND


def day_start_ms(day: date, zone: tzinfo = UTC) -> int:
    return to_ms(datetime(day.year, day.month, day.day, tzinfo=zone))


def parse_call_time_ms(value: object) -> int | None:
    """Parse ISO text with a zone, a datetime or Unix time. None if no call can have that time."""
    if type(value) is int and _EARLIEST_MS <= value * 1000 < _LATEST_MS:
        return value * 1000
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            return None
    time_ms = 0
    if isinstance(value, datetime) and value.tzinfo:
        time_ms = to_ms(value)
    elif isinstance(value, (int, float)) and 0 < value < _LATEST_MS:
        # No time in range is valid both as seconds and as milliseconds.
        time_ms = round(value if value >= _EARLIEST_MS else value * 1000)
    return time_ms if _EARLIEST_MS <= time_ms < _LATEST_MS else None


def period_days(period: str, day: date, anchor: date | None = None) -> tuple[date, date]:
    """The first and last day of the day, week or month that `day` is in.

    Weeks begin on the anchor's weekday, or Monday. Months begin on the anchor's day, or the 1st.
    """
    if period == "week":
        first = day - timedelta((day.weekday() - (anchor.weekday() if anchor else 0)) % 7)
        return first, first + timedelta(6)
    if period == "month":
        month, number = day.year * 12 + day.month - 1, anchor.day if anchor else 1
        month -= day < _day_in_month(month, number)
        return _day_in_month(month, number), _day_in_month(month + 1, number) - timedelta(1)
    return day, day


def _day_in_month(months_since_year_zero: int, number: int) -> date:
    """A month that is too short has its last day instead."""
    year, month = divmod(months_since_year_zero, 12)
    return date(year, month + 1, min(number, monthrange(year, month + 1)[1]))


def forecast_nanos(spent: int, left_ms: int, recent: int, recent_ms: int) -> int | None:
    """Add to `spent` the time left at the recent pace. None with less than a day of history."""
    return spent + recent * left_ms // recent_ms if recent_ms >= DAY_MS else None
