"""Which model dominates, what each lever would save, and what caching has saved."""

from collections.abc import Callable, Iterator
from datetime import date, timedelta
from pathlib import Path

from msgspec.structs import replace

from tokenbook.ledger.query import NOT_SUMMARIES, Filter, Query, Totals
from tokenbook.ledger.store import Store
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.model.periods import from_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.report import Report, build_report
from tokenbook.reports.savings.findings import monthly, rank_findings
from tokenbook.reports.savings.pieces import tally_days
from tokenbook.reports.savings.result import MONTH_DAYS, CacheEffect, Leader, Savings
from tokenbook.reports.savings.spend import ONLY_BILLED
from tokenbook.reports.savings.tally import CACHE_FEES, CACHE_READS, CELL_FIELDS, NOT_REPRICED, Cell

_SHORT_HISTORY_DAYS = 7
_PRUNED_NOTE = "Some calls of this period are pruned. No saving can be found in their summaries."


def build_savings(
    store: Store, prices: PriceBook, query: Query, cache_folder: Path, now_ms: int
) -> Savings:
    if periods := query.dimensions.intersection(PERIOD_DIMENSIONS).difference(query.by):
        raise InputError(
            f"A month cannot be scaled from a condition on the {min(periods)}. "
            "Choose the days with --since and --until."
        )
    today = from_ms(now_ms).astimezone(query.zone).date()
    until = query.until or today
    since = query.since or until - timedelta(MONTH_DAYS - 1)
    query = Query(("model",), query.where, since, until, query.zone)
    pruned = []
    if store.has_summaries(query):
        # Whole days of summaries would thin out every saving.
        kept = store.time_span(replace(query, by=(), where=(NOT_SUMMARIES,)))
        since = from_ms(kept[0]).astimezone(query.zone).date() if kept else since
        query, pruned = replace(query, since=since), [_PRUNED_NOTE]
    models = build_report(store, query, prices.catalog)

    # The days before the first billed call and those still to come say nothing of a month.
    span = store.time_span(Query(where=(ONLY_BILLED,))) or (now_ms, now_ms)
    began, ended = (from_ms(ms).astimezone(query.zone).date() for ms in span)
    first = min(max(since, began), until)
    last = max(min(until, max(today, ended)), first)
    days = (last - first).days + 1

    cells: list[Cell] = []
    if models.lines:
        on_cells = [c for c in query.where if c.dimension in CELL_FIELDS]
        on_calls = replace(query, where=tuple(c for c in query.where if c not in on_cells))
        cells = list(tally_days(store, prices, on_calls, (first, last), cache_folder, now_ms))
        for condition in on_cells:
            cells = [cell for cell in cells if _keeps(condition, cell)]

    def nanos_of(name: str) -> int:
        return sum(cell.nanos for cell in cells if cell.lever == name)

    cost = models.total.cost_nanos
    not_repriced = sum(cell.calls for cell in cells if cell.lever == NOT_REPRICED)
    return Savings(
        query,
        first,
        days,
        models,
        None if cost is None else monthly(cost, days),
        _leader(models, lambda totals: totals.cost_nanos),
        _leader(models, lambda totals: totals.input_tokens + totals.output_tokens),
        rank_findings(cells, days, query.where),
        CacheEffect(nanos_of(CACHE_READS), nanos_of(CACHE_FEES)),
        not_repriced,
        (*_notes(models.total.totals, first, last, not_repriced), *pruned, *models.notes),
    )


def _keeps(condition: Filter, cell: Cell) -> bool:
    return ((getattr(cell, condition.dimension) or "") in condition.values) != condition.exclude


def _leader(models: Report, amount: Callable[[Totals], int]) -> Leader | None:
    if not (total := amount(models.total.totals)):
        return None
    line = max(models.lines, key=lambda line: amount(line.totals))
    (model,) = line.group
    return Leader(None if model is None else str(model), amount(line.totals), total)


def _notes(totals: Totals, first: date, last: date, not_repriced: int) -> Iterator[str]:
    days = (last - first).days + 1
    period = f"the one day {first}" if days == 1 else f"the {days} days from {first} to {last}"
    scaling = "" if days == MONTH_DAYS else f", times {MONTH_DAYS}/{days}"
    rough = " So short a history is a rough guide." if days < _SHORT_HISTORY_DAYS else ""
    yield f"A month is {period}{scaling}, at the rates of each call's own day.{rough}"
    if unsure := totals.calls - totals.priced:
        yield (
            f"Not priced: {unsure:,} of {totals.calls:,} calls. No saving rests on a guessed "
            "rate, so there may be more to save. `tokenbook doctor` gives the reasons."
        )
    else:
        yield "Every call is priced."
    if not_repriced:
        yield (
            f"Not repriced: {not_repriced:,} of {totals.calls:,} calls, whose cost was stated by "
            "the host, has several parts, or waits for `tokenbook reprice`."
        )
