"""Records wait in the spool until some process delivers them, once."""

import json
import socket
import subprocess
import sys
import threading
import urllib.request

import pytest

from tests.remote.programs import COST, KEY, NO_THREAD, ON_REQUEST, PRELUDE, alone, finished, step
from tests.support.budgets import budget
from tests.support.product import Product, eventually
from tests.support.provider import Provider
from tokenbook.keys.store import create_key, revoke_key
from tokenbook.model.periods import DAY_MS, now_ms

pytestmark = pytest.mark.system
forks = pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")

# With no exit handler either, records stay in the spool as they would after `kill -9`.
NEVER_SENDS = NO_THREAD + "SpooledJournal.close = lambda *_, **__: None"
RECORD = """
def record(tokens, **options):
    usage = {"prompt_tokens": tokens, "completion_tokens": 0}
    tokenbook.record(usage, provider="openai", model="case-model", **options)
"""


@pytest.fixture
def client(tmp_path):
    """Returns the commands of the machine that the `program` fixture uses."""

    def with_key(team, key="service"):
        product = Product(tmp_path / "client")
        product.environment |= {
            "TOKENBOOK_SERVER": team.server.url,
            "TOKENBOOK_KEY": team.secrets[key],
            "SESSION": team.session,
            "PROVIDER": team.upstream.url,
        }
        return product

    return with_key


def spools(product):
    return json.loads(product.run("spool", "--format", "json").stdout)["spools"]


def counts(product):
    return [(s["key"], s["waiting_calls"], s["rejected_calls"]) for s in spools(product)]


def journal_files(product):
    return list(product.home.glob("spool/*/journal/*"))


@forks
def test_celery_with_recycled_workers(team, client, tmp_path):
    (tmp_path / "queue").mkdir()
    (tmp_path / "tasks.py").write_text(f"""{PRELUDE}
import celery
app = celery.Celery(broker="filesystem://")
folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), "queue")
app.conf.broker_transport_options = folders | {{"polling_interval": 0.05}}
app.conf.worker_prefetch_multiplier = 0
task = app.task(name="ask")(ask)
if __name__ == "__main__":
    [task.delay() for _ in range(20)]
""")
    options = {"cwd": tmp_path, "env": client(team).environment}
    subprocess.run([sys.executable, "tasks.py"], check=True, **options)
    arguments = "-m celery -A tasks worker -c 4 --max-tasks-per-child 2 --without-mingle"
    with subprocess.Popen([sys.executable, *arguments.split()], **options) as worker:
        try:
            eventually(lambda: len(team.upstream.visits) == 20, seconds=50)
        finally:
            worker.terminate()
    assert team.rows("cost_status", "cost_nanos") == [("priced", COST)] * 20
    assert journal_files(client(team)) == []


@forks
def test_gunicorn_with_recycled_workers(team, client, tmp_path):
    application = "def app(environ, start):\n    start(f'{ask()} OK', [])\n    return []\n"
    (tmp_path / "site_app.py").write_text(PRELUDE + application)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = "-m gunicorn --preload -w 2 --max-requests 2 --no-control-socket site_app:app"
        command = [sys.executable, *arguments.split(), "-b", f"fd://{listener.fileno()}"]
        options = {"cwd": tmp_path, "env": client(team).environment}
        with subprocess.Popen(command, pass_fds=[listener.fileno()], **options) as server:
            try:
                for _ in range(7):
                    urllib.request.urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}").close()
            finally:
                server.terminate()
    assert team.rows("cost_nanos") == [(COST,)] * 7


@forks
def test_a_child_that_leaves_by_os_exit_sends_its_own_records(team, program):
    text = """
    if not os.fork():
        ask()
        os._exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    input()
    """
    parent = program(team, text, before=NO_THREAD)
    assert parent.stdout.readline() == "7\n"
    assert team.rows("cost_nanos") == [(COST,)]


def test_a_sibling_delivers_what_a_killed_process_left(team, program, client):
    sibling = program(team, ON_REQUEST)
    assert step(sibling, "sibling") == "200"
    victim = program(team, ON_REQUEST, before=NEVER_SENDS)
    assert step(victim, "answered") == "200"
    arrived, over = threading.Event(), threading.Event()
    team.upstream.answer = lambda _: (arrived.set(), over.wait(50))
    print("cut", file=victim.stdin, flush=True)
    assert arrived.wait(30)
    assert "Running programs have" in client(team).run("spool", "send").stdout
    victim.kill()
    over.set()
    expected = [("answered", "final"), ("cut", "missing"), ("sibling", "final")]
    eventually(lambda: team.rows("feature", "usage_status") == expected)
    finished(sibling)
    assert journal_files(client(team)) == []


def test_racing_processes_deliver_each_record_once(team, program, client):
    text = "from tokenbook.remote import spool\nspool.SEGMENT_BYTES = 50_000\n"
    text += f"{RECORD}for tokens in range(700): record(tokens)"
    for process in [program(team, text, before=NEVER_SENDS) for _ in range(2)]:
        finished(process)
    assert counts(client(team)) == [("service", 1400, 0)]
    for process in [program(team, "") for _ in range(3)]:
        assert finished(process) == ([], "")
    assert sorted(team.rows("input_tokens")) == [(n // 2,) for n in range(1400)]
    assert journal_files(client(team)) == []


def test_a_job_during_an_outage_obeys_the_last_budgets_and_its_rows_arrive_later(
    product, provider, program, client
):
    settings, secret = budget(where='{ feature = "held" }'), create_key(product.home, "a")[1]
    with product.serving(provider.url, settings=settings) as server:
        team = alone(server, provider, secret)
        finished(program(team, ""))
    text = f"""
    import time
    time.time_ns = lambda now=time.time_ns: now() - {40 * DAY_MS} * 10**6
    from tokenbook.metering import recorder
    recorder.now_ms = lambda: time.time_ns() // 10**6
    for feature in ("held", "free"):
        with tokenbook.tags(feature=feature) as spent:
            print(ask())
    print(spent.cost_usd * 10**9 // 1)
    """
    began = now_ms() - 40 * DAY_MS
    printed, stderr = finished(program(team, text))
    ended = now_ms() - 40 * DAY_MS
    assert printed == ["503", "200", str(COST)] and "is still missing 2 calls" in stderr

    machine = client(team)
    assert "cannot be reached" in machine.run("spool", "send", status=1).stderr
    assert server.url in machine.run("doctor").stdout and counts(machine) == [("a", 2, 0)]
    for path in (machine.home / "spool", *machine.home.glob("spool/**/*")):
        assert sys.platform == "win32" or path.stat().st_mode & 0o077 == 0
        assert secret[4:20] not in (str(path) if path.is_dir() else path.read_text())

    with product.serving(provider.url, "--port", str(server.port), settings=settings):
        machine.python("import tokenbook; tokenbook.track()")
    rows = product.rows()
    assert [(r.feature, r.status, r.cost_nanos) for r in rows] == [
        ("held", 503, 0),
        ("free", 200, COST),
    ]
    assert all(began <= row.time_ms <= ended for row in rows) and spools(machine) == []


def test_a_server_that_never_responds_is_an_outage(away, program):
    impatient = (
        "from tokenbook.remote import client as c; c.TIMEOUT_SECONDS, c.SLOW_SECONDS = .2, 0"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        away.server.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert finished(program(away, "print(ask(), ask())", before=impatient))[0] == ["200", "200"]


def test_records_go_only_to_their_own_server_under_their_own_key(team, program, client):
    finished(program(team, "ask()", before=NEVER_SENDS))
    finished(program(team, "ask()", key="other"))
    with Provider() as stranger:
        stranger.answer = lambda visit: visit.respond({"terms_mark": ""})
        finished(program(team, "", TOKENBOOK_SERVER=stranger.url))
    assert stranger.visits and not any(b"records" in visit.body for visit in stranger.visits)
    assert team.rows("key") == [("other",)]
    assert "Sent 1 call" in client(team).run("doctor").stdout
    assert team.rows("key") == [("other",), ("service",)]


def test_a_revoked_keys_records_wait_for_its_replacement(product, provider, program, client):
    secrets = {name: create_key(product.home, name)[1] for name in ("a", "b", "c", "d")}
    with product.serving(provider.url) as server:
        team = alone(server, provider, None)
        team.secrets = secrets
        for process in [program(team, "ask()", name, NEVER_SENDS) for name in "abc"]:
            finished(process)
        for name in "abc":
            revoke_key(product.home, name)
        secrets["new"] = create_key(product.home, "a")[1]
        headers = {"x-tokenbook-key": secrets["new"]}
        eventually(lambda: server.request("/v1/ledger", {"session": "s"}, headers).status == 200)
        assert "was revoked" in client(team, "a").run("spool", "send", status=1).stderr
        # The last known budgets are for an outage, and do not keep a revoked key working.
        assert finished(program(team, "print(ask())", key="c"))[0] == ["401"]

        finished(program(team, "", key="new"))
        assert [row.key for row in product.rows()] == ["a"]
        machine = client(team, "d")
        left = {spool["key"]: spool["id"] for spool in spools(machine)}
        assert "Sent 1 call" in machine.run("spool", "send", left["b"]).stdout
        assert "would delete 2 calls" in machine.run("spool", "discard", left["c"]).stdout
        assert counts(machine) == [("c", 2, 0)]
        machine.run("spool", "discard", left["c"], "--apply")
        assert "No spool has that id" in machine.run("spool", "send", "..", status=1).stderr
    assert sorted(row.key for row in product.rows()) == ["a", "d"] and spools(machine) == []


def test_a_rejected_or_damaged_record_is_kept_and_blocks_no_other(team, program, client):
    text = f"{RECORD}for n in range(9): record(n, time='2099-01-01T00:00Z' if n == 4 else None)"
    finished(program(team, text, before=NEVER_SENDS))
    machine = client(team)
    (segment,) = machine.home.glob("spool/*/journal/*.jsonl")
    segment.write_bytes(b"\0\xff damaged\n" + segment.read_bytes() + b'{"v":2,"id":"half')
    stderr = finished(program(team, ""))[1]
    assert "in the future" in stderr and "rejected 1 call" in stderr and "cannot be read" in stderr
    assert team.rows("input_tokens") == [(n,) for n in range(9) if n != 4]
    assert "in the future" in machine.run("spool", "send", status=1).stderr
    assert counts(machine) == [("service", 0, 2)]


def test_a_gateways_size_limit_loses_nothing(team, program, client):
    def forward(visit):
        if len(visit.body) > 4000:
            return visit.respond("<html>", 413)
        key = {"x-tokenbook-key": team.secrets["service"]}
        return visit.respond(json.loads(team.server.request("/v1/ledger", visit.body, key).body))

    with Provider() as gateway:
        gateway.answer = forward
        text = f"{RECORD}for tokens in range(30): record(tokens)\nprint(tracking.flush())"
        process = program(team, text, before=NEVER_SENDS, TOKENBOOK_SERVER=gateway.url)
        assert finished(process) == (["True"], "")
    assert len(team.rows("id")) == 30 and spools(client(team)) == []


def test_a_server_that_rejects_every_report_costs_no_record(provider, program, client):
    with Provider() as server:
        server.answer = lambda visit: visit.respond({"error": {"message": "no."}}, 400)
        team = alone(server, provider, KEY)
        finished(program(team, f"{RECORD}record(1), record(2)"))
    assert counts(client(team)) == [(None, 2, 0)]


def test_a_full_spool_keeps_what_it_has_and_counts_what_is_lost(away, program, client):
    text = f"""{RECORD}
from tokenbook.remote import spool
from tokenbook.sdk import buffered_journal
spool.MAX_SPOOL_BYTES, spool.SEGMENT_BYTES, buffered_journal.MAX_WAITING_CALLS = 50_000, 5000, 10
for tokens in range(300): record(tokens)
os._exit(0)
"""
    stderr = finished(program(away, text))[1]
    ((_, kept, _),) = counts(client(away))
    assert 0 < kept < 300 and f" {300 - kept} calls were lost" in stderr and "its limit" in stderr
    assert sum(file.stat().st_size for file in journal_files(client(away))) < 56_000


def test_with_nowhere_to_spool_records_are_sent_from_memory(team, program, client, tmp_path):
    (tmp_path / "client").mkdir()
    (tmp_path / "client/spool").touch()
    stderr = finished(program(team, "ask(), ask(); os._exit(0)"))[1]
    assert "cannot be written" in stderr and "were lost" not in stderr
    assert team.rows("cost_nanos") == [(COST,)] * 2


@pytest.mark.parametrize(
    ("can_spool", "summary"), [(True, "The spool has 2 calls"), (False, "2 calls were lost, since")]
)
def test_the_summary_of_a_run_says_what_the_server_lacks(away, client, can_spool, summary):
    machine = client(away)
    machine.environment["OPENAI_BASE_URL"] = f"{away.upstream.url}/v1"
    if not can_spool:
        machine.home.mkdir()
        (machine.home / "spool").touch(), (machine.home / "proxies").touch()
    # One call goes through the run's proxy, and the other is seen only by the tracker.
    text = f"{PRELUDE}print(ask(), ask(os.environ['OPENAI_BASE_URL'][:-3])); os._exit(0)"
    done = machine.run("run", "--", sys.executable, "-uc", text)
    assert done.stdout == "200 200\n" and summary in done.stderr
    assert "tokenbook: the calls are recorded" not in done.stderr
