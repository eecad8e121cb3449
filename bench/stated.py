"""How often our own price equals the one that a host states, over the recorded corpus."""

from collections import Counter
from decimal import Decimal

import tokenbook
from tests.support.corpus import CORPUS, FILES, recordings
from tokenbook.model.call import Call

# The day on which the recordings with no time of their own were collected, near enough.
UNDATED_TIME = "2026-08-20T12:00:00Z"


def cause(calls: list[Call], stated: Decimal) -> str:
    if any(call.list_usd is None for call in calls):
        return "we have no whole price"
    ours = sum(call.list_usd for call in calls)
    if ours == stated:
        return "equal"
    return f"ours is {'lower' if ours < stated else 'higher'}"


def run(details=False):
    if not FILES:
        raise SystemExit(f"{CORPUS} is not there.")
    tally = Counter()
    for recording in (each for name in FILES for each in recordings(name)):
        if "billed_usd" in (recording["expect"] or {}):
            calls = tokenbook.meter(recording)
            if calls[0].price_time_ms is None:
                calls = tokenbook.meter(recording | {"time": UNDATED_TIME})
            verdict = cause(calls, sum(call.cost_usd for call in calls))
            model = calls[0].model if details and verdict != "equal" else ""
            tally[calls[0].provider, verdict, model or ""] += 1
    for key, count in sorted(tally.items()):
        print(f"{count:4}", *key)
    print(f"{tally.total():4} in all")


if __name__ == "__main__":
    run(details=True)
