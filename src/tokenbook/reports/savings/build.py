"""Builds the savings report: the top models, what each rule would save, and what caching saved."""

from collections.abc import Collection, Iterable, Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, astuple, replace

from tokenbook.incidents.incident import incident_costs
from tokenbook.incidents.search import find_incidents
from tokenbook.ledger.query import BILLED_ONLY, NOT_SUMMARIES, Filter, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError, count_text
from tokenbook.model.money import to_nanos, usd
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.incidents import ListedIncident
from tokenbook.reports.report import ReportFigures, build_report
from tokenbook.reports.savings import analysis, result
from tokenbook.reports.savings.analysis import CACHE_FEES, SUM_FIELDS, SavingSum
from tokenbook.reports.savings.cache import sums_for_days
from tokenbook.reports.savings.call_savings import SpanSums
from tokenbook.reports.savings.findings import Advice, monthly_usd
from tokenbook.reports.savings.result import MONTH_DAYS, ModelFigures, Savings
from tokenbook.reports.savings.schedules import unattended_features
from tokenbook.reports.savings.usage_rules import TIERS

_SHORT_HISTORY_DAYS = 7
_MAX_FEATURES_NAMED = 3
_PRUNED_NOTE = "Some calls of this period are pruned. No saving can be found in their summaries."


def build_savings(
    store: CallReader, prices: PriceBook, query: Query, cache_folder: Path, now_ms: int
) -> Savings:
    if periods := query.dimensions.intersection(PERIOD_DIMENSIONS).difference(query.by):
        raise InputError(
            f"A month cannot be scaled from a condition on the {min(periods)}. "
            "Choose the days with --since and --until."
        )
    today = query.day_of(now_ms)
    until = query.until or today
    since = query.since or until - timedelta(MONTH_DAYS - 1)
    query = Query(("model",), query.where, since, until, query.zone)
    pruned = []
    if store.has_summaries(query):
        # Start after the pruned days, which would dilute every saving.
        kept = store.time_span(replace(query, by=(), where=(NOT_SUMMARIES,)))
        since = query.day_of(kept[0]) if kept else since
        query, pruned = replace(query, since=since), [_PRUNED_NOTE]
    report = build_report(store, query, prices.catalog)

    # Scale only from days with data: not those before the first billed call, or in the future.
    billed = store.sums(Query(("day",), (BILLED_ONLY,), zone=query.zone), ("calls",))
    used = sorted(date.fromisoformat(str(day)) for (day,) in billed) or [today]
    began, ended = used[0], used[-1]
    first = min(max(since, began), until)
    last = max(min(until, max(today, ended)), first)
    days = (last - first).days + 1

    incidents = find_incidents(store, *query.span_ms, now_ms) if report.rows else []
    left_out = [each for each in incidents if each.is_one_off and each.extra_share]
    on_sums = [c for c in query.where if c.dimension in SUM_FIELDS]
    on_calls = tuple(c for c in query.where if c not in on_sums)
    spans: list[SpanSums] = []
    if report.rows:
        analyzed = replace(query, where=on_calls, since=first, until=last)
        spans = list(sums_for_days(store, prices, analyzed, left_out, cache_folder, now_ms))
    sums = [each for each in _merged(spans) if all(_matches(c, each) for c in on_sums)]
    unattended = unattended_features((run for span in spans for run in span.runs), query.zone)
    marked = prices.settings.savings
    undecided = unattended.keys() - {*marked.can_wait, *marked.cannot_wait}
    can_wait = {*marked.can_wait, *filter(unattended.get, undecided)}

    total, advice = report.total, Advice(sums, can_wait, days, query.where)
    one_offs = incident_costs(store, left_out, query)
    extra = sum(each.extra_nanos for each in one_offs)
    models = [ModelFigures(row["model"], **asdict(row.figures)) for row in report.rows]
    costs = (result.ModelCost(row.model, row.cost_usd) for row in models if row.cost_usd)
    tokens = (result.ModelTokens(row.model, row.tokens) for row in models if row.tokens)
    reads = sum(each.nanos for each in sums if each.rule == analysis.CACHE_READS)
    fees = sum(each.nanos for each in sums if each.rule == CACHE_FEES)
    not_repriced = sum(each.calls for each in sums if each.rule == analysis.NOT_REPRICED)
    notes = [
        *_notes(total, first, last, not_repriced),
        *_could_wait(sums, undecided - can_wait),
    ]
    return Savings(
        since,
        until,
        report.timezone,
        result.ScalingPeriod(first, days),
        total,
        models,
        None if total.cost_usd is None else monthly_usd(to_nanos(total.cost_usd) - extra, days),
        list(map(ListedIncident.build, one_offs)),
        max(costs, key=lambda model: model.cost_usd, default=None),
        max(tokens, key=lambda model: model.tokens, default=None),
        advice.first(),
        advice.findings,
        advice.combined(),
        {certainty: advice.combined(certainty) for certainty in result.HEADINGS},
        result.CacheEffect(usd(reads), usd(fees), usd(reads - fees)),
        total.not_priced,
        not_repriced,
        [*notes, *pruned, *report.notes],
    )


def _merged(spans: Iterable[SpanSums]) -> Iterator[SavingSum]:
    totals: dict[tuple[Any, ...], list[int]] = {}
    for each in (each for span in spans for each in span.savings):
        amounts = totals.setdefault(astuple(each)[:-2], [0, 0])
        amounts[0] += each.calls
        amounts[1] += each.nanos
    return (SavingSum(*key, *amounts) for key, amounts in totals.items())


def _could_wait(sums: list[SavingSum], features: Collection[str | None]) -> Iterator[str]:
    """Name the features that a slower tier would suit, if only it were known that nobody waits."""
    suited = sorted((each for each in sums if each.rule == TIERS.name), key=lambda s: -s.nanos)
    names = [*dict.fromkeys(s.feature for s in suited if s.feature and s.feature in features)]
    if names:
        yield (
            f"No batch or flex is advised for {', '.join(names[:_MAX_FEATURES_NAMED])}: the calls "
            "have no user, but follow no schedule either. If nobody waits for a feature, list it "
            "under `can_wait` in the settings' `[savings]`, and otherwise under `cannot_wait`."
        )


def _matches(condition: Filter, saving: SavingSum) -> bool:
    return ((getattr(saving, condition.dimension) or "") in condition.values) != condition.exclude


def _notes(totals: ReportFigures, first: date, last: date, not_repriced: int) -> Iterator[str]:
    days = (last - first).days + 1
    period = f"the one day {first}" if days == 1 else f"the {days} days from {first} to {last}"
    scaling = "" if days == MONTH_DAYS else f", times {MONTH_DAYS}/{days}"
    note = f"A month is {period}{scaling}, at the rates of each call's own day."
    is_short = days < _SHORT_HISTORY_DAYS
    yield f"{note} With so little history, this is only a rough guide." if is_short else note
    if not_priced := totals.not_priced:
        yield (
            f"Not priced: {not_priced:,} of {count_text(totals.calls)}. No saving uses an "
            "estimated rate, so there may be more to save. `tokenbook doctor` gives the reasons."
        )
    else:
        yield "Every call is priced."
    if not_repriced:
        yield (
            f"Not repriced: {not_repriced:,} of {count_text(totals.calls)}, whose cost was stated "
            "by the provider, has several parts, or needs `tokenbook reprice`."
        )
