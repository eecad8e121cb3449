"""A store finds every related record, so its rows are the merge of all records in any order."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON, finished, started, unchanged
from tokenbook.ledger.query import Query
from tokenbook.model.merge import merge
from tokenbook.model.response_ids import CROWDED_ABOVE

RANDOM_LOOKING = "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG"
WITNESSES = {
    "exchange": {"source": "import", "account": None},
    "record": {"source": "record", "endpoint": "", "account": None},
    "log": {"source": "import", "retold": True, "account": None},
    "span": {"source": "otel", "retold": True, "endpoint": "", "account": None, "client": "sdk"},
}


def traffic(dice, calls, response_ids, apart_ms):
    """Return the records of real calls, each of which any of the witnesses may have seen."""
    records = []
    for number in range(calls):
        time_ms, own = NOON + number * apart_ms, f"{NOON + number * apart_ms:011x}p{number}"
        response_id, tokens = dice.choice(response_ids), dice.choice([7, 7, 9])

        shared = {"latency_ms": 5, "output_tokens": None if number % 3 else tokens}

        def seen(name, time_ms=time_ms, given=(response_id, tokens), shared=shared, **fields):
            return finished(name, *given, time_ms=time_ms, **shared, **fields)

        is_proxied = dice.random() < 0.8
        if is_proxied:
            records += started(own, time_ms, writer="w"), seen(own)
        if dice.random() < 0.3:
            link = {"source": "track", "proxy_call_id": own if is_proxied else None}
            records += started(f"t{number}", time_ms, source="track"), seen(f"t{number}", **link)
        for name in dice.sample(sorted(WITNESSES), dice.randrange(3)):
            copy = seen(f"{name}{number}", time_ms + 3, **WITNESSES[name], variant=str(number))
            if name == "span":
                copy = replace(copy, span_id=f"{number:012}inner", parent_span_id=f"{number:012}up")
                outer = {"span_id": copy.parent_span_id, "parent_span_id": None, "client": "chain"}
                if copy.output_tokens:  # The framework's span has its own trace, and no id.
                    outer |= {"span_id": f"f{number:011}", "response_id": None}
                records.append(replace(copy, id=f"outer{number}", **outer))
            records.append(copy)
        if not records or records[-1].time_ms < time_ms:
            records.append(seen(own))
    return records


def add_in_batches(home, url, records, dice, largest):
    with ledger_at(home, url) as store:
        while records:
            size = dice.randint(1, largest)
            with store.writing():
                store.add(records[:size])
            records = records[size:]


def stored(home, url):
    with ledger_at(home, url) as store:
        return {call.id: call for call in store.calls(Query())}


def merged(records):
    return {row.call.id: row.call for row in merge(records, unchanged)}


@pytest.mark.parametrize("apart_ms", [700, pytest.param(17 * 60_000, marks=pytest.mark.system)])
def test_rows_are_the_merge_of_all_records_in_any_order(tmp_path, new_store_url, apart_ms):
    dice = random.Random(apart_ms)
    for attempt in range(1 if new_store_url() else 4):
        records, url = traffic(dice, 20, [None, None, "constant"], apart_ms), new_store_url()
        shuffled = dice.sample(records * 2, len(records) * 2)
        add_in_batches(tmp_path / str(attempt), url, shuffled, dice, 12)
        assert stored(tmp_path / str(attempt), url) == merged(records)


@pytest.mark.parametrize("order", [1, -1])
def test_a_logged_call_finds_its_original_at_any_minute(tmp_path, new_store_url, order):
    """A log is written up to 15 minutes after a call begins, and its clock may be behind."""
    originals, copies = [], []
    for number, later_ms in enumerate([14 * 60_000, 5 * 60_000, -50_000] * 16):
        time_ms, latency_ms = NOON + number * 61 * 60_000, max(later_ms, 0)
        originals.append(finished(f"p{number}", None, time_ms=time_ms, latency_ms=latency_ms))
        copies.append(finished(f"l{number}", None, time_ms=time_ms + later_ms, **WITNESSES["log"]))
    with ledger_at(tmp_path, url := new_store_url()) as store:
        for records in [originals, copies][::order]:
            with store.writing():
                store.add(records)
    assert stored(tmp_path, url).keys() == {each.id for each in originals}


@pytest.mark.parametrize("response_id", [None, "constant", RANDOM_LOOKING])
def test_each_real_call_is_one_row(response_id):
    for calls in (40, CROWDED_ABOVE + 40):
        assert (
            len(merged(traffic(random.Random(calls), calls, [response_id], 20 * 60_000))) == calls
        )


@pytest.mark.system
@pytest.mark.parametrize("response_id", ["constant", RANDOM_LOOKING])
def test_an_id_that_becomes_crowded_changes_no_row(tmp_path, new_store_url, response_id):
    dice, url = random.Random(1), new_store_url()
    records = traffic(dice, CROWDED_ABOVE * 2, [response_id], 20 * 60_000)
    add_in_batches(tmp_path, url, dice.sample(records, len(records)), dice, 200)
    assert stored(tmp_path, url) == merged(records)


@pytest.mark.system
def test_writers_on_several_machines_agree(tmp_path, new_store_url):
    if not (url := new_store_url()):
        pytest.skip("SQLite has one writer at a time")
    dice = random.Random(2)
    records = traffic(dice, 30, [None, "constant"], 40_000)
    stored(tmp_path / "reader", url)

    def write(number):
        add_in_batches(tmp_path / str(number), url, records[number::3], random.Random(number), 6)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert stored(tmp_path / "reader", url) == merged(records)


def test_a_new_call_with_a_crowded_id_loads_no_earlier_one(tmp_path, new_store_url):
    records = [finished(f"c{number}", "constant") for number in range(CROWDED_ABOVE + 1)]
    with ledger_at(tmp_path, new_store_url()) as store, store.writing():
        store.add(records)
        assert store.add([finished("new", "constant")]).added == 1
        assert store.related_rows([finished("next", "constant")]).rows == {}
        assert len(store.find("constant")) == CROWDED_ABOVE + 2
