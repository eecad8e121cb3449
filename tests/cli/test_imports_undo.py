"""`imports list`, `imports undo`, `import --preview`, and importing a corrected file."""

import json
import sqlite3
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.support.agent_logs import claude_reply, write
from tests.support.budgets import budget_statuses
from tests.support.clickhouse import use_store
from tests.support.product import Product
from tests.support.responses import CHAT_URL, MODEL, chat, exchange, message
from tokenbook.ledger.query import Query
from tokenbook.model.periods import now_ms
from tokenbook.services.context import open_context
from tokenbook.services.imports import undo_import

BUDGET = '\n[[budgets]]\nname = "all"\nlimit_usd = 1\nperiod = "month"\naction = "block"\n'
MESSAGES_URL = "https://api.anthropic.com/v1/messages"


@pytest.fixture
def ledger(product, new_store_url):
    use_store(product.home, new_store_url())
    return product


def call(name, minute=0, **more):
    """It costs $0.003."""
    return exchange(CHAT_URL, chat(name), time=f"2026-10-05T12:{minute:02}:00Z") | more


def embedding(tokens, minute):
    body = {"object": "list", "model": MODEL, "usage": {"prompt_tokens": tokens}}
    url = "https://api.openai.com/v1/embeddings"
    return exchange(url, body, time=f"2026-10-05T12:{minute:02}:00Z")


def imports(product):
    return json.loads(product.run("imports", "list", "--format", "json").stdout)


def undo(product, position, *options):
    done = product.run(
        "imports", "undo", imports(product)[position]["id"], "--format", "json", *options
    )
    result = json.loads(done.stdout)
    return tuple(result[name] for name in ("removed", "kept", "changed", "cost_usd"))


def fields(product, *names):
    return [tuple(getattr(row, name) for name in names) for row in product.rows()]


def test_an_import_is_previewed_undone_and_made_again(ledger, tmp_path):
    file = write(tmp_path / "calls.jsonl", call("chatcmpl-a"), call("chatcmpl-b", 1))
    preview = ledger.run("import", "--preview", file).stdout
    assert "+$0.006" in preview
    assert (ledger.rows(), imports(ledger)) == ([], [])
    assert preview.endswith(ledger.run("import", file).stdout)
    ledger.run("import", file)
    (entry,) = imports(ledger)
    assert (entry["paths"], entry["added"], entry["cost_usd"]) == ([str(file)], 2, "0.006")
    assert undo(ledger, 0) == (2, 0, 0, "0.006")
    assert len(ledger.rows()) == 2
    assert undo(ledger, 0, "--apply") == (2, 0, 0, "0.006")
    assert (ledger.rows(), imports(ledger)) == ([], [])
    assert "no import" in ledger.run("imports", "undo", entry["id"], status=1).stderr
    (change,) = json.loads(ledger.run("audit", "--format", "json").stdout)["changes"]
    assert (change["kind"], change["name"], change["actor"]) == ("import", entry["id"], "(owner)")
    assert (change["before"]["cost_usd"], change["after"]) == ("0.006", None)
    assert file.name not in str(change)
    assert ledger.run("import", file).stdout.startswith("2 added")
    assert ledger.report()["total"]["cost_usd"] == "0.006"
    ledger.run("doctor")


def test_a_call_stays_until_every_import_that_saw_it_is_undone(ledger, tmp_path):
    ledger.add(call("chatcmpl-a"), call("chatcmpl-b", 1))
    later = write(tmp_path / "later.jsonl", call("chatcmpl-b", 1), call("chatcmpl-c", 2))
    assert "1 added, 0 updated, 1 duplicate" in ledger.run("import", "--preview", later).stdout
    ledger.run("import", later)
    assert undo(ledger, 0, "--apply") == (1, 1, 0, "0.003")
    assert fields(ledger, "response_id") == [("chatcmpl-b",), ("chatcmpl-c",)]
    assert undo(ledger, 0, "--apply") == (2, 0, 0, "0.006")


@pytest.mark.parametrize(("undone", "left"), [(0, "azure"), (1, "openai")])
def test_each_import_keeps_its_own_version_of_a_call(ledger, tmp_path, undone, left):
    file = write(tmp_path / "responses.jsonl", chat())
    for provider in ("openai", "azure"):
        ledger.run("import", file, "--provider", provider)
    undo(ledger, undone, "--apply")
    assert fields(ledger, "provider") == [(left,)]
    undo(ledger, 0, "--apply")
    assert ledger.rows() == []


def test_a_logged_call_is_subscription_use_again_without_its_billed_copy(ledger, tmp_path):
    reply = message("msg_01Xa9Qw3Er7Ty5Ui2Op8As")
    # The exchange was cut short, so the row has the log's figures, priced as billed.
    ledger.run("import", write(tmp_path / "log", claude_reply(reply["id"])))
    ledger.add(exchange(MESSAGES_URL, reply | {"usage": {"input_tokens": 1000}}))
    assert fields(ledger, "billing", "cost_nanos") == [("billed", 3_000_000)]
    assert undo(ledger, 1, "--apply") == (0, 0, 1, "0.003")
    assert fields(ledger, "billing", "cost_nanos") == [("subscription", 0)]


def test_an_export_is_undone_without_the_calls_that_were_there(ledger, tmp_path):
    other = Product(tmp_path / "other")
    other.add(call("chatcmpl-a"), call("chatcmpl-b", 1))
    other.run("export", "-o", file := tmp_path / "export.jsonl")
    first = other.rows()[0]
    with ledger_of(ledger) as store, store.writing():
        store.add([first])
    for _ in range(2):  # The second time, the very same records come back.
        ledger.run("import", file)
        assert ledger.rows() == other.rows()
        assert undo(ledger, 0, "--apply")[:3] == (1, 1, 0)
        assert ledger.rows() == [first]


@contextmanager
def ledger_of(product):
    with open_context(product.home) as context:
        yield context.store


def test_budgets_count_no_guessed_date_and_get_undone_spend_back(product):
    with (product.home / "tokenbook.toml").open("a") as settings:
        settings.write(BUDGET)

    def spent():
        with open_context(product.home) as context:
            (status,) = budget_statuses(context.store, context.settings, now_ms())
            assert sum(context.store.spend(Query()).values()) == status.allowances[0].used_nanos
            return status.allowances[0].used_nanos

    assert "count against no budget" in product.add(message()).stderr
    assert (product.report()["total"]["cost_usd"], spent()) == ("0.003", 0)
    product.add(call("chatcmpl-a", time=datetime.now(UTC).isoformat()))
    assert spent() == 3_000_000
    undo(product, 1, "--apply")
    assert spent() == 0


def test_a_corrected_file_is_stored_only_once_the_user_says_what_it_is(ledger, tmp_path):
    file = write(tmp_path / "log.jsonl", embedding(1000, 0), embedding(9000, 1))
    ledger.run("import", file)
    rows, (first,) = ledger.rows(), imports(ledger)
    write(file, embedding(1000, 0), embedding(2000, 1))
    assert f"--replace-import {first['id']}." in ledger.run("import", file, status=1).stderr
    assert (ledger.rows(), imports(ledger)) == (rows, [first])
    assert "-$0.014" in ledger.run("import", "--preview", "--replace", file).stdout
    assert "This replaces import" in ledger.run("import", "--replace", file).stderr
    assert fields(ledger, "input_tokens") == [(1000,), (2000,)]
    assert len(imports(ledger)) == 1


def own_log(path, *rows, user=""):
    lines = (f"2026-10-{time},openai,{MODEL},{tokens},100,{user}\n" for time, tokens in rows)
    path.write_text("timestamp,provider,model,input_tokens,output_tokens,user\n" + "".join(lines))
    return path


FIRST, MIDDLE, LAST = ("05 12:00:47", 1000), ("06 12:00:47", 2000), ("07 12:00:47", 3000)
ALL = FIRST, MIDDLE, LAST
OTHER_COUNTS = [(time, tokens + 1) for time, tokens in ALL]
SHORTENED = [(time[:-3], tokens) for time, tokens in ALL]
EQUAL_CALLS = [(time[:-1] + "9", tokens) for time, tokens in ALL]
# The name, rows and options of a second file, and the calls after it. None means that it stops.
SECOND_FILES = {
    "saved without seconds": ("copy", SHORTENED, "", 3),
    "part of it, without seconds": ("copy", [(MIDDLE[0][:-3], 2000)], "", 3),
    "more, without seconds": ("copy", [*SHORTENED, ("08 12:00", 1000)], "", 4),
    "corrected in a spreadsheet": ("copy", [*SHORTENED[:2], ("07 12:00", 30)], "", None),
    "an equal call a minute later": ("other", [("06 12:01", 2000)], "", 4),
    "renamed, to replace by its path": ("other", OTHER_COUNTS, "--replace", None),
    "renamed, in another zone": ("other", ALL, "--replace --tz Asia/Seoul", None),
    "the same, with the id": ("other", ALL, "--replace-import {id} --tz Asia/Seoul", 3),
    "renamed, with a call removed": ("other", OTHER_COUNTS[1:], "--replace-import {id}", 2),
    "an id that is no import's": ("other", OTHER_COUNTS, "--replace-import 0", None),
    "one count corrected": ("copy", [FIRST, (MIDDLE[0], 20), LAST], "", None),
    "one date corrected": ("log", [FIRST, MIDDLE, ("09 12:00:47", 3000)], "--replace", 3),
    "the same, with no option": ("log", [FIRST, MIDDLE, ("09 12:00:47", 3000)], "", None),
    "unchanged, in another zone": ("log", None, "--tz Asia/Seoul", 3),
    "another log with the same times": ("other", OTHER_COUNTS, "", 6),
    "the same, saved over the first": ("log", OTHER_COUNTS, "", None),
    "equal calls in the same minutes": ("other", EQUAL_CALLS, "", None),
    "the same, said to be others": ("other", EQUAL_CALLS, "--keep-earlier", 6),
    "only the latest calls": ("log", [MIDDLE, LAST, ("08 12:00:47", 1000)], "", 4),
}


@pytest.mark.parametrize(
    ("name", "rows", "options", "calls"), SECOND_FILES.values(), ids=SECOND_FILES
)
def test_a_second_file_replaces_the_first_only_if_that_is_certain(
    product, tmp_path, name, rows, options, calls
):
    product.run("import", file := own_log(tmp_path / "log", *ALL))
    before, (first,) = product.rows(), imports(product)
    file = own_log(tmp_path / name, *rows) if rows else file
    command = "import", file, "--format", "json", *options.format(**first).split()
    preview, done = (product.run(*command, *more, status=not calls) for more in (["--preview"], []))
    if calls:
        assert len(product.rows()) == calls
        assert json.loads(preview.stdout) == json.loads(done.stdout) | {"id": None}
    else:
        assert (product.rows(), imports(product)) == (before, [first])
        assert preview.stderr == done.stderr
        assert first["id"] in done.stderr or "no import '0'" in done.stderr


@pytest.mark.parametrize("rows", [ALL, [FIRST, *OTHER_COUNTS[1:]]])
def test_two_users_equal_calls_are_two_calls_and_no_undo_is_suggested(ledger, tmp_path, rows):
    ledger.run("import", own_log(tmp_path / "a", *ALL, user="ann"))
    done = ledger.run("import", own_log(tmp_path / "c", *rows, user="cat"))
    assert sorted(fields(ledger, "user")) == [("ann",)] * 3 + [("cat",)] * 3
    assert "undo" not in done.stderr


def test_a_copy_with_corrected_users_is_not_counted_twice(product, tmp_path):
    product.run("import", own_log(tmp_path / "log", *ALL))
    product.run("import", file := own_log(tmp_path / "copy", *ALL, user="ann"), status=1)
    product.run("import", file, "--replace-import", imports(product)[0]["id"])
    assert fields(product, "user") == [("ann",)] * 3


def test_an_undo_leaves_the_write_lock_free_between_its_pages(product, tmp_path, monkeypatch):
    product.run("import", own_log(tmp_path / "log", *ALL))
    left = []

    def write_meanwhile(seconds):
        assert seconds > 0.1  # SQLite's longest wait between two tries for a lock.
        with closing(sqlite3.connect(product.home / "ledger.db", timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
            left.append(other.execute("SELECT count(*) FROM calls").fetchone()[0])

    for module in ("imports", "undo"):
        monkeypatch.setattr(f"tokenbook.ledger.{module}.PAGE_CLAIMS", 1)
    monkeypatch.setattr("tokenbook.ledger.undo.time", SimpleNamespace(sleep=write_meanwhile))
    with open_context(product.home) as context:
        undo_import(context, imports(product)[0]["id"], apply=True)
    assert left == [2, 1, 0]


def test_a_whole_copy_without_seconds_lacks_no_call(ledger, tmp_path):
    rows = [("05 12:00:00", 1000), ("05 12:00:47", 1000)]
    ledger.run("import", own_log(tmp_path / "log", *rows))
    copy = own_log(tmp_path / "copy", *[(time[:-3], tokens) for time, tokens in rows])
    done = ledger.run("import", copy)
    assert "lacks" not in done.stderr
    assert "had some of these calls already. Its total changed by +$0.00" in done.stdout
    assert (undo(ledger, 0, "--apply")[0], len(ledger.rows())) == (0, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_without_seconds_is_the_same_calls_in_every_minute(ledger, tmp_path, order):
    rows = [(f"05 12:{minute:02}:{second}", 1000) for minute in range(60) for second in ("00", 47)]
    shortened = [(time[:-3], tokens) for time, tokens in rows[2:]]
    for name, own in [("log", rows), ("copy", shortened)][::order]:
        ledger.run("import", own_log(tmp_path / name, *own))
    assert len(ledger.rows()) == 120
    undo(ledger, [each["paths"][0][-4:] for each in imports(ledger)].index("/log"), "--apply")
    assert len(ledger.rows()) == 118


def test_replacing_a_file_leaves_another_log_with_the_same_times(product, tmp_path):
    product.run("import", own_log(tmp_path / "other", *OTHER_COUNTS))
    product.run("import", file := own_log(tmp_path / "log", *ALL))
    product.run("import", file, "--replace")
    assert len(product.rows()) == 6
    renamed = own_log(tmp_path / "renamed", *[(time, tokens + 2) for time, tokens in ALL])
    product.run("import", renamed, "--replace", status=1)
    product.run("import", renamed, "--replace-import", imports(product)[1]["id"])
    assert sorted(fields(product, "input_tokens"))[:2] == [(1001,), (1002,)]
    assert len(product.rows()) == 6


def test_a_rotated_log_keeps_its_earlier_calls_unless_it_is_to_replace_them(product, tmp_path):
    file = write(tmp_path / "log.jsonl", embedding(1000, 0))
    product.run("import", file)
    write(file, embedding(1000, 5))
    assert f"imports undo {imports(product)[0]['id']}" in product.run("import", file).stderr
    assert len(product.rows()) == 2
    ids = [each["id"] for each in imports(product)]
    unclear = product.run("import", "--replace", file, status=1).stderr
    assert all(each in unclear for each in ids) and len(product.rows()) == 2
    product.run("import", "--replace-import", ids[0], file)
    assert [row.time.minute for row in product.rows()] == [5]


def test_pruned_calls_stay_and_an_erased_name_does_not_come_back(ledger, tmp_path):
    file = write(tmp_path / "ann@example.com.jsonl", chat())
    ledger.add(call("chatcmpl-a", tags={"user": "ann@example.com"}))
    ledger.run("import", file)
    ledger.run("prune", "--user", "ann@example.com", "--apply")
    assert "ann@" not in json.dumps(imports(ledger))
    assert (
        "1 call cannot be taken out"
        in ledger.run("imports", "undo", imports(ledger)[0]["id"], "--apply").stdout
    )
    assert ledger.report()["total"]["cost_usd"] == "0.006"


@pytest.mark.system
def test_an_import_can_be_undone_after_the_ledger_has_moved(product, clickhouse):
    product.add(call("chatcmpl-a"))
    product.run("migrate", "--to", url := clickhouse.new_url())
    use_store(product.home, url)
    assert undo(product, 0, "--apply") == (1, 0, 0, "0.003")
