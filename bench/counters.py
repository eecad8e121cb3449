"""Measures the cost of a hold in Valkey, with 10,000 users: `python -m bench.counters`."""

import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import budgets, proxies, servers
from tests.support.valkey import ValkeyServer

ROUNDS, SECONDS = 5, 2


@contextmanager
def tokenbook(home, upstream, first_lines, settings):
    home.mkdir()
    servers.write_settings(home, upstream, settings)
    file, port = home / "tokenbook.toml", servers.free_port()
    file.write_text(first_lines + file.read_text())
    command = [sys.executable, "-m", "tokenbook", "serve", "--no-dashboard", "--port", port]
    with servers.running(command, home, TOKENBOOK_HOME=str(home)) as process:
        servers.wait_for_port(port)
        url = f"http://127.0.0.1:{port}/openai/v1/chat/completions"
        yield servers.Server(process, url, servers.MODEL)


def run(folder):
    budget = budgets.SETTINGS["Under the budget"]
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        valkey = stack.enter_context(ValkeyServer(folder / "valkey", durable=True))
        setups = {"No budget": ("", ""), "File": ("", budget), "Valkey": (valkey.setting, budget)}
        started = [
            stack.enter_context(tokenbook(folder / name, upstream, *setup))
            for name, setup in setups.items()
        ]
        print(f"CPU per call in µs: median of {ROUNDS} rounds (range), and median latency\n")
        print(f"| | {' | '.join(setups)} | Valkey's own CPU |\n| --- |" + " ---: |" * 4)
        recorded = 0
        for title in ("2 KB request", "2 KB, one connection"):
            workload, own = proxies.WORKLOADS[title], -sum(valkey.process.cpu_times()[:2])
            loads = [(s, budgets.requests_of_all_users(s, workload[0]), []) for s in started]
            for length in [0.5] + [SECONDS] * ROUNDS:
                for server, requests, results in loads:
                    results.append(proxies.measure(server, workload, length, requests))
            calls = sum(calls for calls, _, _ in loads[-1][2])
            own += sum(valkey.process.cpu_times()[:2])
            cells = [proxies.summary(results[1:]) for _, _, results in loads]
            print(f"| {title} | {' | '.join(cells)} | {own / calls * 1e6:.0f} |", flush=True)
            recorded += calls
    proxies.check_ledger(folder / "Valkey", recorded, recorded * proxies.COST_PER_CALL)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
