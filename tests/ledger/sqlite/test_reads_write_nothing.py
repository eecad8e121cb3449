"""A read leaves the ledger alone, and never waits for a writer, whatever its time zone."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC
from zoneinfo import ZoneInfo

from tests.support.records import NOON, finished, unchanged
from tests.support.varied import add
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.opening import open_ledger
from tokenbook.ledger.query import Query
from tokenbook.model.periods import HOUR_MS

SEOUL = ZoneInfo("Asia/Seoul")
# At 12:00 and 20:00 in UTC, which in Seoul are on two days.
CALLS = [finished("a", tokens=1), finished("b", tokens=20, time_ms=NOON + 8 * HOUR_MS)]
BY_DAY = Query(("day",), zone=SEOUL)


def test_the_first_call_sets_the_zone_of_the_rollups_and_only_a_request_moves_it(tmp_path):
    with open_ledger(tmp_path, SEOUL, unchanged) as store:
        add(store, CALLS[:1])
    with open_ledger(tmp_path, UTC, unchanged) as store:
        add(store, CALLS[1:])
        assert (str(store.zone), store.rollup_zone) == ("UTC", SEOUL)
        assert store.sums(BY_DAY, ("cost_nanos",)) == {
            ("2026-12-20",): (1,),
            ("2026-12-21",): (20,),
        }
        store.align_rollups()
        assert str(store.rollup_zone) == "UTC"
        assert store.sums(Query(("day",)), ("cost_nanos",)) == {("2026-12-20",): (21,)}
        assert store.faults() == []


def test_commands_in_another_zone_run_beside_a_writer_that_holds_the_lock(product, home):
    with open_ledger(home, UTC, unchanged) as store:
        add(store, CALLS)
    (home / "tokenbook.toml").write_text("")
    product.environment["TZ"] = "Asia/Seoul"
    with closing(Journal(home)), closing(sqlite3.connect(home / "ledger.db")) as writer:
        writer.execute("BEGIN IMMEDIATE")
        rows = product.report("--by", "day")["rows"]
        assert {row["day"]: row["calls"] for row in rows} == {"2026-12-20": 1, "2026-12-21": 1}
        for command in "status", "budgets", "explain", "savings":
            product.run(command)
        notes = json.loads(product.run("doctor", "--format", "json").stdout)["notes"]
        assert any("are in UTC, so reports in Asia/Seoul are slower" in note for note in notes)
    product.run("doctor", "--repair")
    with open_ledger(home, UTC, unchanged) as store:
        assert store.rollup_zone == SEOUL


def test_a_ledger_with_no_calls_is_in_no_zone_yet(product, home):
    (home / "tokenbook.toml").write_text("")
    product.environment["TZ"] = "Asia/Seoul"
    notes = json.loads(product.run("doctor", "--format", "json").stdout)["notes"]
    assert not any("are slower" in note for note in notes)
