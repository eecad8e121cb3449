"""An incident is shown apart from the trend, and is not scaled to a month."""

import json
from datetime import UTC, date

import pytest

from tests.support.budgets import budget_statuses
from tests.support.planted import amounts, plant, savings_of
from tests.support.steady_chat import (
    CALL_NANOS,
    CALLS_A_DAY,
    DAY,
    HOUR,
    MISS,
    MISS_NANOS,
    NOW_MS,
    OPUS,
    START,
    chat,
    loop,
    retries,
    steady,
)
from tokenbook.alerts.check import check_alerts
from tokenbook.ledger.query import Filter, Query
from tokenbook.model.money import to_nanos
from tokenbook.model.periods import from_ms
from tokenbook.render.explain import headline
from tokenbook.render.tables import format_dollars
from tokenbook.reports.comparison import choose_periods, month_outlook
from tokenbook.reports.explain import explain
from tokenbook.services.context import open_context

WEEK = {"since": date(2026, 12, 14), "until": date(2026, 12, 20)}
LOOP_NANOS = 500 * CALL_NANOS


def explained(home, calls, *where):
    plant(home, *calls)
    periods = choose_periods(Query(where=where, **WEEK), now=from_ms(NOW_MS + 1))
    with open_context(home) as context:
        found = explain(context.store, context.prices, periods)
    assert sum(part.change_usd for part in found.parts) == found.change_usd
    return found, {p.name: to_nanos(p.change_usd) for p in found.parts if abs(p.change_usd) > 1e-6}


def ten_hours(start):
    return range(start, start + 10 * HOUR)


ONE_OFFS = {
    "loop": (lambda at: steady() + loop(at, **MISS), 500 * (CALL_NANOS + MISS_NANOS)),
    "storm": (lambda at: steady() + retries(at), 80 * CALL_NANOS),
    "misses": (lambda at: steady(28, ten_hours(at), **MISS), 40 * MISS_NANOS),
    "model": (lambda at: steady(28, ten_hours(at), **OPUS), 60 * CALL_NANOS),
}


@pytest.mark.parametrize(("start", "sign"), [(START, 1), (START - 7 * DAY, -1)])
@pytest.mark.parametrize(("calls", "extra"), ONE_OFFS.values(), ids=ONE_OFFS)
def test_a_one_off_is_in_no_other_part_of_the_change(home, calls, extra, start, sign):
    found, parts = explained(home, calls(start))
    assert parts == {"incidents": sign * extra}
    assert [each.period for each in found.incidents] == ["after" if sign > 0 else "before"]


def test_an_earlier_incident_does_not_inflate_later_growth(home):
    more = [chat(minute + 7) for minute in range(12 * HOUR - 7 * DAY, 12 * HOUR, 30)]
    _, parts = explained(home, steady(28, ten_hours(START - 7 * DAY), **MISS) + more)
    assert parts == {"incidents": -40 * MISS_NANOS, "volume": len(more) * CALL_NANOS}


def test_a_change_of_model_that_lasts_is_named_and_stays_in_the_trend(home):
    found, parts = explained(home, steady(28, range(12 * HOUR - 4 * DAY, DAY), **OPUS))
    extra = 4 * CALLS_A_DAY * CALL_NANOS * 3 // 2
    assert parts == {"model_mix": extra} == {"model_mix": to_nanos(found.incidents[0].extra_usd)}
    assert headline(found, format_dollars).endswith("work moved to more expensive models.")


@pytest.mark.parametrize(("user", "expected"), [("user-7", [LOOP_NANOS]), ("user-8", [])])
def test_a_filter_keeps_only_its_part_of_an_incident(home, user, expected):
    found, _ = explained(home, steady() + loop(), Filter("user", (user,)))
    assert [to_nanos(each.extra_usd) for each in found.incidents] == expected


def test_the_command_opens_with_the_answer(product):
    plant(product.home, *steady(), *loop(session="stuck\x1b[2J"))
    period = "--since", "2026-12-14", "--until", "2026-12-20"
    printed = " ".join(product.run("explain", *period).stdout.split())
    assert printed.startswith(
        "Spend is up $2.40 (74.4%), mostly because of a runaway loop in chat ($2.40)."
    )
    assert (
        "A runaway loop in chat (user user-7, session stuck\\x1b[2J) lasted from 2026-12-17 09:00 "
        "to 10:39. Its 500 calls cost $2.40 extra."
    ) in printed
    (incident,) = json.loads(product.run("explain", *period, "--format", "json").stdout)[
        "incidents"
    ]
    assert (incident["start"], incident["extra_usd"]) == ("2026-12-17T09:00:06Z", "2.4")


def test_savings_leave_an_incident_out_even_of_days_that_were_cached(home):
    wordy = loop(output=3000)
    assert amounts(savings_of(home, *steady(), *wordy[:20])) == {"long_outputs": 20 * 10**7}
    found = savings_of(home, *wordy[20:])
    assert (amounts(found), [each.calls for each in found.incidents]) == ({}, [500])
    assert to_nanos(found.monthly_cost_usd) == 30 * CALLS_A_DAY * CALL_NANOS


BUDGETS = """
[[budgets]]
name = "dollars"
limit_usd = 100
period = "month"
[[budgets]]
name = "requests"
limit_requests = 9000
period = "month"
per = "feature"
"""


@pytest.mark.parametrize(
    ("calls", "extra_nanos", "extra_calls"),
    [
        (lambda: steady() + loop(), LOOP_NANOS, 500),
        (lambda: steady(28, ten_hours(START), **MISS), 40 * MISS_NANOS, 0),
    ],
    ids=["loop", "misses"],
)
def test_forecasts_count_an_incident_once(home, calls, extra_nanos, extra_calls):
    with (home / "tokenbook.toml").open("a") as settings:
        settings.write(BUDGETS)
    plant(home, *calls())
    with open_context(home) as context:
        statuses = budget_statuses(context.store, context.settings, NOW_MS)
        outlook = month_outlook(context.store, Query(zone=UTC), NOW_MS)
    forecasts = {each.budget.name: each.allowances[0].forecast_nanos for each in statuses}
    month = 31 * CALLS_A_DAY
    assert forecasts["requests"] == month + extra_calls
    assert forecasts["dollars"] == outlook.forecast_nanos
    assert outlook.forecast_nanos == pytest.approx(month * CALL_NANOS + extra_nanos)


def test_the_spike_alert_names_the_incident(home):
    plant(home, *steady(), *loop(9 * HOUR, 600))
    with open_context(home) as context:
        check = check_alerts(home, context.store, context.prices, NOW_MS)
    (alert,) = (each for each in check.raised if each.rule == "spike")
    assert (
        "A runaway loop in 'chat' (user 'user-7', session 'stuck') lasted from 2026-12-20 21:00 to "
        "22:59. Its 600 calls cost $2.88 extra."
    ) in alert.body
