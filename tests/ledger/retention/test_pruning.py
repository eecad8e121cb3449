from contextlib import closing
from datetime import date
from random import Random

import pytest
from msgspec.structs import replace

from tests.support.clickhouse import use_store
from tests.support.records import NOON, finished, random_records, started
from tokenbook.config.settings import load_zone
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.opening import catch_up
from tokenbook.ledger.query import Query
from tokenbook.ledger.retention import pruning
from tokenbook.ledger.rows import records_of
from tokenbook.model.call import FIELD_DIMENSIONS, Charge
from tokenbook.model.merge import release_record
from tokenbook.model.periods import DAY_MS, now_ms
from tokenbook.services.context import open_context
from tokenbook.services.prune import prune

LATER = date(2028, 1, 1)


@pytest.fixture
def context(home, new_store_url):
    use_store(home, new_store_url())
    with open_context(home) as opened:
        yield opened


def add(context, *records):
    with context.store.writing():
        return context.store.add(records)


def total(context):
    (totals,) = context.store.totals(Query()).values()
    return totals.calls, totals.cost_nanos


def test_totals_survive_an_interrupted_prune_and_any_replay(context, monkeypatch):
    records = [
        replace(record, time_ms=NOON + record.time_ms % 2_000_000)
        for record in random_records(Random(3), 600)
    ]
    add(context, *records)
    store, query = (
        context.store,
        Query((*FIELD_DIMENSIONS, "hour"), zone=load_zone("Asia/Kathmandu")),
    )

    def answers():
        lines = store.charge_sums(Query(("user",)))
        return store.totals(query), store.totals(Query(("day", "user"))), set(lines)

    before, replace_rows, done = answers(), store.replace_rows, []

    def fail_the_third(old, new):
        replace_rows(old, new)
        done.append(old)
        if len(done) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(pruning, "BATCH_ROWS", 100)
    monkeypatch.setattr(pruning, "_LOCAL_BATCHES", 1)
    monkeypatch.setattr(store, "replace_rows", fail_the_third)
    with pytest.raises(KeyboardInterrupt):
        prune(context, LATER, ())
    assert answers() == before
    prune(context, LATER, ())
    rows = list(store.calls(Query()))
    waiting = {row.response_id for row in rows if row.usage_status == "pending"}
    assert all(row.summarizes or row.response_id in waiting for row in rows)
    ended = [row for row in rows if row.usage_status != "pending"]
    assert sum(bool(row.summarizes) for row in ended) > len(ended) / 2
    assert max(row.weight for row in rows) > 1
    add(context, *records)
    assert answers() == before
    assert store.faults() == []


def test_a_request_that_fetches_a_pruned_response_is_no_call(context):
    add(context, finished("first", "reply"))
    prune(context, LATER, ())
    with closing(Journal(context.home)) as journal:
        journal.append(started("fetch", writer=journal.writer, creates=False))
        catch_up(context.home, context.store)
        journal.append(finished("fetch", "reply", creates=False))
    catch_up(context.home, context.store)
    assert total(context) == (1, 100)


def test_another_response_with_a_pruned_ones_id_is_a_call(context):
    add(context, finished("first", "1"))
    prune(context, LATER, ())
    add(context, finished("other counts", "1", 7), finished("other host", "1", provider="groq"))
    add(context, finished("a log's copy", "1", 99, retold=True, source="import"))
    assert total(context) == (3, 207)


def test_assumed_spend_is_kept_and_can_be_released(context):
    lost = {"usage_status": "missing", "revision": 2}
    add(context, started("a", held_nanos=30, **lost), started("b", held_nanos=12, **lost))
    prune(context, LATER, ())
    assert context.store.sums(Query(), ("unknown", "assumed_nanos")) == {(): (2, 42)}
    with context.store.writing():
        context.store.add(map(release_record, list(context.store.rows_with_assumed_spend(Query()))))
    assert context.store.sums(Query(), ("unknown", "assumed_nanos")) == {(): (2, 0)}


def test_summed_latencies_are_in_means_and_not_in_percentiles(context):
    add(context, finished("a", latency_ms=400), finished("b", latency_ms=500))
    prune(context, LATER, ())
    add(context, finished("c", tokens=40, latency_ms=30))
    assert context.store.sums(Query(), ("latency_ms", "latency_known")) == {(): (930, 3)}
    assert context.store.percentiles(Query(), (99,))[()].latency_ms == {99: 30}


def test_a_reused_short_id_is_not_mistaken_for_a_pruned_partial_call(context):
    cut, next_week = {"usage_status": "partial"}, {"time_ms": NOON + 7 * DAY_MS}
    add(context, finished("cut", "id-1", 1, **cut), finished("whole", "id-2", 2))
    prune(context, LATER, ())
    add(context, finished("the cut one's end", "id-1", 1000, source="import"))
    add(context, finished("new", "id-1", 10, **next_week))
    add(context, finished("new and cut", "id-2", 20, **cut, **next_week))
    assert total(context) == (4, 33)


def test_a_live_prompt_cache_can_still_be_extended(context):
    end_ms = now_ms() + DAY_MS
    add(context, finished("kept", "c1", expires_ms=end_ms), finished("over", "c2", expires_ms=NOON))
    prune(context, LATER, ())
    add(context, finished("longer", "c1", expires_ms=end_ms + DAY_MS, creates=False))
    ends = {call.summarizes: call.expires_ms for call in context.store.calls(Query())}
    assert ends == {None: end_ms + DAY_MS, 1: None}


def test_prompts_stay_on_their_side_of_a_threshold_that_an_earlier_price_had(context):
    for size in (100_000, 250_000):
        line = Charge("claude-sonnet-4-6", "input", size, size, None, "test", size)
        add(context, finished(f"c{size}", tokens=size, provider="anthropic", charges=(line,)))
    prune(context, LATER, ())
    lines = context.store.charge_sums(Query(), [200_000])
    assert {line.above: line.quantity for line in lines} == {0: 100_000, 200_000: 250_000}


def test_a_copy_has_the_calls_that_share_a_response_id_with_pruned_ones(context, tmp_path):
    add(context, *random_records(Random(3), 300))
    before = total(context)
    prune(context, date(2027, 1, 10), ())
    with open_context(tmp_path / "fresh") as fresh:
        add(fresh, *records_of(context.store.rows(Query(), with_settled=True)))
        assert total(fresh) == before


def test_a_call_that_changes_while_its_batch_is_prepared_keeps_the_change(context, monkeypatch):
    add(context, finished("a"), finished("b"))
    summarize, corrections = pruning.Pruner.summarize, [finished("a", tokens=7, revision=9)]

    def correct_meanwhile(*arguments):
        if corrections:
            with open_context(context.home) as other:
                add(other, corrections.pop())
        return summarize(*arguments)

    monkeypatch.setattr(pruning.Pruner, "summarize", correct_meanwhile)
    prune(context, LATER, ())
    assert [(call.summarizes, call.cost_nanos) for call in context.store.calls(Query())] == [
        (2, 107)
    ]
    assert (total(context), context.store.faults()) == ((2, 107), [])
