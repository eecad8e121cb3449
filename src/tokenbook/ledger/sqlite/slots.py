"""Which quarter hours have rows, and a stamp for each that changes whenever its rows do."""

import sqlite3
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenbook.ledger.query import Query
from tokenbook.model.call import Call
from tokenbook.model.periods import DAY_MS, HOUR_MS, SLOT_MS, now_ms

BY_SCAN = f"SELECT time_ms / {SLOT_MS}, count(*) FROM call_rows GROUP BY 1"
# Random, not counted, so that no rollback or restored backup can give other rows the same one.
_NEW_STAMP = "random() >> 8"
_PER_DAY = DAY_MS // SLOT_MS


class TimeBlock(NamedTuple):
    """A finished UTC day, or a quarter hour of today: what the column cache builds at once."""

    start_ms: int
    end_ms: int
    calls: int
    stamp: int


def note(connection: sqlite3.Connection, sign: int, calls: Iterable[Call]) -> None:
    counts = Counter([call.time_ms // SLOT_MS for call in calls])
    connection.executemany(
        f"INSERT INTO call_slots VALUES (?, ?, {_NEW_STAMP}) "
        "ON CONFLICT DO UPDATE SET calls = calls + excluded.calls, stamp = excluded.stamp",
        [(slot, sign * count) for slot, count in counts.items()],
    )


def rebuild(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM call_slots")
    connection.execute(f"INSERT INTO call_slots SELECT *, {_NEW_STAMP} FROM ({BY_SCAN})")


def hour_versions(connection: sqlite3.Connection, start_ms: int, end_ms: int) -> dict[int, int]:
    per_hour = HOUR_MS // SLOT_MS
    sql = (
        f"SELECT slot / {per_hour}, sum(stamp) FROM call_slots "
        "WHERE slot >= ? AND slot < ? AND calls > 0 GROUP BY 1"
    )
    hours = start_ms // HOUR_MS, -(-end_ms // HOUR_MS)
    return dict(connection.execute(sql, [hour * per_hour for hour in hours]))


def blocks(connection: sqlite3.Connection, query: Query) -> list[TimeBlock]:
    """Those that the query's period touches, in order of time."""
    start_ms, end_ms = query.span_ms
    first, last, today = (ms // DAY_MS * _PER_DAY for ms in (start_ms, end_ms - 1, now_ms()))
    end = last + _PER_DAY
    sql = (
        "SELECT slot / :size * :ms, (slot / :size + 1) * :ms, sum(calls), sum(stamp) "
        "FROM call_slots WHERE slot >= :start AND slot < :end AND calls > 0 GROUP BY 1 ORDER BY 1"
    )
    return [
        TimeBlock(*row)
        for size, start, stop in ((_PER_DAY, first, min(today, end)), (1, max(today, first), end))
        for row in connection.execute(
            sql, {"size": size, "ms": size * SLOT_MS, "start": start, "end": stop}
        )
    ]
