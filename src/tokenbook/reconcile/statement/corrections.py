"""Finds how the cost of closed months' calls has changed, exactly and by every tag."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.frozen import TAGS
from tokenbook.ledger.query import BILLED_ONLY, Filter, Query
from tokenbook.ledger.store import Store
from tokenbook.model.months import Month
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.hints import SpanMs
from tokenbook.reconcile.statement.build import MonthData
from tokenbook.reconcile.statement.closed import ClosedMonths
from tokenbook.reconcile.statement.invoices import surrounding_span

_FIELDS = ("provider", "account", "model", "feature", "user", "session", TAGS)


class CostChange(msgspec.Struct, frozen=True):
    """The change in the cost of a closed month's calls that have the same model and tags."""

    month: Month
    adjusted_in: Month
    # A part of the invoice month that is within one UTC month.
    span: SpanMs
    provider: str
    account: str
    model: str | None
    # With the feature, user and session.
    tags: dict[str, str]
    nanos: int


def cost_changes(store: Store, query: Query) -> Iterator[tuple[CostChange, bool]]:
    """Yield the changes that the query's period lists as adjustments, each with True.

    Yield with False those that are part of its calls as they are now, and belong to a later month.
    """
    closed, (start_ms, end_ms) = ClosedMonths(store), query.span_ms
    for later in sorted({*closed.closes, *map(closed.first_open_after, closed.closes)}):
        is_listed = start_ms <= later.span(query.zone)[0] < end_ms
        for month, before, after in closed.changes_in(later):
            if is_listed:
                whole = replace(query, since=None, until=None)
                yield from ((each, True) for each in _changes(month, later, before, after, whole))
            yield from ((each, False) for each in _changes(month, later, before, after, query))


def _changes(
    month: Month, later: Month, before: MonthData, after: MonthData, query: Query
) -> Iterator[CostChange]:
    around, edges = surrounding_span(month), month.span(UTC)
    if query.span_ms[1] <= around[0] or around[1] <= query.span_ms[0]:
        return
    billed = Query(("provider",), (BILLED_ONLY,), start_ms=around[0], end_ms=around[1])
    providers = {str(p) for data in (before, after) for (p,) in data.calls.sums(billed, ["calls"])}
    for provider in sorted(providers):
        start_ms, end_ms = month.span(billing_zone(provider))
        cuts = sorted({start_ms, end_ms, *(edge for edge in edges if start_ms < edge < end_ms)})
        where = *query.where, BILLED_ONLY, Filter("provider", (provider,))
        for span in pairwise(cuts):
            own = replace(query, by=_FIELDS, where=where, start_ms=span[0], end_ms=span[1])
            nanos = _costs(after, own)
            nanos.subtract(_costs(before, own))
            for (_, account, model, *named), change in sorted(nanos.items(), key=str):
                if change:
                    tags = {k: v for k, v in zip(_FIELDS[3:-1], named, strict=False) if v}
                    tags |= msgspec.json.decode(named[-1])
                    yield CostChange(month, later, span, provider, account, model, tags, change)


def _costs(data: MonthData, query: Query) -> Counter[tuple[Any, ...]]:
    """The order of tags is no difference, since pruning may change it."""
    costs: Counter[tuple[Any, ...]] = Counter()
    for (*fields, tags), (nanos,) in data.calls.sums(query, ["cost_nanos"]).items():
        ordered = msgspec.json.encode(msgspec.json.decode(str(tags)), order="sorted").decode()
        costs[*fields, ordered] += nanos
    return costs
