"""Totals by any grouping, each saying how sure it is."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Group, Query, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.retention.pruning import PRUNED
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.money import usd_text
from tokenbook.model.periods import SLOT_MS
from tokenbook.model.usage import CostStatus
from tokenbook.pricing.catalog import Catalog
from tokenbook.providers.registry import PROVIDERS

SUMMARIES_NOTE = (
    "Some calls of this period are pruned. They are in every total, but not in percentiles, and "
    "lists show their summaries."
)


def pruning_notes(store: CallReader, query: Query) -> Iterator[str]:
    """Where the query's totals are not what they were before pruning."""
    named = [c for c in query.where if c.dimension in ("user", "session") or _is_tag(c)]
    is_cut = any(ms % SLOT_MS for ms in (query.start_ms, query.end_ms or 0))
    if not (named or is_cut) or not store.has_summaries(query):
        return
    others = [condition for condition in query.where if condition not in named]
    for condition in named:
        name = condition.dimension
        forgotten = replace(query, by=(), where=(*others, Filter(name, (PRUNED,))))
        if PRUNED not in condition.values and (found := store.sums(forgotten, ("calls",))):
            fate = "counted here, and some may not belong"
            fate = fate if condition.exclude else "left out here, and some may belong"
            (calls,) = found[()]
            yield f"The {name} of {calls:,} pruned calls is no longer known. They are {fate}."
    if is_cut and query.end_ms:
        edge = query.end_ms - query.end_ms % SLOT_MS
        if store.has_summaries(Query(start_ms=edge, end_ms=query.end_ms)):
            yield (
                "Pruned calls are dated to the quarter hour, so a period may count some that "
                "came up to 15 minutes after its end."
            )


def _is_tag(condition: Filter) -> bool:
    return condition.dimension.startswith(TAG_PREFIX)


_STATUSES = get_args(CostStatus)
_UNSURE = [status for status in _STATUSES if status != "priced"]
_by_status = attrgetter(*_STATUSES)
_unsure_worths = attrgetter(*(f"subscription_{status}" for status in _UNSURE))


class ReportLine(msgspec.Struct, frozen=True):
    group: Group
    totals: Totals

    @property
    def cost_nanos(self) -> int | None:
        """None when no call's cost is known: that is not the same as nothing."""
        totals = self.totals
        others = totals.calls - totals.subscription_calls
        return None if others and totals.unknown == others else totals.cost_nanos

    @property
    def subscription_nanos(self) -> int | None:
        """What the subscription use would have cost; None when that is known of none of it."""
        totals = self.totals
        is_unknown = 0 < totals.subscription_calls == totals.subscription_unknown
        return None if is_unknown else totals.subscription_nanos

    @property
    def subscription_status(self) -> dict[str, int]:
        """The subscription calls, by how sure their worth is."""
        unsure = dict(zip(_UNSURE, _unsure_worths(self.totals), strict=True))
        return {"priced": self.totals.subscription_calls - sum(unsure.values())} | unsure

    def figures(self) -> dict[str, Any]:
        totals, cost, worth = self.totals, self.cost_nanos, self.subscription_nanos

        def known(total: int, count: int) -> int | None:
            return total if count or not totals.calls else None

        def mean(total: int, count: int) -> int | None:
            return round(total / count) if count else None

        return {
            "calls": totals.calls,
            "input_tokens": known(totals.input_tokens, totals.input_known),
            "cache_read_tokens": known(totals.cache_read_tokens, totals.input_known),
            "cache_write_tokens": known(totals.cache_write_tokens, totals.input_known),
            "output_tokens": known(totals.output_tokens, totals.output_known),
            "reasoning_tokens": totals.reasoning_tokens if totals.reasoning_known else None,
            "cost_usd": None if cost is None else usd_text(cost),
            "free_list_usd": usd_text(totals.free_nanos),
            "cost_status": dict(zip(_STATUSES, _by_status(totals), strict=True)),
            "subscription_calls": totals.subscription_calls,
            "subscription_list_usd": None if worth is None else usd_text(worth),
            "subscription_status": self.subscription_status,
            "errors": totals.errors,
            "mean_latency_ms": mean(totals.latency_ms, totals.latency_known),
            "mean_first_token_ms": mean(totals.first_token_ms, totals.first_token_known),
        }


class Report(msgspec.Struct, frozen=True):
    query: Query
    lines: list[ReportLine]
    total: ReportLine
    # What a reader should know beside the figures.
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        by = self.query.by
        rows = [dict(zip(by, line.group, strict=True)) for line in self.lines]
        # Grouped by cost_status, the field holds the group, and `calls` is its only count.
        rows = [row | line.figures() | row for row, line in zip(rows, self.lines, strict=True)]
        return {
            "rows": rows,
            "total": self.total.figures(),
            "timezone": str(self.query.zone),
            "notes": self.notes,
        }


def sum_totals(parts: Iterable[Totals]) -> ReportLine:
    columns = zip(*map(msgspec.structs.astuple, parts), strict=True)
    return ReportLine((), Totals(*map(sum, columns)))


def build_report(store: CallReader, query: Query, catalog: Catalog) -> Report:
    """Periods come in order of time, and everything else dearest first."""
    periods = [index for index, name in enumerate(query.by) if name in PERIOD_DIMENSIONS]

    def order(line: ReportLine) -> tuple[object, ...]:
        when = [line.group[index] for index in periods]
        totals = line.totals
        return when, -totals.cost_nanos, -totals.subscription_nanos, -totals.calls, str(line.group)

    lines = sorted((ReportLine(*found) for found in store.totals(query).items()), key=order)
    total = sum_totals(line.totals for line in lines)
    notes = [*_free_notes(store, query, total.totals), *_subscription_notes(total)]
    notes += pruning_notes(store, query)
    return Report(query, lines, total, list(filter(None, [*notes, catalog.age_warning])))


def _subscription_notes(total: ReportLine) -> Iterator[str]:
    calls = total.totals.subscription_calls
    if not calls:
        return
    nanos, unsure = total.subscription_nanos, total.subscription_status
    del unsure["priced"]
    bound = "at least " if unsure["partial"] or unsure["unknown"] else ""
    worth = (
        "of unknown worth" if nanos is None else f"worth {bound}${usd_text(nanos)} at list prices"
    )
    yield f"On a subscription, and not in the cost: {calls:,} calls, {worth}."
    if counts := ", ".join(f"{number:,} {status}" for status, number in unsure.items() if number):
        yield f"The worth of some is not sure ({counts}). `tokenbook doctor` gives the reasons."


def _free_notes(store: CallReader, query: Query, total: Totals) -> Iterator[str]:
    if not total.free_calls:
        return
    worth = f", worth ${usd_text(total.free_nanos)} at list prices" if total.free_nanos else ""
    yield f"Free, and not in the cost: {total.free_calls:,} calls{worth}."
    by_provider = store.totals(msgspec.structs.replace(query, by=("provider",)))
    for provider in PROVIDERS.values():
        if provider.free_tier_warning and by_provider.get((provider.name,), Totals()).free_calls:
            yield provider.free_tier_warning
