"""The versions of the ledger's hours, and the local days and hours that rollups are made of.

An hour's version is a hash of all its stored rows, the replaced ones included. Every insert changes
it, and so does a merge that drops a replaced row. It returns to an earlier value only if nothing
that was inserted since has counted. So if two readings agree, the calls did not change between.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import timedelta, tzinfo
from typing import NamedTuple

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.model.periods import HOUR_MS, NEVER_MS, from_ms

# This must match the projection `hour_versions`.
_HOUR = f"intDiv(time_ms, {HOUR_MS})"
_STATE = "sum(cityHash64(id, time_ms, version, stamp)), count()"


class HourState(NamedTuple):
    """The version of one or more hours, and their number of rows."""

    version: int
    rows: int


# By the number of the UTC hour. One with no rows is absent.
Hours = Mapping[int, HourState]


class Span(NamedTuple):
    """A stretch of time. Its end is excluded."""

    start_ms: int
    end_ms: int

    @property
    def hours(self) -> range:
        """The UTC hours that it touches."""
        return range(self.start_ms // HOUR_MS, -(-self.end_ms // HOUR_MS))

    def state(self, hours: Hours) -> HourState:
        own = [*filter(None, map(hours.get, self.hours))]
        return HourState(sum(each[0] for each in own) % 2**64, sum(each[1] for each in own))


ALL_TIME = Span(0, NEVER_MS)


def read_hours(client: ClickHouseClient, span: Span) -> Hours:
    rows = client.fetch(
        f"SELECT {_HOUR}, {_STATE} FROM call_rows WHERE {_HOUR} >= {span.hours.start:d} "
        f"AND {_HOUR} < {span.hours.stop:d} GROUP BY {_HOUR}"
    )
    return {hour: HourState(version, count) for hour, version, count in rows}


def local_periods(
    span: Span, zone: tzinfo, lengths: Iterable[int], hours: Hours, avoided: Collection[int]
) -> Iterator[Span]:
    """Cover what can be covered of the span's rows with whole periods of the local clock.

    Each takes the first of the lengths with which it touches no avoided hour and no change of the
    clocks. So all its calls are in one local day, and if it is an hour long, in one local hour.
    """

    def offset_ms(time_ms: int) -> int:
        offset = from_ms(time_ms).astimezone(zone).utcoffset() or timedelta()
        return offset // timedelta(milliseconds=1)

    time_ms = covered_ms = span.start_ms
    for hour in sorted(hours):
        while (time_ms := max(time_ms, hour * HOUR_MS)) < min(span.end_ms, (hour + 1) * HOUR_MS):
            offset = offset_ms(time_ms)
            for length in lengths:
                start_ms = time_ms - (time_ms + offset) % length
                period = Span(start_ms, start_ms + length)
                if (
                    covered_ms <= start_ms
                    and period.end_ms <= span.end_ms
                    and offset_ms(start_ms) == offset == offset_ms(period.end_ms - 1)
                    and not any(each in avoided for each in period.hours)
                ):
                    covered_ms = period.end_ms
                    yield period
                    break
            time_ms = period.end_ms


def gaps(span: Span, covered: Iterable[Span]) -> list[Span]:
    """Return what is left of a span without some parts of it, which do not overlap."""
    edges = [span.start_ms, *(edge for part in sorted(covered) for edge in part), span.end_ms]
    return [Span(*pair) for pair in zip(edges[::2], edges[1::2], strict=True) if pair[0] < pair[1]]
