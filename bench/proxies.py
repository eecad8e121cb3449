"""Compares the CPU per call of tokenbook and other proxies, alternating under one load."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from decimal import Decimal

from bench import servers
from bench.load import PROMPT_ID, USER, chat_request, run_load, run_wrk, varied_requests
from bench.responses import UPSTAGE_MODEL

PEERS = {"TensorZero": servers.tensorzero, "LiteLLM": servers.litellm}
USERS = 2000
BUDGET = """
[[budgets]]
name = "each"
limit_usd = 1000
period = "day"
per = "user"
action = "block"
"""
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
    """Return the number of answered calls, the CPU seconds for each, and their latencies."""
    size, stream, connections = workload
    template = chat_request(server.url, server.model, size, stream, USER, server.key, PROMPT_ID)
    before = server.cpu_seconds()
    if requests or stream:
        requests = requests or varied_requests(template, USERS)
        latencies = run_load(server.url, requests, connections, seconds)
    else:
        latencies = run_wrk(server.url, template, USERS, connections, seconds)
        server.unanswered_calls += connections
    time.sleep(SETTLE_SECONDS)
    server.answered_calls += len(latencies)
    return len(latencies), (server.cpu_seconds() - before) / len(latencies), latencies


def compare(named, workload, rounds, seconds):
    """Return each server's results by name, from alternating rounds after one to warm up."""
    results = {name: [] for name in named}
    for length in [0.5] + [seconds] * rounds:
        for name, server in named.items():
            results[name].append(measure(server, workload, length))
    return {name: each[1:] for name, each in results.items()}


def check_ledger(folder, costs):
    """The figures count only if every call was stored and priced.

    `costs` has the cost of one call for each of the ledger's servers.
    """
    report = subprocess.run(
        [sys.executable, "-m", "tokenbook", "report", "--format", "json"],
        env=os.environ | {"TOKENBOOK_HOME": str(folder)},
        capture_output=True,
        check=True,
    )
    total = json.loads(report.stdout)["total"]
    answered = sum(server.answered_calls for server in costs)
    others = total["calls"] - answered
    rest = Decimal(total["cost_usd"]) - sum(s.answered_calls * cost for s, cost in costs.items())
    is_counted = 0 <= others <= sum(server.unanswered_calls for server in costs)
    if not (is_counted and others * min(costs.values()) <= rest <= others * max(costs.values())):
        raise SystemExit(f"{answered} calls were answered, but the ledger says {total}")
    print(f"The ledger holds all {answered:,} answered calls, at the right cost.")


def run(folder, peers, rounds, seconds):
    """A team's setup and the plain proxy, beside peers that have no keys, budgets or storage."""
    team, plain = "Key and budget", "Plain"
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        starting = {
            team: servers.tokenbook(folder / team, upstream, None, BUDGET, has_virtual_key=True),
            plain: servers.tokenbook(folder / plain, upstream),
        } | {name: PEERS[name](folder, upstream) for name in peers}
        started = {name: stack.enter_context(server) for name, server in starting.items()}
        titles = [*started] + [f"Shares of {name}'s" for name in peers[:1]]
        print(f"CPU per call in µs: median of {rounds} rounds (range), and median latency\n")
        print("| | " + " | ".join(titles) + " |\n| --- |" + " ---: |" * len(titles))
        for title, workload in WORKLOADS.items():
            results = compare(started, workload, rounds, seconds)
            cells = [*map(summary, results.values())]
            for name in peers[:1]:
                shares = (median_cpu(results[n]) / median_cpu(results[name]) for n in (team, plain))
                cells.append("; ".join(f"{share:.3f}" for share in shares))
            print(f"| {title} | " + " | ".join(cells) + " |", flush=True)
    print()
    for name in (team, plain):
        check_ledger(folder / name, {started[name]: COST_PER_CALL})


def run_apis(folder, rounds, seconds):
    with servers.provider(folder) as upstream, servers.tokenbook(folder, upstream) as ours:
        origin = ours.url.partition("/openai/")[0]
        started, costs = {"OpenAI chat": ours}, {ours: COST_PER_CALL}
        for api, (path, model, cost) in OTHER_APIS.items():
            started[api] = servers.Server(ours.process, origin + path, model)
            costs[started[api]] = cost
        print("| 2 KB request | CPU per call |\n| --- | ---: |")
        for name, results in compare(started, WORKLOADS["2 KB request"], rounds, seconds).items():
            print(f"| {name} | {summary(results)} |")
    print()
    check_ledger(folder, costs)


def median_cpu(results):
    return statistics.median(cpu for _, cpu, _ in results)


def median_latency(results):
    return statistics.median(each for _, _, latencies in results for each in latencies)


def summary(results):
    cpu, latency = sorted(seconds * 1e6 for _, seconds, _ in results), median_latency(results)
    return f"{statistics.median(cpu):,.0f} ({cpu[0]:,.0f}-{cpu[-1]:,.0f}), {latency * 1e3:,.2f} ms"
