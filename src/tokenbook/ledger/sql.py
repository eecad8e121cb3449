"""A query as SQL, on the calls themselves or on a rollup of them."""

import sqlite3
from datetime import timedelta, tzinfo
from functools import lru_cache

from tokenbook.core.dimensions import TAG_PREFIX
from tokenbook.core.periods import SLOT_MS, day_start_ms, from_ms, zone_named
from tokenbook.core.usage import SETTLED
from tokenbook.ledger.query import Query, Totals

_SPECIAL_MEASURES = {
    "calls": "count(*)",
    "errors": "count(error)",
    "free_calls": "sum(billing = 'free')",
    "free_nanos": "ifnull(sum(list_nanos) FILTER (WHERE billing = 'free'), 0)",
    "subscription_calls": "sum(billing = 'subscription')",
    "subscription_nanos": "ifnull(sum(list_nanos) FILTER (WHERE billing = 'subscription'), 0)",
    "subscription_estimated": "sum(list_status IS 'estimated')",
    "subscription_partial": "sum(list_status IS 'partial')",
    "subscription_unknown": "sum(list_status IS 'unknown')",
    "input_known": "count(input_tokens)",
    "output_known": "count(output_tokens)",
    "reasoning_known": "count(reasoning_tokens)",
    "latency_known": "count(latency_ms)",
    "first_token_known": "count(first_token_ms)",
} | {
    status: f"sum(cost_status = '{status}')"
    for status in ("priced", "estimated", "partial", "unknown")
}
# Each field of Totals, as an aggregate over calls.
MEASURES = {
    name: _SPECIAL_MEASURES.get(name, f"ifnull(sum({name}), 0)")
    for name in Totals.__struct_fields__
}
COUNTED = f"usage_status != '{SETTLED}'"
_FROM_DAY = {"day": "{}", "week": "date({}, '-6 days', 'weekday 1')", "month": "substr({}, 1, 7)"}


def add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("local_hour", 2, _local_hour, deterministic=True)


@lru_cache(maxsize=2**16)
def _local_hour(slot: int, zone_name: str) -> str:
    return from_ms(slot * SLOT_MS).astimezone(zone_named(zone_name)).isoformat(" ")[:13] + ":00"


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
        else:
            if query.since:
                conditions.append(f"time_ms >= {self.bind(day_start_ms(query.since, query.zone))}")
            if query.until:
                end = day_start_ms(query.until + timedelta(days=1), query.zone)
                conditions.append(f"time_ms < {self.bind(end)}")
        for condition in query.where:
            text = f"CAST(ifnull({self.column(condition.dimension)}, '') AS TEXT)"
            values = ", ".join(map(self.bind, condition.values))
            conditions.append(f"{text} {'NOT IN' if condition.exclude else 'IN'} ({values})")
        return " AND ".join(conditions)


def totals_statement(query: Query, rollup: str | None) -> tuple[str, dict[str, str | int]]:
    statement = Statement(query.zone, on_rollup=rollup is not None)
    groups = [statement.column(dimension) for dimension in query.by]
    measures = [f"sum({name})" for name in MEASURES] if rollup else list(MEASURES.values())
    columns = [f"nullif({group}, '')" for group in groups] + measures
    sql = f"SELECT {', '.join(columns)} FROM {rollup or 'call_rows'} WHERE {statement.where(query)}"
    if groups:
        sql += f" GROUP BY {', '.join(groups)}"
    return sql, statement.parameters
