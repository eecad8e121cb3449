import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import known_ledger
from tests.support.budgets import CHAT, answer_in_full, budget, capped
from tests.support.clickhouse import use_store
from tests.support.product import Product
from tests.support.records import finished, started
from tokenbook.config.loading import load_settings
from tokenbook.keys.store import Keyring, create_key, open_keys, revoke_key
from tokenbook.ledger.journal import Journal
from tokenbook.model.errors import Rejection
from tokenbook.services.admin import open_admin

USER = "kim@example.com"


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def restore(product, *arguments):
    return json.loads(product.run("restore", *arguments, "--format", "json").stdout)


def spend(product):
    """Nano-dollars by user. Each call's cost is another power of ten."""
    totals = {}
    for call in product.rows():
        totals[call.user] = totals.get(call.user, 0) + (call.cost_nanos or 0)
    return totals


def works(home, secret):
    try:
        return bool(Keyring(home).check(secret, "calls"))
    except Rejection as rejection:
        assert rejection.status == 401
        return False


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def has_name(home):
    return [file.name for file, content in contents(home).items() if USER.encode() in content]


def test_a_preview_changes_nothing_and_the_later_calls_are_offered(product, backup):
    known_ledger.add(product.home, finished("a", tokens=1, user="ann"))
    with closing(Journal(product.home)) as journal:
        journal.append(started("flying", user="bo", writer=journal.writer))
        product.run("backup", backup)
        journal.append(finished("flying", tokens=10, user="bo"))
        journal.append(finished("later", tokens=100, user="cy"))
    saved, everything = contents(backup), {"ann": 1, "bo": 10, "cy": 100}

    preview = product.run("restore", backup).stdout
    assert "Since the backup: 2 calls" in preview
    assert "Nothing has changed yet" in preview
    assert spend(product) == everything

    offer = product.run("restore", backup, "--apply").stdout.partition("tokenbook import ")[2]
    assert spend(product) == {"ann": 1, "bo": 0}
    product.run("import", offer.splitlines()[0])
    assert spend(product) == everything
    assert restore(product, backup, "--apply", "--keep-calls")["later_calls"] == 2
    assert spend(product) == everything
    assert "The ledger is sound." in product.run("doctor").stdout
    assert contents(backup) == saved


@pytest.mark.parametrize("loss", ["none", "deleted", "deleted-and-opened", "overwritten", "pages"])
def test_revocations_and_erasures_outlast_the_ledger(product, backup, loss):
    home, ledger = product.home, product.home / "ledger.db"
    tags = {"plan": "rare"}
    calls = finished("a", tokens=1, user=USER, tags=tags), finished("b", tokens=10, user="bo")
    known_ledger.add(home, *calls, finished("c", tokens=100, user="bo", session=f"with {USER}"))
    secrets = {name: create_key(home, name)[1] for name in ("kept", "revoked", "rotated")}
    secrets["own"] = create_key(home, USER, tags={"user": USER})[1]
    product.run("backup", backup)
    revoke_key(home, "revoked")
    revoke_key(home, USER)
    with open_keys(home) as keys:
        secrets["replacement"] = keys.rotate("rotated", 0)[1]
        keys.edit("kept", lambda _: {"models": ("small",)})
    product.run("prune", "--user", USER, "--forget", "tag:plan", "--apply")
    if loss.startswith("deleted"):
        ledger.unlink()
    elif loss != "none":
        start = 0 if loss == "overwritten" else ledger.stat().st_size // 2
        ledger.write_bytes(ledger.read_bytes()[:start].ljust(ledger.stat().st_size, b"x"))
    if loss == "deleted-and-opened":
        product.run("keys", "list")

    result = restore(product, backup, "--apply")
    assert (result["erased_users"], result["unknown_keys"], result["later_calls"]) == (1, [], 0)
    assert {"revoked", "rotated"} < set(result["revoked_keys"])
    assert [name for name in secrets if works(home, secrets[name])] == ["kept", "replacement"]
    assert Keyring(home).check(secrets["kept"], "calls").models == ("small",)
    assert spend(product) == {"(erased)": 1, "bo": 110}
    assert "rare" not in product.run("report", "--by", "tag:plan").stdout
    assert has_name(home) == []
    # The restored ledger knows of them too, for the next restore.
    assert restore(product, backup, "--apply")["erased_users"] == 1
    assert (has_name(home), works(home, secrets["revoked"])) == ([], False)


def test_a_user_who_is_only_mentioned_stays_erased(product, backup):
    known_ledger.add(product.home, finished("a", user="bo", tags={"to": f"mailto:{USER}"}))
    product.run("backup", backup)
    product.run("prune", "--user", USER, "--apply")
    restore(product, backup, "--apply")
    assert has_name(product.home) == []


def test_a_user_who_came_back_before_the_backup_is_not_erased_again(product, backup):
    known_ledger.add(product.home, finished("a", tokens=1, user=USER))
    product.run("prune", "--user", USER, "--apply")
    known_ledger.add(product.home, finished("b", tokens=10, user=USER, time_ms=4 * 10**12))
    product.run("backup", backup)
    assert restore(product, backup, "--apply")["erased_users"] == 0
    assert spend(product) == {"(erased)": 1, USER: 10}


@pytest.mark.parametrize("pruning", [("--user", USER), ("--before", "2026-12-25")])
def test_a_summary_of_calls_from_before_and_after_counts_each_once(product, backup, pruning):
    known_ledger.add(product.home, finished("a", tokens=1, user=USER))
    product.run("backup", backup)
    known_ledger.add(product.home, finished("b", tokens=10, user=USER))
    product.run("prune", *pruning, "--apply")
    assert [call.weight for call in product.rows()] == [2]
    result = restore(product, backup, "--apply")
    assert (result["later_calls"], sum(spend(product).values())) == (1, 1)
    product.run("import", Path(result["replaced_folder"], "later-calls.jsonl"))
    assert [(call.weight, call.cost_nanos) for call in product.rows()] == [(2, 11)]


def test_settings_and_run_time_changes_can_be_kept_or_undone(product, backup):
    def limits():
        return {each.name: each.limit_usd for each in load_settings(product.home).budgets}

    product.run("budgets", "set", "team", "limit_usd=5", "period=month")
    product.run("backup", backup)
    assert [each.name for each in load_settings(backup).budgets] == ["team"]
    product.run("budgets", "set", "team", "limit_usd=9", "period=month")
    with (product.home / "tokenbook.toml").open("a") as file:
        file.write(budget("file", 2))
    restore(product, backup, "--apply", "--keep-settings")
    assert limits() == {"file": 2, "team": 9}
    result = restore(product, backup, "--apply", "--undo-changes")
    assert (len(result["later_changes"]), result["replaces_settings"]) == (1, True)
    assert limits() == {"team": 5}
    restore(product, result["replaced_folder"], "--apply")
    assert limits() == {"file": 2, "team": 9}


def test_paid_credit_stays_and_only_real_changes_are_listed(product, backup):
    def credits():
        with open_admin(product.home) as context:
            return [change.name for change in context.changes.page("credit")]

    product.run("budgets", "set", "plan", "limit_usd=5", "period=month", "per=user")
    for user in (USER, f"jo+{USER}"):
        product.run("credits", "add", "plan", user, "100", "--id", "old")
    product.run("backup", backup)
    product.run("prune", "--user", USER, "--apply")
    for user in (USER, "acme/eu"):
        product.run("credits", "add", "plan", user, "7", "--id", "new")
    preview = product.run("restore", backup, "--undo-changes").stdout
    assert "which are undone: 2." in preview
    assert "credit plan/acme%2Feu/new: created, amount_usd: 7" in preview
    restore(product, backup, "--apply", "--keep-calls")
    assert credits() == ["plan/acme%2Feu/new", f"plan/jo+{USER}/old", f"plan/{USER}/new"]
    for name in ("plan/acme/eu/new", "plan/acme%2Feu/new"):
        assert "amount_usd: 7" in product.run("audit", "--name", name).stdout


def test_a_new_machine_is_told_which_keys_to_check(product, backup, tmp_path):
    known_ledger.add(product.home, finished("a", user="ann"))
    _, secret = create_key(product.home, "app")
    product.run("backup", tmp_path / "only.db")
    new = Product(tmp_path / "new")
    done = new.run("restore", tmp_path / "only.db", "--apply")
    assert "no record of these keys, which work in the backup: app." in done.stdout
    assert (spend(new), works(new.home, secret)) == ({"ann": 100}, True)


def test_a_ledger_that_is_put_back_by_hand_revives_no_key(product, backup):
    _, secret = create_key(product.home, "app")
    product.run("backup", backup)
    revoke_key(product.home, "app")
    shutil.copy(backup / "ledger.db", product.home)
    product.run("audit")
    assert not works(product.home, secret)
    assert "revoked" in product.run("keys", "list").stdout
    assert not works(product.home, secret)


@pytest.mark.parametrize("content", [None, b"", b"text" * 999, "half", "own"])
def test_what_is_not_a_whole_backup_is_refused(product, tmp_path, content):
    known_ledger.add(product.home, finished("a", user="ann"))
    path, whole = tmp_path / "backup.db", (product.home / "ledger.db").read_bytes()
    if content == "own":
        path = product.home
    elif content is not None:
        path.write_bytes(whole[: len(whole) // 2] if content == "half" else content)
    assert "not a backup" in product.run("restore", path, "--apply", status=1).stderr
    assert spend(product) == {"ann": 100}
    assert not list(product.home.glob("*restore-*"))


def test_a_ledger_in_clickhouse_is_refused(product, backup):
    use_store(product.home, "clickhouse://127.0.0.1:9/tokenbook")
    assert "RESTORE DATABASE" in product.run("restore", backup, status=1).stderr


@pytest.mark.system
def test_a_server_must_stop_first_and_its_limits_then_count_the_restored_calls(
    product, provider, backup
):
    provider.answer, room_for_two = answer_in_full, budget(limit="0.0205", period="total")
    with product.serving(provider.url, settings=room_for_two) as server:
        assert server.request(CHAT, capped()).status == 200
        product.run("backup", backup)
        assert [server.request(CHAT, capped()).status for _ in range(2)] == [200, 402]
        assert restore(product, backup)["later_calls"] == 2
        assert "Stop it" in product.run("restore", backup, "--apply", status=1).stderr
    restore(product, backup, "--apply")
    with product.serving(provider.url, settings=room_for_two) as server:
        assert [server.request(CHAT, capped()).status for _ in range(2)] == [200, 402]


def test_later_calls_are_found_in_whichever_hours_they_began(product, backup):
    def call(hour, name="old"):
        time_ms = (490_000 + hour) * 3_600_000 + (3_599_999 if name == "late" else 0)
        return finished(f"{name}-{hour}", tokens=10**hour, user=name, time_ms=time_ms)

    known_ledger.add(product.home, *(call(hour) for hour in (1, 2, 3, 5)))
    product.run("backup", backup)
    known_ledger.add(product.home, *(call(hour, "late") for hour in (0, 2, 4, 5)))
    assert restore(product, backup, "--apply", "--keep-calls")["later_calls"] == 4
    assert spend(product) == {"old": 101_110, "late": 110_101}
