"""A query as SQL, on the calls themselves or on a rollup of them."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, tzinfo
from functools import lru_cache

from tokenbook.core.dimensions import TAG_PREFIX
from tokenbook.core.periods import SLOT_MS, days_of, from_ms, zone_named
from tokenbook.core.usage import SETTLED
from tokenbook.ledger.query import TOTALS, Query

_UNSURE = ("estimated", "partial", "unknown")
_SPECIAL_MEASURES = (
    {
        "calls": "1",
        "errors": "error IS NOT NULL",
        "free_calls": "billing = 'free'",
        "free_nanos": "iif(billing = 'free', ifnull(list_nanos, 0), 0)",
        "subscription_calls": "billing = 'subscription'",
        "subscription_nanos": "iif(billing = 'subscription', ifnull(list_nanos, 0), 0)",
        "latency_known": "latency_ms IS NOT NULL",
        "first_token_known": "first_token_ms IS NOT NULL",
    }
    | {f"{side}_known": f"{side}_tokens IS NOT NULL" for side in ("input", "output", "reasoning")}
    | {f"subscription_{status}": f"list_status IS '{status}'" for status in _UNSURE}
    | {status: f"cost_status = '{status}'" for status in ("priced", *_UNSURE)}
)
# What one call adds to each field of Totals.
PER_CALL = {name: _SPECIAL_MEASURES.get(name, f"ifnull({name}, 0)") for name in TOTALS}
MEASURES = {name: f"sum({value})" for name, value in PER_CALL.items()}
COUNTED = f"usage_status != '{SETTLED}'"
_FROM_DAY = {"day": "{}", "week": "date({}, '-6 days', 'weekday 1')", "month": "substr({}, 1, 7)"}


@contextmanager
def snapshot(connection: sqlite3.Connection) -> Iterator[None]:
    """What is read inside is all of one moment. Inside a transaction, that is so already."""
    if connection.in_transaction:
        yield
        return
    connection.execute("BEGIN")
    with connection:
        yield


def add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("local_hour", 2, _local_hour, deterministic=True)


@lru_cache(maxsize=2**16)
def _local_hour(slot: int, zone_name: str) -> str:
    return from_ms(slot * SLOT_MS).astimezone(zone_named(zone_name)).isoformat(" ")[:13] + ":00"


@lru_cache(maxsize=2**16)
def period_label(period: str, slot: int, zone_name: str) -> str:
    """What `Statement.column` gives for the period."""
    hour = _local_hour(slot, zone_name)
    if period == "week":
        return str(days_of(period, date.fromisoformat(hour[:10]))[0])
    return hour[: {"month": 7, "day": 10}.get(period)]


class Statement:
    """Builds the parts of one SELECT. Users' text only ever goes into `parameters`."""

    def __init__(self, zone: tzinfo | str, on_rollup: bool = False) -> None:
        self.parameters: dict[str, str | int] = {"zone": str(zone)}
        self._on_rollup = on_rollup

    def bind(self, value: str | int) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f":{name}"

    def column(self, dimension: str) -> str:
        hour = f"local_hour(time_ms / {SLOT_MS}, :zone)"
        if dimension == "hour":
            return hour
        if dimension in _FROM_DAY:
            return _FROM_DAY[dimension].format(
                "day" if self._on_rollup else f"substr({hour}, 1, 10)"
            )
        if dimension.startswith(TAG_PREFIX):
            name = self.bind(dimension.removeprefix(TAG_PREFIX))
            return f"(SELECT tag.value FROM json_each(tags) AS tag WHERE tag.key = {name})"
        if not dimension.isidentifier():
            raise ValueError(f"{dimension!r} is not a column")
        return dimension

    def where(self, query: Query) -> str:
        conditions = ["1" if self._on_rollup else COUNTED]
        if self._on_rollup:
            if query.since:
                conditions.append(f"day >= {self.bind(query.since.isoformat())}")
            if query.until:
                conditions.append(f"day <= {self.bind(query.until.isoformat())}")
        elif query.since or query.until or not query.has_whole_days:
            start, end = map(self.bind, query.span_ms)
            conditions.append(f"time_ms >= {start} AND time_ms < {end}")
        for condition in query.where:
            text = f"CAST(ifnull({self.column(condition.dimension)}, '') AS TEXT)"
            values = ", ".join(map(self.bind, condition.values))
            conditions.append(f"{text} {'NOT IN' if condition.exclude else 'IN'} ({values})")
        return " AND ".join(conditions)


def sums_statement(
    query: Query, measures: Sequence[str], rollup: str | None
) -> tuple[str, dict[str, str | int]]:
    """Selects the group, the number of calls, and then the measures."""
    statement = Statement(query.zone, on_rollup=rollup is not None)
    groups = [f"nullif({statement.column(dimension)}, '')" for dimension in query.by]
    sums = {name: f"sum({name})" for name in MEASURES} if rollup else MEASURES
    columns = ", ".join([*groups, *(sums[name] for name in ("calls", *measures))])
    sql = f"SELECT {columns} FROM {rollup or 'call_rows'} WHERE {statement.where(query)}"
    if groups:
        # A rollup has no nulls, and its bare keys can be read in order.
        keys = [statement.column(dimension) for dimension in query.by] if rollup else groups
        sql += f" GROUP BY {', '.join(keys)}"
    return sql, statement.parameters
