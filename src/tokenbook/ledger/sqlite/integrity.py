"""Checks that the file is sound and that its totals agree with its calls."""

import sqlite3

from tokenbook.ledger.reader import ROLLUP_FAULT
from tokenbook.ledger.sqlite import rollups, slots
from tokenbook.ledger.sqlite.statement import MEASURES

_UNBALANCED_CALLS = """
    SELECT count(*) FROM call_rows WHERE ifnull(cost_nanos, 0) !=
        (SELECT ifnull(sum(json_extract(value, '$[6]')), 0) FROM json_each(call_rows.charges))"""
_STRAY_RECORDS = (
    "SELECT count(*) FROM merged_records WHERE call_id NOT IN (SELECT id FROM call_rows)"
)


def find_faults(connection: sqlite3.Connection) -> list[str]:
    """Call it in one snapshot, so that calls which arrive meanwhile cannot look like a fault."""
    damage = [text for (text,) in connection.execute("PRAGMA integrity_check(5)") if text != "ok"]
    return [f"SQLite finds damage: {text}" for text in damage] or _disagreements(connection)


def _disagreements(connection: sqlite3.Connection) -> list[str]:
    zone = {"zone": rollups.zone_name(connection)}

    def differ(stored: str, scanned: str) -> bool:
        return any(
            connection.execute(f"SELECT 1 FROM ({one} EXCEPT {other}) LIMIT 1", zone).fetchone()
            for one, other in ((stored, scanned), (scanned, stored))
        )

    faults = []
    for table, keys in rollups.DAILY.items():
        stored = f"SELECT {', '.join([*keys, *MEASURES])} FROM {table} WHERE calls != 0"
        if differ(stored, rollups.daily_by_scan(table)):
            faults.append(f"The totals in {table} {ROLLUP_FAULT}.")
    if differ("SELECT * FROM hourly_charge_totals WHERE lines != 0", rollups.CHARGES_BY_SCAN):
        faults.append(f"The totals in hourly_charge_totals {ROLLUP_FAULT}.")
    if differ("SELECT slot, calls FROM call_slots WHERE calls != 0", slots.BY_SCAN):
        faults.append(f"The totals in call_slots {ROLLUP_FAULT}.")
    if unbalanced := connection.execute(_UNBALANCED_CALLS).fetchone()[0]:
        faults.append(f"The cost of {unbalanced:,} calls is not the sum of their charge lines.")
    if stray := connection.execute(_STRAY_RECORDS).fetchone()[0]:
        faults.append(f"{stray:,} merged records have lost their call.")
    return faults
