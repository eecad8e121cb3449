from datetime import date
from itertools import product
from random import Random

from msgspec.structs import replace

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON, finished, unchanged
from tests.support.varied import add
from tokenbook.config.settings import load_zone
from tokenbook.ledger.opening import open_ledger
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite import daily_rollups
from tokenbook.model.periods import DAY_MS

DAYS = None, date(2026, 9, 1), date(2026, 9, 30), date(2026, 10, 2), date(2026, 11, 30)


def test_users_months_follow_late_calls_corrections_and_a_new_zone(tmp_path):
    dice = Random(5)
    times = sorted(NOON - dice.randrange(120 * DAY_MS) for _ in range(300))
    late, in_order = times[::3], [time_ms for n, time_ms in enumerate(times) if n % 3]

    def call(time_ms, **more):
        return finished(str(time_ms), time_ms=time_ms, user=dice.choice("ab"), **more)

    records = [*map(call, in_order + late), *(call(t, tokens=7, revision=3) for t in times[::5])]
    for zone in map(load_zone, ("Asia/Seoul", "America/Los_Angeles")):
        with open_ledger(tmp_path, zone, unchanged) as store:
            store.align_rollups()
            while records:
                with store.writing():
                    store.add(records[:7])
                del records[:7]
            assert store.db.execute("SELECT sum(calls) > 250 FROM monthly_user_totals").fetchone()[
                0
            ]
            assert store.sums(Query(), ("cost_nanos",)) == {(): (240 * 100 + 60 * 7,)}
            groupings, filters = (("user",), ("month", "user")), ((), (Filter("user", ("a",)),))
            for since, until, by, where in product(DAYS, DAYS, groupings, filters):
                if not (since and until and until < since):
                    query = Query(by, where, since, until, zone)
                    assert store.totals(query) == store.totals(query, scan=True)
            assert store.faults() == []


def test_the_totals_follow_a_change_of_any_one_field(tmp_path):
    numbers = "input_tokens", "output_tokens", "reasoning_tokens", "cache_read_tokens", "latency_ms"
    numbers += "cache_write_tokens", "first_token_ms", "cost_nanos", "list_nanos", "likely_nanos"
    choices = dict.fromkeys((*numbers, "held_nanos", "price_time_ms"), (None, 3, 500)) | {
        "cost_status": ("priced", "estimated", "partial", "unknown"),
        "list_status": (None, "estimated", "unknown"),
        "billing": ("billed", "free", "subscription"),
        "usage_status": ("final", "missing", "settled"),
        "time_ms": (NOON, NOON - 40 * DAY_MS),
        "source": ("proxy", "import"),
        "error": (None, "timeout"),
        "user": (None, "ann"),
        "session": (None, "s"),
    }
    dice, calls = Random(1), [finished(f"c{n}") for n in range(3)]
    with ledger_at(tmp_path, None) as store:
        for revision, field in enumerate(list(choices) * 8, 3):
            changes = [{field: dice.choice(choices[field]), "revision": revision} for _ in calls]
            add(store, calls := [replace(c, **own) for c, own in zip(calls, changes, strict=True)])
            assert daily_rollups.check(store.db) == [], field


def test_the_ends_of_a_ledger_are_found_without_reading_it(tmp_path):
    with ledger_at(tmp_path, None) as store:
        add(store, [finished(f"c{n}", time_ms=NOON + n) for n in range(2000)])
        steps = []
        store.db.set_progress_handler(lambda: steps.append(1), 1)
        assert store.time_span(Query()) == (NOON, NOON + 1999)
    assert len(steps) < 2000


def test_a_batch_of_only_settled_rows_adds_no_totals(tmp_path):
    with ledger_at(tmp_path, None) as store:
        add(store, [finished("job", usage_status="settled")])
        assert store.db.execute("SELECT * FROM daily_totals").fetchall() == []
        assert store.faults() == []


def test_request_ids_are_found_in_every_generation(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenbook.ledger.sqlite.store._GENERATION_ROWS", 2)
    with ledger_at(tmp_path, None) as store:
        for n in range(12):
            add(store, [finished(f"c{n:02}", request_id=None if 4 <= n < 8 else f"req-{n % 11}")])
        assert [call.id for call in store.find("req-0")] == ["c00", "c11"]
        assert [call.id for call in store.find("req-9")] == ["c09"]
        assert store.find("req-5") == []
