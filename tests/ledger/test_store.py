import random
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import UTC, date
from zoneinfo import ZoneInfo

import pytest

from tests.support.clickhouse import ledger_at
from tests.support.records import finished, random_records, unchanged
from tokenbook.ledger.opening import open_ledger
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite.reader import MIGRATIONS
from tokenbook.model.errors import LedgerError
from tokenbook.model.merge import merge

KATHMANDU = ZoneInfo("Asia/Kathmandu")


def add_in_batches(store, records, dice):
    while records:
        size = dice.randint(1, 12)
        with store.writing():
            store.add(records[:size])
        records = records[size:]


def test_any_order_and_repetition_gives_the_merge_of_all_records(tmp_path, new_store_url):
    dice = random.Random(6)
    for attempt in range(2 if new_store_url() else 25):
        records = random_records(dice, 24)
        with ledger_at(tmp_path / str(attempt), new_store_url()) as store:
            add_in_batches(store, dice.sample(records * 2, len(records) * 2), dice)
            stored = {call.id: call.to_json() for call in store.calls(Query())}
        assert stored == {row.call.id: row.call.to_json() for row in merge(records, unchanged)}


@pytest.fixture
def filled(tmp_path):
    dice = random.Random(7)
    records = random_records(dice, 300)
    with open_ledger(tmp_path, KATHMANDU, unchanged) as store:
        add_in_batches(store, dice.sample(records, len(records)), dice)
        yield store


@pytest.mark.parametrize(
    "by", [(), ("day", "model"), ("week", "feature"), ("month", "status"), ("user",), ("account",)]
)
def test_rollups_equal_a_scan(filled, by):
    where = (Filter(by[-1], ("", "a", "u", "200"), exclude=True),) if by else ()
    for limits in ({}, {"since": date(2026, 12, 25), "until": date(2027, 1, 9)}, {"where": where}):
        query = Query(by, zone=KATHMANDU, **limits)
        assert filled.totals(query) == filled.totals(query, scan=True) != {}


def test_days_follow_the_zone_also_after_it_changes(filled, tmp_path):
    calls = list(filled.calls(Query()))
    for zone in (KATHMANDU, ZoneInfo("America/Los_Angeles")):
        expected = Counter((call.time.astimezone(zone).date().isoformat(),) for call in calls)
        query = Query(("day",), zone=zone)
        assert {day: totals.calls for day, totals in filled.totals(query).items()} == expected
        with open_ledger(tmp_path, zone, unchanged) as store:
            assert {day: totals.calls for day, totals in store.totals(query).items()} == expected


def test_the_views_agree_with_each_other(filled, tmp_path):
    expected = sum(call.cost_nanos or 0 for call in filled.calls(Query()))
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as plain:
        for view in ("calls", "charges", "hourly_charges"):
            assert plain.execute(f"SELECT sum(cost_nanos) FROM {view}").fetchone() == (expected,)


def test_the_calls_view_writes_time_and_money_exactly(tmp_path):
    with open_ledger(tmp_path, UTC, unchanged) as store, store.writing():
        store.add([finished("a", tokens=12_000_000_345, time_ms=1797768000_999)])
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as plain:
        found = plain.execute("SELECT time, cost_usd FROM calls").fetchone()
    assert found == ("2026-12-20T12:00:00.999Z", "12.000000345")


def test_a_newer_ledger_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as plain:
        plain.execute("PRAGMA user_version = 999")
    with pytest.raises(LedgerError, match="newer tokenbook"), open_ledger(tmp_path, UTC, unchanged):
        pass


def test_an_invalid_ledger_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "ledger.db").write_text("my notes " * 100)
    with pytest.raises(LedgerError, match=r"ledger\.db"), open_ledger(tmp_path, UTC, unchanged):
        pass
    assert (tmp_path / "ledger.db").read_text() == "my notes " * 100


def test_a_ledger_of_the_first_version_opens_whole(filled, tmp_path):
    with filled.writing():
        filled.db.execute("UPDATE call_rows SET retold = 0")
    (tmp_path / "old").mkdir()
    with closing(sqlite3.connect(tmp_path / "old/ledger.db")) as old:
        old.executescript(MIGRATIONS[0].read_text() + "DELETE FROM rollup_zone;")
        old.execute("ATTACH ? AS new", (str(tmp_path / "ledger.db"),))
        tables = old.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for (table,) in tables:
            names = ", ".join(row[1] for row in old.execute(f"PRAGMA main.table_info({table})"))
            renamed = "journal_bookmarks" if table == "journal_offsets" else table
            old.execute(f"INSERT INTO main.{table} SELECT {names} FROM new.{renamed}")
        old.executescript("PRAGMA main.user_version = 1")
    with open_ledger(tmp_path / "old", KATHMANDU, unchanged) as opened:
        assert list(opened.calls(Query())) == list(filled.calls(Query())) != []
        assert opened.totals(Query(("model",))) == filled.totals(Query(("model",)), scan=True)
        assert opened.faults() == []
