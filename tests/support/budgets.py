"""Budgets, and calls whose cost under the invented card is known: $2 in and $10 out."""

import json
import uuid
from decimal import Decimal

from tests.support import responses
from tests.support.responses import MODEL
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.status import budget_status

CHAT = "/openai/v1/chat/completions"
# An answer that runs to a cap of 1,000 tokens, with 10 tokens of prompt.
FULL_COST = Decimal("0.01002")


def budget(name="cap", limit="0.05", period="month", action="block", **more):
    lines = [f'name = "{name}"', f"limit_usd = {limit}", f'period = "{period}"']
    lines += [f'action = "{action}"', *(f"{key} = {value}" for key, value in more.items())]
    return "\n[[budgets]]\n" + "\n".join(lines) + "\n"


def capped(tokens=1000, model=MODEL, **more):
    messages = [{"role": "user", "content": "hello"}]
    return {"model": model, "messages": messages, "max_tokens": tokens} | more


def answer_in_full(visit):
    asked = visit.json()
    usage = responses.chat_usage(10, asked.get("max_tokens") or 1000)
    visit.respond(responses.chat(uuid.uuid4().hex, asked["model"], usage))


def allowances(product, name="cap"):
    """By `per` value, with each amount as a Decimal."""
    found = json.loads(product.run("budgets", "--format", "json").stdout)["budgets"]
    (standing,) = (each for each in found if each["name"] == name)
    return {
        row["value"]: {k[:-4]: v and Decimal(v) for k, v in row.items() if k.endswith("_usd")}
        for row in standing["allowances"]
    }


def budget_statuses(store, settings, now_ms):
    scopes = (BudgetScope(each, settings.zone) for each in settings.budgets)
    return [budget_status(store, scope, now_ms, {}) for scope in scopes]
