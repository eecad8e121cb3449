"""The caches are filled before a page asks for them, and only when that is worth its cost."""

from functools import partial

import pytest

from tests.support.product import eventually
from tests.support.records import finished
from tests.support.varied import add
from tokenbook.keys.roles import OWNER
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite import column_cache, column_queries, reader
from tokenbook.model.periods import DAY_MS, HOUR_MS, now_ms
from tokenbook.reports.savings import cache
from tokenbook.services.context import SettingsCache, open_context
from tokenbook.services.dashboard import preparation
from tokenbook.services.dashboard.preparation import PreparationSchedule, prepare_pages
from tokenbook.services.reports import find_savings


def add_calls(home, count, name="c", **fields):
    """They take turns between four finished days, and between two teams."""
    noon = now_ms() // DAY_MS * DAY_MS - 2 * DAY_MS + 12 * HOUR_MS
    times = (noon - n % 4 * DAY_MS + n for n in range(count))
    with open_context(home) as context:
        calls = (
            finished(f"{name}{n}", time_ms=ms, tags={"team": "ab"[n % 2]}, **fields)
            for n, ms in enumerate(times)
        )
        add(context.store, calls)


def test_once_prepared_no_page_reads_the_finished_days_calls(home, monkeypatch):
    monkeypatch.setattr(reader, "FEW_CALLS", -1)
    monkeypatch.setattr(column_queries, "_STEP_CALLS", 150)
    add_calls(home, 400, session="s")
    prepare_pages(partial(SettingsCache(home).open_snapshot, OWNER))
    monkeypatch.setattr(column_cache.ColumnCache, "_fill", None)
    monkeypatch.setattr(cache, "read_calls", None)
    query = Query(where=(Filter("tag:team", ("a",)),))
    with open_context(home) as context:
        assert context.store.sessions(query, 5)[0].totals.cost_nanos == 200 * 100
        assert [line.quantity for line in context.store.charge_sums(query)] == [200 * 100]
        assert find_savings(context, query).not_repriced_calls == 200


def test_it_is_due_at_the_start_after_an_import_and_hourly_if_pages_are_shown(home, monkeypatch):
    monkeypatch.setattr(preparation, "MANY_CALLS", 10)
    add_calls(home, 9)
    assert not PreparationSchedule(home).is_due(has_shown_page=True)
    add_calls(home, 10)
    start_ms = now_ms()
    monkeypatch.setattr(preparation, "now_ms", lambda: start_ms)
    schedule = PreparationSchedule(home)
    assert [schedule.is_due(True), schedule.is_due(True)] == [True, False]
    add_calls(home, 10, "imported", source="import", tokens=7)
    assert [schedule.is_due(False) for _ in range(3)] == [False, True, False]
    add_calls(home, 50)
    monkeypatch.setattr(preparation, "now_ms", lambda: start_ms + HOUR_MS)
    assert [schedule.is_due(False), schedule.is_due(True)] == [False, True]


@pytest.mark.system
def test_a_server_prepares_a_large_ledger_and_an_erasure_leaves_no_name(product, home):
    add_calls(home, preparation.MANY_CALLS, user="ann-the-user")

    def files_with_the_name():
        return [f.name for f in home.rglob("*") if f.is_file() and b"ann-the" in f.read_bytes()]

    with product.dashboard() as server:
        eventually(lambda: len(list(home.glob("savings-cache/*.calls"))) == 4, 120)
        server.open("/?where=user=ann-the-user").close()
        assert any(name.startswith("ledger.db-columns") for name in files_with_the_name())
        product.run("prune", "--user", "ann-the-user", "--apply")
    assert files_with_the_name() == []
