"""Measures what a blocking budget adds to a call, in each place that its holds can be kept."""

from contextlib import ExitStack

from bench import proxies, servers
from tests.support.valkey import ValkeyServer


def run(folder, rounds, seconds):
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        valkey = stack.enter_context(ValkeyServer(folder / "valkey", durable=True))
        setups = {
            "No budget": "",
            "A budget for other calls": proxies.BUDGET + 'where = { feature = "other" }',
            "Holds in a file": proxies.BUDGET,
            "Holds in Valkey": valkey.setting + proxies.BUDGET,
        }
        started = {
            name: stack.enter_context(servers.tokenbook(folder / name, upstream, None, settings))
            for name, settings in setups.items()
        }
        in_valkey = started["Holds in Valkey"]
        print(f"CPU per call in µs: median of {rounds} rounds (range), and median latency\n")
        print(f"| | {' | '.join(setups)} | Valkey's own CPU |\n| --- |" + " ---: |" * 5)
        for title in ("2 KB request", "2 KB, one connection"):
            own, calls = sum(valkey.process.cpu_times()[:2]), in_valkey.answered_calls
            results = proxies.compare(started, proxies.WORKLOADS[title], rounds, seconds)
            own = (sum(valkey.process.cpu_times()[:2]) - own) / (in_valkey.answered_calls - calls)
            cells = " | ".join(map(proxies.summary, results.values()))
            print(f"| {title} | {cells} | {own * 1e6:.0f} |", flush=True)
    print()
    for name, server in started.items():
        proxies.check_ledger(folder / name, {server: proxies.COST_PER_CALL})
