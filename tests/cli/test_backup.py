import shutil
import sqlite3
import threading
from contextlib import closing
from decimal import Decimal

import pytest

from tests.support import responses
from tests.support.product import Product, eventually
from tests.support.records import finished, started
from tokenbook.ledger.journal import Journal

CHAT, ASK = "/openai/v1/chat/completions", {"model": responses.MODEL}
CALL = responses.exchange(responses.CHAT_URL, responses.chat("imported"))
DAY = "--since", "2026-12-20", "--until", "2026-12-20"


def test_a_backup_of_a_busy_server_restores_calls_bills_keys_and_limits(
    product, provider, tmp_path
):
    provider.answer = lambda visit: visit.respond(responses.chat(f"reply-{len(provider.visits)}"))
    product.add(CALL)
    (tmp_path / "bill.csv").write_text("date,item,amount\n2026-12-20,case-model input,1.5\n")
    product.run("reconcile", "openai", "--file", tmp_path / "bill.csv", *DAY)
    product.run("keys", "create", "viewer", "--dashboard")
    limit = '[[budgets]]\nname = "cap"\nlimit_usd = 0.003\nperiod = "total"\naction = "block"\n'
    backup, answered, done = tmp_path / "backups" / "monday", [], threading.Event()
    with product.serving(provider.url) as server:

        def call_on():
            while not done.wait(0.005):
                answered.append(server.request(CHAT, ASK).getheader("x-tokenbook-call-id"))

        caller = threading.Thread(target=call_on)
        caller.start()
        try:
            eventually(lambda: len(answered) > 5)
            before = list(answered)
            product.run("backup", backup)
        finally:
            done.set()
            caller.join()

    assert [path.name for path in backup.parent.iterdir()] == ["monday"]
    assert not any(path.stat().st_mode & 0o077 for path in (backup, *backup.rglob("*")))
    restored = Product(shutil.copytree(backup, tmp_path / "restored"))
    final = {call.id for call in restored.rows() if call.usage_status == "final"}
    assert final > set(before)
    assert Decimal(restored.report()["total"]["cost_usd"]) == Decimal("0.003") * len(final)
    assert "The ledger is sound." in restored.run("doctor").stdout
    assert "$1.50" in restored.run("reconcile", "openai", "--no-fetch", *DAY).stdout
    assert "viewer" in restored.run("keys", "list").stdout
    assert provider.url in (restored.home / "tokenbook.toml").read_text()
    with restored.serving(provider.url, settings=limit) as server:
        assert server.request(CHAT, ASK).status == 402


def test_the_journals_are_in_it_and_calls_in_flight_are_missing(product, tmp_path):
    with closing(Journal(product.home)) as journal:
        journal.append(finished("done"))
        journal.append(started("waiting", writer=journal.writer))
        product.run("backup", tmp_path / "copy.db")
        assert [call.usage_status for call in product.rows()] == ["final", "pending"]
    with closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        rows = copy.execute("SELECT id, usage_status, cost_nanos FROM calls ORDER BY id").fetchall()
    assert rows == [("done", "final", 100), ("waiting", "missing", None)]
    assert (tmp_path / "copy.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("target", "cause"),
    [("taken", "exists"), ("home/copy", "inside"), ("taken/copy", "No backup was made")],
)
def test_a_bad_target_is_rejected_and_left_alone(product, tmp_path, target, cause):
    product.add(CALL)
    (tmp_path / "taken").write_text("precious")
    assert cause in product.run("backup", tmp_path / target, status=1).stderr
    assert (tmp_path / "taken").read_text() == "precious"


def test_a_copy_that_fails_verification_is_not_kept(product, tmp_path):
    product.add(CALL)
    with closing(sqlite3.connect(product.home / "ledger.db")) as ledger, ledger:
        ledger.execute("UPDATE call_rows SET cost_nanos = 1")
    assert "do not agree" in product.run("backup", tmp_path / "out" / "copy", status=1).stderr
    assert not list((tmp_path / "out").iterdir())


def test_there_must_be_a_sqlite_ledger(product, tmp_path):
    assert "no ledger" in product.run("backup", tmp_path / "copy", status=1).stderr
    (product.home / "tokenbook.toml").write_text('store = "clickhouse://127.0.0.1:9/context"\n')
    assert "BACKUP DATABASE" in product.run("backup", tmp_path / "copy", status=1).stderr
