"""Measures the ClickHouse store: storing calls, and how reads grow with ten times the calls.

`python -m bench.clickhouse FOLDER [CALLS]` keeps its ledgers in FOLDER. It runs the engine that the
tests use, or the server that TEST_CLICKHOUSE_URL names.
"""

import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from bench.ledgers import USERS, generate_calls
from tests.support.clickhouse import server_at, shared_clickhouse, use_store
from tests.support.varied import add
from tokenbook.budgets.counters import SyncState, SyncUpdate
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.spend import SpendRecount
from tokenbook.ledger.query import Query
from tokenbook.model.periods import DAY_MS, HOUR_MS, now_ms
from tokenbook.services.context import open_context
from tokenbook.services.dashboard.breakdowns import overview
from tokenbook.services.reports import report_totals
from tokenbook.web.parameters import OverviewParams

SMALL, DAYS, ROUNDS = 2_000_000, 30, 7
SAMPLE, LARGE_BATCH, PROXY_BATCH, PROXY_BATCHES = 40_000, 10_000, 200, 50
COPIED_AT_ONCE = 1_000_000
GROUPINGS = ("day", "model"), ("feature",), ("user",)
# The zone's days end on the half hour, which is the harder case.
SETTINGS = """counters = "local"
timezone = "Asia/Kolkata"
[[budgets]]
name = "monthly"
limit_usd = 500
period = "month"
per = "user"
[[budgets]]
name = "total"
limit_usd = 5000
period = "total"
per = "user"
"""


class Seconds(NamedTuple):
    """What some work took: on the clock, of this process's CPU, and of a local engine's."""

    clock: float
    ours: float
    engine: float


def measured(engine, work, *arguments):
    def clocks():
        process = getattr(engine, "process", None)
        theirs = sum(process.cpu_times()[:2]) if process else 0
        return time.perf_counter(), time.process_time(), theirs

    before = clocks()
    work(*arguments)
    return Seconds(*(now - then for now, then in zip(clocks(), before, strict=True)))


def new_home(folder, url):
    home = Path(tempfile.mkdtemp(dir=folder))
    (home / "tokenbook.toml").write_text(SETTINGS)
    use_store(home, url)
    return home


def store_sample(engine, home, url):
    """Store real calls through the real store, and print what that costs."""
    print("| Storing a call | In tokenbook | In ClickHouse |\n| --- | ---: | ---: |")
    with open_context(home) as context:
        context.store.hour_versions(0, 0)  # This creates the tables.
        end_ms, last = now_ms() - HOUR_MS, PROXY_BATCH * PROXY_BATCHES
        calls = generate_calls(context.prices, SAMPLE, span=(end_ms - DAYS * DAY_MS, end_ms))
        for size, count in ((LARGE_BATCH, SAMPLE - last), (PROXY_BATCH, last)):
            batches = [list(islice(calls, size)) for _ in range(count // size)]
            took = measured(engine, list, (add(context.store, batch) for batch in batches))
            cells = " | ".join(f"{each * 1e6 / count:,.0f} µs" for each in took[1:])
            print(f"| {size:,} at a time | {cells} |", flush=True)
    sizes = ", ".join(f"{size / SAMPLE:.0f} in {name}" for name, size in table_bytes(url).items())
    print(f"\nBytes for each call: {sizes}\n")


def table_bytes(url):
    sql = "SELECT table, sum(bytes_on_disk) FROM system.parts WHERE active"
    return dict(server_at(url).fetch(f"{sql} AND database = currentDatabase() GROUP BY table"))


def copy_rows(server, sample, count, times):
    """Insert copies of the sample's sessions, with new ids and users, evenly between the times."""
    place = f"(n * {len(times) - 1} / {count})"
    start, end = (f"{times}[toUInt32({place}) + {after}]" for after in (1, 2))
    draw = "cityHash64(copy, ifnull(session, id)) / pow(2, 64)"
    fields = {
        "id": "concat(id, '-', toString(copy))",
        "time_ms": f"toInt64({start} + ({end} - {start}) * ({place} % 1))",
        "user": f"concat('user-', leftPad(toString(toUInt32({USERS} * pow({draw}, 2))), 4, '0'))",
        "session": "concat(session, '-', toString(copy))",
        # No sum reads these, and they would double the time that this takes.
        "charges": "'[]'",
        "raw_usage_json": "NULL",
        "response_id": "NULL",
    }
    sql = "SELECT name FROM system.columns WHERE database = currentDatabase() AND table ="
    names = [name for (name,) in server.fetch(f"{sql} 'call_rows'")]
    rank = "row_number() OVER (ORDER BY cityHash64(ifnull(session, id)))"
    for first in range(0, count, COPIED_AT_ONCE):
        end = min(first + COPIED_AT_ONCE, count)
        server.command(
            f"INSERT INTO call_rows ({', '.join(names)}) "
            f"WITH number * {SAMPLE} + rank - 1 AS n, number + {times[0]} AS copy "
            f"SELECT {', '.join(fields.get(name, name) for name in names)} "
            f"FROM numbers({first // SAMPLE}, {-((first - end) // SAMPLE)}) AS copies CROSS JOIN "
            f"(SELECT {', '.join(names)}, {rank} AS rank FROM {sample}.call_rows) AS sample "
            f"WHERE n < {end} SETTINGS insert_allow_materialized_columns = 1, "
            f"min_insert_block_size_rows = {COPIED_AT_ONCE}, min_insert_block_size_bytes = 0"
        )


def prepare_ledger(home, url, sample_url, calls):
    """Build the ledger unless a recent one is there, and continue its traffic up to this moment."""
    with open_context(home) as context:
        context.store.hour_versions(0, 0)
    server, sample = server_at(url), server_at(sample_url)
    sizes = "SELECT count(), max(time_ms) FROM call_rows"
    ((count, last_ms),), name = server.fetch(sizes), sample.service.database
    if count < calls or last_ms < now_ms() - DAY_MS // 2 or count > 1.05 * calls:
        server.command("TRUNCATE TABLE call_rows")
        times = [ms for (ms,) in sample.fetch("SELECT time_ms FROM call_rows ORDER BY time_ms")]
        copy_rows(server, name, calls, times[:: SAMPLE // 2000])
        ((_, last_ms),) = server.fetch(sizes)
    missed = (now_ms() - last_ms) * calls // (DAYS * DAY_MS)
    copy_rows(server, name, missed, [last_ms, now_ms()])
    server.command("TRUNCATE TABLE rollups")
    while server.fetch("SELECT 1 FROM system.merges WHERE database = currentDatabase()"):
        time.sleep(1)


def report(by):
    def read(context):
        zone = context.settings.zone
        since = Query(zone=zone).day_of(now_ms() - DAYS * DAY_MS)
        with context.store.reading():
            report_totals(context, Query(by, since=since, zone=zone))

    return read


def overview_page(context):
    with context.store.reading():
        overview(context, OverviewParams().selection(context))


def recount(place):
    def read(context):
        scope = BudgetScope(context.settings.budgets[place], context.settings.zone)
        draft = SyncUpdate(SyncState(), SyncState(time_ms=now_ms()), frozenset(), {}, [])
        SpendRecount().read(context.store, [scope], {"in flight": now_ms() - 1000}, draft)

    return read


READS = {
    **{f"Report by {' and '.join(by)}": report(by) for by in GROUPINGS},
    "The Overview": overview_page,
    "Recount of a monthly budget per user": recount(0),
    "Recount of a total budget per user": recount(1),
}


class Timing(NamedTuple):
    """The first read, the usual later one, and one just after a past day has changed."""

    first: Seconds
    later: Seconds
    corrected: Seconds


def time_reads(engine, homes, read):
    """The ledgers take turns, so that a busy moment of the machine slows both."""

    def after_calls(home, count, age_ms=0):
        with open_context(home) as context:
            calls = islice(generate_calls(context.prices, 10**6, seed=time.time_ns()), count)
            add(context.store, [replace(call, time_ms=now_ms() - age_ms) for call in calls])
        with open_context(home) as context:
            return measured(engine, read, context)

    rounds = [[after_calls(home, PROXY_BATCH) for home in homes] for _ in range(1 + ROUNDS)]
    return [
        Timing(
            first,
            Seconds(*map(statistics.median, zip(*later, strict=True))),
            after_calls(home, 1, DAY_MS),
        )
        for home, (first, *later) in zip(homes, zip(*rounds, strict=True), strict=True)
    ]


def show(sizes, timings):
    def cell(took):
        return f"{took.clock * 1000:,.0f} ({(took.ours + took.engine) * 1000:,.0f})"

    titles = "First read, with any build", "Later reads", "After a late call for yesterday"
    for place, title in enumerate(titles):
        print(f"| {title}, in ms (and of CPU) | {sizes[0]:,} | {sizes[1]:,} | Times |")
        print("| --- | ---: | ---: | ---: |")
        for name, both in timings.items():
            small, large = (timing[place] for timing in both)
            ratios = large.clock / small.clock, sum(large[1:]) / sum(small[1:])
            print(f"| {name} | {cell(small)} | {cell(large)} | {ratios[0]:.1f} ({ratios[1]:.1f}) |")
        print()


def check_against_scans(engine, home, url, calls):
    with open_context(home) as context:
        for by in GROUPINGS:
            query, scanned = Query(by, zone=context.settings.zone), {}
            took = measured(
                engine, lambda q=query, s=scanned: s.update(context.store.totals(q, scan=True))
            )
            if context.store.totals(query) != scanned:
                raise SystemExit(f"The rollups' figures by {by} differ from a scan's.")
            print(f"{calls:,} calls, a scan by {by}: {took.engine:.2f} s of ClickHouse's CPU")
    print(f"Their rollups take {table_bytes(url).get('rollups', 0) / 1e6:.0f} MB\n")


def run(ledgers, small=SMALL):
    sizes = small, 10 * small
    with (
        tempfile.TemporaryDirectory() as folder,
        shared_clickhouse(ledgers / "clickhouse") as engine,
    ):
        sample_url, urls = engine.new_url(), [f"{engine.base_url}/bench_{n}" for n in sizes]
        homes = [new_home(folder, url) for url in urls]
        try:
            store_sample(engine, new_home(folder, sample_url), sample_url)
            for home, url, calls in zip(homes, urls, sizes, strict=True):
                took = measured(engine, prepare_ledger, home, url, sample_url, calls)
                print(f"{calls:,} calls were ready after {took.clock:.0f} s\n", flush=True)
        finally:
            sample = server_at(sample_url)
            sample.command(f"DROP DATABASE IF EXISTS {sample.service.database} SYNC")
        show(sizes, {name: time_reads(engine, homes, read) for name, read in READS.items()})
        for home, url, calls in zip(homes, urls, sizes, strict=True):
            check_against_scans(engine, home, url, calls)


if __name__ == "__main__":
    run(Path(sys.argv[1]), *map(int, sys.argv[2:]))
