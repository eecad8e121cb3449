"""Every answer from the column cache, against plain arithmetic on the calls."""

import math
import random
import sqlite3
import stat
import sys
from collections import Counter, defaultdict
from contextlib import closing
from datetime import UTC, date
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.support.records import NOON, finished, random_records, unchanged
from tokenbook.core.call import Charge
from tokenbook.core.errors import LedgerError
from tokenbook.core.periods import DAY_MS, HOUR_MS
from tokenbook.ledger.ledger import open_ledger
from tokenbook.ledger.query import CallSizes, Filter, Query
from tokenbook.ledger.sqlite import reader, slots

KATHMANDU, NEW_YORK = ZoneInfo("Asia/Kathmandu"), ZoneInfo("America/New_York")
ODD = "a'\"\\ 🚀"
QUERIES = [
    Query(),
    Query(since=date(2026, 12, 25), until=date(2027, 1, 9), zone=KATHMANDU),
    Query(start_ms=NOON + DAY_MS, end_ms=NOON + 9 * DAY_MS + 12345),
    Query(where=(Filter("feature", ("a", "")), Filter("status", ("500",), exclude=True))),
    Query(where=(Filter("tag:team", (ODD,)), Filter("month", ("2027-01",))), zone=NEW_YORK),
    Query(where=(Filter("user", ("nobody",)),)),
    Query(until=date(2020, 1, 1)),
]


@pytest.fixture(autouse=True)
def always_by_columns(monkeypatch):
    monkeypatch.setattr(reader, "FEW_CALLS", -1)
    monkeypatch.setattr(reader.rollups, "rollup_for", lambda *_: None)
    # Some of the calls are of today and later, whose blocks are smaller.
    monkeypatch.setattr(slots, "now_ms", lambda: NOON + 36 * DAY_MS)


def varied(dice, requests):
    def charge():
        cost = dice.choice([None, 7, 5 * 10**9])
        size, kind = dice.choice([5, 150, 250]), dice.choice(["input", "output"])
        return Charge(dice.choice(["m", None]), kind, size, size, None, "test", cost)

    def vary(record):
        charges = tuple(charge() for _ in range(dice.randrange(4)))
        return replace(
            record,
            # Many calls share a moment, which paging must survive.
            time_ms=record.time_ms // (6 * HOUR_MS) * 6 * HOUR_MS,
            session=dice.choice([None, "", "200", *"stuvwxyz"]),
            tags=dice.choice([{}, {"team": ODD}, {"team": "b"}]),
            tier=dice.choice([None, "standard", "flex"]),
            latency_ms=dice.choice([None, dice.randrange(100_000)]),
            first_token_ms=dice.choice([None, None, None, 0, 2**33]),
            charges=charges,
            cost_nanos=sum(line.cost_nanos or 0 for line in charges),
        )

    return list(map(vary, random_records(dice, requests)))


def add(store, records):
    with store.writing():
        store.add(records)


@pytest.fixture
def store(tmp_path):
    with open_ledger(tmp_path, UTC, unchanged) as opened:
        add(opened, varied(random.Random(1), 300))
        yield opened


def grouped(store, query, name):
    groups = defaultdict(list)
    for call in store.calls(query):
        groups[getattr(call, name) or None].append(call)
    return groups


def test_totals_equal_a_scan(store):
    for query in QUERIES:
        for by in [(), ("hour",), ("week", "user"), ("session", "day", "tag:team"), ("status",)]:
            asked = replace(query, by=by)
            assert store.totals(asked) == store.totals(asked, scan=True)
    assert len(store.totals(replace(QUERIES[4], by=("day",)))) > 5


def test_answers_follow_late_calls_corrections_and_the_turn_of_the_day(tmp_path, monkeypatch):
    dice = random.Random(2)
    records, query = varied(dice, 100), Query(("day", "session"))
    dice.shuffle(records)
    with open_ledger(tmp_path, UTC, unchanged) as store:
        for day, start in enumerate(range(0, len(records), 10)):
            monkeypatch.setattr(slots, "now_ms", lambda day=day: NOON + 2 * day * DAY_MS)
            add(store, records[start : start + 10])
            assert store.totals(query) == store.totals(query, scan=True) != {}
        assert store.faults() == []


def test_what_was_read_before_a_rollback_is_not_used_after_it(tmp_path):
    with open_ledger(tmp_path, UTC, unchanged) as store:
        with pytest.raises(KeyboardInterrupt), store.writing():
            store.add([finished("a", tokens=1)])
            assert store.top(Query(), 1)[()].cost_nanos == 1
            raise KeyboardInterrupt
        add(store, [finished("a", tokens=2)])
        assert store.sums(Query(), ("cost_nanos",)) == {(): (2,)}


def test_a_reader_keeps_its_moment_while_another_moves_the_cache_on(store, tmp_path):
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


def test_percentiles_are_the_nearest_rank(store):
    ranks = (1, 50, 95, 100)
    for query in QUERIES:
        found = store.percentiles(replace(query, by=("session",)), ranks)
        groups = grouped(store, query, "session")
        assert len(found) == len(groups)
        for name, calls in groups.items():
            for field in ("latency_ms", "first_token_ms"):
                times = sorted(ms for call in calls if (ms := getattr(call, field)) is not None)
                expected = {r: times[math.ceil(len(times) * r / 100) - 1] for r in ranks if times}
                assert getattr(found[(name,)], field) == expected


@pytest.mark.parametrize("by", [("session", "feature"), ("day", "feature")])
def test_the_top_groups_are_the_greatest_in_order(store, monkeypatch, by):
    monkeypatch.undo()  # Some of these come from a rollup.
    for query in QUERIES:
        asked = replace(query, by=by)
        everything = store.totals(asked, scan=True).items()
        expected = sorted(everything, key=lambda item: (-item[1].calls, str(item[0])))[:7]
        assert list(store.top(asked, 7, "calls").items()) == expected


@pytest.mark.parametrize("few", [-1, 10**6])
def test_pages_give_every_call_once_newest_first(store, monkeypatch, few):
    monkeypatch.setattr(reader, "FEW_CALLS", few)
    for query in QUERIES:
        paged, expected = [], list(store.calls(query))
        while page := store.page(query, 7, (paged[-1].time_ms, paged[-1].id) if paged else None):
            assert len(page) == min(7, len(expected) - len(paged))
            paged += page
        assert paged == expected[::-1]
        ends = (expected[0].time_ms, expected[-1].time_ms) if expected else None
        assert store.time_span(query) == ends


def test_sessions_come_latest_or_dearest_first(store):
    for query in QUERIES:
        expected = [
            (name, calls[0].time_ms, calls[-1].time_ms, sum(call.cost_nanos for call in calls))
            for name, calls in sorted(grouped(store, query, "session").items(), key=str)
            if name
        ]
        for order, place in (("recent", 2), ("cost", 3)):
            found = store.sessions(query, 4, order)
            rows = [(s.name, s.first_ms, s.last_ms, s.totals.cost_nanos) for s in found]
            assert rows == sorted(expected, key=lambda row, at=place: -row[at])[:4]
    add(store, [finished("last", session="s", user="w", feature="f", time_ms=NOON + 50 * DAY_MS)])
    (latest,) = store.sessions(Query(), 1)
    assert (latest.name, latest.user, latest.feature) == ("s", "w", "f")


def test_call_sizes_leave_out_what_cost_nothing(store):
    for query in QUERIES:
        groups = grouped(store, query, "user").items()
        costs = {(user,): [c.cost_nanos for c in calls if c.cost_nanos] for user, calls in groups}
        expected = {k: CallSizes(sum(v) // len(v), max(v)) for k, v in costs.items() if v}
        assert store.call_sizes(replace(query, by=("user",))) == expected


def test_charge_sums_are_the_sums_of_the_lines(store):
    for query in QUERIES:
        expected = defaultdict(Counter)
        for call in store.calls(query):
            for line in call.charges:
                basis = "unpriced" if line.cost_nanos is None else "rate"
                above = {5: 0, 150: 5, 250: 200}[line.context_tokens]
                key = (call.user,), line.model, call.tier or "standard", line.kind, basis, above
                expected[key].update(lines=1, quantity=line.quantity, cost=line.cost_nanos or 0)
        found = store.charge_sums(replace(query, by=("user",)), (200, 5))
        assert {
            (s.group, s.model, s.tier, s.kind, s.basis, s.above): [
                s.lines,
                s.quantity,
                s.cost_nanos,
            ]
            for s in found
        } == {key: list(sums.values()) for key, sums in expected.items()}


def test_a_total_past_64_bits_is_refused_and_does_not_wrap(tmp_path):
    with open_ledger(tmp_path, UTC, unchanged) as store:
        add(store, [finished(str(n), tokens=2**62, time_ms=NOON + n * DAY_MS) for n in range(2)])
        with pytest.raises(LedgerError, match="too large"):
            store.totals(Query())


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
    store.summarize()
    assert store.faults() == []
    with closing(sqlite3.connect(tmp_path / file)) as plain, plain:
        plain.execute(harm)
    assert "do not agree with the calls" in store.faults()[0]
    store.repair()
    assert store.totals(Query(("user",))) == store.totals(Query(("user",)), scan=True)
    assert store.faults() == []


def test_a_file_that_is_no_cache_is_named(store, tmp_path):
    (tmp_path / "ledger.db-columns").write_text("my notes " * 100)
    with pytest.raises(LedgerError, match=r"ledger\.db-columns.*may be deleted"):
        store.percentiles(Query())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_the_cache_is_private(store, tmp_path):
    store.summarize()
    assert stat.S_IMODE((tmp_path / "ledger.db-columns").stat().st_mode) == 0o600


def test_a_stream_has_the_fields_of_the_calls_in_its_span(store):
    start, end = NOON + 3 * DAY_MS, NOON + 20 * DAY_MS
    for query in QUERIES:
        expected = [(c.id, c.user) for c in store.calls(query) if start <= c.time_ms < end]
        assert list(store.stream(("id", "user"), query, start, end)) == expected


def test_only_the_mark_of_a_changed_hour_changes(store):
    span = NOON, NOON + 50 * DAY_MS
    before = store.hour_marks(*span)
    hour = min(before)
    add(store, [finished("late", time_ms=hour * HOUR_MS + HOUR_MS - 1)])
    after = store.hour_marks(*span)
    assert [each for each in after if after[each] != before[each]] == [hour]


def test_totals_need_no_numpy_and_a_writer_builds_no_columns(store, tmp_path, monkeypatch):
    query = Query(("session",))
    with store.writing():
        assert store.totals(query) == store.totals(query, scan=True)
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert store.totals(query) == store.totals(query, scan=True)
    assert not (tmp_path / "ledger.db-columns").exists()
