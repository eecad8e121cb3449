"""Every answer of each store, against plain arithmetic on the calls."""

import math
import random
from collections import Counter, defaultdict
from operator import attrgetter

import pytest
from msgspec.structs import replace

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON, finished
from tests.support.varied import QUERIES, add, varied
from tokenbook.ledger.orders import CallSort
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite import reader
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import DAY_MS, HOUR_MS

pytestmark = pytest.mark.usefixtures("always_by_columns")


@pytest.fixture(scope="module")
def store(tmp_path_factory, new_store_url):
    with ledger_at(tmp_path_factory.mktemp("home"), new_store_url()) as opened:
        records = varied(random.Random(1), 300)
        # Apart, so that some rows have old versions.
        add(opened, records[::2])
        add(opened, records[1::2])
        yield opened


def grouped(store, query, name):
    groups = defaultdict(list)
    for call in store.calls(query):
        groups[getattr(call, name) or None].append(call)
    return groups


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
def test_the_top_groups_are_the_largest_in_order(store, monkeypatch, by):
    monkeypatch.undo()  # Some of these come from a rollup.
    for query in QUERIES:
        asked = replace(query, by=by)
        everything = store.totals(asked, scan=True).items()
        expected = sorted(everything, key=lambda item: (-item[1].calls, str(item[0])))[:7]
        assert list(store.top(asked, 7, "calls").items()) == expected


@pytest.mark.parametrize("few", [-1, 10**6])
def test_pages_give_every_call_once_newest_first(store, monkeypatch, few):
    if store.is_shared and few > 0:
        pytest.skip("Only SQLite has two ways to page.")
    monkeypatch.setattr(reader, "FEW_CALLS", few)
    for query in QUERIES:
        paged, expected = [], list(store.calls(query))
        while page := store.page(query, 37, (paged[-1].time_ms, paged[-1].id) if paged else None):
            assert len(page) == min(37, len(expected) - len(paged))
            paged += page
        assert paged == expected[::-1]
        for skipped in range(0, len(expected), 50):
            position = expected[skipped].time_ms, expected[skipped].id
            later = store.page(query, 9, position, backwards=False)
            assert later == expected[skipped + 1 : skipped + 10]
        ends = (expected[0].time_ms, expected[-1].time_ms) if expected else None
        assert store.time_span(query) == ends


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("order", "field"), [("latency", "latency_ms"), ("user", "user")])
def test_sorted_pages_put_calls_with_no_value_last(store, order, field, reverse):
    value = attrgetter(field)
    for query in QUERIES:
        newest_first = list(store.calls(query))[::-1]
        known = [call for call in newest_first if value(call) is not None]
        expected = sorted(known, key=value, reverse=(order == "latency") != reverse)
        expected += [call for call in newest_first if value(call) is None]
        for skip in (0, 7, max(len(known) - 3, 0)):
            found = store.sorted_page(query, CallSort(order, reverse), 7, skip)
            assert found == expected[skip : skip + 7]


def test_tag_names_are_those_of_the_matching_calls(store):
    for query in QUERIES:
        assert store.tag_names(query) == {name for c in store.calls(query) for name in c.tags}


def test_sessions_come_latest_or_most_expensive_first(store):
    for query in QUERIES:
        expected = [
            (name, calls[0].time_ms, calls[-1].time_ms, sum(call.cost_nanos for call in calls))
            for name, calls in sorted(grouped(store, query, "session").items(), key=str)
            if name
        ]
        for order, place in (("recent", 2), ("cost", 3)):
            for sign in (-1, 1):
                found = store.sessions(query, 4, order, reverse=sign > 0)
                rows = [(s.name, s.first_ms, s.last_ms, s.totals.cost_nanos) for s in found]
                ranks = {row: (sign * row[place], sign * row[2]) for row in expected}
                assert rows == sorted(ranks, key=ranks.get)[:4]
    add(
        store,
        [
            finished(
                "last", tokens=5, session="s", user="w", feature="f", time_ms=NOON + 50 * DAY_MS
            )
        ],
    )
    (latest,) = store.sessions(Query(), 1)
    assert (latest.name, latest.user, latest.feature) == ("s", "w", "f")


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


def test_a_stream_has_the_fields_of_the_calls_in_its_span(store):
    start, end = NOON + 3 * DAY_MS, NOON + 20 * DAY_MS
    for query in QUERIES:
        expected = [(c.id, c.user) for c in store.calls(query) if start <= c.time_ms < end]
        assert list(store.stream(("id", "user"), query, start, end)) == expected


@pytest.mark.parametrize("few", [-1, 10**6])
def test_matches_are_in_the_order_of_a_stream(store, monkeypatch, few):
    monkeypatch.setattr(reader, "FEW_CALLS", few)
    where = Filter("user", ("u",)), Filter("tag:team", ("b",), exclude=True)
    for query in QUERIES:
        expected = [c.user == "u" and c.tags.get("team") != "b" for c in store.calls(query)]
        assert store.matches(query, where) == bytes(expected)


def test_only_the_version_of_a_changed_hour_changes(store):
    span = NOON, NOON + 50 * DAY_MS
    before = store.hour_versions(*span)
    hour = min(before)
    add(store, [finished("late", tokens=5, time_ms=hour * HOUR_MS + HOUR_MS - 1)])
    after = store.hour_versions(*span)
    assert [each for each in after if after[each] != before[each]] == [hour]


def test_a_total_past_64_bits_is_an_error_and_does_not_wrap(tmp_path, new_store_url):
    with ledger_at(tmp_path, new_store_url()) as store:
        add(store, [finished(str(n), tokens=2**62, time_ms=NOON + n * DAY_MS) for n in range(2)])
        with pytest.raises(LedgerError, match="too large"):
            store.totals(Query())
