"""Finds the models whose stored costs differ from what the prices now give, from a few calls.

A rate changes for all of a model's calls, or between two dates. So it is enough to price again
some calls of its first and last days, and of the first day after each date in the settings.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta

import msgspec

from tokenbook.config.prices import DealScope, PriceEntry
from tokenbook.ledger.query import Filter, Query
from tokenbook.services.context import AppContext
from tokenbook.services.prices import would_change

_CALLS_A_DAY = 8
_MAX_MODELS = 50
# Calls that lack a rate are found by `top_unpriced_models`.
_HAS_A_COST = Filter("usage_status", ("final",)), Filter("cost_status", ("priced", "estimated"))


class OutdatedModel(msgspec.Struct, frozen=True):
    """A model with calls that `tokenbook reprice` would give another cost."""

    provider: str
    model: str


def find_outdated_models(context: AppContext) -> list[OutdatedModel]:
    """Check the models with the most calls, and those that have a price of your own."""
    store, zone = context.store, context.settings.zone
    days, calls = defaultdict[OutdatedModel, list[date]](list), defaultdict[OutdatedModel, int](int)
    sums = store.sums(Query(("provider", "model", "day"), zone=zone), ("calls",))
    for (provider, model, day), (count,) in sums.items():
        if model:
            key = OutdatedModel(str(provider), str(model))
            days[key].append(date.fromisoformat(str(day)))
            calls[key] += count
    own = tuple(entry.model.lower() for entry in context.settings.prices)
    ranked = sorted(days, key=lambda key: (not key.model.lower().startswith(own), -calls[key]))

    def is_outdated(key: OutdatedModel, day: date) -> bool:
        where = Filter("provider", (key.provider,)), Filter("model", (key.model,))
        sample = store.calls(Query((), (*where, *_HAS_A_COST), day, day, zone), _CALLS_A_DAY)
        return any(would_change(context.prices, call) for call in sample)

    return [
        key
        for key in ranked[:_MAX_MODELS]
        if any(is_outdated(key, day) for day in _days_to_check(context, key, sorted(days[key])))
    ]


def _days_to_check(context: AppContext, key: OutdatedModel, days: Sequence[date]) -> set[date]:
    settings = context.settings
    prices = [each for each in settings.prices if key.model.lower().startswith(each.model.lower())]
    terms: list[PriceEntry | DealScope] = [*prices, *settings.discounts, *settings.free]
    edges = [
        edge
        for term in terms
        if term.provider in (key.provider, "*")
        for edge in (term.since, term.until and min(term.until, days[-1]) + timedelta(1))
        if edge
    ]
    # Prices change at midnight UTC, which can be on either side of the ledger's.
    places = {bisect_right(days, edge) + step for edge in edges for step in (-1, 0)}
    return {days[place] for place in {0, len(days) - 1, *places} if 0 <= place < len(days)}
