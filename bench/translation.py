"""Compares the CPU per translated call of tokenbook and LiteLLM, alternating under one load."""

import statistics
from contextlib import ExitStack

from bench import servers
from bench.proxies import OTHER_APIS, check_ledger, measure, summary

# The request's size, whether it streams, and how many connections are kept busy.
WORKLOADS = {
    "2 KB": (2_000, False, 16),
    "200 KB": (200_000, False, 16),
    "2 KB, 200-chunk stream": (2_000, True, 16),
    "200 KB, 200-chunk stream": (200_000, True, 16),
}
COST_PER_CALL = {"Gemini": OTHER_APIS["Gemini"][2], "Claude": OTHER_APIS["Anthropic"][2]}


def run(folder, rounds, seconds):
    recorded, cost = 0, 0
    print(f"CPU per translated call in µs: median of {rounds} rounds (range), and median latency\n")
    print("| | tokenbook | LiteLLM | Share |\n| --- | ---: | ---: | ---: |")
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        ours = stack.enter_context(servers.tokenbook(folder, upstream))
        theirs = stack.enter_context(servers.litellm(folder, upstream))
        ours.url = ours.url.replace("/openai/", "/")
        for target, ours.model in servers.TRANSLATED_MODELS.items():
            theirs.model = ours.model
            for title, workload in WORKLOADS.items():
                results = [
                    [measure(server, workload, length) for server in (ours, theirs)]
                    for length in [0.5] + [seconds] * rounds
                ]
                calls = sum(mine[0] for mine, _ in results)
                recorded, cost = recorded + calls, cost + calls * COST_PER_CALL[target]
                sides = list(zip(*results[1:], strict=True))  # The first round warms up.
                mine, peer = (statistics.median(cpu for _, cpu, _ in side) for side in sides)
                cells = " | ".join(map(summary, sides))
                print(f"| {target}, {title} | {cells} | {mine / peer:.3f} |", flush=True)
    check_ledger(folder, recorded, cost)
