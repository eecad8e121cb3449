"""Two rollups that do not depend on a time zone, updated together with the calls.

`hourly_charge_totals` sums charge lines by UTC hour, which adds up to any provider's billing day.
`call_slots` counts the calls of each slot, or quarter hour, and gives the slot a version that
changes whenever its rows do. Caches use the versions to tell whether they are still valid.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec

from tokenbook.ledger.query import Query
from tokenbook.ledger.rows import RawCharge
from tokenbook.ledger.sqlite.daily_rollups import accumulate
from tokenbook.model.call import Call
from tokenbook.model.periods import DAY_MS, HOUR_MS, SLOT_MS, now_ms

_CHARGE_MEASURES = ("lines", "unpriced_lines", "quantity", "cost_nanos")
_SLOTS_BY_SCAN = f"SELECT time_ms / {SLOT_MS}, count(*) FROM call_rows GROUP BY 1"
# Versions are random, so that a rollback or a restored backup cannot reuse one for other rows.
_NEW_VERSION = "random() >> 8"
_PER_DAY = DAY_MS // SLOT_MS


class _ChargedCall(msgspec.Struct, array_like=True, gc=False):
    """The fields of a Call that the rollup of charges needs, and its cost."""

    charges: list[RawCharge]
    hour: int
    time_ms: int
    provider: str
    account: str
    billing: str
    tier: str | None
    summarizes: int | None
    cost_nanos: Any  # The check must report a wrong one, not fail on it.


def _charge_rows(sign: int, calls: Iterable[Call | _ChargedCall]) -> list[tuple[object, ...]]:
    """Return what the calls add to `hourly_charge_totals`, as rows of that table."""
    sums: dict[tuple[object, ...], dict[tuple[str | None, str], list[int]]] = {}
    for call in calls:
        if not call.charges:
            continue
        scope = call.time_ms // HOUR_MS, call.provider, call.account, call.billing, call.tier or ""
        kinds, weight = sums.get(scope) or sums.setdefault(scope, {}), call.summarizes or 1
        for charge in call.charges:
            key = charge.model or "", charge.kind
            total = kinds.get(key) or kinds.setdefault(key, [0, 0, 0, 0])
            total[0] += weight
            total[2] += charge.quantity
            if charge.cost_nanos is None:
                total[1] += weight
            else:
                total[3] += charge.cost_nanos
    return [
        (*scope, *key, *(sign * figure for figure in total))
        for scope, kinds in sums.items()
        for key, total in kinds.items()
    ]


def count_charges(db: sqlite3.Connection, sign: int, calls: Iterable[Call | _ChargedCall]) -> None:
    insert = f"INSERT INTO hourly_charge_totals VALUES ({', '.join('?' * 11)})"
    db.executemany(f"{insert} {accumulate(_CHARGE_MEASURES)}", _charge_rows(sign, calls))


def _calls_by_hour(db: sqlite3.Connection) -> Iterator[tuple[int, Iterator[_ChargedCall]]]:
    others = ", ".join([f"time_ms / {HOUR_MS}", *_ChargedCall.__struct_fields__[2:]])
    as_json = f"'[' || charges || ',' || substr(json_array({others}), 2)"
    rows = db.execute(f"SELECT {as_json} FROM call_rows ORDER BY time_ms")
    calls = map(msgspec.json.Decoder(_ChargedCall).decode, map(itemgetter(0), rows))
    return groupby(calls, key=attrgetter("hour"))


class TimeBlock(NamedTuple):
    """The unit in which the column cache is built: a finished UTC day, or a slot of today."""

    start_ms: int
    end_ms: int
    calls: int
    version: int


def count_slots(db: sqlite3.Connection, sign: int, calls: Iterable[Call]) -> None:
    counts = Counter([call.time_ms // SLOT_MS for call in calls])
    db.executemany(
        f"INSERT INTO call_slots VALUES (?, ?, {_NEW_VERSION}) "
        "ON CONFLICT DO UPDATE SET calls = calls + excluded.calls, stamp = excluded.stamp",
        [(slot, sign * count) for slot, count in counts.items()],
    )


def rebuild(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM hourly_charge_totals")
    for _, calls in _calls_by_hour(db):
        count_charges(db, 1, calls)
    db.execute("DELETE FROM call_slots")
    db.execute(f"INSERT INTO call_slots SELECT *, {_NEW_VERSION} FROM ({_SLOTS_BY_SCAN})")


def check(db: sqlite3.Connection) -> tuple[list[str], int]:
    """Return the rollups that are wrong, and how many calls' lines do not add up to their cost."""
    slots = db.execute("SELECT slot, calls FROM call_slots WHERE calls != 0")
    wrong = [] if set(slots) == set(db.execute(_SLOTS_BY_SCAN)) else ["call_slots"]
    source, agrees, unbalanced = "FROM hourly_charge_totals WHERE lines != 0", True, 0
    unchecked_hours = {hour for (hour,) in db.execute(f"SELECT DISTINCT hour {source}")}

    def check_cost(call: _ChargedCall) -> _ChargedCall:
        nonlocal unbalanced
        unbalanced += (call.cost_nanos or 0) != sum([line.cost_nanos or 0 for line in call.charges])
        return call

    for hour, calls in _calls_by_hour(db):
        unchecked_hours.discard(hour)
        stored = db.execute(f"SELECT * {source} AND hour = ?", (hour,))
        agrees &= set(stored) == set(_charge_rows(1, map(check_cost, calls)))
    if unchecked_hours or not agrees:
        wrong.append("hourly_charge_totals")
    return wrong, unbalanced


def time_blocks(db: sqlite3.Connection, query: Query) -> list[TimeBlock]:
    """Return the blocks that the query's period touches, in order of time."""
    start_ms, end_ms = query.span_ms
    first, last, today = (ms // DAY_MS * _PER_DAY for ms in (start_ms, end_ms - 1, now_ms()))
    end = last + _PER_DAY
    sql = (
        "SELECT slot / :size * :ms, (slot / :size + 1) * :ms, sum(calls), sum(stamp) "
        "FROM call_slots WHERE slot >= :start AND slot < :end AND calls > 0 GROUP BY 1 ORDER BY 1"
    )
    days = {"size": _PER_DAY, "ms": DAY_MS, "start": first, "end": min(today, end)}
    slots = {"size": 1, "ms": SLOT_MS, "start": max(today, first), "end": end}
    return [TimeBlock(*row) for part in (days, slots) for row in db.execute(sql, part)]
