"""A rollup's block must lie within one local day or hour, whatever the clocks do."""

from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from tokenbook.ledger.clickhouse.hours import HourState, Span, gaps, local_periods
from tokenbook.model.periods import DAY_MS, HOUR_MS, MINUTE_MS, from_ms, to_ms


def week_around(day):
    middle = to_ms(datetime.fromisoformat(day).replace(tzinfo=UTC))
    span = Span(middle - 3 * DAY_MS + 1, middle + 4 * DAY_MS - 1)
    return span, dict.fromkeys(span.hours, HourState(1, 1))


@pytest.mark.parametrize(("lengths", "label"), [((DAY_MS, HOUR_MS), "%F"), ((HOUR_MS,), "%F %H")])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        pytest.param("Asia/Kathmandu", "2025-04-06", id="a-quarter-hour-offset"),
        pytest.param("America/New_York", "2025-03-09", id="an-hour-is-skipped"),
        pytest.param("America/Santiago", "2025-04-06", id="back-at-midnight"),
        pytest.param("America/Havana", "2025-11-02", id="midnight-comes-twice"),
        pytest.param("Australia/Lord_Howe", "2025-04-06", id="back-by-half-an-hour"),
        pytest.param("Australia/Lord_Howe", "2025-10-05", id="ahead-by-half-an-hour"),
        pytest.param("America/St_Johns", "2010-11-07", id="back-into-the-day-before"),
        pytest.param("Pacific/Apia", "2011-12-30", id="a-day-is-skipped"),
    ],
)
def test_each_period_has_one_label_and_little_is_left(zone, day, lengths, label):
    (span, hours), zone = week_around(day), ZoneInfo(zone)
    periods = list(local_periods(span, zone, lengths, hours, ()))
    for start_ms, end_ms in periods:
        moments = *range(start_ms, end_ms, 5 * MINUTE_MS), end_ms - 1
        assert len({from_ms(ms).astimezone(zone).strftime(label) for ms in moments}) == 1
    edges = span.start_ms, *(edge for period in periods for edge in period), span.end_ms
    assert all(earlier <= later for earlier, later in pairwise(edges))
    # At most an hour at each end, and one on each side of the change.
    assert sum(end_ms - start_ms for start_ms, end_ms in gaps(span, periods)) <= 4 * HOUR_MS


def test_an_avoided_hour_breaks_only_its_own_day_into_hours():
    start_ms = to_ms(datetime(2025, 4, 6, tzinfo=ZoneInfo("Asia/Kolkata")))
    span, avoided = Span(start_ms, start_ms + 2 * DAY_MS), start_ms // HOUR_MS + 5
    hours = dict.fromkeys(span.hours, HourState(1, 1))
    periods = list(
        local_periods(span, ZoneInfo("Asia/Kolkata"), (DAY_MS, HOUR_MS), hours, [avoided])
    )
    assert [end_ms - start_ms for start_ms, end_ms in periods] == [HOUR_MS] * 22 + [DAY_MS]
    # Two local hours touch the avoided one.
    assert gaps(span, periods) == [Span(start_ms + 4 * HOUR_MS, start_ms + 6 * HOUR_MS)]
