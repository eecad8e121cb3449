"""Exporting, repricing and pruning with workers give what one pass in one process gives."""

import io
import json
import subprocess
import sys
from datetime import UTC, date, datetime
from random import Random

import pytest
from msgspec.structs import replace

from tests.support.records import NOON, finished, random_records
from tokenbook.ledger import parallel
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.retention import pruning
from tokenbook.ledger.transfer import dump_rows
from tokenbook.model.call import PUBLIC_FIELDS, Call, Charge
from tokenbook.model.merge import correction_record
from tokenbook.model.periods import DAY_MS, SLOT_MS
from tokenbook.render import machine
from tokenbook.services import prices
from tokenbook.services.context import open_context
from tokenbook.services.prune import prune
from tokenbook.services.transfer import export_calls, export_lines

LATER = date(2200, 1, 1)


@pytest.fixture
def received(monkeypatch):
    """Use two workers on any ledger, and list whether each of their results came."""
    monkeypatch.setattr(parallel, "SPAN_ROWS", 25)
    monkeypatch.setattr(parallel, "HEAD_START_ROWS", 25)
    monkeypatch.setattr(parallel, "cores_to_use", lambda: 3)
    results, receive = [], parallel._receive

    def noted(source, decode):
        result = receive(source, decode)
        if source:
            results.append(result is not None)
        return result

    monkeypatch.setattr(parallel, "_receive", noted)
    return results


def add(home, records):
    with open_context(home) as context, context.store.writing():
        context.store.add(records)


def exported(home, query=None, file_format="jsonl", file=None):
    with open_context(home) as context:
        export_calls(context, query or Query(), file_format, file := file or io.StringIO())
    return file.getvalue()


def in_one_pass(home, query=None):
    with open_context(home) as context:
        lines = export_lines(dump_rows(context.store, query or Query()))
        machine.print_json_lines(lines, file := io.StringIO())
    return file.getvalue()


def varied_records(rng):
    """There are runs of settled jobs, also at the start, and a hundred calls with one time."""
    records = []
    for n in range(500):
        is_settled = n < 40 or 300 <= n < 370 or rng.random() < 0.2
        fields = {"usage_status": "settled"} if is_settled else {}
        time_ms = NOON + (150 if 150 <= n < 250 else n // 2 * 2) * 60_000
        user = "rare" if n % 61 == 60 else rng.choice(["=ann", "민수\u202e", "bob"])
        records.append(finished(f"{rng.getrandbits(32):x}", user=user, time_ms=time_ms, **fields))
    return records + random_records(rng, 60)


@pytest.mark.parametrize(
    "query",
    [
        Query(),
        Query(where=(Filter("user", ("rare",)),)),
        Query(start_ms=NOON + 101 * 60_000, end_ms=NOON + 360 * 60_000),
    ],
)
def test_an_export_has_the_same_lines(home, received, query):
    add(home, varied_records(Random(1)))
    assert exported(home, query) == in_one_pass(home, query) != ""
    assert received
    assert all(received)


def test_a_csv_export_has_the_same_lines(home, received):
    add(home, varied_records(Random(2)))
    with open_context(home) as context:
        rows = map(Call.public_values, context.store.calls(Query()))
        machine.print_csv_values(PUBLIC_FIELDS, rows, expected := io.StringIO())
    assert exported(home, None, "csv") == machine.BYTE_ORDER_MARK + expected.getvalue()
    assert received
    assert all(received)


def spread_calls(tokens, **fields):
    return [
        finished(f"c{n}", tokens=tokens, time_ms=NOON + n * SLOT_MS, **fields) for n in range(200)
    ]


def test_workers_add_nothing_that_was_written_after_the_export_began(home, received, monkeypatch):
    add(home, spread_calls(100))
    start = parallel._start_worker

    def write_first(*arguments):
        add(home, [*spread_calls(999, revision=9)[::40], finished("new", time_ms=NOON + DAY_MS)])
        return start(*arguments)

    monkeypatch.setattr(parallel, "_start_worker", write_first)
    assert [json.loads(line)["input_tokens"] for line in exported(home).splitlines()] == [100] * 200
    assert all(received)


@pytest.mark.parametrize("program", ["/bin/false", "/bin/echo", "/no/such/python"])
def test_an_export_is_whole_if_its_workers_fail(home, received, monkeypatch, program):
    add(home, spread_calls(100))
    monkeypatch.setattr(sys, "executable", program)
    assert [json.loads(line)["id"] for line in exported(home).splitlines()] == [
        f"c{n}" for n in range(200)
    ]
    assert not any(received)


def test_no_worker_outlives_an_export_that_cannot_be_written(home, received, monkeypatch):
    add(home, spread_calls(100))
    started, popen = [], subprocess.Popen

    def noted(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(subprocess, "Popen", noted)
    with pytest.raises(BrokenPipeError):
        exported(home, file=ClosedPipe())
    assert [process.returncode is not None for process in started] == [True, True]


def priced_calls(rng, book):
    for n in range(300):
        model = rng.choice(["gpt-4o-mini", "gpt-4o", "gpt-5.4", "ours", "local"])
        prompt, time_ms = rng.choice([7, 5000, 300_000]), NOON + rng.randrange(4 * DAY_MS)
        counts = {"input": prompt, "output": rng.randrange(1, 900)}
        lines = tuple(Charge(model, k, q, prompt, None, None, None) for k, q in counts.items())
        call = replace(
            finished(f"c{n}", f"response-{n:020}", time_ms=time_ms, user=f"u{n % 7}"),
            provider="openai",
            model=model,
            charges=lines,
            price_time_ms=time_ms,
            tier=rng.choice([None, None, "batch"]),
            billing=rng.choice(["billed"] * 5 + ["subscription"]),
        )
        yield (call := book.reprice(call))
        if rng.random() < 0.1:
            yield replace(call, id=f"log{n}", source="import", retold=True)


def new_prices(rng):
    day = datetime.fromtimestamp((NOON + rng.randrange(1, 4) * DAY_MS) // 1000, UTC).date()
    return (
        f'[[prices]]\nprovider = "openai"\nmodel = "ours"\ninput = 0.{rng.randrange(1, 999)}\n'
        f'[[prices]]\nprovider = "openai"\nmodel = "gpt-4o-mini"\nfrom = {day}\n'
        "input = 1\noutput = 9\n"
        f'[[discounts]]\nprovider = "openai"\nmodel = "gpt-5.4"\npercent = 7\nuntil = {day}\n'
        '[[free]]\nprovider = "openai"\nmodel = "local"\n'
    )


@pytest.mark.parametrize("seed", range(3))
def test_reprice_changes_what_a_full_pass_changes(tmp_path, received, monkeypatch, seed):
    monkeypatch.setattr(prices, "BATCH_ROWS", 40)
    rng, ours, plain = Random(seed), tmp_path / "ours", tmp_path / "plain"
    with open_context(ours) as context:
        records, settings = list(priced_calls(rng, context.prices)), new_prices(rng)
    for home in (ours, plain):
        add(home, records)
        (home / "tokenbook.toml").write_text(settings)
    with open_context(plain) as context, context.store.writing():
        priced = [(row, context.prices.reprice(row.call)) for row in context.store.rows(Query())]
        changed = [(r, new) for r, new in priced if prices._amounts(new) != prices._amounts(r.call)]
        context.store.add([correction_record(row, new) for row, new in changed])
        expected = list(context.store.rows(Query()))
    with open_context(ours) as context:
        preview, result = (prices.reprice(context, Query(), apply) for apply in (False, True))
        assert list(context.store.rows(Query())) == expected
        assert context.store.faults() == []
        history = context.store.reprices(row.call.id for row in expected)
    assert 0 < len(changed) < len(expected)
    assert {e.call_id: e.old_cost_nanos for e in history} == {
        row.call.id: row.call.cost_nanos for row, _ in changed
    }
    assert sum(group.calls for group in result.rows + result.subscription_rows) == len(changed)
    assert replace(preview, applied=True) == result
    assert all(received)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(pruning, "BATCH_ROWS", 5)


@pytest.mark.parametrize(("seed", "forget"), [(0, ()), (1, ()), (2, ("user",))])
def test_pruning_keeps_every_total(home, received, small_batches, seed, forget):
    # The first stand alone. The others are related to rows in any span.
    plain = [replace(call, time_ms=call.time_ms - 9 * DAY_MS) for call in spread_calls(100)]
    records = [replace(call, id=f"plain-{call.id}") for call in plain]
    records += random_records(Random(seed), 250)
    add(home, records)
    query = Query(("hour", "provider", "usage_status", "feature"))
    with open_context(home) as context:
        before = context.store.totals(query, scan=True)
        prune(context, LATER, forget)
        calls = list(context.store.calls(Query()))
    add(home, records)
    with open_context(home) as context:
        assert context.store.totals(query, scan=True) == before
        assert context.store.faults() == []
    waiting = {call.response_id for call in calls if call.usage_status == "pending"}
    assert all(call.summarizes or call.response_id in waiting for call in calls)
    assert received
    assert all(received)


@pytest.mark.parametrize("command", ["prune", "reprice"])
def test_a_call_that_changes_after_a_worker_read_it_keeps_the_change(
    home, received, small_batches, monkeypatch, command
):
    add(home, spread_calls(100))
    (home / "tokenbook.toml").write_text('[[free]]\nprovider = "*"')
    receive = parallel._receive

    def write_afterwards(source, decode):
        if (result := receive(source, decode)) and len(received) == 1:
            add(home, spread_calls(999, revision=9)[25:50])
        return result

    monkeypatch.setattr(parallel, "_receive", write_afterwards)
    with open_context(home) as context:
        if command == "prune":
            prune(context, LATER, ())
        else:
            prices.reprice(context, Query(), apply=True)
        (total,) = context.store.totals(Query(), scan=True).values()
        assert context.store.faults() == []
    assert (total.calls, total.input_tokens) == (200, 175 * 100 + 25 * 999)
    assert total.cost_nanos == (total.input_tokens if command == "prune" else 0)
