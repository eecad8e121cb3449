"""How long the data of each dashboard page takes on a large ledger, through the JSON API."""

import statistics
import time
from pathlib import Path

from fastapi.testclient import TestClient

from bench import ledgers
from tokenbook.operations.books import open_books
from tokenbook.web.app import create_app

SETTINGS = """
[[budgets]]
name = "all"
limit_usd = 9000
period = "month"

[[budgets]]
name = "each-user"
limit_usd = 50
period = "month"
per = "user"

[[budgets]]
name = "each-team"
limit_usd = 900
period = "week"
per = "tag:team"
where = { model = "gpt-5.4" }
"""
ADDRESSES = (
    "overview",
    "overview?since=90d",
    "explore",
    "explore?since=90d",
    "explore?since=90d&by=day&split=user",
    "explore?since=90d&by=session&split=feature",
    "explore?since=90d&by=feature&split=key&where=tag:team=data",
    "explore?since=90d&by=user&split=model&measure=latency_p95",
    "calls",
    "calls?where=user=user-0412",
    "calls?where=model=gpt-5.4",
    "sessions?since=90d&order=cost",
    "budgets",
    "prices",
    "insights",
)
ROUNDS = 7


def run(home: Path, calls: int = 1_000_000) -> None:
    (home / "tokenbook.toml").write_text(SETTINGS)
    print(f"{calls:,} calls, {ledgers.build(home, calls):.1f} µs of CPU to store each")
    with open_books(home) as books, TestClient(create_app(home)) as client:
        began = time.process_time()
        books.store.summarize()
        print(f"{time.process_time() - began:.1f} s of CPU to build the column cache\n")
        late = ledgers.arrivals(books.prices)
        print("| `/api/` | First | Median | Its CPU |\n| --- | ---: | ---: | ---: |")
        for address in ADDRESSES:
            walls, cpus = [], []
            for _ in range(1 + ROUNDS):
                # As under a running proxy, no two requests see the same ledger.
                with books.store.writing():
                    books.store.add([next(late)])
                wall, cpu = time.perf_counter(), time.process_time()
                client.get(f"/api/{address}").raise_for_status()
                walls.append(time.perf_counter() - wall)
                cpus.append(time.process_time() - cpu)
            figures = walls[0], statistics.median(walls[1:]), statistics.median(cpus[1:])
            print(f"| `{address}` |", *(f"{s * 1000:,.0f} ms |" for s in figures), flush=True)
