import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from tests.support.bill_servers import ADMIN_KEYS, Billed, BillServer
from tests.support.product import Product, eventually
from tokenbook.ledger.bills import store_bills, stored_bills
from tokenbook.providers.bills import Bill, BillLine, billing_period
from tokenbook.services.background import BillJob
from tokenbook.services.context import load_prices, open_context

THIS_MONTH = datetime.now(UTC).date().replace(day=1)
LAST_MONTH_ENDED = THIS_MONTH - timedelta(1)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", ADMIN_KEYS["OPENAI_ADMIN_KEY"])
    days = {LAST_MONTH_ENDED: "2", THIS_MONTH: "3"}
    with BillServer([Billed(day, "m", "input", 1, usd) for day, usd in days.items()]) as running:
        yield running


@pytest.fixture
def refresh(home, server):
    (home / "tokenbook.toml").write_text(f'[providers.openai]\nbills_url = "{server.url}"')
    return partial(BillJob(home).refresh, load_prices(home))


def stored_dollars(home):
    with open_context(home) as context:
        bills = stored_bills(context.store, "openai", None, 0, 2**62)
    return [line.cost_nanos // 10**9 for bill in bills for line in bill.lines if line.cost_nanos]


def test_a_failure_is_logged_once_and_the_stored_bill_stays(home, server, refresh, caplog):
    refresh()
    server.openai.pop(0)
    server.fail(500, "completions")
    refresh()
    refresh()
    assert stored_dollars(home) == [2, 3]
    assert ["500" in message for message in caplog.messages] == [True]
    server.recover()
    refresh()
    assert stored_dollars(home) == [3]


def test_a_manual_total_is_left_alone(home, refresh):
    start, end = billing_period("openai", LAST_MONTH_ENDED.replace(day=1), LAST_MONTH_ENDED)
    period = {"start_ms": start, "end_ms": end}
    lines = (BillLine(item="Invoice", cost_nanos=50 * 10**9, **period),)
    own = {"provider": "openai", "account": "default", "holds": "costs", "source": "typed"}
    with open_context(home) as context:
        store_bills(context.store, [Bill(lines=lines, obtained_ms=end, **own, **period)])
    refresh()
    assert stored_dollars(home) == [50, 3]


def test_a_day_that_a_file_gave_with_its_tax_is_left_alone(home, refresh):
    start, end = billing_period("openai", LAST_MONTH_ENDED, LAST_MONTH_ENDED)
    period = {"start_ms": start, "end_ms": end}
    lines = (
        BillLine(item="Usage", cost_nanos=10 * 10**9, **period),
        BillLine(item="VAT", category="tax", cost_nanos=10**9, **period),
    )
    own = {"provider": "openai", "account": "default", "holds": "costs", "source": "a.csv"}
    with open_context(home) as context:
        store_bills(context.store, [Bill(lines=lines, obtained_ms=end, **own, **period)])
    refresh()
    assert stored_dollars(home) == [10, 1, 3]


def test_with_no_source_there_is_nothing_to_refresh(server, refresh, monkeypatch):
    monkeypatch.delenv("OPENAI_ADMIN_KEY")
    assert (refresh(), server.visits) == (False, [])


def test_the_schedule_follows_the_settings(home, server):
    job, source = BillJob(home), f'[providers.openai]\nbills_url = "{server.url}"\n'
    (home / "tokenbook.toml").write_text(source)
    job(load_prices(home))
    assert server.visits == []
    (home / "tokenbook.toml").write_text(f"{source}[bills]\nrefresh_hours = 6")
    job(load_prices(home))
    visits = len(server.visits)
    job(load_prices(home))
    assert (stored_dollars(home), len(server.visits)) == ([2, 3], visits)


def test_serve_relays_calls_while_a_fetch_hangs(home, server):
    released, report = threading.Event(), server.answer

    def answer(visit):
        if visit.command == "POST":
            visit.respond({"model": "m", "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
        elif released.wait(30):
            report(visit)

    server.answer = answer
    with Product(home).serving(server.url, settings="[bills]\nrefresh_hours = 6") as serving:
        eventually(lambda: server.visits)
        assert serving.request("/openai/v1/chat/completions", {"model": "m"}).status == 200
        # Read directly, since opening the ledger would ingest the call instead of the server.
        with closing(sqlite3.connect(home / "ledger.db")) as db:
            eventually(lambda: db.execute("SELECT 1 FROM calls WHERE status = 200").fetchall())
        assert stored_dollars(home) == []
        released.set()
        assert eventually(lambda: stored_dollars(home)) == [2, 3]
