"""Calls and queries that differ in every way that a store has to tell apart."""

from datetime import date
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from tests.support.records import NOON, random_records
from tokenbook.ledger.query import Filter, Query
from tokenbook.model.call import Charge
from tokenbook.model.periods import DAY_MS, HOUR_MS

KATHMANDU, NEW_YORK = ZoneInfo("Asia/Kathmandu"), ZoneInfo("America/New_York")
ODD = "a'\"\\ 🚀"
QUERIES = [
    Query(),
    Query(since=date(2026, 12, 25), until=date(2027, 1, 9), zone=KATHMANDU),
    Query(start_ms=NOON + DAY_MS, end_ms=NOON + 9 * DAY_MS + 12345),
    Query(where=(Filter("feature", ("a", "")), Filter("status", ("500",), exclude=True))),
    Query(where=(Filter("tag:team", (ODD,)), Filter("month", ("2027-01",))), zone=NEW_YORK),
    Query(where=(Filter("user", ("nobody",)),)),
    Query(until=date(2020, 1, 1)),
]


def varied(dice, requests):
    def charge():
        cost = dice.choice([None, 7, 5 * 10**9])
        size, kind = dice.choice([5, 150, 250]), dice.choice(["input", "output"])
        return Charge(dice.choice(["m", None]), kind, size, size, None, "test", cost)

    def vary(record):
        charges = tuple(charge() for _ in range(dice.randrange(4)))
        return replace(
            record,
            # Many calls share a moment, which paging must survive.
            time_ms=record.time_ms // (6 * HOUR_MS) * 6 * HOUR_MS,
            session=dice.choice([None, "", "200", *"stuvwxyz"]),
            tags=dice.choice([{}, {"team": ODD}, {"team": "b"}]),
            tier=dice.choice([None, "standard", "flex"]),
            latency_ms=dice.choice([None, dice.randrange(100_000)]),
            first_token_ms=dice.choice([None, None, None, 0, 2**33]),
            charges=charges,
            cost_nanos=sum(line.cost_nanos or 0 for line in charges),
        )

    return list(map(vary, random_records(dice, requests)))


def add(store, records):
    with store.writing():
        store.add(records)
