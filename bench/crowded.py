"""Builds a ledger that is unlike the other benchmarks': it has many of everything but calls."""

import random
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import cycle, islice

from msgspec.structs import replace

from bench import ledgers
from tokenbook.budgets.terms import ALLOWANCE, CREDIT, StoredAllowance, StoredCredit
from tokenbook.config.loading import parse_price
from tokenbook.config.run_time import PRICE
from tokenbook.keys.store import open_keys
from tokenbook.ledger.changes.log import Edit, join_name
from tokenbook.model.months import Month
from tokenbook.services.context import open_context

MONTH = Month(datetime.now(UTC).date().replace(day=1)).previous.previous
_BUDGET = '[[budgets]]\nname = "{}"\nlimit_usd = {}\nperiod = "{}"\n{}\n'
_PLAN = _BUDGET.format("plan", 500, "month", 'per = "user"\naction = "block"')
_SCOPES = (
    'where = {{ feature = "{}" }}',
    'where = {{ feature = "{}" }}\naction = "block"',
    'where = {{ feature = "{}" }}\nper = "tag:team"',
    'where = {{ feature = "{}", "tag:team" = "data" }}',
    'where = {{ feature = "{}" }}\nper = "key"',
)


def user(number):
    return f"고객-{number:05d}@accounts.eu-west.a-customer-with-a-long-name.example"


def _settings(budgets):
    scopes = [scope.format(feature) for scope in _SCOPES for feature in ledgers.FEATURES]
    periods = cycle(("month", "week", "day"))
    others = (_BUDGET.format(f"b{n}", 9000, next(periods), scopes[n]) for n in range(budgets))
    return "".join(['timezone = "Asia/Kolkata"\n', _PLAN, *others])


def _calls(prices, calls):
    draw = random.Random(2)
    for call in ledgers.generate_calls(prices, calls, seed=2):
        tags = call.tags | {"request": f"{draw.getrandbits(128):032x}"}
        key = f"service-{draw.randrange(calls // 100)}"
        yield replace(call, user=user(draw.randrange(calls // 4)), key=key, tags=tags)


def _edits(settings, calls):
    for number in range(calls // 400):
        table = {"provider": "openai", "model": f"ft:own-{number}", "input": 2, "output": 8}
        yield Edit(PRICE, f"own-{number}", parse_price(table, settings))
    for number in range(calls // 10):
        allowance = StoredAllowance(Decimal(600 + number), date(2026, 1, 1 + number % 31))
        yield Edit(ALLOWANCE, join_name("plan", user(number)), allowance)
        yield Edit(CREDIT, join_name("plan", user(number), "first"), StoredCredit(Decimal(5)))


def cached_ledger(folder, calls):
    """200,000 calls have 50,000 users, 20,000 credits, 2,000 keys, 500 prices and 50 budgets."""
    home, draft = folder / f"crowded-{MONTH}-{calls}", folder / "crowded-draft"
    if home.exists():
        return home
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    (draft / "tokenbook.toml").write_text(_settings(min(calls // 4000, 49)))
    with open_context(draft) as context:
        generated = _calls(context.prices, calls)
        while batch := list(islice(generated, ledgers.BATCH)):
            with context.store.writing():
                context.store.add(batch)
        ledgers.add_bills(context.store)
        context.store.changes.commit("bench", list(_edits(context.settings, calls)).copy)
    with open_keys(draft, "bench") as keys:
        for number in range(calls // 100):
            keys.create(f"service-{number}")
    return draft.rename(home)
