"""Totals by any grouping, with notes on how certain they are."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.ledger.query import Filter, Group, Query, Totals
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.retention.pruning import PRUNED
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.money import optional_usd, usd, usd_text
from tokenbook.model.periods import SLOT_MS
from tokenbook.pricing.catalog import Catalog
from tokenbook.providers.registry import PROVIDERS

SUMMARIES_NOTE = (
    "Some calls of this period are pruned. They are in every total, but not in percentiles, and "
    "lists show their summaries."
)


def pruning_notes(store: CallReader, query: Query) -> Iterator[str]:
    """Yield a note for each way in which pruning may have changed the query's totals."""
    named = [c for c in query.where if c.dimension in ("user", "session") or _is_tag(c)]
    splits_a_slot = any(ms % SLOT_MS for ms in (query.start_ms, query.end_ms or 0))
    if not (named or splits_a_slot) or not store.has_summaries(query):
        return
    others = [condition for condition in query.where if condition not in named]
    for condition in named:
        name = condition.dimension
        forgotten = replace(query, by=(), where=(*others, Filter(name, (PRUNED,))))
        if PRUNED not in condition.values and (sums := store.sums(forgotten, ("calls",))):
            effect = "counted here, and some may not belong"
            effect = effect if condition.exclude else "left out here, and some may belong"
            (calls,) = sums[()]
            yield f"The {name} of {calls:,} pruned calls is no longer known. They are {effect}."
    if splits_a_slot and query.end_ms:
        edge = query.end_ms - query.end_ms % SLOT_MS
        if store.has_summaries(Query(start_ms=edge, end_ms=query.end_ms)):
            yield (
                "Pruned calls are dated to the quarter hour, so a period may count some that "
                "came up to 15 minutes after its end."
            )


def _is_tag(condition: Filter) -> bool:
    return condition.dimension.startswith(TAG_PREFIX)


class StatusCounts(msgspec.Struct, frozen=True, gc=False):
    """The number of calls with each cost status."""

    priced: int
    estimated: int
    partial: int
    unknown: int

    @property
    def incomplete(self) -> int:
        """The calls that make a sum a lower bound."""
        return self.partial + self.unknown


# With kw_only, the fields that a subclass adds come before these in its JSON.
class ReportFigures(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The public totals of a group of calls. A figure that no call has is None, never 0."""

    calls: int
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    cost_usd: Decimal | None
    free_list_usd: Decimal
    cost_status: StatusCounts
    subscription_calls: int
    subscription_list_usd: Decimal | None
    subscription_status: StatusCounts
    errors: int
    mean_latency_ms: int | None
    mean_first_token_ms: int | None

    @property
    def not_priced(self) -> int:
        return self.calls - self.cost_status.priced

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


class ReportLine(msgspec.Struct, frozen=True):
    """A group's values, and the raw sums that the store returned for it."""

    group: Group
    totals: Totals

    @property
    def cost_nanos(self) -> int | None:
        """The known cost, or None if no call's cost is known."""
        totals = self.totals
        others = totals.calls - totals.subscription_calls
        return None if others and totals.unknown == others else totals.cost_nanos

    def figures(self) -> ReportFigures:
        totals, subscribed = self.totals, self.totals.subscription_calls

        def known(total: int, count: int) -> int | None:
            return total if count or not totals.calls else None

        def mean(total: int, count: int) -> int | None:
            return round(total / count) if count else None

        uncertain = (
            totals.subscription_estimated,
            totals.subscription_partial,
            totals.subscription_unknown,
        )
        lacks_list_value = 0 < subscribed == totals.subscription_unknown
        return ReportFigures(
            calls=totals.calls,
            input_tokens=known(totals.input_tokens, totals.input_known),
            cache_read_tokens=known(totals.cache_read_tokens, totals.input_known),
            cache_write_tokens=known(totals.cache_write_tokens, totals.input_known),
            output_tokens=known(totals.output_tokens, totals.output_known),
            reasoning_tokens=totals.reasoning_tokens if totals.reasoning_known else None,
            cost_usd=optional_usd(self.cost_nanos),
            free_list_usd=usd(totals.free_nanos),
            cost_status=StatusCounts(
                totals.priced, totals.estimated, totals.partial, totals.unknown
            ),
            subscription_calls=subscribed,
            subscription_list_usd=None if lacks_list_value else usd(totals.subscription_nanos),
            subscription_status=StatusCounts(subscribed - sum(uncertain), *uncertain),
            errors=totals.errors,
            mean_latency_ms=mean(totals.latency_ms, totals.latency_known),
            mean_first_token_ms=mean(totals.first_token_ms, totals.first_token_known),
        )


class ReportRow(dict[str, Any]):
    """A group's values followed by its figures. It is a dict because its keys depend on `--by`."""

    __slots__ = ("figures", "group")

    def __init__(self, by: tuple[str, ...], line: ReportLine) -> None:
        self.group, self.figures = line.group, line.figures()
        values = dict(zip(by, line.group, strict=True))
        # In a report by cost_status, that key holds the group's value instead of the counts.
        super().__init__(values | asdict(self.figures) | values)


class Report(msgspec.Struct, frozen=True):
    """The result of `report`, which is also its JSON."""

    rows: list[ReportRow]
    total: ReportFigures
    timezone: str
    notes: list[str]


def sum_totals(parts: Iterable[Totals]) -> ReportLine:
    columns = zip(*map(msgspec.structs.astuple, parts), strict=True)
    return ReportLine((), Totals(*map(sum, columns)))


def sorted_lines(store: CallReader, query: Query) -> list[ReportLine]:
    """Return the groups with periods in time order, and otherwise the most expensive first."""
    periods = [index for index, name in enumerate(query.by) if name in PERIOD_DIMENSIONS]

    def order(line: ReportLine) -> tuple[object, ...]:
        when = [line.group[index] for index in periods]
        totals = line.totals
        return when, -totals.cost_nanos, -totals.subscription_nanos, -totals.calls, str(line.group)

    return sorted((ReportLine(*item) for item in store.totals(query).items()), key=order)


def build_report(store: CallReader, query: Query, catalog: Catalog) -> Report:
    lines = sorted_lines(store, query)
    total = sum_totals(line.totals for line in lines)
    notes = [*_free_notes(store, query, total.totals), *_subscription_notes(total.figures())]
    notes += pruning_notes(store, query)
    notes += filter(None, [catalog.age_warning])
    rows = [ReportRow(query.by, line) for line in lines]
    return Report(rows, total.figures(), str(query.zone), notes)


def _subscription_notes(total: ReportFigures) -> Iterator[str]:
    calls, amount = total.subscription_calls, total.subscription_list_usd
    if not calls:
        return
    bound = "at least " if total.subscription_status.incomplete else ""
    value = "an unknown list value" if amount is None else f"a list value of {bound}${amount:f}"
    yield f"On a subscription, and not in the cost: {calls:,} calls, with {value}."
    by_status = asdict(total.subscription_status).items()
    if counts := ", ".join(
        f"{n:,} {status}" for status, n in by_status if n and status != "priced"
    ):
        yield f"Some list values are uncertain ({counts}). `tokenbook doctor` gives the reasons."


def _free_notes(store: CallReader, query: Query, total: Totals) -> Iterator[str]:
    if not total.free_calls:
        return
    value = f", with a list value of ${usd_text(total.free_nanos)}" if total.free_nanos else ""
    yield f"Free, and not in the cost: {total.free_calls:,} calls{value}."
    by_provider = store.totals(replace(query, by=("provider",)))
    for provider in PROVIDERS.values():
        if provider.free_tier_warning and by_provider.get((provider.name,), Totals()).free_calls:
            yield provider.free_tier_warning
