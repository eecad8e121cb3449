"""Several machines write to one ledger with no lock, and any of them may be stopped anywhere."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from tests.support.clickhouse import ledger_at, server_at, use_store
from tests.support.records import NOON, finished, random_records, started, unchanged
from tests.support.varied import add
from tokenbook.ledger.clickhouse import client, maintenance
from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.journal import UNREADABLE_FILE, Journal
from tokenbook.ledger.query import Query
from tokenbook.model.errors import LedgerError
from tokenbook.model.merge import merge
from tokenbook.services.context import open_context
from tokenbook.services.prune import prune

pytestmark = pytest.mark.system

LATER = date(2028, 1, 1)


@pytest.fixture
def url(clickhouse):
    return clickhouse.new_url()


@pytest.fixture
def before_insert(monkeypatch):
    """Does something once, just before the next insert into a table."""
    insert, waiting = ClickHouseClient.insert, {}

    def interrupted(server, table, names, rows):
        waiting.pop(table, lambda: None)()
        insert(server, table, names, rows)

    monkeypatch.setattr(ClickHouseClient, "insert", interrupted)
    return waiting.__setitem__


def die():
    raise KeyboardInterrupt


def costs(store):
    return {call.id: call.cost_nanos for call in store.calls(Query())}


def total(store):
    return store.sums(Query(), ["calls", "cost_nanos"])[()]


def test_corrections_are_right_before_any_background_merge(tmp_path, url):
    with ledger_at(tmp_path, url) as store:
        add(store, [started("a")])
        server_at(url).command("SYSTEM STOP MERGES call_rows")
        add(store, [finished("a", "reply", 50, usage_status="partial", creates=False)])
        # In another month, and so in another partition.
        add(store, [finished("earlier", "reply", 100, time_ms=NOON - 40 * 86_400_000)])
        assert costs(store) == {"earlier": 100}
        assert server_at(url).fetch("SELECT count() FROM call_rows") == [(4,)]
        assert server_at(url).fetch("SELECT id, toString(cost_usd) FROM calls") == [
            ("earlier", "0.0000001")
        ]


@pytest.mark.parametrize("table", ["entries", "call_rows"])
def test_a_writer_that_is_overtaken_cannot_undo_the_other(tmp_path, url, before_insert, table):
    with ledger_at(tmp_path / "one", url) as one, ledger_at(tmp_path / "other", url) as other:
        first = finished("first", "reply", 50, usage_status="partial", time_ms=NOON - 1)
        before_insert(table, lambda: add(other, [first]))
        add(one, [finished("second", "reply", 100, creates=False)])
        assert costs(one) == {"first": 100}


def test_sums_keep_their_snapshot_even_through_a_background_merge(tmp_path, url):
    with ledger_at(tmp_path / "one", url) as one, ledger_at(tmp_path / "other", url) as other:
        add(one, [finished("a")])
        with one.reading():
            add(other, [finished("b")])
            server_at(url).command("OPTIMIZE TABLE call_rows FINAL")
            assert total(one) == (1, 100)
            assert [line.cost_nanos for line in one.charge_sums(Query())] == [100]
        assert total(one) == (2, 200)


def test_racing_writers_give_the_merge_of_all_records(tmp_path, url):
    dice = random.Random(4)
    records = random_records(dice, 60)

    def write(number, own):
        with ledger_at(tmp_path / str(number), url) as store:  # They also race to create it.
            for start in range(0, len(own), 15):
                add(store, own[start : start + 15])

    shuffled = dice.sample(records * 2, len(records) * 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4), [shuffled[number::4] for number in range(4)]))
    with ledger_at(tmp_path / "0", url) as store:
        stored = {call.id: call.to_json() for call in store.calls(Query())}
    assert stored == {row.call.id: row.call.to_json() for row in merge(records, unchanged)}


def test_an_ingest_that_dies_between_its_inserts_is_finished_by_the_next(
    tmp_path, url, before_insert
):
    journal = Journal(tmp_path / "one")
    journal.append(finished("a"))
    before_insert("call_rows", die)
    with pytest.raises(KeyboardInterrupt), ledger_at(tmp_path / "one", url):
        pass
    with ledger_at(tmp_path / "other", url) as other:
        # A hold must not be released for a call that is not in the totals yet.
        assert (costs(other), other.have_ended(["a"])) == ({}, {"a": False})
        with ledger_at(tmp_path / "one", url):
            assert (costs(other), other.have_ended(["a"])) == ({"a": 100}, {"a": True})
    journal.close()


def test_an_unreadable_line_is_kept_once_however_often_ingest_fails(tmp_path, url, before_insert):
    Journal(tmp_path).append(finished("a"))
    (segment,) = tmp_path.glob("*/*.jsonl")
    with segment.open("a") as file:
        file.write("garbage\n")
    before_insert("entries", Mock(side_effect=LedgerError("It is away.")))
    with pytest.raises(LedgerError, match="away"), ledger_at(tmp_path, url):
        pass
    with ledger_at(tmp_path, url) as store:
        assert [call.id for call in store.calls(Query())] == ["a"]
    assert segment.with_name(UNREADABLE_FILE).read_text() == "garbage\n"


@pytest.mark.parametrize(
    "profile",
    [
        {"max_rows_to_read": 2, "read_overflow_mode": "break"},
        {"max_result_rows": 2, "result_overflow_mode": "break"},
        {"max_rows_to_group_by": 2, "group_by_overflow_mode": "any"},
    ],
)
def test_a_servers_limits_fail_a_sum_and_never_cut_it_short(tmp_path, url, monkeypatch, profile):
    with ledger_at(tmp_path, url) as store:
        for number in range(6):
            add(store, [finished(f"c{number}", time_ms=NOON + number, user=f"u{number}")])
        small_blocks = {"max_block_size": 1, "max_threads": 1}
        monkeypatch.setattr(client, "_SETTINGS", profile | small_blocks | client._SETTINGS)
        monkeypatch.setattr(client._per_thread, "clients", {})
        with pytest.raises(LedgerError, match="exceeded"):
            store.spend(Query(("user",)))


def test_doctor_finds_and_writes_rows_that_nobody_will(tmp_path, url, before_insert, monkeypatch):
    monkeypatch.setattr(maintenance, "GRACE_SECONDS", 0)
    with ledger_at(tmp_path, url) as store:
        add(store, [started("a")])
        before_insert("call_rows", die)
        with pytest.raises(KeyboardInterrupt):
            add(store, [finished("a"), finished("b")])
        assert ["2 have records that their rows lack" in f for f in store.faults()] == [True]
        store.repair()
        assert (costs(store), store.faults()) == ({"a": 100, "b": 100}, [])


def test_a_price_that_a_merge_worked_out_is_kept(tmp_path, url):
    def at(nanos):
        return lambda call: replace(call, cost_nanos=nanos)

    with ledger_at(tmp_path, url, price=at(7)) as store:
        add(store, [finished("job", "reply", usage_status="pending")])
        add(store, [finished("poll", "reply", time_ms=NOON + 9, creates=False)])
    with ledger_at(tmp_path, url, price=at(8)) as store:
        add(store, [finished("job", "reply", usage_status="pending")])
        assert costs(store) == {"job": 7}


def test_a_log_whose_billing_a_response_overrules_is_merged_in_the_end(tmp_path, url):
    seen = finished("seen", "reply", 50, usage_status="partial", billing="subscription")
    with ledger_at(tmp_path, url) as store:
        add(store, [finished("logged", "reply", retold=True)])
        add(store, [seen])
        assert [(c.billing, c.input_tokens) for c in store.calls(Query())] == [
            ("subscription", 100)
        ]


def test_a_prune_that_dies_between_its_inserts_loses_and_doubles_nothing(home, url, before_insert):
    use_store(home, url)
    records = [finished(f"c{n}", f"r{n}", time_ms=NOON + n) for n in range(5)]
    with open_context(home) as context:
        add(context.store, records)
        before_insert("call_rows", die)
        with pytest.raises(KeyboardInterrupt):
            prune(context, LATER, ())
        assert total(context.store) == (5, 500)
        add(context.store, records[:2])
        assert total(context.store) == (5, 500)
        prune(context, LATER, ())
        assert [call.summarizes for call in context.store.calls(Query())] == [5]


def test_two_machines_cannot_prune_at_once(home, tmp_path, url, before_insert):
    (tmp_path / "other").mkdir()
    for each in (home, tmp_path / "other"):
        use_store(each, url)
    with open_context(home) as one, open_context(tmp_path / "other") as other:
        add(one.store, [finished(f"c{n}", time_ms=NOON + n) for n in range(5)])
        refusals = []

        def prune_too():
            with pytest.raises(LedgerError, match="Another machine is pruning") as refusal:
                prune(other, LATER, ["user"])
            refusals.append(refusal)

        before_insert("entries", prune_too)
        prune(one, LATER, ())
        assert (total(one.store), len(refusals)) == ((5, 500), 1)


def test_lookups_and_writes_read_only_a_few_granules(tmp_path, url, monkeypatch):
    with ledger_at(tmp_path, url) as store:
        server, fetch = server_at(url), ClickHouseClient.fetch
        add(store, [finished("a", "reply", request_id="q"), started("b", writer="w")])
        server.command(
            "INSERT INTO entries (kind, key) SELECT ['record', 'reply'][number % 2 + 1], "
            "hex(sipHash64(number)) FROM numbers(300000)"
        )
        server.command(
            f"INSERT INTO call_rows (id, time_ms) SELECT hex(number), {NOON} + number "
            "FROM numbers(300000)"
        )

        def limited(server, sql, *more):
            return fetch(server, f"{sql} SETTINGS max_rows_to_read = 40000", *more)

        monkeypatch.setattr(ClickHouseClient, "fetch", limited)
        assert [len(store.find(name)) for name in ("a", "reply", "q", "none")] == [1, 1, 1, 0]
        assert store.have_ended(["a", "b"]) == {"a": True, "b": False}
        assert [len(store.in_flight(writer)) for writer in ("w", None)] == [1, 1]
        assert list(store.hour_versions(0, 2 * NOON)) == [NOON // 3_600_000]
        add(store, [finished("b", "reply")])
        with pytest.raises(LedgerError, match="Limit for rows"):
            store.totals(Query())
