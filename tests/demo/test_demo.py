"""tokenbook finds each problem that is planted in the demo, even five minutes into a month."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import tzlocal
from msgspec.structs import replace

from tests.support.budgets import budget_statuses
from tokenbook.alerts.state import alert_history
from tokenbook.demo.home import fill_home, generate_calls
from tokenbook.demo.providers import UNTRACKED_SOURCE
from tokenbook.incidents.incident import incident_costs
from tokenbook.incidents.search import find_incidents
from tokenbook.ledger.account_totals import AccountLedger
from tokenbook.ledger.query import Filter, Query
from tokenbook.model.periods import to_ms
from tokenbook.reconcile.account import find_account, reconcile_account
from tokenbook.reconcile.gap.compare import compare_bills
from tokenbook.services.context import open_context
from tokenbook.services.reports import find_savings

pytestmark = pytest.mark.system

ZONE = "Asia/Seoul"
FIRST_OF_A_MONTH = datetime(2027, 1, 1, 0, 5, tzinfo=ZoneInfo(ZONE))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", ZONE)
        tzlocal.reload_localzone()
        fill_home(home, FIRST_OF_A_MONTH.astimezone(UTC))
        with open_context(home) as context:
            yield context, FIRST_OF_A_MONTH
    tzlocal.reload_localzone()


def costs(context, by, **period):
    totals = context.store.totals(Query((by,), zone=context.prices.settings.zone, **period))
    return {name: sums.cost_nanos for (name,), sums in totals.items()}


def test_it_has_90_consistent_days_at_four_providers_and_one_unpriced_model(demo):
    context, now = demo
    days = costs(context, "day")
    assert min(days) == str(now.date() - timedelta(89)) and len(days) >= 89
    assert context.store.time_span(Query())[1] <= to_ms(now)
    assert costs(context, "provider").keys() == {"openai", "anthropic", "gemini", "upstage"}
    assert [name for name, cost in costs(context, "model").items() if not cost] == [
        "router-preview-2"
    ]
    assert costs(context, "usage_status").keys() == {"final", "partial", "missing", "none"}
    assert context.store.faults() == []


def test_one_user_caused_the_most_expensive_day(demo):
    context, now = demo
    spike, days = now.date() - timedelta(6), costs(context, "day")
    users = costs(context, "user", since=spike, until=spike)
    assert users["user-0412"] > max(cost for day, cost in days.items() if day != str(spike))


def test_a_budget_is_nearly_used_up_and_each_problem_has_an_alert(demo):
    context, now = demo
    found = {
        s.budget.name: s
        for s in budget_statuses(context.store, context.prices.settings, to_ms(now))
    }
    (pilot,) = found["contracts pilot"].allowances
    assert 0.85 < pilot.used_nanos / pilot.limit_nanos < 1
    rules = {alert.rule for alert in alert_history(context.home)}
    assert rules >= {"threshold", "spike", "errors", "unpriced", "gap"}


def reconciled(context, provider, days):
    account = find_account(context.prices.settings, provider, None)
    found = reconcile_account(context.store, context.prices, account, days, fetch=False)
    return found.reconciliation


def test_the_bills_differ_for_the_planted_reasons(demo):
    context, now = demo
    planted = {
        "openai": {"untracked_traffic", "unpriced_calls", "other_charges"},
        "upstage": {"price_difference", "other_charges"},
    }
    days = now.date() - timedelta(30), now.date() - timedelta(2)
    for provider, expected in planted.items():
        found = reconciled(context, provider, days)
        assert {cause for cause, nanos in found.causes.items() if nanos > 10**9} == expected
        assert abs(found.causes["unexplained"]) < 10**7


@pytest.fixture(scope="module")
def planted(demo):
    """What the providers served beyond the ledger, by provider and cause, over 29 UTC days."""
    context, now = demo
    days = now.date() - timedelta(30), now.date() - timedelta(2)
    start_ms, end_ms = Query(since=days[0], until=days[1]).span_ms
    tracked, served = generate_calls(context.home, now)
    amounts = Counter()
    for sign, calls in ((-1, tracked), (1, served)):
        for call in (call for call in calls if start_ms <= call.time_ms < end_ms):
            cause = "untracked_traffic" if call.source == UNTRACKED_SOURCE else "incomplete_calls"
            amounts[call.provider, cause] += sign * (call.cost_nanos or 0)
    return days, amounts


@pytest.mark.parametrize("has_keys", [True, False])
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_incomplete_and_untracked_calls_come_to_what_was_planted(demo, planted, provider, has_keys):
    (context, now), (days, amounts) = demo, planted
    bills = context.store.read_bills(provider, None, 0, to_ms(now))
    if not has_keys:
        lines = (replace(line, project=None, api_key=None) for line in bills[0].lines)
        bills = [replace(bills[0], lines=tuple(lines))]
    ledger = AccountLedger(context.store, provider, "default")
    found = compare_bills(bills, ledger, context.prices, days, to_ms(now))
    incomplete, untracked = (
        amounts[provider, c] for c in ("incomplete_calls", "untracked_traffic")
    )
    factor = 1.01 if has_keys else 2
    assert 1 / factor < found.causes["incomplete_calls"] / incomplete < factor
    assert found.causes["untracked_traffic"] == pytest.approx(untracked, rel=0.02)
    origins = (
        {("proj_analytics", "key_nightly_script"): untracked} if has_keys and untracked else {}
    )
    assert found.untracked_from == pytest.approx(origins, rel=0.01)


@pytest.mark.parametrize("provider", ["openai", "upstage"])
def test_a_day_has_the_same_causes_in_any_period(demo, provider):
    context, now = demo
    days = [now.date() - timedelta(ago) for ago in range(45, 0, -1)]
    rows = reconciled(context, provider, (days[0], days[-1])).rows
    for day in days[::4]:
        assert reconciled(context, provider, (day, day)).rows == [r for r in rows if r.since == day]


def test_savings_traces_each_waste_to_its_feature(demo):
    context, now = demo
    month = Query(since=now.date() - timedelta(29), until=now.date(), zone=now.tzinfo)
    found = {f.lever: {s.feature for s in f.sources} for f in find_savings(context, month).findings}
    planted = {
        "batch_or_flex": "nightly-digest",
        "prefixes": "ticket-triage",
        "unread_writes": "account-brief",
        "history": "support-chat",
        "cut": "code-review",
    }
    planted |= dict.fromkeys(("long_context", "retried"), "contract-analysis")
    thinking = "empty", "truncated", "reasoning", "long_outputs", "cheaper_model"
    planted |= dict.fromkeys(thinking, "deep-research")
    assert not {lever for lever, feature in planted.items() if feature not in found[lever]}
    assert found["batch_or_flex"] == {"nightly-digest"}


def test_the_loop_and_the_change_of_model_are_its_only_incidents(demo):
    context, now = demo
    found = find_incidents(context.store, to_ms(now - timedelta(90)), to_ms(now), to_ms(now))
    loop, change = incident_costs(context.store, found, Query())
    spike = now.date() - timedelta(6)
    sessions = costs(context, "session", since=spike, until=spike)
    assert (loop.incident.kind, loop.incident.user) == ("runaway_loop", "user-0412")
    assert loop.extra_nanos == sessions[loop.incident.session] > sum(sessions.values()) / 2
    # Every rate of gpt-5.4-mini is 0.3 of that of gpt-5.4.
    chat = costs(context, "model", where=(Filter("feature", ("support-chat",)),))
    assert (change.incident.kind, change.incident.is_one_off) == ("model_change", False)
    assert change.extra_nanos == pytest.approx(chat["gpt-5.4"] * 0.7, rel=0.01)
    (alert,) = (each for each in alert_history(context.home) if "runaway loop" in each.body)
    assert alert.rule == "spike" and loop.incident.session in alert.body
