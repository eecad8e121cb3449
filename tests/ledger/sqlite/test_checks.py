import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON, finished
from tests.support.varied import add
from tokenbook.model.call import Charge
from tokenbook.model.periods import DAY_MS

LINE = Charge("m", "input", 100, 100, Decimal("0.001"), "test", 100)
ROLLUPS = ("daily_totals", "daily_user_totals", "monthly_user_totals", "hourly_charge_totals")


@pytest.fixture
def store(tmp_path):
    with ledger_at(tmp_path, None) as opened:
        for n in range(6):
            time_ms = NOON - (60 - n) * DAY_MS
            add(opened, [finished(f"c{n}", time_ms=time_ms, user="ann", charges=(LINE,))])
        assert opened.faults() == []
        yield opened


@pytest.mark.parametrize("table", ROLLUPS)
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE {0} SET cost_nanos = cost_nanos + 1",
        "UPDATE {0} SET cost_nanos = NULL",
        "UPDATE {0} SET billing = 'other'",
        "DELETE FROM {0}",
        "CREATE TEMP TABLE more AS SELECT * FROM {0} LIMIT 1; UPDATE more SET billing = 'other';"
        "INSERT INTO {0} SELECT * FROM more",
    ],
)
def test_a_changed_missing_or_extra_total_is_found(store, table, damage):
    store.db.executescript(damage.format(table))
    assert any(f" {table} " in fault for fault in store.faults())
    store.repair()
    assert store.faults() == []


@pytest.mark.parametrize("cost", ["101", "100.5", "'text'", "NULL"])
def test_a_cost_that_is_not_the_sum_of_its_lines_is_found(store, cost):
    store.db.execute(f"UPDATE call_rows SET cost_nanos = {cost} WHERE id = 'c2'")
    assert sum("1 call" in fault for fault in store.faults()) == 1


def test_damage_is_reported_even_if_it_breaks_the_other_checks(store, tmp_path):
    store.db.execute("UPDATE call_rows SET charges = '[['")
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as other:
        other.executescript(
            "PRAGMA writable_schema = ON; UPDATE sqlite_master "
            "SET sql = replace(sql, 'time_ms', 'status') WHERE name = 'call_rows_by_time'"
        )
    faults = store.faults()
    assert faults
    assert all(fault.startswith("SQLite reports damage") for fault in faults)
