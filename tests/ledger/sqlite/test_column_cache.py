"""The column cache always gives the same answers as a scan of the calls."""

import random
import sqlite3
import stat
import sys
from contextlib import closing
from datetime import UTC

import pytest
from msgspec.structs import replace

from tests.support.records import NOON, finished, unchanged
from tests.support.varied import QUERIES, add, varied
from tokenbook.ledger.opening import open_ledger
from tokenbook.ledger.orders import CallSort
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite import column_summaries, hourly_rollups
from tokenbook.ledger.sqlite.column_cache import ColumnCache
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import DAY_MS

pytestmark = pytest.mark.usefixtures("always_by_columns")


@pytest.fixture
def store(tmp_path):
    with open_ledger(tmp_path, UTC, unchanged) as opened:
        add(opened, varied(random.Random(1), 300))
        yield opened


def fill_cache(store):
    store.totals(Query(("user",)))
    store.charge_sums(Query())


def test_totals_equal_a_scan(store):
    for query in QUERIES:
        for by in [(), ("hour",), ("week", "user"), ("session", "day", "tag:team"), ("status",)]:
            asked = replace(query, by=by)
            assert store.totals(asked) == store.totals(asked, scan=True)
    assert len(store.totals(replace(QUERIES[4], by=("day",)))) > 5


@pytest.mark.parametrize("exclude", [False, True])
def test_a_long_list_of_the_groups_own_values(store, exclude):
    where = (
        Filter("session", ("", "200", "s", *map(str, range(30))), exclude),
        Filter("user", ("u",)),
    )
    query = Query(("day", "session"), where)
    for _ in "before", "after the column is built":
        assert store.totals(query) == store.totals(query, scan=True) != {}


def test_answers_follow_late_calls_corrections_and_the_end_of_the_day(tmp_path, monkeypatch):
    dice = random.Random(2)
    records, query = varied(dice, 100), Query(("day", "session"))
    dice.shuffle(records)
    with open_ledger(tmp_path, UTC, unchanged) as store:
        for day, start in enumerate(range(0, len(records), 10)):
            for module in hourly_rollups, column_summaries:
                monkeypatch.setattr(module, "now_ms", lambda day=day: NOON + 2 * day * DAY_MS)
            add(store, records[start : start + 10])
            assert store.totals(query) == store.totals(query, scan=True) != {}
        assert store.faults() == []


def answers(store, query):
    by_user = replace(query, by=("user", "week"))
    return (
        store.totals(by_user),
        store.top(by_user, 3),
        store.percentiles(by_user),
        set(store.charge_sums(by_user, [100], by_price=True)),
        store.sessions(query, 3, "cost"),
        store.search(query, "session", "0", 3),
        store.tag_names(query),
        store.sorted_page(query, CallSort("latency"), 5),
    )


def test_kept_summaries_follow_every_change(store, tmp_path, monkeypatch):
    """The other ledger has the same calls, and keeps no summary."""
    dice = random.Random(3)
    with open_ledger(tmp_path / "other", UTC, unchanged) as other:
        add(other, varied(random.Random(1), 300))
        for _ in range(3):
            for query in QUERIES[:5]:
                computed, kept = answers(store, query), answers(store, query)
                with monkeypatch.context() as patch:
                    patch.setattr(column_summaries, "MIN_CALLS_TO_KEEP", 10**9)
                    patch.setattr(column_summaries, "FRAME_CALLS", 10**9)
                    assert computed == kept == answers(other, query)
            changes = [replace(each, revision=each.revision + 9) for each in varied(dice, 9)]
            add(store, changes)
            add(other, changes)


def test_a_query_that_is_asked_again_reads_only_the_present_hour(store, tmp_path):
    query, now_ms = Query(("session",)), NOON + 36 * DAY_MS
    store.totals(query)
    add(store, [finished("new", session="new", time_ms=now_ms)])
    with closing(sqlite3.connect(tmp_path / "ledger.db-columns")) as cache:
        with cache:
            cache.execute("DELETE FROM blocks")
        with open_ledger(tmp_path, UTC, unchanged) as restarted:
            assert restarted.totals(query) == store.totals(query, scan=True)
        assert cache.execute("SELECT min(start_ms) FROM blocks").fetchone() == (now_ms,)


def test_a_rare_value_is_summed_without_building_the_other_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(column_summaries, "FRAME_CALLS", 1000)
    calls = [
        finished(f"c{n}", tokens=n, session=f"s{n % 400}", time_ms=NOON + n // 2)
        for n in range(800)
    ]
    query = Query(("hour",), (Filter("session", ("s7",)),))
    with open_ledger(tmp_path, UTC, unchanged) as store:
        add(store, calls)
        assert store.sums(query, ("cost_nanos",)) == {("2026-12-20 12:00",): (7 + 407,)}
        assert [(each.lines, each.quantity) for each in store.charge_sums(query)] == [(2, 414)]
    with closing(sqlite3.connect(tmp_path / "ledger.db-columns")) as cache:
        assert set(cache.execute("SELECT name FROM blocks")) == {("session",), ("time",)}


@pytest.mark.parametrize("name", [",", '","', "null", "a,a", "\\"])
def test_a_column_of_one_odd_value(tmp_path, name):
    with open_ledger(tmp_path, UTC, unchanged) as store:
        add(store, [finished(f"c{n}", user=name, tags={"team": name}) for n in range(4)])
        assert store.sums(Query(("user", "tag:team")), ("calls",)) == {(name, name): (4,)}


def test_a_query_begins_again_if_the_cache_is_emptied_halfway(store, tmp_path, monkeypatch):
    query, words = Query(("session",)), ColumnCache.words

    def after_emptying(*arguments):
        monkeypatch.setattr(ColumnCache, "words", words)
        with open_ledger(tmp_path, UTC, unchanged) as other:
            other._clear_column_cache()
            other.totals(replace(query, start_ms=NOON + 20 * DAY_MS))  # In another order.
        return words(*arguments)

    monkeypatch.setattr(ColumnCache, "words", after_emptying)
    assert store.totals(query) == store.totals(query, scan=True)


def test_what_was_read_before_a_rollback_is_not_used_after_it(tmp_path):
    with open_ledger(tmp_path, UTC, unchanged) as store:
        with pytest.raises(KeyboardInterrupt), store.writing():
            store.add([finished("a", tokens=1)])
            assert store.top(Query(), 1)[()].cost_nanos == 1
            raise KeyboardInterrupt
        add(store, [finished("a", tokens=2)])
        assert store.sums(Query(), ("cost_nanos",)) == {(): (2,)}


def test_a_reader_keeps_its_snapshot_while_another_updates_the_cache(store, tmp_path):
    query = Query(("user",))
    with open_ledger(tmp_path, UTC, unchanged) as other, store.reading():
        before = store.totals(query)
        add(other, [finished("new", user="w", time_ms=NOON + DAY_MS)])
        assert other.totals(query)[("w",)].cost_nanos == 100
        assert store.totals(query) == before


def test_a_reader_survives_a_repair_by_another(store, tmp_path):
    query = Query(("session",))
    with open_ledger(tmp_path, UTC, unchanged) as other, store.reading():
        before = store.totals(query)
        other.repair()
        add(other, [finished(name, session=name, time_ms=NOON - DAY_MS) for name in "abc"])
        other.totals(query)
        assert store.totals(query) == before


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("ledger.db", "DELETE FROM call_slots WHERE slot % 5 = 0"),
        ("ledger.db-columns", "UPDATE blocks SET data = x'' WHERE name = 'cost_nanos'"),
        ("ledger.db-columns", "UPDATE blocks SET data = x'' WHERE name = 'line.quantity'"),
        ("ledger.db-columns", "UPDATE words SET word = 'x' WHERE name = 'user' AND word = 'u'"),
    ],
)
def test_damage_is_found_and_repaired(store, tmp_path, file, harm):
    fill_cache(store)
    assert store.faults() == []
    with closing(sqlite3.connect(tmp_path / file)) as plain, plain:
        plain.execute(harm)
    assert "do not agree with the calls" in store.faults()[0]
    store.repair()
    assert store.totals(Query(("user",))) == store.totals(Query(("user",)), scan=True)
    assert store.faults() == []


def test_an_invalid_cache_file_is_named_in_the_error(store, tmp_path):
    (tmp_path / "ledger.db-columns").write_text("my notes " * 100)
    with pytest.raises(LedgerError, match=r"ledger\.db-columns.*may be deleted"):
        store.percentiles(Query())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_the_cache_is_private(store, tmp_path):
    fill_cache(store)
    assert stat.S_IMODE((tmp_path / "ledger.db-columns").stat().st_mode) == 0o600


def test_totals_need_no_numpy_and_a_writer_builds_no_columns(store, tmp_path, monkeypatch):
    query = Query(("session",))
    with store.writing():
        assert store.totals(query) == store.totals(query, scan=True)
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert store.totals(query) == store.totals(query, scan=True)
    assert not (tmp_path / "ledger.db-columns").exists()
