"""One contract for the counters in a file and in Valkey."""

import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import pytest

from tests.support.valkey import ValkeyServer
from tokenbook.budgets.counters import Claim, Condition, Figures, HoldChange, SyncState, SyncUpdate
from tokenbook.budgets.sync import open_counters
from tokenbook.budgets.valkey.counters import STEP
from tokenbook.config.settings import Settings
from tokenbook.model.errors import WouldBlock
from tokenbook.model.periods import DAY_MS, HOUR_MS

SCOPES = frozenset({"one", "two"})
ANN, BOB = Claim("one total ann", 100, None), Claim('one total böb "/*', 100, None)
ALL, JOB = Claim("two total ", 150, None), Claim("job 17", 100, 9 * DAY_MS)
serials = count()


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with ValkeyServer(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture(params=["file", "valkey"])
def opened(request, home):
    """Opens the same counters, as each of several processes would."""
    settings = Settings()
    if request.param == "valkey":
        server = request.getfixturevalue("valkey")
        server.empty()
        settings = Settings(counters=server.url)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(open_counters(home, settings)))


@pytest.fixture
def counters(opened):
    found = opened()
    sync(found, kept=())
    return found


def sync(counters, spend=(), ended=(), kept=SCOPES, time_ms=1):
    after = SyncState(f"cursor-{next(serials)}", "UTC", SCOPES, time_ms, steady_ms=time_ms)
    amounts = {claim.key: (nanos, claim.expires_ms) for claim, nanos in dict(spend).items()}
    assert counters.apply_sync(SyncUpdate(counters.sync_state(), after, kept, amounts, ended))
    assert counters.sync_state() == after


def hold(counters, call, nanos, *claims, force=False, time_ms=5, on_grant=lambda: None):
    """None if there is room for the hold, or else what each claim has spent and held."""
    conditions = [Condition(each, None if force else each.limit_nanos - nanos) for each in claims]
    found = counters.hold(HoldChange(call, nanos, conditions, time_ms), on_grant=on_grant)
    return found and [(each.spent_nanos, each.held_nanos) for each in found]


def resize(counters, call, nanos, *claims):
    return hold(counters, call, nanos, *claims, time_ms=None, on_grant=None)


def figures(counters, claim):
    return hold(counters, "probe", 1, Claim(claim.key, 0, claim.expires_ms))[0]


def test_a_hold_is_granted_on_every_claim_or_none(counters):
    assert hold(counters, "a", 90, ANN, ALL) is None
    assert hold(counters, "b", 90, BOB, ALL) == [(0, 0), (0, 90)]
    assert counters.held_amounts(excluding=()) == {ANN.key: 90, ALL.key: 90}
    assert hold(counters, "c", 60, BOB, ALL) is None
    assert counters.hold_times() == {"a": 5, "c": 5}
    assert counters.held_amounts(excluding=["a"]) == {BOB.key: 60, ALL.key: 60}


def test_a_call_under_way_is_held_past_the_limit_and_only_once(counters):
    for _ in range(2):
        hold(counters, "a", 120, ANN, force=True)
    hold(counters, "a", 120, ANN, ALL, force=True)
    assert figures(counters, ANN) == figures(counters, ALL) == (0, 120)


def test_holds_fit_to_the_nano_dollar_at_any_size(counters):
    rng = random.Random(1)
    for number in range(300):
        size = rng.choice([4, 2 * 10**9, 10**18 // 4])
        spent, held, nanos = (rng.choice([0, rng.randrange(size)]) for _ in range(3))
        spare = rng.choice([-1, 0, 1])
        claim = Claim(f"one total {number}", spent + held + nanos + 1 + spare, None)
        sync(counters, {claim: spent})
        hold(counters, f"other-{number}", held, claim, force=True)
        found = hold(counters, f"call-{number}", nanos + 1, claim)
        assert found == ([(spent, held)] if spare < 0 else None)
        assert (f"call-{number}" in counters.hold_times()) == (found is None)


def test_a_hold_is_resized_while_its_call_is_in_flight(counters):
    hold(counters, "a", 10, ANN, JOB)
    hold(counters, "b", 30, ANN)
    assert resize(counters, "a", 71, ANN, JOB) == [(0, 30), (0, 0)]
    assert resize(counters, "a", 70, ANN, JOB) is None
    assert (figures(counters, ANN), figures(counters, JOB)) == ((0, 100), (0, 70))
    assert resize(counters, "a", 20, ANN, JOB) is None
    counters.settle({"a": 15})
    resize(counters, "a", 40, ANN, JOB)
    resize(counters, "unknown", 40, ANN)
    assert (figures(counters, ANN), figures(counters, JOB)) == ((15, 30), (15, 0))


def test_notes_are_swapped_and_come_with_the_holds_of_their_streams(counters):
    notes = '{"streams":{"a":90,"ended":90}}'
    assert counters.hold(HoldChange("a", 10, [Condition(ANN, 100, "", notes)], 5)) is None
    hold(counters, "ended", 20, ANN)
    counters.settle({"ended": 3})
    stale = HoldChange("b", 1, [Condition(ANN, 100, "", "{}")], 5)
    assert counters.hold(stale) == [Figures(ANN, 3, 10, notes, {"a": 10})]
    assert counters.hold(HoldChange("b", 0, [Condition(ANN, None, notes, "")])) is None
    assert counters.hold(stale) is None


def test_a_hold_is_not_kept_without_its_start_record(counters):
    with pytest.raises(ZeroDivisionError):
        hold(counters, "a", 10, ANN, on_grant=lambda: 1 / 0)
    assert (figures(counters, ANN), counters.hold_times()) == ((0, 0), {})


def test_an_event_loop_never_waits_for_a_locked_file(home):
    with closing(open_counters(home, Settings())) as counters:
        hold(counters, "a", 10, ANN)
        with closing(sqlite3.connect(home / "holds.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(WouldBlock):
                counters.hold(HoldChange("b", 1, [Condition(ANN)], 5), may_block=False)
            counters.settle({"a": 25})
        assert figures(counters, ANN) == (25, 0)


def test_a_cost_replaces_its_hold_and_the_ledgers_figure_replaces_that(counters):
    hold(counters, "a", 80, ANN, JOB)
    for _ in range(2):
        counters.settle({"a": 30})
        assert figures(counters, ANN) == figures(counters, JOB) == (30, 0)
    sync(counters, {ANN: 31}, ended=["a"])
    counters.settle({"a": 30})
    assert (figures(counters, ANN), figures(counters, JOB)) == ((31, 0), (30, 0))
    assert counters.hold_times() == {}


def test_a_hold_that_is_written_off_is_spent_until_its_result_comes(counters):
    hold(counters, "a", 60, ANN)
    hold(counters, "b", 30, ANN)
    counters.settle({"b": 10})
    counters.write_off(["a", "b", "unknown"])
    assert (figures(counters, ANN), counters.held_amounts(excluding=())) == ((70, 0), {ANN.key: 70})
    counters.settle({"a": 5})
    assert figures(counters, ANN) == (15, 0)


def test_counting_again_keeps_the_holds_and_drops_spend_that_has_gone(counters):
    sync(counters, {ANN: 40, BOB: 40, ALL: 80})
    hold(counters, "a", 20, ANN)
    hold(counters, "b", 20, ANN)
    counters.settle({"b": 7})
    sync(counters, {ANN: 10, ALL: -5}, kept={"two"})
    assert [figures(counters, claim) for claim in (ANN, BOB, ALL)] == [(17, 20), (0, 0), (75, 0)]


def test_a_step_larger_than_one_command_is_taken_whole(counters):
    claims = [Claim(f"one total {number}", 100, None) for number in range(2 * STEP + 1)]
    for claim in claims:
        hold(counters, claim.key, 50, claim)
    sync(counters, dict.fromkeys(claims, 3), ended=[claim.key for claim in claims])
    assert {figures(counters, claim) for claim in claims} == {(3, 0)}


def test_a_step_from_an_old_cursor_changes_nothing(counters, opened):
    before = counters.sync_state()
    sync(opened(), {ANN: 40})
    late = SyncState("late", "UTC", SCOPES, 1)
    assert not counters.apply_sync(SyncUpdate(before, late, SCOPES, {ANN.key: (40, None)}, ()))
    assert figures(counters, ANN) == (40, 0)


def test_one_process_has_the_lease_at_a_time(counters, opened):
    other = opened()
    assert [counters.acquire_lease(), other.acquire_lease(), counters.acquire_lease()] == [
        True,
        False,
        True,
    ]
    other.release_lease()
    assert not other.acquire_lease()
    counters.release_lease()
    assert [other.acquire_lease(), counters.acquire_lease()] == [True, False]
    other.release_lease()


def test_what_has_expired_is_deleted(counters):
    yesterday = Claim("one 1970-01-01 ann", 100, DAY_MS)
    sync(counters, {yesterday: 5, ANN: 5})
    hold(counters, "dead", 10, yesterday)
    counters.write_off(["dead"])
    sync(counters, time_ms=DAY_MS + HOUR_MS)
    assert (figures(counters, yesterday), figures(counters, ANN)) == ((0, 0), (5, 0))
    assert counters.hold_times() == {}


def test_a_purge_removes_one_name_and_forces_a_recount(counters):
    sync(counters, {ANN: 5, BOB: 6})
    hold(counters, "a", 10, ANN, ALL)
    cursor = counters.sync_state().cursor
    counters.purge(lambda value: value == "ann")
    assert counters.held_amounts(excluding=()) == {ALL.key: 10}
    assert (figures(counters, ANN), figures(counters, BOB)) == ((0, 0), (6, 0))
    assert counters.sync_state().cursor != cursor


def test_racing_processes_fill_an_allowance_exactly(counters, opened):
    racers = [opened() for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        shortfalls = list(pool.map(lambda n: hold(racers[n % 4], f"c{n}", 2, ANN, ALL), range(200)))
    assert (shortfalls.count(None), figures(counters, ALL)) == (50, (0, 100))


def test_another_process_sees_a_settled_hold_at_once_however_small(counters, opened):
    claim = Claim("job small", 1000, None), Claim(f"{min(SCOPES)} day user", 1000, None)
    for number, each in enumerate(claim):
        assert hold(counters, f"small-{number}", 10, each) is None
        counters.settle({f"small-{number}": 4})
        assert hold(opened(), f"large-{number}", 996, each) is None


def test_several_calls_are_settled_together(counters, opened):
    for call in "abc":
        hold(counters, call, 30, ANN)
    counters.settle({"a": 1, "unknown": 50, "c": 4})
    assert figures(opened(), ANN) == (5, 30)


def test_a_cost_above_its_hold_counts_against_the_very_next_call(counters, opened):
    hold(counters, "a", 10, ANN)
    counters.settle({"a": 95})
    assert hold(opened(), "b", 10, ANN) == [(95, 0)]


def test_a_later_result_replaces_an_earlier_one(counters, opened):
    hold(counters, "a", 50, ANN)
    for nanos in (10, 20):
        counters.settle({"a": nanos})
    assert figures(opened(), ANN) == (20, 0)


def test_a_settlement_outlasts_a_sync_that_has_not_seen_its_result(counters, opened):
    other = opened()
    for number in range(4):
        hold(counters, f"c{number}", 50, ANN)
        counters.settle({f"c{number}": 10})
        sync(other)
    assert figures(other, ANN) == (40, 0)


def test_a_job_pays_the_cost_of_a_call_and_not_its_hold(counters, opened):
    hold(counters, "a", 80, ANN, JOB)
    counters.settle({"a": 30})
    sync(opened(), {ANN: 30}, ended=["a"])
    assert figures(counters, JOB) == (30, 0)


def test_racing_processes_never_see_a_settled_hold(counters, opened):
    def make_calls(number, own, other):
        claim, seen = Claim(f"one total {number}", 1000, None), []
        for turn in range(100):
            hold(own, f"{number}-{turn}", 5, claim)
            own.settle({f"{number}-{turn}": 1})
            seen.append(figures(other, claim))
        return seen

    owners, others = ([opened() for _ in range(4)] for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(make_calls, range(4), owners, others))
    assert seen == [[(spent, 0) for spent in range(1, 101)]] * 4
