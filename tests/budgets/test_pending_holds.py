"""The log in front of the holds' database, when it fills up, is damaged or loses a process."""

import multiprocessing
import os
import random
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from tests.budgets.test_counters import ALL, ANN, BOB, JOB, figures, hold, resize, sync
from tokenbook.budgets import holds_database, pending_holds
from tokenbook.budgets.counters import Claim, Condition, HoldChange
from tokenbook.budgets.file_counters import FileCounters

LOG = "holds.db-pending"


@pytest.fixture
def opened(home):
    """Opens the same counters, as each of several processes would."""

    def open_one():
        counters = stack.enter_context(closing(FileCounters(home)))
        counters.sync_state()
        return counters

    with ExitStack() as stack:
        yield open_one


def in_a_child(work, *arguments):
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    return child


def seen_by_a_new_call(counters, name, *claims):
    before = []
    change = HoldChange(name, 1, [*map(Condition, claims)], 5)
    assert counters.hold(change, on_grant=lambda: None, before=before) is None
    return [(each.spent_nanos, each.held_nanos) for each in before]


@pytest.mark.parametrize("capacity", [400, 2**21])
@pytest.mark.parametrize("seed", range(4))
def test_every_call_sees_what_simple_arithmetic_gives(opened, monkeypatch, capacity, seed):
    monkeypatch.setattr(pending_holds, "CAPACITY", capacity)
    rng, processes = random.Random(seed), [opened() for _ in range(3)]
    sync(processes[0], kept=())
    spent, held, in_flight, settled = Counter(), Counter(), {}, {}
    for number in range(600):
        counters, step = rng.choice(processes), rng.random()
        if step < 0.45:
            claims = rng.sample([ANN, BOB, ALL, JOB], rng.randint(1, 2))
            seen = seen_by_a_new_call(counters, f"c{number}", *claims)
            assert seen == [(spent[each], held[each]) for each in claims]
            held.update(claims)
            in_flight[f"c{number}"] = claims, 1
        elif step < 0.5 and in_flight:
            claims, nanos = in_flight[call := rng.choice([*in_flight])]
            assert counters.hold(HoldChange(call, nanos + 2, [*map(Condition, claims)])) is None
            held.update(claims * 2)
            in_flight[call] = claims, nanos + 2
        elif step < 0.9 and in_flight:
            claims, nanos = in_flight.pop(call := rng.choice([*in_flight]))
            cost = rng.randrange(4)
            counters.settle({call: cost})
            held.subtract(claims * nanos)
            spent.update(claims * cost)
            settled[call] = claims, cost
        else:
            assert counters.hold_times().keys() == in_flight.keys() | settled.keys()
            ended, in_ledger = rng.sample([*settled], len(settled) // 2), Counter()
            for claims, cost in map(settled.pop, ended):
                in_ledger.update([each for each in claims if each != JOB] * cost)
            sync(counters, in_ledger, ended)


def test_racing_processes_never_pass_a_limit(home, opened):
    sync(opened(), kept=())
    limit = Claim("one total ann", 1000, None)

    def spend_it_all():
        with closing(FileCounters(home)) as counters:
            for number in range(1000):
                if hold(counters, call := f"{os.getpid()}-{number}", 1, limit) is None:
                    counters.settle({call: 1})
                if number % 97 == 0:
                    counters.write_off([])  # Any change moves the log into the database.

    for child in [in_a_child(spend_it_all) for _ in range(4)]:
        child.join()
        assert child.exitcode == 0
    assert figures(opened(), limit) == (1000, 0)


@pytest.mark.parametrize(
    ("owner", "step", "expected"),
    [
        pytest.param(holds_database, "_write_state", (30, 20), id="before-the-commit"),
        pytest.param(pending_holds.PendingLog, "end_change", (31, 20), id="after-the-commit"),
    ],
)
def test_a_sync_that_is_killed_counts_each_call_once(home, opened, owner, step, expected):
    counters = opened()
    sync(counters, kept=())
    hold(counters, "a", 50, ANN, JOB)
    hold(counters, "b", 20, ANN)
    counters.settle({"a": 30})

    def sync_and_die():
        setattr(owner, step, lambda *_: os._exit(9))
        sync(FileCounters(home), {ANN: 31}, ended=["a"])

    (child := in_a_child(sync_and_die)).join()
    assert child.exitcode == 9
    counters.sync_state()
    assert seen_by_a_new_call(counters, "c", ANN, JOB) == [expected, (30, 0)]


def test_a_call_that_a_finalizer_ends_during_a_hold_is_settled(opened):
    counters = opened()
    hold(counters, "a", 50, ANN)
    hold(counters, "b", 20, ANN, on_grant=lambda: counters.settle({"a": 7}))
    assert figures(opened(), ANN) == (7, 20)


def test_a_hold_in_the_log_can_be_resized_and_asked_for_again(opened):
    counters = opened()
    for _ in range(2):
        assert hold(counters, "a", 60, ANN) is None
    assert resize(opened(), "a", 70, ANN) is None
    assert figures(counters, ANN) == (0, 70)


@pytest.mark.parametrize("damaged_at", [0, 8, 16, 24, 30])
def test_a_log_that_a_power_cut_damaged_loses_only_its_own_entries(home, opened, damaged_at):
    counters = opened()
    hold(counters, "a", 50, ANN)
    counters.write_off([])
    hold(counters, "b", 20, BOB)
    counters.close()
    with (home / LOG).open("r+b") as file:
        file.seek(damaged_at)
        file.write(b"\xff\0\xb2\n\xff\xff\xff\x7f")
    again = opened()
    assert hold(again, "c", 10, ANN) is None
    assert figures(opened(), ANN) == (0, 60)


def test_a_purge_leaves_no_name_in_the_log(home, opened):
    counters = opened()
    hold(counters, "a", 50, ANN)
    assert b"one total ann" in (home / LOG).read_bytes()
    counters.purge("ann".__eq__)
    assert not any(b"total ann" in file.read_bytes() for file in home.glob("holds.db*"))
