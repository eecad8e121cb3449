"""The totals by a budget's dimensions agree with sums over the calls, however they were built."""

import random
from collections import Counter
from contextlib import closing
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.budgets.test_enforcer import ended, record
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite import budget_rollups
from tokenbook.ledger.sqlite.store import SqliteStore
from tokenbook.model.periods import DAY_MS, from_ms, to_ms

START_MS = to_ms(datetime(2026, 3, 1, tzinfo=UTC))
BY = ("tag:customer", "feature")
CUSTOMERS = ["acme", "o'neil", "007", '["x"]', None]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(budget_rollups, "STEP_CALLS", 20)
    with closing(SqliteStore(tmp_path / "ledger.db", lambda call: call)) as opened:
        opened.set_zone("UTC")
        yield opened


def add_calls(store, dice, calls, count):
    """Some of them replace an earlier call with a later result."""
    for _ in range(count):
        if calls and dice.random() < 0.3:
            old = dice.choice([*calls.values()])
            call = replace(old, revision=old.revision + 1, cost_nanos=old.cost_nanos + 5)
        else:
            customer = dice.choice(CUSTOMERS)
            tags = {"customer": customer} if customer else {}
            start = record(START_MS + dice.randrange(40) * DAY_MS // 4, tags=tags)
            counts = {"input_tokens": dice.randrange(99), "output_tokens": 1}
            call = ended(start, dice.randrange(1, 999), feature=dice.choice(["1", None]), **counts)
        calls[call.id] = call
        with store.writing():
            store.add([call])


def assert_agrees(store, calls, zone, since):
    for customer in CUSTOMERS:
        dollars, tokens, requests = Counter(), Counter(), Counter()
        for call in calls.values():
            day = from_ms(call.time_ms).astimezone(zone).date()
            if call.tags.get("customer") == customer and day >= since:
                group = customer, call.feature, str(day)
                dollars[group] += call.cost_nanos
                tokens[group] += call.input_tokens + 1
                requests[group] += 1
        query = Query((*BY, "day"), (Filter(BY[0], (customer or "",)),), since, zone=zone)
        found = [store.spend(query, unit=unit) for unit in ("usd", "tokens", "requests")]
        assert found == [dollars, tokens, requests]


def test_totals_are_right_while_they_are_built_and_after_the_zone_changes(store):
    dice, calls = random.Random(1), {}
    add_calls(store, dice, calls, 150)
    for zone in UTC, ZoneInfo("Asia/Seoul"):
        store.set_zone(str(zone))
        store.align_rollups()
        steps = 0
        while not budget_rollups.are_complete(store.db, [BY]):
            store.keep_budget_totals([BY])
            add_calls(store, dice, calls, 5)
            for day in 1, 6, 10:
                assert_agrees(store, calls, zone, date(2026, 3, day))
            assert budget_rollups.check(store.db) == []
            steps += 1
        assert steps > 3


def test_one_allowance_is_looked_up_without_reading_calls_or_other_allowances(store):
    with store.writing():
        tagged = (record(START_MS + n, tags={"customer": f"c{n}"}) for n in range(2000))
        store.add(ended(start, 7) for start in tagged)
    while not budget_rollups.are_complete(store.db, [BY]):
        store.keep_budget_totals([BY])
    instructions = []
    store.db.set_progress_handler(lambda: instructions.append(1), 1)
    query = Query(BY, (Filter(BY[0], ("c5",)),), date(2026, 3, 1), date(2026, 3, 31))
    assert store.budget_use(query, "usd") == {("c5", None): (7, 0, 0)}
    assert len(instructions) < 1000


def test_doctor_finds_wrong_totals_and_a_grouping_that_is_not_wanted_is_deleted(store):
    add_calls(store, random.Random(2), {}, 10)
    store.keep_budget_totals([BY])
    store.db.execute("UPDATE daily_budget_totals SET tokens = tokens + 1")
    assert "The totals in daily_budget_totals do not agree with the calls." in store.faults()
    store.keep_budget_totals([])
    assert store.db.execute("SELECT count(*) FROM daily_budget_totals").fetchone() == (0,)
