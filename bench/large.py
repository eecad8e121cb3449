"""Compares reports with DuckDB on large ledgers, and measures how the slow commands scale.

The ledgers are kept, and built if they are not there.
"""

import compileall
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import astuple

import tokenbook
from bench import ledgers
from bench.servers import peer_bin_folder
from tokenbook.ledger.query import TOTALS, Query
from tokenbook.model.periods import DAY_MS
from tokenbook.reports.report import sorted_lines
from tokenbook.services.context import open_context

LARGE, USUAL, ROUNDS = 10_000_000, 200_000, 7
GROUPINGS = ("day", "model"), ("feature",), ("user",)
COMMANDS = (
    "reconcile openai --no-fetch --since 60d --until yesterday",
    "savings",
    "export",
    "reprice --apply",
    "backup",
    "doctor",
    "prune --before 30d --apply",
)
_TEXT = ("model", "feature", "user", "billing", "error", "cost_status", "list_status")
_SUMMED = ("cost_nanos", "assumed_nanos", "cache_read_tokens", "cache_write_tokens")
_KNOWN = {
    "input_known": "input_tokens",
    "output_known": "output_tokens",
    "reasoning_known": "reasoning_tokens",
    "latency_known": "latency_ms",
    "first_token_known": "first_token_ms",
}
_NUMBERS = ("time_ms", "list_nanos", *_SUMMED, *_KNOWN.values())
_INEXACT = ("estimated", "partial", "unknown")
# The figures of a report, in DuckDB's SQL.
_FIGURES = (
    {"calls": "count(*)", "errors": "count(error)"}
    | {name: f"sum({name})" for name in (*_SUMMED, *_KNOWN.values())}
    | {name: f"count({column})" for name, column in _KNOWN.items()}
    | {status: f"count_if(cost_status = '{status}')" for status in ("priced", *_INEXACT)}
    | {f"subscription_{status}": f"count_if(list_status = '{status}')" for status in _INEXACT}
    | {f"{kind}_calls": f"count_if(billing = '{kind}')" for kind in ("free", "subscription")}
    | {
        f"{kind}_nanos": f"sum(CASE billing WHEN '{kind}' THEN list_nanos END)"
        for kind in ("free", "subscription")
    }
)
# A higher rate for a fifth of the calls, so that `reprice` has work to do.
_NEW_PRICE = '[[prices]]\nprovider = "openai"\nmodel = "gpt-4o-mini"\ninput = 1\noutput = 9\n'


def cached_ledger(folder, calls):
    home = folder / str(calls)
    if not home.exists():
        draft = folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        (draft / "tokenbook.toml").write_text('timezone = "UTC"\n')
        print(f"{calls:,} calls stored at {ledgers.build(draft, calls):.1f} µs of CPU each")
        draft.rename(home)
    return home


def command(home, *arguments):
    """Return the wall seconds, CPU seconds and peak megabytes of the whole process."""
    # A child's peak memory starts at its parent's, so a small process starts the command.
    parent = (
        "import resource, subprocess, sys, time; began = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    whole = [sys.executable, "-c", parent, sys.executable, "-m", "tokenbook", *arguments]
    printed = subprocess.check_output(whole, env=os.environ | {"TOKENBOOK_HOME": str(home)})
    return tuple(map(float, printed.split()))


def _scanned_by_duckdb(folder, calls, store):
    database, rows = folder / f"{calls}.duckdb", folder / "rows.csv"
    if not database.exists():
        with rows.open("w", newline="") as file:
            csv.writer(file).writerows(store.stream((*_TEXT, *_NUMBERS), Query(), 0, 2**53))
    figures = ", ".join(f"coalesce({_FIGURES[name]}, 0)" for name in TOTALS)
    day = f"DATE '1970-01-01' + (time_ms // {DAY_MS})::INTEGER"
    groups = {
        ",".join(by): ", ".join(day if n == "day" else f'"{n}"' for n in by) for by in GROUPINGS
    }
    job = {
        "columns": dict.fromkeys(_TEXT, "VARCHAR") | dict.fromkeys(_NUMBERS, "BIGINT"),
        "queries": {
            by: f"SELECT {g}, {figures} FROM calls GROUP BY {g}" for by, g in groups.items()
        },
        "rounds": ROUNDS,
    }
    program = [peer_bin_folder("duckdb") / "python", Path(__file__).with_name("duckdb_scan.py")]
    printed = subprocess.check_output([*program, database, rows], input=json.dumps(job).encode())
    rows.unlink(missing_ok=True)
    return json.loads(printed)


def _min_ms(times):
    wall, cpu = (min(column) * 1000 for column in zip(*times, strict=True))
    return wall, cpu


def reports(folder, calls=LARGE):
    home = cached_ledger(folder, calls)
    compileall.compile_dir(Path(tokenbook.__file__).parent, quiet=1)  # As installing it does.
    print(f"{calls:,} calls; the fastest of {ROUNDS} runs, in ms of wall time (and of CPU)\n")
    print("| Report by | tokenbook | DuckDB | Times as fast | Whole process |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with open_context(home) as context:
        scans = _scanned_by_duckdb(folder, calls, context.store)
        for by in GROUPINGS:
            name, times = ",".join(by), []
            query = Query(by, zone=context.prices.settings.zone)
            for _ in range(ROUNDS):
                began = time.perf_counter(), time.process_time()
                lines = sorted_lines(context.store, query)
                times.append((time.perf_counter() - began[0], time.process_time() - began[1]))
            rows = {(*line.group, *astuple(line.totals)) for line in lines}
            if rows != set(map(tuple, scans[name]["rows"])):
                raise SystemExit(f"DuckDB's figures by {name} differ from tokenbook's.")
            ours, theirs = _min_ms(times), _min_ms(scans[name]["times"])
            whole = _min_ms(command(home, "report", "--by", name)[:2] for _ in range(ROUNDS))
            ratio = theirs[0] / ours[0], theirs[1] / ours[1]
            cells = (f"{wall:,.1f} ({cpu:,.1f})" for wall, cpu in (ours, theirs, ratio, whole))
            print(f"| {name} | {' | '.join(cells)} |")
    print()


def growth(folder, kept, calls=USUAL):
    homes = [folder / "usual", folder / "tenfold"]
    for home, size in zip(homes, (calls, 10 * calls), strict=True):
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(cached_ledger(kept, size), home)
        with open_context(home) as context:
            ledgers.add_bills(context.store)
        with (home / "tokenbook.toml").open("a") as settings:
            settings.write(_NEW_PRICE)
    print(f"| Time (CPU), peak memory | {calls:,} calls | {10 * calls:,} calls | Times the CPU |")
    print("| --- | ---: | ---: | ---: |")
    for name in COMMANDS:
        figures = []
        for home in homes:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                target = [f"{scratch}/copy"] if name == "backup" else []
                figures.append(command(home, *name.split(), *target))
        cells = " | ".join(
            f"{wall:.1f} s ({cpu:.1f} s), {peak:.0f} MB" for wall, cpu, peak in figures
        )
        print(f"| `{name}` | {cells} | {figures[1][1] / figures[0][1]:.1f} |", flush=True)
    print()
    for home in homes:
        shutil.rmtree(home)
