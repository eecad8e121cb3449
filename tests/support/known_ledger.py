"""A small ledger whose sums can be done in the head, with text that is out to do harm."""

import itertools
from datetime import UTC, date, datetime, timedelta

from tests.support.product import CASES
from tests.support.records import finished
from tokenbook.alerts.check import check_alerts
from tokenbook.ledger.bills import store_bills
from tokenbook.ledger.bodies import BodyStore
from tokenbook.model.call import Charge
from tokenbook.model.periods import HOUR_MS, day_start_ms, now_ms
from tokenbook.model.transcript import Transcript, Turn
from tokenbook.providers.bills import Bill, BillLine, billing_period
from tokenbook.services.context import open_context

HOSTILE = "<img src=x onerror=alert(1)>\"'></title></pre></svg><script>alert(2)</script>{{7*7}}&lt;"
FORMULA = "=HYPERLINK(A1)"
# Each would be taken for another value by a careless link.
LOOKALIKES = ["chat ", "(untagged)", "a&where=model=b#c", "50%25+", "회의 " + "긴" * 900]
ODD_TAG = "a=b!"
SETTINGS = f"""
[dashboard]
currency = "KRW"
rate = 1400
[bodies]
store = true
[[budgets]]
name = "search"
limit_usd = 40
period = "total"
where = {{ feature = "search", model = "case-model" }}
[[budgets]]
name = '''{HOSTILE}'''
limit_usd = 1
period = "total"
per = "user"
"""
_numbers = itertools.count()


def call(day, dollars, hour=12, model="case-model", **fields):
    """Of input tokens alone, at $2 a million."""
    tokens, nanos = int(dollars * 500_000), int(dollars * 10**9)
    figures = {
        "time_ms": day_start_ms(day) + hour * HOUR_MS,
        "model": model,
        "cost_nanos": nanos,
        "charges": (Charge(model, "input", tokens, 1000, 2, "test", nanos),),
    }
    return finished(f"call-{next(_numbers)}", tokens=tokens, **figures | fields)


def unpriced(day, model, **fields):
    unknown = {"cost_nanos": None, "cost_status": "unknown", "input_tokens": 1000}
    line = Charge(model, "input", 1000, 1000, None, None, None)
    return call(day, 0, model=model, charges=(line,), **unknown | fields)


def march():
    """$10 on the 1st, $36 on the 2nd and $0 known on the 3rd. February has $20."""
    first, second, third = (date(2025, 3, day) for day in (1, 2, 3))
    yield call(date(2025, 2, 10), 20, feature="chat")
    for n in range(1, 5):
        yield call(first, n, n, feature="chat", user="user-1", session="s-1", latency_ms=100 * n)
    yield call(second, 30, 20, "case-model-2025-01-01", feature="search", session="s-2")
    for n in range(6):
        yield call(second, 1, model=f"small-{n}", feature=FORMULA, status=200)
    yield unpriced(third, "mystery", feature="lab", error="cut")


def hostile(day):
    text = dict.fromkeys(("feature", "user", "session", "error", "finish_reason", "tier"), HOSTILE)
    more = {"tags": {HOSTILE.lower(): HOSTILE}, "cost_note": HOSTILE, "response_id": "hostile"}
    usage = '{"note": "</pre><script>alert(3)</script>"}'
    yield call(day, 9, model=HOSTILE, raw_usage_json=usage, **text | more)
    yield unpriced(day, HOSTILE + "2")
    for n, name in enumerate(["chat", None, *LOOKALIKES], 1):
        yield call(day, n, feature=name, user=name, session=name, tags={ODD_TAG: str(n % 2)})


def bill(day, billed):
    """One line a day from `day` on, by model, dollars and tokens."""
    lines = tuple(
        BillLine(
            start_ms=start,
            end_ms=end,
            item=model,
            model=model,
            kind="input",
            quantity=dollars * 500_000,
            cost_nanos=dollars * 10**9,
        )
        for n, (model, dollars) in enumerate(billed)
        for start, end in [billing_period("openai", day + timedelta(n), day + timedelta(n))]
    )
    span = {"start_ms": lines[0].start_ms, "end_ms": lines[-1].end_ms, "obtained_ms": now_ms()}
    return Bill(
        provider="openai", account="default", holds="costs", source=HOSTILE, lines=lines, **span
    )


def add(home, *calls):
    with open_context(home) as context, context.store.writing():
        context.store.add(calls)


def fill(home):
    home.mkdir()
    (home / "tokenbook.toml").write_text((CASES / "tokenbook.toml").read_text() + SETTINGS, "utf-8")
    yesterday = datetime.now(UTC).date() - timedelta(1)
    recent = list(hostile(yesterday))
    add(home, *march(), *recent)
    with open_context(home) as context:
        bills = [bill(date(2025, 3, 1), [("case-model", 13)]), bill(yesterday, [(HOSTILE, 50)])]
        store_bills(context.store, bills)
        turn = Turn("user", "text", HOSTILE, HOSTILE)
        BodyStore(home, context.prices.settings.bodies).write(recent[0], Transcript([turn], [turn]))
        check_alerts(context.home, context.store, context.prices, now_ms())
