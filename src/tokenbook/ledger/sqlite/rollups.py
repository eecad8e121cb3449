"""Running totals, kept in the same transaction as the calls that they sum."""

import sqlite3
from collections.abc import Iterable

from tokenbook.core.call import Call
from tokenbook.core.periods import HOUR_MS
from tokenbook.ledger.query import Query
from tokenbook.ledger.sql import COUNTED
from tokenbook.ledger.sqlite.statement import MEASURES, SqliteStatement

# fmt: off
DAILY = {
    "daily_totals": (
        "day", "provider", "account", "api", "model", "feature", "tier", "status",
        "finish_reason", "billing", "source",
    ),
    "daily_user_totals": ("day", "user", "billing"),
}
# fmt: on
SMALLEST = "daily_totals"
# What hourly_charge_totals should hold, from the calls themselves.
CHARGES_BY_SCAN = f"""
    SELECT time_ms / {HOUR_MS}, provider, account, billing, ifnull(tier, ''),
        ifnull(charges.model, ''), kind, count(*), count(*) - count(charges.cost_nanos),
        sum(quantity), ifnull(sum(charges.cost_nanos), 0)
    FROM call_rows JOIN charges ON call_id = id GROUP BY 1, 2, 3, 4, 5, 6, 7"""
_CHARGE_MEASURES = ("lines", "unpriced_lines", "quantity", "cost_nanos")


def _accumulate(measures: Iterable[str]) -> str:
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in measures)
    return f"ON CONFLICT DO UPDATE SET {sums}"


def zone_name(connection: sqlite3.Connection) -> str:
    return str(connection.execute("SELECT name FROM rollup_zone").fetchone()[0])


def rollup_for(connection: sqlite3.Connection, query: Query) -> str | None:
    """The table that can answer the query without a scan, if there is one."""
    needed = {"day" if name in ("week", "month") else name for name in query.dimensions}
    has_days = "day" in needed or query.since or query.until
    if not query.has_whole_days or (has_days and str(query.zone) != zone_name(connection)):
        return None
    return next((table for table, keys in DAILY.items() if needed.issubset(keys)), None)


def count_rows(connection: sqlite3.Connection, sign: int, condition: str, value: str | int) -> None:
    """Add to the daily rollups, or take from them, the rows where `condition` holds of :value."""
    for table, keys in DAILY.items():
        connection.execute(
            f"INSERT INTO {table} ({', '.join([*keys, *MEASURES])}) "
            f"{daily_by_scan(table, sign, condition)} {_accumulate(MEASURES)}",
            {"zone": zone_name(connection), "value": value},
        )


def daily_by_scan(table: str, sign: int = 1, condition: str = "1") -> str:
    """A SELECT of what a daily rollup should hold, in the zone that :zone names."""
    columns = [SqliteStatement("").column(key) for key in DAILY[table]]
    stored = ", ".join(f"ifnull({column}, '')" for column in columns)
    measures = ", ".join(f"{sign} * {aggregate}" for aggregate in MEASURES.values())
    return (
        f"SELECT {stored}, {measures} FROM call_rows WHERE {COUNTED} AND {condition} "
        f"GROUP BY {', '.join(columns)}"
    )


def count_charges(connection: sqlite3.Connection, sign: int, calls: Iterable[Call]) -> None:
    sums: dict[tuple[object, ...], list[int]] = {}
    for call in calls:
        scope = call.time_ms // HOUR_MS, call.provider, call.account, call.billing, call.tier or ""
        for charge in call.charges:
            key = (*scope, charge.model or "", charge.kind)
            total = sums.get(key) or sums.setdefault(key, [0, 0, 0, 0])
            total[0] += sign
            total[2] += sign * charge.quantity
            if charge.cost_nanos is None:
                total[1] += sign
            else:
                total[3] += sign * charge.cost_nanos
    connection.executemany(
        f"INSERT INTO hourly_charge_totals VALUES ({', '.join('?' * 11)}) "
        + _accumulate(_CHARGE_MEASURES),
        [(*key, *total) for key, total in sums.items()],
    )


def rebuild(connection: sqlite3.Connection, zone: str) -> None:
    """Cut the daily rollups again, at another zone's midnight."""
    connection.execute("UPDATE rollup_zone SET name = ?", (zone,))
    for table in DAILY:
        connection.execute(f"DELETE FROM {table}")
    count_rows(connection, 1, "rowid > :value", 0)


def rebuild_charges(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM hourly_charge_totals")
    connection.execute(f"INSERT INTO hourly_charge_totals {CHARGES_BY_SCAN}")
