"""CPU per call of tokenbook and its peers, taking turns under the same load."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from decimal import Decimal

from bench import servers
from bench.load import chat_request, run_load

PROXIES = {
    "tokenbook": servers.tokenbook,
    "TensorZero": servers.tensorzero,
    "LiteLLM": servers.litellm,
}
# The request's size, whether it streams, and how many connections are kept busy.
WORKLOADS = {
    "2 KB request": (2_000, False, 16),
    "200 KB request": (200_000, False, 16),
    "200-chunk stream": (2_000, True, 32),
    "2 KB, one connection": (2_000, False, 1),
}
# Long enough for tokenbook to have stored every call, so that storing is counted.
SETTLE_SECONDS = 1.2
# 372 fresh, 128 cached and 200 output tokens at $0.75, $0.075 and $4.50 a million.
COST_OF_A_CALL = Decimal("0.0011886")


def measure(server, workload, seconds, requests=None):
    size, stream, connections = workload
    request = requests or chat_request(server.url, server.model, size, stream)
    before = server.cpu_seconds()
    latencies = run_load(server.url, request, connections, seconds)
    time.sleep(SETTLE_SECONDS)
    return len(latencies), (server.cpu_seconds() - before) / len(latencies), latencies


def check_ledger(folder, calls, cost):
    """The figures count only if every call was stored and priced."""
    report = subprocess.run(
        [sys.executable, "-m", "tokenbook", "report", "--format", "json"],
        env=os.environ | {"TOKENBOOK_HOME": str(folder)},
        capture_output=True,
        check=True,
    )
    total = json.loads(report.stdout)["total"]
    if (total["calls"], Decimal(total["cost_usd"])) != (calls, cost):
        raise SystemExit(f"{calls} calls were made, but the ledger says {total}")
    print(f"\nThe ledger holds all {calls:,} calls, at the right cost.\n")


def run(folder, names, rounds, seconds):
    booked = 0
    print(f"CPU per call in µs: median of {rounds} rounds (range), and median latency\n")
    print("| | " + " | ".join(names) + " |\n| --- |" + " ---: |" * len(names))
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        started = {name: stack.enter_context(PROXIES[name](folder, upstream)) for name in names}
        for title, workload in WORKLOADS.items():
            results = {name: [] for name in names}
            for length in [0.5] + [seconds] * rounds:
                for name, server in started.items():
                    results[name].append(measure(server, workload, length))
            booked += sum(calls for calls, _, _ in results.get("tokenbook", ()))
            cells = [summary(results[name][1:]) for name in names]  # The first round warms up.
            print(f"| {title} | " + " | ".join(cells) + " |", flush=True)
    if booked:
        check_ledger(folder, booked, booked * COST_OF_A_CALL)


def summary(results):
    cpu = sorted(seconds * 1e6 for _, seconds, _ in results)
    latency = statistics.median(each for _, _, latencies in results for each in latencies)
    return f"{statistics.median(cpu):,.0f} ({cpu[0]:,.0f}-{cpu[-1]:,.0f}), {latency * 1e3:,.2f} ms"
