"""Counts how often the computed price equals the one that a host states, in the corpus."""

from collections import Counter
from decimal import Decimal

import tokenbook
from tests.support.corpus import CORPUS, FILES, recordings
from tokenbook.model.call import Call

# Roughly when the recordings that have no time were collected.
UNDATED_TIME = "2026-08-20T12:00:00Z"


def cause(calls: list[Call], stated: Decimal) -> str:
    if any(call.list_usd is None for call in calls):
        return "not fully priced"
    ours = sum(call.list_usd for call in calls)
    if ours == stated:
        return "equal"
    return f"computed price is {'lower' if ours < stated else 'higher'}"


def run(details=False):
    if not FILES:
        raise SystemExit(f"{CORPUS} is not there.")
    counts = Counter()
    for recording in (each for name in FILES for each in recordings(name)):
        if "billed_usd" in (recording["expect"] or {}):
            calls = tokenbook.meter(recording)
            if calls[0].price_time_ms is None:
                calls = tokenbook.meter(recording | {"time": UNDATED_TIME})
            verdict = cause(calls, sum(call.cost_usd for call in calls))
            model = calls[0].model if details and verdict != "equal" else ""
            counts[calls[0].provider, verdict, model or ""] += 1
    for key, count in sorted(counts.items()):
        print(f"{count:4}", *key)
    print(f"{counts.total():4} in all")


if __name__ == "__main__":
    run(details=True)
