"""The command as a process. Each call is of a million tokens at the invented card's $10."""

import json
from datetime import UTC, date, datetime

import pytest

from tests.support import replies
from tests.support.bill_servers import ADMIN_KEYS, Billed, BillServer

DAY = date(2026, 12, 20)
DECEMBER = "--since", "2026-12", "--until", "2026-12"
MODEL = "case-dear"


def chat(url=replies.CHAT_URL, **fields):
    body = replies.chat(model=MODEL, usage=replies.chat_usage(1_000_000, 0))
    return replies.exchange(url, body, MODEL, **fields)


@pytest.fixture
def server(product):
    with BillServer(openai=[Billed(DAY, MODEL, "input", 1_500_000, "15")]) as running:
        product.point_at(running.url)
        product.environment |= ADMIN_KEYS
        yield running


def test_check_tells_a_gap_from_a_failure_and_from_agreement(product, server):
    product.add(chat())
    command = "reconcile", "openai", *DECEMBER, "--check"
    beyond = product.run(*command, status=3)
    assert beyond.stdout.splitlines()[1] == "Billed $15.00, ledger $10.00: a gap of +$5.00."
    assert "untracked_traffic  +$5.00" in beyond.stdout
    assert "differs from its bill by $5.00, and the tolerance is $0.15" in beyond.stderr

    product.point_at(server.url, "[bills]\ntolerance_usd = 5")
    server.fail(401)
    failed = product.run(*command, status=1)
    assert (failed.stdout, "--no-fetch" in failed.stderr) == ("", True)
    assert "A stored bill is used" in product.run(*command, "--no-fetch").stdout


def test_everywhere_shows_each_provider_though_one_fails(product, server):
    now = datetime.now(UTC)
    server.openai = [Billed(now.date(), MODEL, "input", 1_500_000, "15")]
    server.fail(401, "cost_report")
    hosts = replies.CHAT_URL, "https://api.groq.com/openai/v1/chat/completions"
    product.add(*(chat(url, time=now.isoformat()) for url in hosts))
    done = product.run("reconcile", "--format", "json", status=1)
    found = json.loads(done.stdout)
    figures = {
        each["provider"]: (each["ledger_usd"], each["billed_usd"], bool(each["error"]))
        for each in found["providers"]
    }
    assert figures == {
        "openai": ("10", "15", False),
        "anthropic": ("0", None, True),
        "groq": ("10", None, False),
    }
    totals = [found[f"{name}_usd"] for name in ("ledger", "uncovered", "billed", "gap")]
    assert totals == ["20", "10", "15", "5"]
    assert "anthropic was not fetched" in done.stderr
    table = product.run("reconcile", "--no-fetch").stdout
    assert ["groq", "$10.00", "-", "-", "no", "bill"] in [row.split() for row in table.split("\n")]


def test_a_typed_total_in_won_with_vat(product):
    product.add(chat("https://api.upstage.ai/v1/chat/completions"))
    typed = "--total", "15,400", "--currency", "KRW", "--rate", "1400", "--vat", "included"
    done = product.run("reconcile", "upstage", *DECEMBER, *typed, "--check", "--format", "json")
    found = json.loads(done.stdout)
    assert (found["billed_usd"], found["ledger_usd"], found["gap_usd"]) == ("11", "10", "1")
    assert {c["cause"]: c["usd"] for c in found["causes"] if c["usd"] != "0"} == {
        "other_charges": "1"
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["openai"], "Set OPENAI_ADMIN_KEY to an admin key, or give --file"),
        (["opnai"], "Did you mean 'openai'?"),
        (["--total", "5"], "Name the provider"),
        (["openai", "--rate", "1400"], "describe a --file or a --total"),
    ],
)
def test_with_no_bill_it_says_what_to_do(product, arguments, message):
    assert message in product.run("reconcile", *arguments, status=1).stderr
