"""This month so far, and where it is heading."""

from datetime import date, timedelta

import msgspec
from msgspec.structs import replace

from tokenbook.budgets.status import pace_window
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.periods import day_start_ms, forecast_nanos, from_ms, period_days
from tokenbook.reports.crossing import total_line
from tokenbook.reports.explain_periods import compared
from tokenbook.reports.report import Line


class Stretch(msgspec.Struct, frozen=True):
    query: Query
    line: Line


class Outlook(msgspec.Struct, frozen=True):
    month: Stretch
    last_month: Stretch
    # The days that set the pace.
    recent: Stretch
    forecast_nanos: int | None


def outlook(store: Store, query: Query, now_ms: int) -> Outlook:
    """Of the calls that the query's filters keep. Its dates play no part."""

    query = replace(query, end_ms=None)

    def stretch(since: date, until: date) -> Stretch:
        days = replace(query, since=since, until=until)
        return Stretch(days, total_line(store, days))

    today = from_ms(now_ms).astimezone(query.zone).date()
    first, last = period_days("month", today)
    month = stretch(first, last)
    window, paced_ms = pace_window(store, query, now_ms)
    recent = stretch(window.since or today, today)
    spent, paced, forecast = month.line.cost_nanos, recent.line.cost_nanos, None
    if spent is not None and paced is not None:
        left_ms = day_start_ms(last + timedelta(1), query.zone) - now_ms
        forecast = forecast_nanos(spent, left_ms, paced, paced_ms)
    return Outlook(month, stretch(*period_days("month", first - timedelta(1))), recent, forecast)


def change_nanos(before: Line, after: Line) -> int | None:
    was, now = before.cost_nanos, after.cost_nanos
    return None if was is None or now is None else now - was


def period_before(store: Store, query: Query, now_ms: int) -> Stretch | None:
    """What `explain` compares the query's days with. None if they have no like before them."""
    if (
        not query.since
        or query.end_ms is not None
        or query.dimensions.intersection(PERIOD_DIMENSIONS)
    ):
        return None
    before = compared(query, now=from_ms(now_ms)).before
    return Stretch(before, total_line(store, before))
