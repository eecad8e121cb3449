"""Writes `fixtures/` by running version 0.1.0 (commit 0b0eed5). The test suite does not run this.

    CHECKOUT/.venv/bin/python tests/released/write_fixtures.py CHECKOUT

The same traffic goes to a SQLite ledger and to a ClickHouse one, in two phases. The calls of the
`stored` phase reach the ledger. Those of the `journal` phase stay in the journal, because the
server is killed before it stores them. The backup and the export are of the SQLite ledger.
"""

import base64
import importlib
import json
import os
import re
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import inputs

FIXTURES = Path(__file__).resolve().with_name("fixtures")
CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "src")]
# The released checkout's own test support, not this one's.
products, providers, engines = (
    importlib.import_module(f"tests.support.{name}")
    for name in ("product", "provider", "clickhouse")
)

SETTINGS = """\
{store}timezone = "UTC"
prices = [
    {{ provider = "*", model = "plain-model", input = 2, output = 10 }},
    {{ provider = "*", model = "repriced-model", input = 2, output = {repriced_rate} }},
    {{ provider = "*", model = "output-only-model", input = 0, output = 10 }},
]

[providers]
openai = {{ base_url = "http://{address}", key_env = "PROVIDER_KEY" }}
anthropic = {{ base_url = "http://{address}" }}
openrouter = {{ base_url = "http://{address}" }}

[bodies]
store = true
features = ["stored-prompt"]
keep_days = 3660

[alerts]
notify = ["json://{address}/alerts"]
off = [{rules_off}"forecast", "spike", "errors", "silence", "gap"]

[[budgets]]
name = "watched"
limit_usd = 0.003
period = "total"
where = {{ session = "alerted" }}
action = "block"

[[budgets]]
name = "tiny"
limit_usd = 0.01
period = "total"
where = {{ feature = "tiny" }}
action = "block"

[[budgets]]
name = "each-user"
limit_usd = 1
period = "total"
per = "user"
where = {{ feature = ["tiny", "limited"] }}
action = "block"

[[budgets]]
name = "raised"
limit_usd = {raised_limit}
period = "total"
where = {{ feature = "raised" }}
action = "block"

[[budgets]]
name = "holding"
limit_usd = 1
period = "total"
where = {{ feature = "holding" }}
action = "block"
"""
# Makes the calls in its argument through `track()`, to the team's server if one is named.
TRACKED_PROGRAM = """
    import json, sys, httpx, tokenbook
    url, calls, options = json.loads(sys.argv[1])
    with tokenbook.track(**options):
        for tags, body, status in calls:
            with tokenbook.tags(**tags):
                assert httpx.post(url, json=body).status_code == status, tags
"""
CREATE_KEY = """
    import os, sys
    from tokenbook.__main__ import main
    digit, urandom = sys.argv.pop(1), os.urandom
    os.urandom = lambda size: bytes.fromhex(digit * 48) if size == 24 else urandom(size)
    main()
"""


def call(name, status=200, model="plain-model", cap=100, answer=None, **tags):
    """Tags, a request that tells the provider what to answer, and the expected status."""
    body = {
        "model": model,
        "max_tokens": cap,
        "messages": [{"role": "user", "content": "What is 2 + 2?"}],
        "answer": answer or inputs.response(name, model=model),
    }
    return {"session": name, **tags}, body, status


def with_output(record, output_tokens, revision):
    """Another result for the same call. The server prices it from its charges' quantities."""
    charges = [
        [model, kind, output_tokens if kind == "output" else quantity, *rest]
        for model, kind, quantity, *rest in record["charges"]
    ]
    return record | {"output_tokens": output_tokens, "charges": charges, "revision": revision}


class Traffic:
    """Fills one home folder."""

    def __init__(self, home, provider, store_url):
        home.mkdir()
        self.product, self.provider, self.store_url = products.Product(home), provider, store_url
        self.server, self.in_flight = None, threading.Semaphore(0)
        # The last result that the team's client sent for each call, and the client's session.
        self.results = {}
        # What the client sends once the server has been upgraded.
        self.late_reports = []
        provider.answer = self.answer

    def answer(self, visit):
        if (answer := visit.json().get("answer", {})) == "never":
            self.in_flight.release()
            visit.is_hung_up_on(within=600)
        else:
            visit.reply(answer)

    def relay(self, report):
        """Passes a client's report on, less the results that must only come after the upgrade."""
        records = []
        for record in report.get("records", []):
            if record.get("revision"):
                self.results[record["session"]] = report["session"], record
            if not (record.get("revision") and "-late-" in record["session"]):
                records.append(record)
        return self.report(report | {"records": records, "is_last": False})

    def report(self, report):
        key = {"authorization": f"Bearer {inputs.secret('team')}"}
        received = self.server.request("/v1/ledger", report, key)
        assert received.status == 200 and b"complaint" not in received.body, received.body
        return received.body

    def configure(self, rules_off=inputs.RULES_OFF_UNTIL_THE_UPGRADE, rate=20, limit=0.01):
        (self.product.home / "tokenbook.toml").write_text(
            SETTINGS.format(
                store=f'store = "{self.store_url}"\ncounters = "local"\n' if self.store_url else "",
                address=self.provider.url.removeprefix("http://"),
                rules_off=rules_off,
                repriced_rate=rate,
                raised_limit=limit,
            )
        )

    @contextmanager
    def serving(self):
        """Ends as `kill -9` does."""
        options = "--port", "0", "--workers", "1", "--no-dashboard"
        with self.product.listening("serve", *options) as self.server:
            yield

    def proxy(self, *calls, path="/openai/v1/chat/completions", key=None):
        for tags, body, status in calls:
            headers = {f"x-tokenbook-{name}": value for name, value in tags.items()}
            headers["authorization"] = f"Bearer {inputs.secret(key) if key else 'dummy'}"
            if body["answer"] == "never":
                connection = self.server.send(path, body, headers)
                threading.Thread(target=connection.sock.recv, args=(1,), daemon=True).start()
                assert self.in_flight.acquire(timeout=60)
            else:
                received = self.server.request(path, body, headers)
                assert received.status == status, (tags, received.body)

    def track(self, *calls, **options):
        url = f"{self.provider.url}/v1/chat/completions"
        self.product.python(TRACKED_PROGRAM, json.dumps([url, calls, options]))

    def team(self, *calls):
        with providers.Provider() as relay:
            relay.answer = lambda visit: visit.reply(self.relay(visit.json()))
            self.track(*calls, server=relay.url, key=inputs.secret("team"))

    def another_result(self, name, output_tokens=100, revision=2):
        session, record = self.results[name]
        return {"session": session, "records": [with_output(record, output_tokens, revision)]}

    def write(self):
        self.configure(rules_off="")
        self.create_keys()
        with self.serving():
            self.proxy(call("alerted"), call("alerted", 402))
        self.product.run("alerts", "check")

        self.configure()
        with self.serving():
            self.track(call("tracked-stored", user="ann"))
            self.proxy(call("rejected-raised", 402, cap=2000, feature="raised"))
            self.proxy(call("key-rejected", 403, model="repriced-model"), key="search")
            self.proxy(call("key-rejected", 401), key="revoked")
            self.team(call("team-repriced", model="repriced-model"), call("team-merged"))
            self.late_reports.append(self.another_result("team-repriced"))
            self.live_calls("stored", user="ann", rejected_by_tiny=2)
        self.maintain()

        with ExitStack() as until_killed, self.serving():
            time.sleep(3)  # For the server's first checks to end.
            if not self.store_url:  # A worker stores journals too, unless the ledger is locked.
                ledger = sqlite3.connect(self.product.home / "ledger.db")
                until_killed.enter_context(closing(ledger)).execute("BEGIN IMMEDIATE")
            self.server.process.suspend()  # This process stores journals. Its worker goes on.
            self.track(call("tracked-journal", user="bob"))
            self.live_calls("journal", user="bob", rejected_by_tiny=1)

    def create_keys(self):
        for name, options in {
            "search": ["--tag", "team=search", "--model", "plain-*"],
            "team": ["--ledger-only"],
            "revoked": [],
        }.items():
            digit = inputs.KEY_DIGITS[name]
            done = self.product.python(CREATE_KEY, digit, "keys", "create", name, *options)
            assert done.stdout.strip() == inputs.secret(name)
        self.product.run("keys", "revoke", "revoked")

    def live_calls(self, phase, user, rejected_by_tiny):
        self.proxy(call(f"proxied-{phase}", feature="stored-prompt"), key="search")
        stated = inputs.response(f"stated-{phase}", 200, "stated-model", 2000, cost=0.008)
        self.proxy(
            call(f"stated-{phase}", model="stated-model", answer=stated, feature="stated"),
            path="/openrouter/v1/chat/completions",
        )

        # Both budgets cover these calls, and only `tiny` rejects them.
        by_tiny = call(f"rejected-tiny-{phase}", 402, cap=2000, feature="tiny", user="cy")
        by_user = call(f"rejected-user-{phase}", 402, cap=200_000, feature="limited", user=user)
        unpriced = call(f"rejected-unpriced-{phase}", 402, f"mystery-{phase}", feature="limited")
        self.proxy(*[by_tiny] * rejected_by_tiny, by_user, unpriced)
        no_model = call(f"rejected-no-model-{phase}", 402, model=None, feature="limited")
        self.proxy(no_model, path="/anthropic/v1/messages")

        held = {"model": "output-only-model", "cap": 1000, "feature": "holding"}
        names = (f"team-{kind}-{phase}" for kind in ("resent", "twice", "outbid", "shared"))
        self.team(*map(call, names), by_user, call(f"team-late-{phase}", **held))
        for output_tokens, revision in (300, 3), (50, 4):
            self.report(self.another_result(f"team-twice-{phase}", output_tokens, revision))
        self.late_reports += [
            self.another_result(f"team-late-{phase}"),
            self.another_result(f"team-resent-{phase}"),
            self.another_result(f"team-twice-{phase}", 200, revision=5),
            self.another_result(f"team-outbid-{phase}", 400),
        ]
        self.proxy(call(f"in-flight-{phase}", answer="never", **held))
        for lease in self.product.home.glob("journal/*.lease"):  # The client is still alive.
            os.utime(lease, (time.time() + 3600,) * 2)

    def maintain(self):
        """Imports, reprices, reconciles, prunes and erases."""
        stated = inputs.response("stated-imported", model="stated-model", cost=0.004)
        openrouter = "https://openrouter.ai/api/v1/chat/completions"
        lines = [
            inputs.exchange("imported", "2026-11-10"),
            inputs.exchange("repriced", "2026-11-11", inputs.response("r", model="repriced-model")),
            inputs.exchange("stated-imported", "2026-11-12", stated, openrouter, feature="stated"),
            inputs.exchange("team-merged", "2026-11-13"),
            inputs.PRUNED_CALLS,
            inputs.ERASED_CALL,
        ]
        self.product.run("import", "-", input="".join(lines))
        self.configure(rate=30, limit=5)
        self.product.run("reprice", "--apply")
        Path("bill.csv").write_text(
            "date,item,amount\n2026-11-01,plain-model,1.25\n2026-11-30,plain-model,0.50\n"
        )
        self.product.run("reconcile", "openai", "--file", "bill.csv")
        self.product.run("prune", "--before", "2026-11-01", "--apply")
        self.product.run("prune", "--user", inputs.ERASED_USER, "--apply")


def sqlite_literal(value):
    if isinstance(value, bytes):
        is_text = re.fullmatch(rb"[ -~]+", value)
        return f"CAST({sqlite_literal(value.decode())} AS BLOB)" if is_text else f"X'{value.hex()}'"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def sqlite_dump(path):
    """Triggers come after the rows, so that restoring fires none."""
    with closing(sqlite3.connect(path)) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        lines = ["PRAGMA journal_mode = WAL", "BEGIN", f"PRAGMA user_version = {version}"]
        schema = "SELECT type, name, sql FROM sqlite_schema WHERE name NOT LIKE 'sqlite%'"
        for kind, name, sql in db.execute(f"{schema} ORDER BY type != 'table', rowid").fetchall():
            lines.append(sql)
            for row in db.execute(f"SELECT * FROM {name}") if kind == "table" else ():
                lines.append(f"INSERT INTO {name} VALUES ({','.join(map(sqlite_literal, row))})")
    return ";\n".join([*lines, "COMMIT;\n"])


def clickhouse_dump(engine, database):
    """Every version of every row, as a server has them before its background merges."""

    def ask(sql):
        url = f"http://127.0.0.1:{engine.port}/?database={database}"
        sign_in = base64.b64encode(f"tester:{engines.PASSWORD}".encode()).decode()
        request = urllib.request.Request(url, sql.encode(), {"Authorization": f"Basic {sign_in}"})
        with urllib.request.urlopen(request) as answer:
            return answer.read()

    statements = []
    tables = ask(
        "SELECT name, engine, formatQuery(create_table_query) FROM system.tables "
        f"WHERE database = '{database}' ORDER BY engine = 'View', name FORMAT JSONCompactEachRow"
    )
    for name, kind, sql in map(json.loads, tables.splitlines()):
        statements.append(sql.replace(f"{database}.", ""))
        if kind != "View" and (values := ask(f"SELECT * FROM {name} FORMAT Values")):
            escaped = re.sub(rb"[^ -~]", lambda byte: b"\\x%02x" % byte[0][0], values).decode()
            rows = escaped.replace("),(", "),\n(")
            statements.append(f"INSERT INTO {name} SETTINGS optimize_on_insert = 0 VALUES\n{rows}")
    return ";\n".join(statements) + ";\n"


def save(home, target, placeholders):
    """Copies a home folder, with each SQLite file as a dump, less the locks named after ports."""
    for file in sorted(filter(Path.is_file, home.rglob("*"))):
        if file.name.endswith(("-wal", "-shm")) or file.parent.name == "proxies":
            continue
        copy = target / file.relative_to(home)
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = file.read_bytes()
        if content.startswith(b"SQLite format 3"):
            copy, content = copy.with_name(f"{copy.name}.sql"), sqlite_dump(file).encode()
        for text, placeholder in placeholders.items():
            content = content.replace(text.encode(), placeholder.encode())
        copy.write_bytes(content)


def write_store(name, work, provider, store_url=None):
    traffic = Traffic(work / name, provider, store_url)
    traffic.write()
    placeholders = {provider.url.removeprefix("http://"): inputs.PROVIDER_ADDRESS}
    if store_url:
        placeholders[store_url] = inputs.STORE_URL
        placeholders[store_url.partition("@")[2]] = "db.example.com:8123/tokenbook"
    save(work / name, FIXTURES / name, placeholders)
    reports = "".join(json.dumps(report) + "\n" for report in traffic.late_reports)
    (FIXTURES / f"{name}-late-reports.jsonl").write_text(reports)
    return traffic.product, placeholders


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    os.environ.clear()
    with tempfile.TemporaryDirectory() as folder, providers.Provider() as provider:
        work = Path(folder)
        os.chdir(work)
        os.environ.update(HOME=folder, PYTHONPATH=str(CHECKOUT / "src"), PROVIDER_KEY="dummy")

        product, placeholders = write_store("sqlite", work, provider)
        product.run("export", "--output", FIXTURES / "export.jsonl")
        product.run("backup", work / "backup")
        save(work / "backup", FIXTURES / "backup", placeholders)

        with engines.ClickHouse(work / "engine") as engine:
            write_store("clickhouse", work, provider, f"{engine.base_url}/released_ledger")
            dump = clickhouse_dump(engine, "released_ledger")
            # A prune names its machine and home folder.
            dump = dump.replace(f"{socket.gethostname()}:{work / 'clickhouse'}", "HOST:HOME")
            (FIXTURES / "clickhouse.sql").write_text(dump)

    for ledger in "sqlite/ledger.db.sql", "clickhouse.sql":
        stored = re.findall(r"[a-z-]+-journal\b", (FIXTURES / ledger).read_text())
        assert not stored, f"{ledger} has calls that should only be in the journal: {set(stored)}"
    (FIXTURES / "written-at.txt").write_text(f"{int(time.time())}\n")


if __name__ == "__main__":
    main()
