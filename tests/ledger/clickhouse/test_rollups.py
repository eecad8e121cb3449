"""Sums from rollups equal a scan of the rows, whatever has been done to the calls."""

import random
from collections import Counter
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.released.conftest import NOW, restore_clickhouse
from tests.support.clickhouse import ledger_at, server_at, use_store
from tests.support.records import finished, started
from tests.support.varied import ODD, add, varied
from tokenbook.config.sections import BodySettings
from tokenbook.ledger.bodies import BodyStore
from tokenbook.ledger.clickhouse import client, rollup_reader, rollups
from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.imports import ImportEntry
from tokenbook.ledger.query import TOTALS, Filter, Query, top_groups
from tokenbook.ledger.sql import BUDGET_COUNTS
from tokenbook.ledger.undo import ImportUndo, claim_records
from tokenbook.model.call import FIELD_DIMENSIONS, PERIOD_DIMENSIONS
from tokenbook.model.periods import DAY_MS, HOUR_MS, now_ms, to_ms
from tokenbook.services.context import open_context
from tokenbook.services.prices import reprice
from tokenbook.services.prune import erase, prune

pytestmark = pytest.mark.system

# A month ends in the week from here. On 6 April, Santiago's clocks go back at midnight, and those
# of Lord Howe by half an hour.
FIRST_DAY, FIRST_MS = date(2025, 3, 31), to_ms(datetime(2025, 3, 31, tzinfo=UTC))
ZONES = [*map(ZoneInfo, ("UTC", "Asia/Kathmandu", "America/Santiago", "Australia/Lord_Howe"))]
MEASURES = (*TOTALS, *BUDGET_COUNTS)
USERS, BY_USER = ["ann", "bob", "cy", ODD, "", None], Query(("user",))
PRICE = '[[prices]]\nprovider = "*"\nmodel = "m"\ninput = {0}\noutput = {0}\n'


@pytest.fixture
def url(clickhouse, monkeypatch):
    monkeypatch.setattr(rollup_reader, "ROWS_TO_READ", 0)
    monkeypatch.setattr(rollup_reader, "ROWS_TO_BUILD", 0)
    monkeypatch.setattr(rollup_reader, "_next_build", {})
    return clickhouse.new_url()


class Statements(list):
    """All the SQL that was sent, and what to do once just before or after some of it."""

    def __init__(self):
        self.before, self.after = {}, {}

    def count(self, text):
        return sum(text in sql for sql in self)


BUILD, READ, INSERT_ROWS = "INSERT INTO rollups", "FROM rollups ARRAY JOIN", "call_rows"


@pytest.fixture
def statements(monkeypatch):
    sent = Statements()

    def watched(send, server, sql, *more):
        def run(waiting):
            for text in [text for text in waiting if text == sql or (" " in text and text in sql)]:
                waiting.pop(text)()

        run(sent.before)
        result = send(server, sql, *more)
        sent.append(sql)
        run(sent.after)
        return result

    for name in ("fetch", "command", "insert"):
        send = getattr(ClickHouseClient, name)
        monkeypatch.setattr(ClickHouseClient, name, lambda *all_, send=send: watched(send, *all_))
    return sent


@pytest.fixture
def one(tmp_path, url):
    """A ledger with a call of 100 for ann on each of three days."""
    with ledger_at(tmp_path / "one", url) as opened:
        add(opened, [call(f"c{day}", day) for day in range(3)])
        yield opened


@pytest.fixture
def other(tmp_path, url):
    with ledger_at(tmp_path / "other", url) as opened:
        yield opened


def call(id_, day, tokens=100, **fields):
    time_ms = FIRST_MS + day * DAY_MS + 12 * HOUR_MS
    return finished(id_, f"reply-{id_}", tokens, **{"time_ms": time_ms, "user": "ann"} | fields)


def cost(ledger):
    return sum(nanos for (nanos,) in ledger.sums(BY_USER, ["cost_nanos"]).values())


def die():
    raise KeyboardInterrupt


def random_calls(dice, prefix):
    """Their response ids collide with those of earlier batches, which merges and joins rows."""
    fields = {}
    for record in (records := varied(dice, 24)):
        fields[record.id] = {
            "id": prefix + record.id,
            # Often at the very start or end of a quarter hour, where some zone's day ends.
            "time_ms": FIRST_MS
            + dice.choice([dice.randrange(8 * 96), 5 * 96 + dice.randrange(40, 120)]) * 900_000
            + dice.choice([0, -1, dice.randrange(900_000)]),
            "user": dice.choice(USERS),
            "key": dice.choice([None, "k"]),
            "error": dice.choice([None, None, "timeout"]),
            "billing": dice.choice(["billed"] * 4 + ["free", "subscription"]),
            "held_nanos": dice.choice([None, 10**10]),
        }
    return [replace(record, **fields[record.id]) for record in records]


def random_query(dice):
    names = [*FIELD_DIMENSIONS, *PERIOD_DIMENSIONS * 3, *["user"] * 4, "tag:team", "tag_names"]
    values = ("", ODD, "ann", "a", "200", "billed", "2025-04", "2025-04-06")
    where = [
        Filter(dice.choice(names), tuple(dice.sample(values, 4)), dice.random() < 0.7)
        for _ in range(dice.randrange(2))
    ]
    day, time_ms = FIRST_DAY + timedelta(dice.randrange(8)), FIRST_MS + dice.randrange(8 * DAY_MS)
    limits = [{}, {"since": day}, {"until": day}, {"start_ms": time_ms}, {"end_ms": time_ms}]
    by = tuple(dict.fromkeys(dice.sample(names, dice.randrange(4))))
    return Query(by, tuple(where), zone=dice.choice(ZONES), **dice.choice(limits))


class Corrections:
    """Each method changes the ledger in one way, from a home folder of its own."""

    def __init__(self, home, url, dice, statements):
        self.home, self.url, self.dice, self.statements = home, url, dice, statements
        self.imports, self.earlier = [], []

    def apply(self, name):
        (self.home / "tokenbook.toml").write_text(PRICE.format(self.dice.randrange(1, 99)))
        use_store(self.home, self.url)
        with open_context(self.home) as context:
            getattr(self, name)(context)

    def new_calls(self):
        return random_calls(self.dice, f"{self.dice.getrandbits(24):x}-")

    def late_calls(self, context):
        records = self.new_calls()
        self.dice.shuffle(records)
        add(context.store, [*self.earlier, *records[::2]])
        self.earlier = records[1::2]

    def killed_writer(self, context):
        self.statements.before[INSERT_ROWS] = die
        with suppress(KeyboardInterrupt):
            self.late_calls(context)

    def import_(self, context):
        entry = ImportEntry(f"{self.dice.getrandbits(32):x}", 0, [])
        self.imports.append(entry.id)
        with context.store.writing():
            context.store.add(self.new_calls(), partial(claim_records, context.store, entry))

    def undo(self, context):
        ImportUndo(context.store, BodyStore(self.home, BodySettings())).undo(self.imports[-1:])
        del self.imports[-1:]

    def reprice(self, context):
        reprice(context, Query(since=FIRST_DAY + timedelta(self.dice.randrange(6))), apply=True)

    def prune(self, context):
        before = FIRST_DAY + timedelta(self.dice.randrange(1, 7))
        prune(context, before, self.dice.choice([(), ("user",), ("tag:team",)]))

    def erase(self, context):
        erase(context, self.dice.choice(USERS[:3]), [], everywhere=True, apply=True)

    def merge_parts(self, _):
        for table in ("call_rows", "rollups"):
            server_at(self.url).command(f"OPTIMIZE TABLE {table} FINAL")


@pytest.mark.parametrize("seed", range(2))
def test_sums_equal_a_scan_after_any_corrections(tmp_path, url, one, statements, seed):
    dice = random.Random(seed)
    corrections = Corrections(tmp_path, url, dice, statements)
    kinds = ["late_calls", "killed_writer", "import_", "undo", "reprice", "prune", "erase"]
    # The same queries are asked again and again, so each finds the blocks of earlier states.
    queries = [random_query(dice) for _ in range(3)]
    queries += [Query(("hour", "model"), zone=ZONES[3 - seed % 3])]
    queries += [Query(("day", "user"), zone=ZONES[1 + seed % 3])]
    for name in ["import_", *dice.sample([*kinds, "late_calls", "merge_parts"], len(kinds) + 2)]:
        corrections.apply(name)
        # Another machine makes one more change in the middle of this one's reading.
        when = dice.choice([statements.before, statements.after])
        racing = dice.choice(["late_calls", "reprice", "merge_parts"])
        when[dice.choice([BUILD, READ])] = partial(corrections.apply, racing)
        for query in dice.sample(queries, len(queries)):
            held = [f"c{dice.randrange(3)}", *(r.id for r in corrections.earlier[:3])]
            held = dice.choice([(), (), held])
            before = one._scan_sums(query, MEASURES, held) if when else None
            found = one._sums_without(query, MEASURES, held)
            assert found == before or found == one._scan_sums(query, MEASURES, held), (name, query)
        when.clear()
    for query in queries:
        expected = top_groups(one.totals(query, scan=True), 2, "calls")
        assert one.top(query, 2, "calls") == expected, query
    assert statements.count(READ) > 40 and not rollup_reader._next_build
    assert not [fault for fault in one.faults() if "stored sums" in fault]


def test_a_block_is_built_once_and_only_a_changed_day_again(one, url, statements):
    assert (cost(one), cost(one), statements.count(BUILD)) == (300, 300, 1)
    add(one, [call("late", 1, 7)])
    server_at(url).command("SYSTEM STOP MERGES rollups")
    assert cost(one) == 307
    starts = server_at(url).fetch("SELECT start_ms FROM rollups")
    assert Counter((ms - FIRST_MS) // DAY_MS for (ms,) in starts) == {0: 1, 1: 2, 2: 1}


def test_reports_and_budgets_read_no_rows_of_finished_hours(one, url, monkeypatch):
    start_ms = now_ms() - 3 * DAY_MS
    server_at(url).command(
        "INSERT INTO call_rows (id, time_ms, cost_nanos, creates, user) SELECT toString(number), "
        f"{start_ms} + number * 500, 2, 1, toString(number % 10) FROM numbers(500000)"
    )
    add(one, [started("held", now_ms())])
    query, fetch = Query(("month", "user"), start_ms=start_ms - DAY_MS), ClickHouseClient.fetch

    def answers():
        return (
            sum(totals.cost_nanos for totals in one.totals(query).values()),
            sum(one.spend(query, ["held"]).values()),
            sum(one.spend(query, ["held"], "requests").values()),
        )

    def limited(server, sql, *more):
        return fetch(server, f"{sql} SETTINGS max_rows_to_read = 60000", *more)

    assert answers() == (1_000_000, 1_000_000, 500_000)
    monkeypatch.setattr(ClickHouseClient, "fetch", limited)
    assert answers() == (1_000_000, 1_000_000, 500_000)


def test_a_held_call_of_a_finished_day_is_left_out(one):
    assert [one.spend(BY_USER, held) for held in ((), ["c1"])] == [
        {("ann",): n} for n in (300, 200)
    ]


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("statement", [BUILD, READ])
def test_a_snapshot_ignores_later_calls(one, other, statements, moment, statement):
    with one.reading():
        getattr(statements, moment)[statement] = lambda: add(other, [call("late", 1, 7)])
        assert [cost(one), cost(other), cost(one)] == [300, 307, 300]
    assert cost(one) == 307


def test_a_call_that_moves_from_a_block_to_the_scan_counts_once(one, other, statements):
    add(one, [call("poll", 1, creates=False)])
    query = replace(BY_USER, start_ms=FIRST_MS - 1)
    assert one.spend(query) == {("ann",): 400}
    job = replace(call("poll", 0), id="job", time_ms=FIRST_MS - 1, usage_status="partial")
    statements.before[READ] = lambda: add(other, [job])
    assert one.spend(query) == {("ann",): 400}
    assert [each.id for each in one.calls(query)] == ["job", "c0", "c1", "c2"]


def test_a_block_that_is_deleted_under_a_reader_is_not_taken_for_zero(one, other, statements):
    with one.reading():
        assert cost(one) == 300
        statements.before[READ] = other.repair
        assert cost(one) == 300


def test_a_row_that_is_written_again_under_its_version_is_summed_again(one, url):
    assert cost(one) == 300
    server_at(url).command(
        "INSERT INTO call_rows SELECT * REPLACE (5 AS cost_nanos, 1 AS stamp) FROM call_rows "
        "WHERE id = 'c1'"
    )
    server_at(url).command("OPTIMIZE TABLE call_rows FINAL")
    assert cost(one) == 205


def test_a_day_with_no_calls_left_is_not_built_again(one, statements):
    add(one, [call("c1", 1, usage_status="settled", revision=9)])
    assert (cost(one), cost(one), statements.count(BUILD)) == (200, 200, 1)


def test_a_tag_with_a_value_for_each_call_is_scanned(one, statements):
    add(one, [call(f"t{number}", 1, tags={"request": str(number)}) for number in range(1500)])
    assert len(one.totals(Query(("tag:request",)))) == 1501
    assert statements.count(BUILD) == 0


def test_a_user_who_may_only_read_uses_the_blocks_that_a_server_builds(
    one, other, statements, monkeypatch
):
    def read_only():
        with monkeypatch.context() as patch:
            patch.setattr(client, "_SETTINGS", client._SETTINGS | {"readonly": 2})
            patch.setattr(client._per_thread, "clients", {})
            patch.setattr(rollup_reader, "_next_build", {})
            statements.clear()
            with other.reading():
                return cost(other), statements.count(BUILD), statements.count(READ)

    assert read_only() == (300, 0, 0)
    for _ in rollups.STANDARD:
        one._next_rollup_step = 0
        one.keep_budget_totals(())
    assert read_only() == (300, 0, 1)
    add(one, [call("late", 1, 7)])
    assert read_only() == (307, 0, 1)


def test_doctor_finds_a_wrong_block_and_repair_removes_it(one, url):
    for query in (BY_USER, Query(("hour", "tag:team")), Query(("day",), zone=ZONES[1])):
        one.totals(query)
    assert one.faults() == []
    server_at(url).command(
        f"ALTER TABLE rollups UPDATE cost_nanos = [1] WHERE start_ms = {FIRST_MS} "
        "SETTINGS mutations_sync = 1"
    )
    assert one.faults() == ["The stored sums of 1 day or hour do not agree with the calls."]
    one.repair()
    assert (cost(one), one.faults()) == (300, [])


def test_a_released_ledger_gets_rollups(tmp_path, url, statements, monkeypatch):
    restore_clickhouse(url)
    monkeypatch.setattr(rollup_reader, "now_ms", lambda: NOW * 1000 + 2 * DAY_MS)
    with ledger_at(tmp_path, url) as ledger:
        for query in (BY_USER, Query(("day", "model"), zone=ZONES[1])):
            assert ledger.totals(query) == ledger.totals(query, scan=True) != {}
        assert (statements.count(READ), ledger.faults()) == (2, [])


def test_an_erased_name_leaves_the_rollups(home, url):
    use_store(home, url)
    with open_context(home) as context:
        add(context.store, [call("a", 0), call("b", 1, user="bob", tags={"for": "ann"})])
        add(context.store, [call("c", 2, user="cy")])
        for by in ("user", "model"):
            context.store.totals(Query((by,)))
        erase(context, "ann", [], everywhere=True, apply=True)
    names = server_at(url).fetch("SELECT toString((user, tags)) FROM rollups")
    assert ["ann" in text for (text,) in names].count(True) == 0
    assert any("cy" in text for (text,) in names)
