"""Compares the CPU per call of tokenbook and other proxies, alternating under one load."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal

import psutil

from bench import servers
from bench.load import chat_request, run_load
from bench.responses import UPSTAGE_MODEL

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
COST_PER_CALL = Decimal("0.0011886")


# Each API's path, its model, and the cost of the same tokens: at $3, $0.30 and $15 a million for
# Claude, and $0.10, $0.01 and $0.40 for Gemini and Solar.
OTHER_APIS = {
    "OpenAI responses": ("/openai/v1/responses", servers.MODEL, COST_PER_CALL),
    "Anthropic": ("/anthropic/v1/messages", "claude-sonnet-4-6", Decimal("0.0041544")),
    "Gemini": (
        "/gemini/v1beta/models/gemini-2.5-flash-lite:generateContent",
        None,
        Decimal("0.00011848"),
    ),
    "Upstage": ("/upstage/v1/solar/chat/completions", UPSTAGE_MODEL, Decimal("0.00011848")),
}


def measure(server, workload, seconds, requests=None):
    size, stream, connections = workload
    request = requests or chat_request(server.url, server.model, size, stream)
    before = server.cpu_seconds()
    latencies = run_load(server.url, request, connections, seconds)
    time.sleep(SETTLE_SECONDS)
    return len(latencies), (server.cpu_seconds() - before) / len(latencies), latencies


def measure_alternately(named, workload, rounds, seconds):
    """Return each server's results by name. The first result is from a warm-up round."""
    results = {name: [] for name in named}
    for length in [0.5] + [seconds] * rounds:
        for name, server in named.items():
            results[name].append(measure(server, workload, length))
    return results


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
    costs, recorded = {"tokenbook": COST_PER_CALL}, Counter()

    def compare(named, workload):
        results = measure_alternately(named, workload, rounds, seconds)
        recorded.update({n: sum(r[0] for r in results[n]) for n in costs if n in results})
        return {name: each[1:] for name, each in results.items()}

    print(f"CPU per call in µs: median of {rounds} rounds (range), and median latency\n")
    print("| | " + " | ".join(names) + " |\n| --- |" + " ---: |" * len(names))
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        started = {name: stack.enter_context(PROXIES[name](folder, upstream)) for name in names}
        for title, workload in WORKLOADS.items():
            cells = map(summary, compare(started, workload).values())
            print(f"| {title} | " + " | ".join(cells) + " |", flush=True)

        direct = servers.Server(psutil.Process(), f"{upstream}/v1/chat/completions", servers.MODEL)
        alone = compare(started | {"direct": direct}, WORKLOADS["2 KB, one connection"])
        added = [median_latency(alone[name]) - median_latency(alone["direct"]) for name in names]
        cells = [f"{each * 1e6:,.0f} µs" for each in added]
        print("| Latency added to a direct call, one connection | " + " | ".join(cells) + " |")

        if ours := started.get("tokenbook"):
            origin = ours.url.partition("/openai/")[0]
            for api, (path, model, costs[api]) in OTHER_APIS.items():
                started[api] = servers.Server(ours.process, origin + path, model)
            print("\n| 2 KB request | CPU per call |\n| --- | ---: |")
            for name, results in compare(started, WORKLOADS["2 KB request"]).items():
                title = f"tokenbook, {name}" if name in OTHER_APIS else f"{name}, OpenAI chat"
                print(f"| {title} | {summary(results)} |")
    if recorded:
        check_ledger(
            folder, recorded.total(), sum(costs[name] * recorded[name] for name in recorded)
        )


def median_latency(results):
    return statistics.median(each for _, _, latencies in results for each in latencies)


def summary(results):
    cpu, latency = sorted(seconds * 1e6 for _, seconds, _ in results), median_latency(results)
    return f"{statistics.median(cpu):,.0f} ({cpu[0]:,.0f}-{cpu[-1]:,.0f}), {latency * 1e3:,.2f} ms"
