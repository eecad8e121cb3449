"""An export's lines, and what restoring them gives."""

import json
from random import Random

import msgspec
import pytest

from tests.metering.test_jobs import BATCHES
from tests.support.records import NOON, finished, random_records
from tokenbook.importers.exchanges import ExchangeMeter, parse_exchange
from tokenbook.importers.exports import is_exported, restore
from tokenbook.ledger import transfer
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.records import WriteResult
from tokenbook.ledger.transfer import dump_rows
from tokenbook.model.errors import InputError
from tokenbook.services.context import open_context
from tokenbook.services.transfer import export_lines


@pytest.fixture
def context(home):
    with open_context(home) as opened:
        yield opened


@pytest.fixture
def empty(tmp_path):
    """Another ledger, which has none of the first one's prices."""
    with open_context(tmp_path / "elsewhere") as opened:
        yield opened.store


def add(store, records):
    with store.writing():
        return store.add(records)


def export(store, query=None):
    return [msgspec.json.encode(line) for line in export_lines(dump_rows(store, query or Query()))]


def put_back(store, lines):
    restored = list(map(restore, lines))
    return add(store, [record for line in restored for record in (*line.records, *line.settled)])


@pytest.mark.parametrize("seed", range(4))
def test_any_ledger_is_restored_with_all_its_records(context, empty, seed, monkeypatch):
    monkeypatch.setattr(transfer, "PAGE_ROWS", 7)
    records = random_records(Random(seed), 120)
    add(context.store, records)
    lines = export(context.store)
    assert all(map(is_exported, lines))
    assert put_back(empty, lines).added == len(lines)
    assert list(transfer.dump_rows(empty, Query())) == list(
        transfer.dump_rows(context.store, Query())
    )
    assert put_back(context.store, lines) == add(empty, records) == WriteResult()


@pytest.mark.parametrize("name", BATCHES)
def test_a_job_that_has_ended_has_no_line_and_stays_ended(context, empty, name):
    meter = ExchangeMeter(context.prices)
    traffic = [meter.records(parse_exchange(step)) for step in BATCHES[name]]
    add(context.store, [record for step in traffic for record in step])
    lines = export(context.store)
    assert [json.loads(line)["cost_usd"] for line in lines] == ["0.0015"] * 2
    put_back(empty, lines)
    add(empty, traffic[0])
    assert [call.usage_status for call in empty.calls(Query())] == ["final"] * 2


def test_a_filter_keeps_other_users_jobs_out_too(context):
    job = finished("job", "b1", user="other", usage_status="settled")
    add(context.store, [job, finished("mine", user="me")])
    (line,) = export(context.store, Query(where=(Filter("user", ("me",)),)))
    assert b"other" not in line


def test_what_is_written_during_an_export_is_not_in_it(home, context, monkeypatch):
    monkeypatch.setattr(transfer, "PAGE_ROWS", 2)
    add(context.store, [finished(f"c{n}", time_ms=NOON + n) for n in range(9)])
    lines = export_lines(dump_rows(context.store, Query()))
    next(lines)
    with open_context(home) as other:
        later = finished("c8", tokens=999, revision=9, time_ms=NOON + 8)
        add(other.store, [later, finished("new", time_ms=NOON + 99)])
    assert [line.input_tokens for line in lines] == [100] * 8


def in_record(**fields):
    return lambda line: line["ledger"]["records"][0].update(fields)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda line: line.update(tokenbook=2), "upgrade tokenbook"),
        (lambda line: line.update(tokenbook="1"), "not the number of an export format"),
        (lambda line: line.update(cost_usd="0"), "`cost_usd` differs"),
        (lambda line: line.update(feature="other"), "`feature` differs"),
        (lambda line: line.pop("ledger"), "missing required field `ledger`"),
        (lambda line: line["ledger"].update(records=[]), "no records"),
        (in_record(id=""), "no usable id"),
        (in_record(cost_nanos=1), "not the sum of its charges"),
        (in_record(latency_ms=2**63), "out of range"),
        (in_record(price_time_ms=5), "time cannot be"),
        (in_record(raw_usage_json="{"), "damaged"),
    ],
)
def test_a_line_that_was_changed_is_rejected(context, edit, words):
    add(context.store, [finished("a")])
    line = json.loads(export(context.store)[0])
    edit(line)
    with pytest.raises(InputError, match=words):
        restore(json.dumps(line).encode())


def test_a_line_may_be_reformatted_but_not_truncated(context):
    call = finished("a", feature="검색", raw_usage_json='{"b":1e-5,"a":2}')
    add(context.store, [call])
    (line,) = export(context.store)
    anew = json.loads(line) | {"time": "2026-12-20 21:00:00+09:00"}
    assert restore(json.dumps(anew, sort_keys=True).encode()).records == [call]
    assert is_exported(line[:-9])
    with pytest.raises(InputError, match="damaged"):
        restore(line[:-9])
