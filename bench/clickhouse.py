"""Measures the ClickHouse store's speed and size: `python -m bench.clickhouse CALLS`.

It runs the engine that the tests use, or the server that TEST_CLICKHOUSE_URL names.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import islice
from pathlib import Path

from bench.ledgers import generate_calls
from tests.support.clickhouse import server_at, shared_clickhouse, use_store
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import Call
from tokenbook.model.periods import HOUR_MS, from_ms, now_ms
from tokenbook.services.context import open_context

LARGE_BATCH, PROXY_BATCH, PROXY_BATCHES = 10_000, 200, 50


def _add(store: Store, calls: list[Call]) -> None:
    with store.writing():
        store.add(calls)


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, shared_clickhouse(Path(folder, "db")) as engine:

        def measured(work: Callable[[], object]) -> list[float]:
            """Return wall seconds, this process's CPU seconds, and a local engine's."""

            def clocks() -> tuple[float, ...]:
                process = getattr(engine, "process", None)
                theirs = sum(process.cpu_times()[:2]) if process else 0
                return time.perf_counter(), time.process_time(), theirs

            before = clocks()
            work()
            return [now - then for now, then in zip(clocks(), before, strict=True)]

        def show(title: str, seconds: list[float], scale: float, unit: str) -> None:
            clock, ours, theirs = (f"{each * scale:,.0f} {unit}" for each in seconds)
            print(f"{title:<38}{clock:>10} clock{ours:>10} our CPU{theirs:>10} engine", flush=True)

        url = engine.new_url()
        use_store(Path(folder), url)
        with open_context(Path(folder)) as context:
            store, generated = context.store, generate_calls(context.prices, count)
            last = PROXY_BATCH * PROXY_BATCHES
            for size, calls in ((LARGE_BATCH, count - last), (PROXY_BATCH, last)):
                times = []
                for _ in range(calls // size):
                    batch = list(islice(generated, size))
                    times.append(measured(lambda batch=batch: _add(store, batch)))
                total = [sum(column) for column in zip(*times, strict=True)]
                show(f"storing a call, {size:,} at a time", total, 1e6 / calls, "µs")
            for title, ask in _queries(store, batch[0]).items():
                show(title, min(measured(ask) for _ in range(3)), 1000, "ms")
        sizes = (
            "SELECT table, sum(bytes_on_disk), sum(primary_key_bytes_in_memory) "
            "FROM system.parts WHERE active AND database = currentDatabase() GROUP BY table"
        )
        for table, size, index in server_at(url).fetch(sizes):
            print(
                f"{table}: {size / count:.0f} bytes a call on disk, {index / count:.2f} in memory"
            )


def _queries(store: Store, call: Call) -> dict[str, Callable[[], object]]:
    now = now_ms()
    week = Query(("day", "model"), since=from_ms(now).date() - timedelta(6))
    return {
        "report by day and model": lambda: store.totals(Query(("day", "model"))),
        "report by feature": lambda: store.totals(Query(("feature",))),
        "report by user": lambda: store.totals(Query(("user",))),
        "report by day and model, 7 days": lambda: store.totals(week),
        "spend by user": lambda: store.spend(Query(("user",))),
        "charge lines by feature": lambda: store.charge_sums(Query(("feature",))),
        "percentiles by model": lambda: store.percentiles(Query(("model",))),
        "the 50 latest calls": lambda: store.page(Query(), 50),
        "a call by its id": lambda: store.find(call.id),
        "calls in flight": lambda: store.in_flight(None),
        "versions of a month's hours": lambda: store.hour_versions(now - 744 * HOUR_MS, now),
    }


if __name__ == "__main__":
    main(int(sys.argv[1]))
