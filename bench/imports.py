"""Measures `tokenbook import` on exchanges, and compares it with ccusage on agent logs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from bench.agent_logs import CALLS_PER_SESSION, log_path, write_logs
from bench.in_process import write_exchanges
from bench.servers import PEER_ENVIRONMENTS

CCUSAGE = "ccusage@20.0.24"
EXCHANGES = 100_000
SESSIONS = {"claude": 300, "codex": 100, "gemini": 100}
ROUNDS = 3
TOKENBOOK = [sys.executable, "-m", "tokenbook"]
# A child's peak memory starts at its parent's, so a small process starts each command.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
megabytes = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print("\\n", time.perf_counter() - began, used.ru_utime + used.ru_stime, megabytes)
"""


class Run(NamedTuple):
    """A command's output and resource use."""

    output: str
    seconds: float
    cpu_seconds: float
    megabytes: float


def measured(command, home, ledger=None):
    """Run a command in a clean environment, so that no real log or ledger can be found."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TZ": "UTC"}
    environment["TOKENBOOK_HOME"] = str(ledger or home / "ledger")
    done = subprocess.run(
        [sys.executable, "-c", _MEASURE, *map(str, command)],
        env=environment,
        cwd=home,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr}")
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    return Run(output, *map(float, figures.split()))


def write_embeddings(path, calls):
    """Write exchanges whose responses have no id."""
    start = datetime(2026, 10, 1, tzinfo=UTC)
    with path.open("w") as file:
        for number in range(calls):
            usage = {"prompt_tokens": 100 + number % 900, "total_tokens": 100 + number % 900}
            body = {"object": "list", "model": "text-embedding-3-small", "usage": usage}
            moment = start + timedelta(days=90 * number / calls)
            line = {"url": "https://api.openai.com/v1/embeddings", "status": 200}
            print(
                json.dumps(line | {"time": moment.isoformat(), "body": json.dumps(body)}), file=file
            )


def _warm_prices(home):
    """The first use compiles the price list, once for each installation."""
    measured([*TOKENBOOK, "prices", "gpt-5.4"], home, home / "warm")


def exchanges(folder):
    _warm_prices(folder)
    print("| Exchanges | Lines | A second | CPU a line | Peak memory | Second run |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    file, ledger = folder / "exchanges.jsonl", folder / "ledger"
    for title, write in (("With response ids", write_exchanges), ("With none", write_embeddings)):
        for lines in (EXCHANGES, 10 * EXCHANGES):
            write(file, lines)
            first, second = (measured([*TOKENBOOK, "import", file], folder) for _ in range(2))
            if not (first.output.startswith(f"{lines:,} added") and second.output[0] == "0"):
                raise SystemExit(f"Wrong counts: {first.output} and then {second.output}")
            print(
                f"| {title} | {lines:,} | {lines / first.seconds:,.0f} "
                f"| {first.cpu_seconds / lines * 1e6:.0f} µs | {first.megabytes:.0f} MB "
                f"| {second.seconds:.2f} s |",
                flush=True,
            )
            shutil.rmtree(ledger)
    print()


def _ccusage():
    prefix = PEER_ENVIRONMENTS / CCUSAGE
    command = prefix / "node_modules/.bin/ccusage"
    if not command.exists():
        install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", prefix, CCUSAGE]
        subprocess.run(install, check=True)
    return command


def _check_tokens(agent, ours, theirs):
    total, peer = json.loads(ours.output)["total"], json.loads(theirs.output)["totals"]
    counted = total["input_tokens"] + total["output_tokens"], total["cache_read_tokens"]
    if counted != (peer["totalTokens"], peer["cacheReadTokens"]):
        raise SystemExit(f"The two disagree on {agent}: {total} and {peer}")


def _add_calls(home, agent):
    """Add a session, and let the latest one go on, as between two imports."""
    write_logs(home, agent, 1, first=SESSIONS[agent])
    write_logs(home, agent, 1, first=SESSIONS[agent] - 1, calls=CALLS_PER_SESSION + 20)


def _round(home, agent, ccusage):
    """Time a first import, one with nothing new and one with a little, and ccusage."""
    ours, theirs = (
        [*TOKENBOOK, "import", "--agents"],
        [ccusage, agent, "daily", "--offline", "--json"],
    )
    peer, first, second = (measured(command, home) for command in (theirs, ours, ours))
    _add_calls(home, agent)
    third = measured(ours, home)
    report = measured([*TOKENBOOK, "report", "--format", "json"], home)
    _check_tokens(agent, report, measured(theirs, home))
    shutil.rmtree(home / "ledger")
    log_path(home, agent, SESSIONS[agent]).unlink()
    write_logs(home, agent, 1, first=SESSIONS[agent] - 1)
    return first, second, third, report, peer


def agents(folder):
    if not shutil.which("npm"):
        print("Agent logs are not timed: npm, which installs ccusage, is not on the PATH.\n")
        return
    ccusage = _ccusage()
    print(
        "| Logs | Calls | Size | First import | Nothing new | 120 new calls | `report` "
        f"| {CCUSAGE} | First import, as a multiple |"
    )
    print("| --- |" + " ---: |" * 8)
    for agent, sessions in SESSIONS.items():
        home = folder / agent
        size = write_logs(home, agent, sessions)
        _warm_prices(home)
        os.sync()  # Or else the first commit would wait for the logs to reach the disk.
        columns = list(zip(*(_round(home, agent, ccusage) for _ in range(ROUNDS)), strict=True))
        seconds = [statistics.median(run.seconds for run in runs) for runs in columns]
        cells = [
            f"{wall:.2f} s ({statistics.median(run.cpu_seconds for run in runs):.2f})"
            for wall, runs in zip(seconds, columns, strict=True)
        ]
        sizes = f"{sessions * CALLS_PER_SESSION:,} | {size / 1e6:.0f} MB"
        multiple = seconds[0] / seconds[-1]
        print(f"| {agent} | {sizes} | {' | '.join(cells)} | {multiple:.1f} |", flush=True)
        shutil.rmtree(home)
    print("\nWhole processes, with CPU seconds in brackets. Both count the same tokens.\n")
