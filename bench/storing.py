"""Measures the CPU that it takes to move a proxied call from the journal into SQLite."""

import random
import shutil
import time
from contextlib import closing
from itertools import islice

from msgspec.structs import replace

from bench import large, ledgers
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.opening import catch_up
from tokenbook.model.call import Call
from tokenbook.model.periods import HOUR_MS, now_ms
from tokenbook.services.context import open_context

BATCHES, CALLS = (300, 3000, 10_000), 20_000
_KNOWN_AT_START = (
    "id", "time_ms", "recorded_ms", "source", "provider", "account", "api", "endpoint", "key",
    "feature", "user", "session", "tags", "model", "price_time_ms",
)  # fmt: skip


def _results(prices, seed):
    """Yield mixed calls of many users, a tenth of a millisecond apart, with random ids."""
    dice, start = random.Random(seed), now_ms()
    for n, call in enumerate(ledgers.generate_calls(prices, CALLS, seed, (start, start + HOUR_MS))):
        times = dict.fromkeys(("time_ms", "recorded_ms", "price_time_ms"), start + n // 10)
        call_id = f"{times['time_ms']:012x}{dice.getrandbits(48):012x}"
        yield replace(call, id=call_id, request_id=f"req_{dice.getrandbits(96):024x}", **times)


def _cpu_per_call(home, batch):
    spent = 0.0
    with open_context(home) as context, closing(Journal(home)) as journal:
        # These seeds are not the ledgers', or every call would repeat a stored response id.
        store, results = context.store, _results(context.prices, seed=batch)
        while calls := list(islice(results, batch)):
            with store.writing():
                store.spend_changes.restart()  # As a blocking budget does.
            for call in calls:
                known = {name: getattr(call, name) for name in _KNOWN_AT_START}
                journal.append(Call(**known, writer=journal.writer))
                journal.append(call)
            began = time.process_time()
            catch_up(home, store)
            spent += time.process_time() - began
    return spent / CALLS * 1e6


def run(folder, kept, sizes=(large.USUAL, 10 * large.USUAL)):
    print("CPU to store a call, with system time, in µs\n")
    print("| Calls in the ledger | " + " | ".join(f"{n:,} at a time" for n in BATCHES) + " |")
    print("| --- |" + " ---: |" * len(BATCHES))
    for size in (0, *sizes):
        home = folder / str(size)
        if size:
            shutil.copytree(large.cached_ledger(kept, size), home)
        cells = (f"{_cpu_per_call(home, batch):.1f}" for batch in BATCHES)
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)
        shutil.rmtree(home)
    print()
