"""Discounts, aliases, free models and free-tier keys."""

import hashlib
from decimal import Decimal

import pytest

import tokenbook
from tests.support.responses import (
    CHAT_URL,
    MESSAGES_URL,
    chat,
    exchange,
    gemini_url,
    generated,
    message,
)

FINGERPRINT = hashlib.sha256(b"free-key").hexdigest()[:12]
DEALS = f"""
[aliases]
"house-model" = "openai/gpt-5.4"

[[discounts]]
provider = "*"
model = "claude-*"
percent = 12.5
from = 2026-12-10

[[discounts]]
provider = "openai"
model = "case-model"
percent = 50

[[free]]
provider = "openai"
model = "promo-*"

[[free]]
provider = "gemini"
key = "{FINGERPRINT}"
until = 2026-12-20
"""


@pytest.fixture(autouse=True)
def deals(home):
    with (home / "tokenbook.toml").open("a") as file:
        file.write(DEALS)


def metered(url, body, **fields):
    (call,) = tokenbook.meter(exchange(url, body, **fields))
    return call


def test_a_discount_applies_to_list_prices_on_its_days():
    body = message(model="claude-sonnet-4-6")
    call = metered(MESSAGES_URL, body)
    assert call.cost_usd == Decimal("0.0045") * Decimal("0.875")
    assert call.charges[0].source.endswith("less 12.5%")
    assert metered(MESSAGES_URL, body, time="2026-12-09T23:59:59Z").cost_usd == Decimal("0.0045")
    assert metered(CHAT_URL, chat()).cost_usd == Decimal("0.003")


def test_an_alias_can_name_another_providers_model():
    call = metered("https://new.example/v1/chat/completions", chat(model="House-Model"))
    assert (call.cost_usd, call.cost_status) == (Decimal("0.004"), "priced")


def test_a_free_model_needs_no_price():
    call = metered(CHAT_URL, chat(model="promo-1"))
    assert (call.cost_usd, call.cost_status, call.billing, call.list_usd) == (
        0,
        "priced",
        "free",
        None,
    )


def test_a_free_tier_key_costs_nothing_and_its_value_is_shown_apart(product):
    product.add(
        exchange(f"{gemini_url()}?key=free-key", generated("a")),
        exchange(f"{gemini_url()}?key=free-key", generated("b"), time="2026-12-21T00:00:00Z"),
        exchange(f"{gemini_url()}?key=paid-key", generated("c", "case-dear")),
    )
    total = product.report()["total"]
    assert (total["cost_usd"], total["free_list_usd"]) == ("0.018", "0.003")
    text = product.run("report").stdout
    assert "1 call, with a list value of $0.003" in text
    assert "Google may train" in text
    assert "Google" not in product.run("report", "--where", "billing=billed").stdout


def test_meter_sees_an_edit_at_once(home):
    assert metered(CHAT_URL, chat()).cost_usd == Decimal("0.003")
    (home / "tokenbook.toml").unlink()
    assert metered(CHAT_URL, chat()).cost_usd is None


def test_a_free_model_does_not_make_its_advisor_free(home):
    with (home / "tokenbook.toml").open("a") as file:
        file.write('[[free]]\nprovider = "anthropic"\nmodel = "promo-*"')
    counts = {"input_tokens": 1000, "output_tokens": 100}
    steps = [{"type": "message"}, {"type": "advisor_message", "model": "case-model"}]
    usage = counts | {"iterations": [step | counts for step in steps]}
    call = metered(MESSAGES_URL, message(model="promo-1", usage=usage))
    assert (call.cost_usd, call.cost_status, call.billing) == (Decimal("0.003"), "priced", "billed")
