"""Times each feature once, through each interface, on a small ledger and on a crowded one.

`python -m bench.features FOLDER [WORD...]` times only the rows that have one of the words.
"""

import compileall
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import httpx

import tokenbook
from bench import cloud_bills, crowded, history, servers
from bench.crowded import MONTH, user

SMALL, LARGE, REPEATS = 400, 200_000, 5
_MEASURE = "import sys, bench.features as f; f.measure(f.Path(sys.argv[1]), sys.argv[2:])"
_CLOSE = f"close {MONTH} --accept bill,gap,unpriced"
COMMANDS = f"""\
--version
--help
budgets
status
report
report --by user,model
report --by tag:request --format csv
report --by key --where tag:team=data --since 30d --format json
calls
calls --where user=USER
show CALL
explain
savings
whatif --model gpt-5.4=gpt-5.4-mini --by user
budgets set evals limit_usd=50 period=month where.feature=evals action=block
allowances list plan
allowances set plan USER --limit 900
credits add plan USER 10 --id second
alerts check
keys create another
keys list
audit --kind key
prices search claude
prices own
prices set mine provider=openai model=mine input=2 output=8
run -- python ./program.py
run --save-baseline ./baseline.json -- python ./program.py
run --baseline ./baseline.json -- python ./program.py
reconcile openai --no-fetch --since 60d --until yesterday
bills list
revenue import ./revenue.csv
revenue list {MONTH}
margin {MONTH} --by user
billable {MONTH} --by user --markup 20
statement {MONTH} --by user --allocate
statement {MONTH} --by user --allocate -o ./statement.xlsx
{_CLOSE} --apply
backup ./backup.db
restore ./backup.db --apply
reconcile bedrock --file ./cur.csv
import ./litellm.csv
imports list""".splitlines()
READS = f"""\
/metrics
/api/overview
/api/explore.csv?by=user&split=
/api/search?q=00007
/api/budgets
/api/admin/budgets/plan/allowances
/api/admin/keys
/api/admin/prices
/api/admin/audit?kind=key
/api/admin/statements/{MONTH}?by=user""".splitlines()
_CHAT = {"model": servers.MODEL, "messages": [{"role": "user", "content": "Hello"}]}
_PROGRAM = """\
from urllib.request import Request, urlopen
urlopen(Request({url!r}, {body!r}.encode(), {{"content-type": "application/json"}})).read()
"""
_numbers = count()


def _response():
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    body = {"id": os.urandom(8).hex(), "object": "chat.completion", "created": int(time.time())}
    return body | {"model": "gpt-4o-mini", "choices": [], "usage": usage}


def _spans():
    def span(now):
        texts = {"operation.name": "chat", "provider.name": "openai", "request.model": "gpt-4o"}
        values = {name: {"stringValue": text} for name, text in texts.items()}
        values |= {f"usage.{side}_tokens": {"intValue": 900} for side in ("input", "output")}
        ids = {"traceId": os.urandom(16).hex(), "spanId": os.urandom(8).hex(), "name": "chat"}
        times = {"startTimeUnixNano": now - 10**9, "endTimeUnixNano": now}
        attributes = [{"key": f"gen_ai.{name}", "value": value} for name, value in values.items()]
        return ids | times | {"attributes": attributes}

    spans = [span(time.time_ns()) for _ in range(512)]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def _write_inputs(folder, calls):
    customers = (f"{user(number)},{MONTH},5" for number in range(calls // 4))
    (folder / "revenue.csv").write_text("\n".join(["customer,month,amount", *customers, ""]))
    history.write_log(folder / "litellm.csv", calls // 10)
    cloud_bills.write_csv(folder / "cur.csv", calls // 4)


def _run(*arguments, **environment):
    whole, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    done = subprocess.run(whole, input=b"", capture_output=True, env=environment, check=False)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(whole)} failed: {done.stderr.decode()}")
    return done.stdout.decode().strip()


def _command(*arguments):
    return _run("-m", "tokenbook", *arguments)


def _recording_program(**environment):
    program = f"import tokenbook; tokenbook.record({_response()}, provider='openai')"
    _run("-c", program, **environment)


def _commands(home, upstream):
    call = json.loads(_command("calls", "--limit", "1", "--format", "jsonl"))["id"]
    program = _PROGRAM.format(url=f"{upstream}/v1/chat/completions", body=json.dumps(_CHAT))
    (home.parent / "program.py").write_text(program)
    names = {"CALL": call, "python": sys.executable}
    for line in COMMANDS:
        words = (home.parent / w[2:] if w[:2] == "./" else w for w in line.split())
        named = [names.get(word) or str(word).replace("USER", user(7)) for word in words]
        yield f"`{line}`", partial(_command, *named)


def _python(upstream):
    exchange = {"url": "https://api.openai.com/v1/chat/completions", "status": 200}
    exchange |= {"time": f"{MONTH}-20T12:00:00Z", "body": json.dumps(_response())}
    chat = _CHAT | {"model": "gemini-2.5-flash-lite"}
    client = tokenbook.http_client(keys={"gemini": "none"})

    def tagged_call():
        with tokenbook.tags(user=user(next(_numbers))):
            client.post(f"{upstream}/v1/chat/completions", json=chat).raise_for_status()

    yield "A program that records one call", _recording_program
    yield "meter", lambda: tokenbook.meter(exchange)
    yield "record", lambda: tokenbook.record(_response(), provider="openai", user=user(1))
    yield "http_client, in tags", tagged_call
    yield "report", tokenbook.report
    yield "report by user", lambda: tokenbook.report("user")


def _http(proxy, dashboard, admin_key, key):
    client, admin = httpx.Client(timeout=120), tokenbook.Admin(dashboard, admin_key)

    def send(method, url, secret=key, body=None, **headers):
        headers["authorization"] = f"Bearer {secret}"
        client.request(method, url, json=body, headers=headers).raise_for_status()

    def call(number):
        name = {"x-tokenbook-user": user(number).encode()}
        send("POST", f"{proxy}/openai/v1/chat/completions", body=_CHAT, **name)

    def team_client():
        with tempfile.TemporaryDirectory() as home:
            _recording_program(TOKENBOOK_SERVER=proxy, TOKENBOOK_KEY=key, TOKENBOOK_HOME=home)

    def put_credit():
        admin.put_credit("plan", user(next(_numbers)), "third", amount_usd=1)

    price = {"provider": "openai", "model": "theirs", "output": 8}
    yield "A customer's first call", lambda: call(next(_numbers))
    yield "A later call", lambda: call(0)
    yield "/v1/key", lambda: send("GET", f"{proxy}/v1/key")
    yield "/v1/status", lambda: send("POST", f"{proxy}/v1/status")
    yield "/v1/traces, 512 spans", lambda: send("POST", f"{proxy}/v1/traces", body=_spans())
    yield "A team client that reports one call", team_client
    for path in READS:
        yield path, lambda path=path: send("GET", dashboard + path, admin_key)
    yield "Admin.get_allowance", lambda: admin.get_allowance("plan", user(next(_numbers)))
    yield (
        "Admin.put_credit",
        put_credit,
    )
    yield "Admin.put_key", lambda: admin.put_key(f"key-{next(_numbers)}")
    yield "Admin.put_price", lambda: admin.put_price("theirs", **price, input=next(_numbers))
    yield (
        "Admin.put_budget",
        lambda: admin.put_budget("all", limit_usd=next(_numbers), period="day"),
    )


def _timed(step):
    """Return the milliseconds of wall time, and of CPU in this process and its ended children."""

    def clocks():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    before = clocks()
    step()
    return [(after - earlier) * 1000 for after, earlier in zip(clocks(), before, strict=True)]


def measure(home, words):
    """Print a line for each feature. It has a process of its own, since `record` keeps state."""

    def time_all(interface, steps):
        for name, step in steps:
            if not words or any(word in f"{interface} {name}" for word in words):
                first, cpu = _timed(step)
                cell = f"{first:,.0f} ({cpu:,.0f})"
                if interface != "CLI":
                    later = median(_timed(step)[0] for _ in range(REPEATS if first < 500 else 1))
                    cell = f"{first:,.0f}, then {later:,.1f}"
                print(f"| {name} | {interface} |\t{cell}", flush=True)

    settings, port = (home / "tokenbook.toml").read_text(), servers.free_port()
    with servers.provider(home) as upstream:
        servers.write_settings(home, upstream, settings)
        time_all("CLI", _commands(home, upstream))
        creating = ("admin", "--role", "admin"), ("app",)
        keys = [_command("keys", "create", *options) for options in creating]
        with servers.tokenbook(home, upstream, port, settings) as server:
            servers.wait_for_port(port)
            proxy = server.url.partition("/openai")[0]
            time_all("HTTP", _http(proxy, f"http://127.0.0.1:{port}", *keys))
        time_all("Python", _python(upstream))


def _column(folder, calls, words):
    with tempfile.TemporaryDirectory() as scratch:
        home = shutil.copytree(crowded.cached_ledger(folder, calls), Path(scratch, "home"))
        _write_inputs(home.parent, calls)
        printed = _run("-c", _MEASURE, home, *words, TOKENBOOK_HOME=str(home))
    return dict(line.split("\t") for line in printed.splitlines())


def run(folder, words=()):
    compileall.compile_dir(Path(tokenbook.__file__).parent, quiet=1)  # As installing it does.
    small, large = (_column(folder, calls, words) for calls in (SMALL, LARGE))
    print("In ms. A command: wall time (CPU). The others: the first time, then later ones.\n")
    print(f"| Feature | Interface | {SMALL} calls | {LARGE:,} calls |\n| --- | --- | ---: | ---: |")
    for row, cell in small.items():
        print(f"{row} {cell} | {large[row]} |")
    print()


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2:])
