"""Given the same records in the same batches, both stores give the same answer to everything."""

import random
from datetime import date, timedelta
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON
from tests.support.varied import ODD, varied
from tokenbook.ledger import time_windows
from tokenbook.ledger.account_totals import AccountLedger, accounts_with_spend, lines_by_day
from tokenbook.ledger.clickhouse import reader, rollup_reader
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.transfer import dump_rows
from tokenbook.model.call import FIELD_DIMENSIONS, PERIOD_DIMENSIONS
from tokenbook.model.estimate import EstimateBasis
from tokenbook.model.periods import DAY_MS, HOUR_MS
from tokenbook.model.usage import UsageItem

# Santiago changes its clocks at midnight, and Lord Howe by half an hour.
ZONES = ["UTC", "Asia/Kathmandu", "America/Santiago", "Australia/Lord_Howe", "Pacific/Kiritimati"]
TEXTS = ["", ODD, "a", "u", "200", "\0", "%(p1)s {x:y} $$ -- /* INSERT INTO t FORMAT CSV LIMIT 0"]
DIMENSIONS = [*FIELD_DIMENSIONS, *PERIOD_DIMENSIONS * 3, "asked_model", "tag:team", f"tag:{ODD}"]
# The clocks of both change on the night to 4 April.
FIRST_MS = NOON + 95 * DAY_MS
SPAN = FIRST_MS - DAY_MS, FIRST_MS + 50 * DAY_MS


def repriced(call):
    return replace(call, cost_note=f"priced again for {call.price_time_ms}")


def records_from(dice):
    def vary(record):
        time_ms = FIRST_MS + dice.choice(
            [(record.time_ms - NOON), 9 * DAY_MS + dice.randrange(DAY_MS)]
        )
        basis = EstimateBasis(answer_tokens=5, items=(UsageItem("output", 5),))
        estimate = {"likely_nanos": (record.cost_nanos or 0) + 70, "likely_basis": basis}
        return replace(
            record,
            time_ms=time_ms + dice.randrange(HOUR_MS),
            user=dice.choice([None, *TEXTS]),
            tags=dice.choice([record.tags, {ODD: dice.choice(TEXTS[:5])}]),
            request_id=dice.choice([None, None, f"q{dice.randrange(9)}"]),
            writer=None if record.revision else dice.choice(["w1", "w2", None]),
            held_nanos=dice.choice([None, 10**10]),
            **dice.choice([{}, estimate]) if record.cost_status in ("partial", "unknown") else {},
            billing=dice.choice(["billed"] * 6 + ["free"]),
            list_nanos=dice.choice([None, 3]),
            latency_ms=dice.choice([record.latency_ms, 400_000]),
            prefixes=dice.choice([None, dice.randbytes(8)]),
            usage_status=dice.choice([record.usage_status] * 20 + ["settled"]),
        )

    records = list(map(vary, varied(dice, 200)))
    return dice.sample(records * 2, len(records) * 3 // 2)


def query_from(dice):
    where = [
        Filter(dice.choice(DIMENSIONS), tuple(dice.sample(TEXTS, 3)), dice.random() < 0.6)
        for _ in range(dice.randrange(3))
    ]
    since = date(2027, 3, 25) + timedelta(dice.randrange(12))
    limits = dice.choice([{}, {"since": since}, {"until": since}, {"end_ms": SPAN[1] - 3 * 10**9}])
    by = tuple(dict.fromkeys(dice.sample(DIMENSIONS, dice.randrange(4))))
    return Query(by, tuple(where), zone=ZoneInfo(dice.choice(ZONES)), **limits)


def answers_to(store, query):
    return {
        "totals": store.totals(query),
        "spend": store.spend(query, ["c1", "c2", ODD]),
        "top": list(store.top(query, 5).items()),
        "percentiles": store.percentiles(query),
        "lines": sorted(store.charge_sums(query, (5, 150)), key=str),
        "sessions": store.sessions(query, 3, "cost"),
        "span": store.time_span(query),
        "newest": list(store.calls(query, 9)),
        "assumed": sorted(store.rows_with_assumed_spend(query), key=str),
    }


def other_answers(store):
    account, span = AccountLedger(store, "openai", "default"), time_windows.CallWindow(store, *SPAN)
    ids = [f"c{number}" for number in range(220)]
    return {
        "rows": list(dump_rows(store, Query())),
        "stream": list(store.stream(("id", "tags", "charges", "prefixes"), Query(), *SPAN)),
        "found": [store.find(name) for name in ("c3", "r5", "q2", ODD)],
        "records": store.records(ids[:40]),
        "complete": [store.complete_calls("openai", "m", 0, end, 20) for end in (None, SPAN[1])],
        "ended": store.have_ended(ids),
        "in flight": [sorted(store.in_flight(writer), key=str) for writer in ("w1", None)],
        "count in flight": store.count_in_flight(Query()),
        "hours": store.hour_versions(*SPAN).keys() >= {ms // HOUR_MS for ms in span.active_hours()},
        "accounts": accounts_with_spend(store, date(2027, 4, 1), date(2027, 4, 2)),
        "by day": lines_by_day(store),
        "charges": sorted(account.charge_totals(*SPAN), key=str),
        "incomplete": account.incomplete_calls(*SPAN),
        "around": account.calls_around(FIRST_MS + 19 * DAY_MS // 2, 9 * HOUR_MS, DAY_MS, HOUR_MS),
        "bands": account.band_totals("m", *SPAN, 150),
        "by hour": time_windows.spend_by_hour(store, *SPAN),
        "unpriced": time_windows.unpriced_models(store, *SPAN),
        "recent spend": [span.spend(), span.spend(["user", "tag:team"])],
        "counts": [span.counts(["status", "user"], newest) for newest in (None, 30)],
        "last": (span.last_call_ms(), span.active_hours()),
    }


@pytest.mark.parametrize("seed", range(2))
def test_both_stores_agree(tmp_path, clickhouse, monkeypatch, seed):
    monkeypatch.setattr(reader, "PAGE_ROWS", 60)
    if seed:  # Even so few calls are then summed from rollups.
        monkeypatch.setattr(rollup_reader, "ROWS_TO_READ", 0)
        monkeypatch.setattr(rollup_reader, "ROWS_TO_BUILD", 0)
        monkeypatch.setattr(rollup_reader, "now_ms", lambda: FIRST_MS + 20 * DAY_MS)
    dice = random.Random(seed)
    with (
        ledger_at(tmp_path / "one", None, price=repriced) as file,
        ledger_at(tmp_path / "other", clickhouse.new_url(), price=repriced) as server,
    ):
        records = records_from(dice)
        for start in range(0, len(records), 150):
            with file.writing(), server.writing():
                batch = records[start : start + 150]
                assert server.add(batch) == file.add(batch)
        expected, found = other_answers(file), other_answers(server)
        for name, answer in expected.items():
            assert found[name] == answer, name
            assert answer, name
        for query in (query_from(dice) for _ in range(10)):
            assert answers_to(server, query) == answers_to(file, query), query
        for zone in ZONES:
            query = Query(PERIOD_DIMENSIONS, zone=ZoneInfo(zone))
            assert server.sums(query, ["calls"]) == file.sums(query, ["calls"]), zone
        assert server.faults() == []
