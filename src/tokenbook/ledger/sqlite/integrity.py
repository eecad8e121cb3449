"""Checks that the file is sound and that its totals agree with its calls."""

import sqlite3
from collections.abc import Iterable
from typing import Any

from tokenbook.ledger.reader import ROLLUP_MISMATCH
from tokenbook.ledger.sqlite import rollups, slots
from tokenbook.ledger.sqlite.charge_rollup import Charged, calls_by_hour, charge_sums
from tokenbook.ledger.sqlite.sql import MEASURES

_CHARGES = "hourly_charge_totals"
_STRAY_RECORDS = (
    "SELECT count(*) FROM merged_records WHERE call_id NOT IN (SELECT id FROM call_rows)"
)


def find_faults(connection: sqlite3.Connection) -> list[str]:
    """Call it in one snapshot, so that calls which arrive meanwhile cannot look like a fault."""
    damage = [text for (text,) in connection.execute("PRAGMA integrity_check(5)") if text != "ok"]
    return [f"SQLite finds damage: {text}" for text in damage] or _disagreements(connection)


def _disagreements(connection: sqlite3.Connection) -> list[str]:
    def differ(stored: str, scanned: str, parameters: Any = ()) -> bool:
        kept, found = (set(connection.execute(sql, parameters)) for sql in (stored, scanned))
        return kept != found

    def lines(table: str, keys: Iterable[str]) -> str:
        return f"SELECT {', '.join([*keys, *MEASURES])} FROM {table} WHERE calls != 0"

    days = list(rollups.days_with_rows(connection, rollups.zone_name(connection)))
    wrong = [
        table
        for table, keys in rollups.DAILY.items()
        if _has_other(connection, table, "calls", "day", [day["day"] for day in days])
        or any(
            differ(
                f"{lines(table, keys)} AND day = :day",
                rollups.by_scan(table, rollups.IN_DAY, day=":day"),
                day,
            )
            for day in days
        )
    ]
    closed = rollups.months_of_days("calls != 0 AND day < (SELECT open_day FROM rollup_zone)")
    if differ(lines(rollups.MONTHLY, ("day", "user", "billing")), closed):
        wrong.append(rollups.MONTHLY)
    if differ("SELECT slot, calls FROM call_slots WHERE calls != 0", slots.BY_SCAN):
        wrong.append("call_slots")
    do_charges_agree, unbalanced = _check_charges(connection)
    if not do_charges_agree:
        wrong.append(_CHARGES)
    faults = [f"The totals in {table} {ROLLUP_MISMATCH}." for table in wrong]
    if unbalanced:
        faults.append(f"The cost of {unbalanced:,} calls is not the sum of their charge lines.")
    if stray := connection.execute(_STRAY_RECORDS).fetchone()[0]:
        faults.append(f"{stray:,} merged records have lost their call.")
    return faults


def _has_other(
    connection: sqlite3.Connection, table: str, count: str, key: str, known: Iterable[object]
) -> bool:
    """Whether a rollup counts something in a period that has no rows."""
    found = connection.execute(f"SELECT DISTINCT {key} FROM {table} WHERE {count} != 0")
    return not {period for (period,) in found}.issubset(known)


def _check_charges(connection: sqlite3.Connection) -> tuple[bool, int]:
    """Whether their rollup is right, and the number of calls whose lines are not their cost."""
    hours, agree, unbalanced = [], True, 0

    def balanced(call: Charged) -> Charged:
        nonlocal unbalanced
        unbalanced += (call.cost_nanos or 0) != sum([line.cost_nanos or 0 for line in call.charges])
        return call

    for hour, calls in calls_by_hour(connection):
        hours.append(hour)
        kept = connection.execute(
            f"SELECT * FROM {_CHARGES} WHERE hour = ? AND lines != 0", (hour,)
        )
        agree &= set(kept) == set(charge_sums(1, map(balanced, calls)))
    return agree and not _has_other(connection, _CHARGES, "lines", "hour", hours), unbalanced
