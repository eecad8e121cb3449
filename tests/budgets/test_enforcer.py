"""The enforcer and its counters with a real ledger, at times that the tests choose."""

import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from itertools import count
from threading import Barrier
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.support.budgets import budget, budget_statuses
from tests.support.responses import MODEL
from tokenbook.budgets import enforcer
from tokenbook.budgets.enforcer import BudgetEnforcer
from tokenbook.budgets.file_counters import COUNTERS_FILE
from tokenbook.config.loading import parse_settings
from tokenbook.ledger.journal import Journal
from tokenbook.metering.admission import rejection_record
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.errors import LedgerError, SettingsError
from tokenbook.model.holds import HoldRequest
from tokenbook.model.periods import DAY_MS, now_ms, to_ms
from tokenbook.model.usage import RequestBounds, UsageBound
from tokenbook.pricing.book import CurrentPrices
from tokenbook.services.context import open_context

SEOUL = ZoneInfo("Asia/Seoul")
DOLLAR = 10**9
ONE_DOLLAR_OF_OUTPUT = RequestBounds([UsageBound(("output",), 100_000)])
NEXT_YEAR = datetime.now(SEOUL).year + 1
serials = count()


class Caller:
    def __init__(self, home, settings=None):
        if settings:
            file = home / "tokenbook.toml"
            file.write_text(file.read_text().replace("UTC", "Asia/Seoul") + settings)
        prices = CurrentPrices(home)
        prices.refresh()
        self.home, self.enforcer, self.journal = (
            home,
            BudgetEnforcer(prices, has_background_sync=False),
            Journal(home),
        )

    def begin(self, time_ms=None, **fields):
        """The start record of a call that may cost a dollar, or the status of its rejection."""
        start = record(time_ms, writer=self.journal.writer, **fields)
        request = HoldRequest(start, ONE_DOLLAR_OF_OUTPUT)
        verdict = self.enforcer.admit(request, self.journal.append, may_block=True)
        start, denied = verdict.start, verdict.rejection
        if denied:
            self.journal.append(rejection_record(start, denied))
        return denied.status if denied else start

    def end(self, start, nanos=DOLLAR, **fields):
        result = ended(start, nanos, **fields)
        self.enforcer.settle(result)
        self.journal.append(result)

    def call(self, time_ms=None, **fields):
        start = self.begin(time_ms, **fields)
        return start if isinstance(start, int) else self.end(start) or 200

    def ingest(self):
        with open_context(self.home):
            pass


def record(time_ms=None, **fields):
    known = {"source": "track", "provider": "openai", "api": "chat", "endpoint": "", "model": MODEL}
    time_ms = time_ms or now_ms()
    return Call(id=f"call-{next(serials)}", time_ms=time_ms, recorded_ms=time_ms, **known | fields)


def ended(start, nanos, **fields):
    figures = {"usage_status": "final", "cost_status": "priced", "cost_nanos": nanos}
    return replace(start, revision=FIRST_RESULT, writer=None, **figures | fields)


def store_calls(home, *calls):
    with open_context(home) as context, context.store.writing():
        context.store.add(calls)


def next_monday():
    day = datetime(NEXT_YEAR, 3, 8, tzinfo=SEOUL)
    return day - timedelta(day.weekday())


@pytest.mark.parametrize(
    ("period", "midnight", "resets"),
    [
        ("day", datetime(NEXT_YEAR, 3, 10, tzinfo=SEOUL), True),
        ("week", next_monday(), True),
        ("week", next_monday() - timedelta(1), False),
        ("month", datetime(NEXT_YEAR, 3, 1, tzinfo=SEOUL), True),
        ("month", datetime(NEXT_YEAR, 1, 1, tzinfo=SEOUL), True),
        ("month", datetime(NEXT_YEAR, 3, 31, tzinfo=SEOUL), False),
        ("total", datetime(NEXT_YEAR, 1, 1, tzinfo=SEOUL), False),
    ],
)
def test_a_period_ends_at_the_users_midnight(home, period, midnight, resets):
    caller, edge = Caller(home, budget(limit=1, period=period)), to_ms(midnight)
    across = caller.begin(edge - 1)
    caller.end(across)  # After midnight, but it belongs to the period in which it began.
    caller.ingest()
    assert caller.call(edge - 1) == 402
    assert [caller.call(edge), caller.call(edge)] == [200 if resets else 402, 402]


@pytest.mark.parametrize("named", [MODEL, f"{MODEL}-2026-03-05", "my-alias"])
def test_a_budget_for_a_model_counts_it_under_any_of_its_names(home, named):
    alias = f'[aliases]\n"my-alias" = "{MODEL}"\n'
    caller = Caller(home, alias + budget(limit=1, where=f'{{ model = "{named}" }}'))
    caller.end(caller.begin(model="my-alias"), model=f"{MODEL}-2026-03-05")
    caller.ingest()
    assert [caller.call(model="my-alias"), caller.call(model="case-dear")] == [402, 200]


def test_a_call_that_one_budget_rejects_holds_nothing_of_another(home):
    teams = budget("teams", 1, per='"tag:team"', unless='{ user = ["root", 7] }')
    caller = Caller(home, budget(limit=3) + teams)
    assert [caller.call(tags={"team": "a"}) for _ in range(4)] == [200, 402, 402, 402]
    assert [caller.call(tags={"team": "a"}, user="7") for _ in range(3)] == [200, 200, 402]


def test_lost_counters_are_counted_again_from_the_ledger(home):
    caller = Caller(home, budget(limit=2))
    assert caller.call() == 200
    caller.enforcer.close()
    (home / COUNTERS_FILE).unlink()
    again = Caller(home)
    assert [again.call(), again.call()] == [200, 402]


def test_only_calls_under_a_limit_fail_while_the_counters_cannot_be_used(home):
    (home / COUNTERS_FILE).mkdir()
    caller = Caller(home, budget(limit=2, where='{ feature = "chat" }'))
    assert [caller.call(feature="chat"), caller.call(feature="other")] == [503, 200]


def test_days_stay_in_the_users_zone_while_a_new_budget_cannot_be_counted(home, monkeypatch):
    early = to_ms(datetime(NEXT_YEAR, 3, 10, 1, tzinfo=SEOUL))  # The day before, in UTC.
    assert Caller(home, budget(limit=1, period="day")).call(early) == 200
    monkeypatch.setattr(enforcer, "open_ledger", Mock(side_effect=LedgerError("It is locked.")))
    caller = Caller(home, budget("new", 1, where='{ feature = "chat" }'))
    assert [caller.call(early), caller.call(early, feature="chat")] == [402, 503]


def test_a_count_by_another_process_is_used_when_the_ledger_then_fails(home, monkeypatch):
    caller, other = Caller(home, budget(limit=1)), Caller(home)
    opens = enforcer.open_ledger

    def fail_after_the_others_count(*_):
        monkeypatch.setattr(enforcer, "open_ledger", opens)
        other.enforcer.refresh()
        raise LedgerError("It is away.")

    monkeypatch.setattr(enforcer, "open_ledger", fail_after_the_others_count)
    assert [caller.call(), caller.call()] == [200, 402]


def test_only_one_thread_waits_for_a_locked_ledger(home, monkeypatch):
    caller, arrived, waits = Caller(home, budget(limit=100)), Barrier(8), []

    def locked(*_):
        waits.append(time.sleep(0.3))
        raise LedgerError("It is locked.")

    def call(_):
        arrived.wait()
        return caller.call()

    monkeypatch.setattr(enforcer, "open_ledger", locked)
    monkeypatch.setattr(enforcer, "REFRESH_SECONDS", 60)
    with ThreadPoolExecutor(8) as pool:
        assert (list(pool.map(call, range(8))), len(waits)) == ([503] * 8, 1)


def test_a_later_response_replaces_assumed_spend(home):
    caller = Caller(home, budget(limit="1.5"))
    partial = {"usage_status": "partial", "cost_status": "partial", "response_id": "r"}
    caller.end(caller.begin(), DOLLAR // 10, **partial)
    assert caller.call() == 402
    store_calls(home, ended(record(source="import", response_id="r"), DOLLAR // 2))
    assert [caller.call(), caller.call()] == [200, 402]


@pytest.mark.parametrize("seed", range(5))
def test_the_counters_end_in_sync_with_the_ledger_whatever_the_order(home, seed):
    rng, users = random.Random(seed), ["a", "b", None]
    callers = [Caller(home, budget(limit=12, period="total", per='"user"')), Caller(home)]
    spent, in_flight = dict.fromkeys(users, 0), []
    for _ in range(120):
        caller, user, step = rng.choice(callers), rng.choice(users), rng.random()
        nanos = rng.randrange(1, DOLLAR)
        if step < 0.45:
            if isinstance(start := caller.begin(user=user), Call):
                in_flight.append((caller, start))
        elif step < 0.8 and in_flight:
            caller, start = in_flight.pop(rng.randrange(len(in_flight)))
            is_partial = rng.random() < 0.2
            caller.end(start, nanos, cost_status="partial" if is_partial else "priced")
            spent[start.user] += DOLLAR if is_partial else nanos
        elif step < 0.9:
            store_calls(home, ended(record(user=user), nanos))
            spent[user] += nanos
        else:
            caller.ingest()
    for caller, start in in_flight:
        caller.end(start)
        spent[start.user] += DOLLAR
    callers[0].ingest()
    with closing(sqlite3.connect(home / COUNTERS_FILE)) as db:
        found = db.execute("SELECT key, spent, held FROM allowances").fetchall()
    assert {key.split(" ")[2] or None: rest for key, *rest in found} == {
        user: [nanos, 0] for user, nanos in spent.items()
    }


def test_the_forecast_continues_at_the_pace_of_the_last_week(home):
    Caller(home, budget(limit=100, action="alert"))
    now = to_ms(datetime(2026, 11, 21, tzinfo=SEOUL))
    # $5 a day at first, and $2 a day in the last seven. Ten of November's days are left.
    days = [(ago, 2 if ago <= 7 else 5) for ago in range(1, 21)]
    store_calls(home, *(ended(record(now - ago * DAY_MS), usd * DOLLAR) for ago, usd in days))
    with open_context(home) as context:
        (found,) = budget_statuses(context.store, context.prices.settings, now)[0].allowances
    assert (found.spent_nanos, found.forecast_nanos) == (79 * DOLLAR, 99 * DOLLAR)


def test_old_imports_and_subscription_use_do_not_slow_the_pace(home):
    Caller(home, budget(limit=100, action="alert"))
    now = to_ms(datetime(2026, 11, 21, tzinfo=SEOUL))
    earlier = [ended(record(now - 5 * DAY_MS), 0, billing="subscription")]
    earlier += [ended(record(now - 60 * DAY_MS), DOLLAR)]
    store_calls(home, *earlier, ended(record(now - DAY_MS), 3 * DOLLAR))
    with open_context(home) as context:
        (found,) = budget_statuses(context.store, context.prices.settings, now)[0].allowances
    assert found.forecast_nanos == (3 + 10 * 3) * DOLLAR


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (budget(period="daily"), 'period = "minute", "hour", "day", "week", "month" or "total"'),
        (budget(limit=-1), "from 0 to"),
        (budget(action="stop"), 'action = "alert" or "block"'),
        (budget(per='"team"'), "tag:NAME"),
        (budget(per='"model"'), "`per` cannot be model"),
        (budget(where='{ featur = "a" }'), "Did you mean 'feature'?"),
        (budget(where='{ provider = "opnai" }'), "Did you mean 'openai'?"),
        (budget(where="{ status = 200 }"), "not known until it has been sent"),
        (budget(where="{ feature = [] }"), "with a value"),
        (budget() + budget(), "#1 has this name too"),
        ('[[budgets]]\nname = "a"\nlimit = 5', "Did you mean 'limit_usd'?"),
        ('[budgets]\nname = "a"', "two brackets"),
    ],
)
def test_a_wrong_budget_is_explained(settings, message):
    with pytest.raises(SettingsError) as raised:
        parse_settings(settings)
    assert message in str(raised.value)
