"""`reprice` and `doctor`."""

import json
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.support.product import CASES
from tests.support.responses import CHAT_URL, RESPONSES_URL, chat, chat_usage, exchange, response
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.services import prices
from tokenbook.services.context import open_context

PRICES = """
[[prices]]
provider = "openai"
model = "new"
input = 1
output = 10

[[prices]]
provider = "openai"
model = "new"
from = 2026-12-01
input = 3
output = 10
"""
QUEUED = response(model="new", status="queued", usage=None)
EXCHANGES = [
    exchange(CHAT_URL, chat("november", "new"), time="2026-11-30T23:00:00Z"),
    exchange(CHAT_URL, chat("december", "new")),
    exchange(RESPONSES_URL, QUEUED, time="2026-11-30T23:00:00Z"),
    exchange(f"{RESPONSES_URL}/resp_1", response(model="new"), method="GET"),
    exchange(CHAT_URL, chat("unchanged")),
    exchange("https://openrouter.ai/api/v1/chat/completions", chat(usage=chat_usage(cost=0.5))),
]


def add_settings(home, text):
    with (home / "tokenbook.toml").open("a") as file:
        file.write(text)


def sql(home, statement):
    with closing(sqlite3.connect(home / "ledger.db")) as plain, plain:
        return plain.execute(statement).fetchall()


def test_reprice_previews_then_applies_at_each_calls_own_date(product):
    product.add(*EXCHANGES)
    add_settings(product.home, PRICES)
    before = product.calls()
    rows = json.loads(product.run("reprice", "--format", "json").stdout)["rows"]
    assert [(r["month"], r["model"], r["calls"], r["old_usd"], r["new_usd"]) for r in rows] == [
        ("2026-11", "new", 2, None, "0.004"),
        ("2026-12", "new", 1, None, "0.004"),
    ]
    assert "Add --apply" in product.run("reprice").stdout
    assert product.calls() == before

    product.run("reprice", "--apply")
    assert product.report()["total"]["cost_usd"] == "0.511"
    assert "No cost would change" in product.run("reprice").stdout
    assert "Repriced from unknown to $0.004" in product.run("show", "december").stdout
    log = sql(product.home, "SELECT old_cost_nanos, new_cost_nanos FROM reprices ORDER BY 2")
    assert log == [(None, 2_000_000), (None, 2_000_000), (None, 4_000_000)]

    (product.home / "tokenbook.toml").write_bytes((CASES / "tokenbook.toml").read_bytes())
    product.add(*EXCHANGES)
    assert product.report()["total"]["cost_usd"] == "0.511"
    assert "3 calls lose their price" in product.run("reprice").stdout
    assert "The ledger is sound" in product.run("doctor").stdout


def test_the_cases_reprice_to_what_they_were(product):
    product.run("import", CASES / "exchanges.jsonl")
    before = product.calls()
    add_settings(product.home, '[[free]]\nprovider = "*"')
    product.run("reprice", "--apply")
    assert product.report()["total"]["cost_usd"] == "0"
    (product.home / "tokenbook.toml").write_bytes((CASES / "tokenbook.toml").read_bytes())
    product.run("reprice", "--apply")
    assert product.calls() == before


def test_an_interrupted_reprice_is_consistent_and_can_be_run_again(product, monkeypatch):
    product.add(*(exchange(CHAT_URL, chat(f"r{number}", "new")) for number in range(25)))
    add_settings(product.home, PRICES)
    monkeypatch.setattr(prices, "BATCH_ROWS", 10)
    log, batches = Store.log_cost_changes, iter([True, False])

    def interrupt_the_second_batch(*arguments):
        log(*arguments)
        if not next(batches):
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "log_cost_changes", interrupt_the_second_batch)
    with open_context(product.home) as context, pytest.raises(KeyboardInterrupt):
        prices.reprice(context, Query(), apply=True)
    assert product.report()["total"]["cost_usd"] == "0.04"
    product.run("reprice", "--apply")
    assert product.report()["total"]["cost_usd"] == "0.1"
    assert sql(product.home, "SELECT count(*), count(DISTINCT call_id) FROM reprices") == [(25, 25)]
    product.run("doctor")


def test_doctors_lines_price_the_calls_once_they_are_filled_in(product):
    hosted = response(model="gpt-5.4", output=[{"type": "code_interpreter_call"}])
    product.add(exchange(CHAT_URL, chat("a", 'odd "모델"')), exchange(RESPONSES_URL, hosted))
    text = product.run("doctor").stdout
    lines = [line for line in text.splitlines() if " = " in line or line.startswith("[[")]
    add_settings(product.home, "\n".join(lines).replace("?", "1"))
    assert "2 calls have a price now" in product.run("doctor").stdout
    product.run("reprice", "--apply")
    assert sorted(call["cost_usd"] for call in product.calls()) == ["0.0011", "1.004"]
    assert "[[prices]]" not in product.run("doctor").stdout


def test_doctor_counts_bad_usage_by_cause(product):
    product.add(
        *(
            exchange(CHAT_URL, chat(f"r{n}", usage=chat_usage() | {"total_tokens": n}))
            for n in (5, 6)
        ),
        exchange(CHAT_URL, {}, status=504),
    )
    usage = json.loads(product.run("doctor", "--format", "json").stdout)["usage"]
    assert [(cause["status"], cause["calls"]) for cause in usage] == [
        ("invalid", 2),
        ("missing", 1),
    ]
    assert "stated total" in usage[0]["note"]
    assert "504" in usage[1]["note"]


@pytest.mark.parametrize("table", ["daily_totals", "daily_user_totals", "hourly_charge_totals"])
def test_doctor_finds_and_repairs_a_wrong_total(product, table):
    product.add(*EXCHANGES)
    sql(product.home, f"UPDATE {table} SET cost_nanos = cost_nanos + 1")
    assert table in product.run("doctor", status=1).stdout
    assert "The ledger is sound" in product.run("doctor", "--repair").stdout


def test_doctor_finds_a_cost_that_its_charges_do_not_add_up_to(product):
    product.add(*EXCHANGES)
    sql(product.home, "UPDATE call_rows SET cost_nanos = 1 WHERE response_id = 'unchanged'")
    assert "not the sum" in product.run("doctor", "--repair", status=1).stdout


def test_a_call_that_changes_while_reprice_reads_keeps_the_change(product, monkeypatch):
    product.add(exchange(CHAT_URL, chat("r", "new")))
    add_settings(product.home, PRICES)
    would_change = prices.would_change

    def tag_meanwhile(book, call):
        with open_context(product.home) as other, other.store.writing():
            other.store.add([replace(call, user="later", repriced=call.repriced + 1)])
        return would_change(book, call)

    monkeypatch.setattr(prices, "would_change", tag_meanwhile)
    with open_context(product.home) as context:
        prices.reprice(context, Query(), apply=True)
    assert [(call["user"], call["cost_usd"]) for call in product.calls()] == [("later", "0.004")]
