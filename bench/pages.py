"""Times each dashboard page, cold and warm, and its effect on the proxy.

`python -m bench.pages FOLDER cold|warm [CALLS]` runs one part, and keeps its ledgers in FOLDER.
"""

import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice, takewhile
from pathlib import Path

from msgspec.structs import replace

from bench import large, ledgers, servers
from bench.load import chat_request, run_load
from tests.support.product import Product, eventually
from tokenbook.ledger.location import LEDGER_FILE
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.sqlite.reader import COLUMNS_SUFFIX
from tokenbook.model.periods import DAY_MS, HOUR_MS, from_ms, now_ms
from tokenbook.providers.registry import PROVIDERS
from tokenbook.services.calls import count_calls
from tokenbook.services.context import open_context
from tokenbook.services.reports import SAVINGS_CACHE_FOLDER
from tokenbook.web.server.subprocess import NICENESS

USUAL = 1_000_000
BUDGETS = """[[budgets]]
name = "all"
limit_usd = 10_000
period = "month"
[[budgets]]
name = "each user"
limit_usd = 5
period = "day"
per = "user"
[[budgets]]
name = "agent"
limit_usd = 500
period = "week"
where = { feature = "agent" }
"""
PAGES = (
    "/",
    "/?since=",
    "/?where=tag:team=growth",
    "/explore",
    "/explore?by=user&split=feature",
    "/explore?measure=latency_p95",
    "/explore?by=user&split=&measure=latency_p95",
    "/calls",
    "/calls?order=cost",
    "/calls?since=3d&until=3d&where=model=gpt-5.4&order=cost",
    "/calls?where=user=user-4999",
    "/calls?where=model=no-such-model",
    "/sessions",
    "/sessions?order=cost",
    "/session?name={call.session}",
    "/calls/{call.id}",
    "/search?q={call.response_id}",
    "/search?q=user-4999",
    "/search?q={call.session}",
    "/search?q=e",
    "/search?q=no-such-thing",
    "/bills",
    "/budgets",
    "/insights",
    "/insights?where=tag:team=data",
    "/prices",
    "/statement",
    "/margin",
    "/margin?by=user",
    "/statement?month={now:%Y-%m}",
    "/margin?month={now:%Y-%m}",
    "/keys",
    "/audit",
)
UNCACHED_PAGES = (
    "/", "/?where=tag:team=growth", "/explore", "/calls", "/sessions", "/search?q=user-4999",
    "/bills", "/budgets", "/insights", "/prices", "/statement", "/margin",
)  # fmt: skip
LISTS = [path for path in PAGES if "{" not in path]


def add_calls_until_now(context):
    """A ledger that was built earlier gets as many calls as it had a week before."""
    start_ms, end_ms = context.store.time_span(Query())[1], now_ms()
    hours_ms = -((start_ms - end_ms) // HOUR_MS) * HOUR_MS
    week = Query(start_ms=start_ms - 7 * DAY_MS, end_ms=start_ms)
    earlier = replace(week, end_ms=min(week.start_ms + hours_ms, start_ms))
    count = count_calls(context, earlier) * max(hours_ms, 7 * DAY_MS) // (7 * DAY_MS)
    calls = ledgers.generate_calls(context.prices, count, end_ms, (start_ms, end_ms))
    while batch := list(islice(calls, ledgers.BATCH)):
        with context.store.writing():
            context.store.add(call for call in batch if call.time_ms < end_ms)


def prepare(home, timezone):
    """Add budgets, bills and the latest calls to a ledger that `bench.ledgers` built."""
    (home / "tokenbook.toml").write_text(f'timezone = "{timezone}"\n{BUDGETS}')
    with open_context(home) as context:
        context.store.align_rollups()
        add_calls_until_now(context)
        if not context.store.read_bills(None, None, now_ms() - 3 * DAY_MS, now_ms()):
            ledgers.add_bills(context.store)


def delete_caches(home):
    shutil.rmtree(home / SAVINGS_CACHE_FOLDER, ignore_errors=True)
    for file in home.glob(f"{LEDGER_FILE}{COLUMNS_SUFFIX}*"):
        file.unlink()


def wait_until_prepared(server):
    """Return the CPU seconds that the server's helper took to fill the caches."""
    eventually(lambda: server.process.cpu_times().children_user, 3600)
    return sum(server.process.cpu_times()[2:4])


class Visitor:
    """Loads pages. Calls are added before each, so that no answer can be an earlier one."""

    def __init__(self, context):
        self._store = context.store
        self._calls = ledgers.generate_calls(context.prices, 10**6, seed=now_ms())
        agents = Query(where=(Filter("feature", ("agent",)),), end_ms=now_ms() - 5 * DAY_MS)
        (self._example,) = self._store.calls(agents, newest=1)

    def load(self, server, pattern):
        """Return the request's wall time and the server's CPU time, in milliseconds."""
        with self._store.writing():
            self._store.add(replace(call, time_ms=now_ms()) for call in islice(self._calls, 10))
        path, _ = pattern.format(call=self._example, now=from_ms(now_ms())), server.signed_in
        began, before = time.perf_counter(), sum(server.process.cpu_times()[:2])
        with server.open(path) as response:
            response.read()
        cpu = sum(server.process.cpu_times()[:2]) - before
        return (time.perf_counter() - began) * 1000, cpu * 1000

    def load_first(self, home, pattern):
        with Product(home).dashboard() as server:
            return self.load(server, pattern)

    def load_again(self, server, pattern, rounds):
        """Return the first load, and the median of the later ones."""
        first, *later = (self.load(server, pattern) for _ in range(1 + rounds))
        return first, tuple(map(statistics.median, zip(*later, strict=True)))


def _row(pattern, *figures):
    cells = (f"{each[0]:,.0f} ({each[1]:,.0f})" if each else "" for each in figures)
    print(f"| `{pattern}` | {' | '.join(cells)} |", flush=True)


def measure_cold(home, rounds=5):
    """Each cold figure is the first request to a server of its own."""
    with open_context(home) as context:
        visitor, uncached = Visitor(context), {}
        for pattern in UNCACHED_PAGES:
            delete_caches(home)
            uncached[pattern] = visitor.load_first(home, pattern)
        delete_caches(home)
        with Product(home).dashboard() as server:  # It runs, but nobody opens a page.
            seconds = wait_until_prepared(server)
        restarted = {pattern: visitor.load_first(home, pattern) for pattern in PAGES}
        print(f"{count_calls(context, Query()):,} calls, in ms of wall time (and of CPU).", end=" ")
        print(f"A new server fills the caches in {seconds:.0f} s of CPU.\n")
        print("| Page | With no cache files | After a restart | Warm |\n| --- |" + " ---: |" * 3)
        with Product(home).dashboard() as server:
            wait_until_prepared(server)
            for pattern in PAGES:
                warm = visitor.load_again(server, pattern, rounds)[1]
                _row(pattern, uncached.get(pattern), restarted[pattern], warm)
    print()


def measure_warm(home, rounds=5):
    with Product(home).dashboard() as server, open_context(home) as context:
        seconds, visitor = wait_until_prepared(server), Visitor(context)
        add_calls_until_now(context)
        print(f"{count_calls(context, Query()):,} calls, in ms of wall time (and of CPU).", end=" ")
        print(f"The server brought the caches up to date in {seconds:.0f} s of CPU.\n")
        print("| Page | First load | Warm |\n| --- | ---: | ---: |")
        for pattern in PAGES:
            _row(pattern, *visitor.load_again(server, pattern, rounds))
    print()


@contextmanager
def loading_pages(server):
    """Load pages continuously in the background."""
    done = threading.Event()

    def browse():
        for path in takewhile(lambda _: not done.is_set(), cycle(LISTS)):
            with server.open(path) as response:
                response.read()

    with ThreadPoolExecutor(1) as pool:
        browsing = pool.submit(browse)
        try:
            yield
        finally:
            done.set()
        browsing.result()


def measure_proxy(home, rounds=5, seconds=2):
    """A busy loop at the dashboard's priority is the baseline for sharing the CPU."""
    burner = [sys.executable, "-c", f"import os\nos.nice({NICENESS})\nwhile True: pass"]
    latencies = defaultdict(list)
    with servers.provider(home.parent) as upstream:
        tables = (f'[providers.{name}]\nbase_url = "{upstream}"\n' for name in PROVIDERS)
        with (home / "tokenbook.toml").open("a") as settings:
            settings.writelines(tables)
        with Product(home).listening("serve", "--port", 0) as server:
            url = f"{server.url}/openai/v1/chat/completions"
            server.dashboard_url, _ = server.next_address()
            server.open("/api/insights").close()
            request = chat_request(url, servers.MODEL, 2000, stream=False)
            neighbours = {
                "Nothing": nullcontext,
                "A busy loop": lambda: servers.running(burner, home.parent),
                "Pages being loaded": lambda: loading_pages(server),
            }
            for title, neighbour in [*neighbours.items()] * rounds:
                with neighbour():
                    latencies[title] += run_load(url, request, 1, seconds)
    print("The proxy's latency on that ledger, in milliseconds\n")
    print("| Beside it | Median | p99 |\n| --- | ---: | ---: |")
    for title, times in latencies.items():
        percentiles = statistics.quantiles(times, n=100)
        print(f"| {title} | {percentiles[49] * 1000:.2f} | {percentiles[98] * 1000:.2f} |")
    print()


def usual_size(folder, scratch, calls=USUAL, rounds=5):
    home = scratch / "home"
    shutil.copytree(large.cached_ledger(folder, calls), home)
    prepare(home, "Asia/Seoul")
    measure_cold(home, rounds)
    return home


def large_size(folder, calls=large.LARGE, rounds=5):
    """The ledger is too large to copy, so it keeps its new calls, its bills and its caches."""
    home = large.cached_ledger(folder, calls)
    (folder / f"{calls}.duckdb").unlink(missing_ok=True)  # `large` compares it with the ledger.
    settings = (home / "tokenbook.toml").read_text()
    try:
        prepare(home, "UTC")
        measure_warm(home, rounds)
    finally:
        (home / "tokenbook.toml").write_text(settings)


def run(folder, scratch):
    measure_proxy(usual_size(folder, scratch))
    large_size(folder)


if __name__ == "__main__":
    folder, sizes = Path(sys.argv[1]), map(int, sys.argv[3:])
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[2] == "cold":
            usual_size(folder, Path(scratch), *sizes)
        else:
            large_size(folder, *sizes)
