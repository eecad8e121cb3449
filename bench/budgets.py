"""Measures the proxy's extra CPU per call under a blocking budget with 10,000 users."""

import random
from contextlib import ExitStack
from itertools import cycle

from bench import proxies, servers
from bench.load import chat_request

USERS = 10_000
BUDGET = """
[[budgets]]
name = "each"
limit_usd = 1000
period = "day"
per = "user"
action = "block"
where = {{ feature = "{feature}" }}
"""
SETTINGS = {
    "No budget": "",
    "A budget for other calls": BUDGET.format(feature="other"),
    "Under the budget": BUDGET.format(feature="bench"),
}
WORKLOADS = ("2 KB request", "2 KB, one connection", "200 KB request")


def requests_of_all_users(server, size):
    # Fewer of the large ones, or they would fill the memory.
    users = random.Random(0).sample(range(USERS), USERS if size < 10_000 else 500)
    return cycle([chat_request(server.url, server.model, size, False, f"u{n}") for n in users])


def run(folder, rounds, seconds):
    print(f"CPU per call in µs: median of {rounds} rounds (range), and median latency\n")
    print("| | " + " | ".join(SETTINGS) + " |\n| --- |" + " ---: |" * len(SETTINGS))
    homes = [folder / str(number) for number in range(len(SETTINGS))]
    recorded = 0
    with ExitStack() as stack:
        upstream, started = stack.enter_context(servers.provider(folder)), []
        for home, settings in zip(homes, SETTINGS.values(), strict=True):
            home.mkdir()
            started.append(stack.enter_context(servers.tokenbook(home, upstream, None, settings)))
        for title in WORKLOADS:
            workload = proxies.WORKLOADS[title]
            loads = [(server, requests_of_all_users(server, workload[0]), []) for server in started]
            for length in [0.5] + [seconds] * rounds:
                for server, requests, results in loads:
                    results.append(proxies.measure(server, workload, length, requests))
            recorded += sum(calls for calls, _, _ in loads[-1][2])
            cells = [proxies.summary(results[1:]) for _, _, results in loads]
            print(f"| {title} | " + " | ".join(cells) + " |", flush=True)
    proxies.check_ledger(homes[-1], recorded, recorded * proxies.COST_PER_CALL)
