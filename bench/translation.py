"""Compares the CPU per translated call of tokenbook and LiteLLM, alternating under one load."""

from contextlib import ExitStack

from bench import servers
from bench.proxies import OTHER_APIS, check_ledger, compare, median_cpu, summary

# The request's size, whether it streams, and how many connections are kept busy.
WORKLOADS = {
    "2 KB": (2_000, False, 16),
    "200 KB": (200_000, False, 16),
    "2 KB, 200-chunk stream": (2_000, True, 16),
    "200 KB, 200-chunk stream": (200_000, True, 16),
}
COST_PER_CALL = {"Gemini": OTHER_APIS["Gemini"][2], "Claude": OTHER_APIS["Anthropic"][2]}


def run(folder, rounds, seconds):
    costs = {}
    print(f"CPU per translated call in µs: median of {rounds} rounds (range), and median latency\n")
    print("| | tokenbook | LiteLLM | Share |\n| --- | ---: | ---: | ---: |")
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        proxy = stack.enter_context(servers.tokenbook(folder, upstream))
        theirs = stack.enter_context(servers.litellm(folder, upstream))
        for target, theirs.model in servers.TRANSLATED_MODELS.items():
            ours = servers.Server(proxy.process, proxy.url.replace("/openai/", "/"), theirs.model)
            costs[ours] = COST_PER_CALL[target]
            for title, workload in WORKLOADS.items():
                sides = compare({"ours": ours, "theirs": theirs}, workload, rounds, seconds)
                mine, peer = map(median_cpu, sides.values())
                cells = " | ".join(map(summary, sides.values()))
                print(f"| {target}, {title} | {cells} | {mine / peer:.3f} |", flush=True)
    print()
    check_ledger(folder, costs)
