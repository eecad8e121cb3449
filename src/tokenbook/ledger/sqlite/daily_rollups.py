"""Totals by day and by month, updated in the same transaction as the calls that they sum.

Days are those of the home time zone. One rollup has the dimensions with few values, and one has
users. The users' finished days are also summed by month.
"""

import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date, timedelta
from functools import lru_cache
from itertools import chain, groupby, product
from operator import attrgetter
from typing import Any, get_args

from tokenbook.config.settings import load_zone
from tokenbook.ledger.query import TOTALS, Query
from tokenbook.ledger.sql import COUNTED
from tokenbook.ledger.sqlite.sql import MEASURES, SqliteBuilder, period_label
from tokenbook.model.call import BILLED, Call
from tokenbook.model.periods import SLOT_MS, from_ms, now_ms, period_days
from tokenbook.model.usage import CostStatus

DAILY = {
    "daily_totals": (
        "day", "provider", "account", "api", "model", "feature", "tier", "status",
        "finish_reason", "billing", "source",
    ),
    "daily_user_totals": ("day", "user", "billing"),
}  # fmt: skip
_KEYS = set(chain.from_iterable(DAILY.values()))
MAIN = "daily_totals"
_USERS, MONTHLY = "daily_user_totals", "monthly_user_totals"
_FEW_USERS, _FEW_DAYS = 1000, 16
_COLUMNS = {table: ", ".join([*keys, *MEASURES]) for table, keys in DAILY.items()}
_COLUMNS[MONTHLY] = _COLUMNS[_USERS]
_IN_DAY = "time_ms >= :start AND time_ms < :end"
_DAY, _MONTH_OF = SqliteBuilder("").column("day"), "substr({}, 1, 8) || '01'"
# For each field of Call, the measures that are 0 if the field has no value.
_FROM_FIELD = {
    "error": ("errors",),
    "held_nanos": ("assumed_nanos",),
    "likely_nanos": ("assumed_nanos", "likely_calls", "likely_extra_nanos"),
    "input_tokens": ("input_tokens", "input_known"),
    "output_tokens": ("output_tokens", "output_known"),
    "reasoning_tokens": ("reasoning_tokens", "reasoning_known"),
    "latency_ms": ("latency_ms", "latency_known"),
    "first_token_ms": ("first_token_ms", "first_token_known"),
    "cost_nanos": ("cost_nanos", "undated_nanos"),
} | {name: (name,) for name in ("cache_read_tokens", "cache_write_tokens")}
_NOT_BILLED = [name for name in MEASURES if name.startswith(("free_", "subscription_"))]
_OPTIONAL = {*_NOT_BILLED, *get_args(CostStatus), *chain.from_iterable(_FROM_FIELD.values())}
# The columns that decide where a row is counted, and the words in each measure's SQL.
_GROUPING_COLUMNS = {*_KEYS, "time_ms", "usage_status"}
_WORDS = {name: set(re.findall(r"\w+", sql)) for name, sql in MEASURES.items()}


@lru_cache(maxsize=256)
def accumulate(measures: tuple[str, ...]) -> str:
    """Return the clause that makes an INSERT add its measures to an existing row."""
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in measures)
    return f"ON CONFLICT DO UPDATE SET {sums}"


def zone_name(db: sqlite3.Connection) -> str:
    return str(db.execute("SELECT name FROM rollup_zone").fetchone()[0])


def rollup_for(db: sqlite3.Connection, query: Query) -> str | None:
    """Return the rollup that can answer the query without a scan, if there is one."""
    needed = {"day" if name in ("week", "month") else name for name in query.dimensions}
    has_days = "day" in needed or query.since or query.until
    if not query.has_whole_days or (has_days and str(query.zone) != zone_name(db)):
        return None
    return next((table for table, keys in DAILY.items() if needed.issubset(keys)), None)


def covers_months(query: Query) -> bool:
    """Return whether the monthly rollup can supply nearly all of the query's totals by user."""
    today = query.day_of(now_ms())
    ends = query.until is None or query.until >= today or (query.until + timedelta(1)).day == 1
    begins = query.since is None or query.since.day == 1
    return begins and ends and query.dimensions.isdisjoint(("day", "week"))


def names_few_users(query: Query) -> bool:
    """Return whether it is faster to look up the query's users in each day than to scan."""
    named = (each for each in query.where if each.dimension == "user" and not each.exclude)
    return any(len(each.values) <= _FEW_USERS for each in named)


def each_day_sql(table: str, query: Query, condition: str = "1") -> str:
    """Return a SELECT of a rollup's days, so that SQLite looks up the next key within each."""
    next_day = f"SELECT min(day) FROM {table} WHERE {condition} AND day"
    first = f"{next_day} >= '{query.since or ''}'"
    later = f"SELECT ({next_day} > d) FROM days WHERE d NOT NULL"
    return f"WITH RECURSIVE days(d) AS ({first} UNION ALL {later}) SELECT d FROM days"


def rollup_source(table: str, query: Query) -> str:
    """Return the table to select from. For users, whole months come from the monthly rollup."""
    if table == _USERS and names_few_users(query):
        return f"(SELECT * FROM {table} WHERE day IN ({each_day_sql(table, query)}))"
    if table == MAIN or not query.dimensions.isdisjoint(("day", "week")):
        return table
    one_day = timedelta(1)
    start = period_days("month", query.since - one_day)[1] + one_day if query.since else ""
    end = (query.until + one_day).replace(day=1) if query.until else date.max
    select = f"SELECT {_COLUMNS[table]} FROM"
    rest = f"max('{start}', min('{end}', (SELECT open_day FROM rollup_zone)))"
    return (
        f"({select} {MONTHLY} WHERE day >= '{start}' AND day < '{end}' "
        f"UNION ALL {select} {table} WHERE day < '{start}' "
        f"UNION ALL {select} {table} WHERE day >= {rest})"
    )


def count_calls(
    db: sqlite3.Connection,
    sign: int,
    calls: list[Call],
    condition: str,
    value: str | int,
    shared: Mapping[str, object],
    changing: Collection[str] | None = None,
) -> None:
    """Add the calls, or subtract them if `sign` is -1. `condition` selects them by :value.

    `shared` has the fields that are known to be the same in all, which need no sorting.
    `changing` has the only columns that change between subtracting the calls and adding them.
    """
    zone, open_day = db.execute("SELECT name, open_day FROM rollup_zone").fetchone()
    slots = sorted({call.time_ms // SLOT_MS for call in calls})
    ends = slots[0], slots[-1], now_ms() // SLOT_MS
    first, last, today = (period_label("day", slot, zone) for slot in ends)
    (day, days), used = _day_sql(slots, zone), _measures_used(calls, shared)
    if changing is not None and _GROUPING_COLUMNS.isdisjoint(changing):
        used = tuple([name for name in used if not _WORDS[name].isdisjoint(changing)])
    if not used:
        return
    parameters = {"zone": zone, "value": value, "open": open_day, **days}
    same = frozenset(_KEYS.intersection(shared) | ({"day"} if first == last else set()))
    for table in DAILY:
        scan = _scan_sql(table, condition, sign, day, used, same)
        db.execute(_add_sql(table, scan, used), parameters)
    if first < open_day:
        late, month = f"{condition} AND {day} < :open", _MONTH_OF.format(day)
        scan = _scan_sql(_USERS, late, sign, month, used, same)
        db.execute(_add_sql(MONTHLY, scan, used), parameters)
    if min(last, today) > open_day:
        _close_days(db, open_day, min(last, today))


def _day_sql(slots: list[int], zone: str) -> tuple[str, dict[str, str | int]]:
    """Return SQL for the day of a row in one of these sorted slots, and its parameters.

    For a few days it compares times, which is faster than calling into Python for each row.
    """
    cases, parameters = "", dict[str, str | int]()
    for number, (day, own) in enumerate(groupby(slots, lambda s: period_label("day", s, zone))):
        if number == _FEW_DAYS:
            return _DAY, {}
        cases += f" WHEN time_ms < :end{number} THEN :day{number}"
        parameters |= {f"end{number}": (max(own) + 1) * SLOT_MS, f"day{number}": day}
    return f"CASE{cases} END", parameters


def _measures_used(calls: list[Call], shared: Mapping[str, object]) -> tuple[str, ...]:
    """Return the measures that may be nonzero. Skipping the others makes writes cheaper."""

    def values(field: str) -> Iterable[Any]:
        return [shared[field]] if field in shared else map(attrgetter(field), calls)

    needed = set(values("cost_status"))
    for field, names in _FROM_FIELD.items():
        if any(value is not None for value in values(field)):
            needed.update(names)
    if set(values("billing")) != {BILLED} or any(values("list_status")):
        needed.update(_NOT_BILLED)
    return tuple([name for name in MEASURES if name in needed or name not in _OPTIONAL])


def _add_sql(table: str, select: str, measures: tuple[str, ...] = TOTALS) -> str:
    return f"INSERT INTO {table} ({_COLUMNS[table]}) {select} {accumulate(measures)}"


@lru_cache(maxsize=256)
def _scan_sql(
    table: str,
    condition: str,
    sign: int = 1,
    day: str = _DAY,
    measures: tuple[str, ...] = TOTALS,
    same: frozenset[str] = frozenset(),
) -> str:
    """Return a SELECT of what some rows add to a daily rollup, in the zone bound to :zone.

    `same` names the keys in which the rows do not differ.
    """
    keys = [day if key == "day" else key for key in DAILY[table]]
    stored = ", ".join(f"ifnull({key}, '')" for key in keys)
    minus = "-" * (sign < 0)
    sums = ", ".join(minus + total if name in measures else "0" for name, total in MEASURES.items())
    rows = f"FROM call_rows WHERE {COUNTED} AND {condition}"
    if groups := [key for name, key in zip(DAILY[table], keys, strict=True) if name not in same]:
        return f"SELECT {stored}, {sums} {rows} GROUP BY {', '.join(groups)}"
    total = f"SELECT {stored}, {sums}, count(*) {rows}"  # With no rows, it is a row of nulls.
    columns = _COLUMNS[table]
    return f"WITH total({columns}, n) AS ({total}) SELECT {columns} FROM total WHERE n"


def _months_sql(condition: str) -> str:
    """Return a SELECT of what some rows of the users' daily rollup add to the monthly one."""
    sums = ", ".join(f"sum({name})" for name in MEASURES)
    keys = f"{_MONTH_OF.format('day')}, user, billing"
    return f"SELECT {keys}, {sums} FROM {_USERS} WHERE {condition} GROUP BY 1, 2, 3"


def _close_days(db: sqlite3.Connection, first: str, end: str) -> None:
    days = {"first": first, "end": end}
    db.execute(_add_sql(MONTHLY, _months_sql("day >= :first AND day < :end")), days)
    db.execute("UPDATE rollup_zone SET open_day = :end", days)


def delete_empty_rows(db: sqlite3.Connection) -> None:
    """Delete the rollup rows that have no calls left, since they still contain names."""
    for table in (*DAILY, MONTHLY):
        db.execute(f"DELETE FROM {table} WHERE calls = 0")


def _days_with_rows(db: sqlite3.Connection, zone: str) -> Iterator[dict[str, str | int]]:
    """Yield the parameters of `_IN_DAY` for each day. One day's sort fits in memory."""
    end_ms = 0
    sql = "SELECT min(time_ms) FROM call_rows WHERE time_ms >= ?"
    while (time_ms := db.execute(sql, (end_ms,)).fetchone()[0]) is not None:
        day = from_ms(time_ms).astimezone(load_zone(zone)).date()
        start_ms, end_ms = Query(since=day, until=day, zone=load_zone(zone)).span_ms
        yield {"day": str(day), "start": start_ms, "end": end_ms}


def check(db: sqlite3.Connection) -> list[str]:
    """Return the names of the rollups that do not agree with the calls."""

    def differs(table: str, condition: str, expected: str, day: Mapping[str, object]) -> bool:
        columns, own = _COLUMNS[table], f"calls != 0 AND {condition}"
        sql = (
            f"WITH expected({columns}) AS ({expected}) "
            f"SELECT count(*), count(stored.day), (SELECT count(*) FROM {table} WHERE {own}) "
            f"FROM expected LEFT JOIN {table} AS stored USING ({columns})"
        )
        return len(set(db.execute(sql, day).fetchone())) > 1

    days, wrong = list(_days_with_rows(db, zone_name(db))), set()
    for day, table in product(days, DAILY):  # The second table finds the day's rows in the cache.
        scan = _scan_sql(table, _IN_DAY, day=":day", same=frozenset(["day"]))
        if table not in wrong and differs(table, "day = :day", scan, day):
            wrong.add(table)
    for table in DAILY:
        counted = db.execute(f"SELECT DISTINCT day FROM {table} WHERE calls != 0")
        if not set(counted) <= {(day["day"],) for day in days}:
            wrong.add(table)
    closed = _months_sql("calls != 0 AND day < (SELECT open_day FROM rollup_zone)")
    return sorted(wrong) + [MONTHLY] * differs(MONTHLY, "1", closed, {})


def rebuild(db: sqlite3.Connection, zone: str) -> None:
    """Rebuild the rollups from the calls, with the days of this time zone."""
    db.execute("UPDATE rollup_zone SET name = ?, open_day = ''", (zone,))
    for table in (*DAILY, MONTHLY):
        db.execute(f"DELETE FROM {table}")
    last = ""
    for day in _days_with_rows(db, zone):
        last = str(day["day"])
        for table in DAILY:
            db.execute(_add_sql(table, _scan_sql(table, _IN_DAY, day=":day")), day)
    _close_days(db, "", min(last, period_label("day", now_ms() // SLOT_MS, zone)))
