"""Which model dominates, what each lever would save, and what caching has saved."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

from msgspec.structs import asdict, replace

from tokenbook.ledger.query import NOT_SUMMARIES, Filter, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.model.money import divide_half_even, to_nanos, usd
from tokenbook.model.periods import from_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.report import ReportFigures, build_report
from tokenbook.reports.savings.analysis import (
    CACHE_FEES,
    CACHE_READS,
    NOT_REPRICED,
    RULES,
    SUM_FIELDS,
    CachingCase,
    SavingSum,
)
from tokenbook.reports.savings.caching_rules import (
    MOSTLY_UNREAD_PERCENT,
    PREFIXES,
    SOME_UNREAD_WRITES,
    UNREAD_WRITES,
)
from tokenbook.reports.savings.calls import ONLY_BILLED
from tokenbook.reports.savings.daily_cache import sums_for_days
from tokenbook.reports.savings.result import (
    HEADINGS,
    MONTH_DAYS,
    CacheEffect,
    ModelCost,
    ModelFigures,
    ModelTokens,
    MonthlySaving,
    SavingFinding,
    Savings,
    SavingSource,
    ScalingPeriod,
)
from tokenbook.reports.savings.scenarios import SavingRule

_Key = tuple[str, str | None, str | None, str | None]


def _monthly_usd(nanos: int, days: int) -> Decimal:
    return usd(divide_half_even(nanos * MONTH_DAYS, days))


def _sum(amounts: Iterable[Decimal]) -> Decimal:
    """Add in nano-dollars, so that the caller's decimal context cannot round the sum."""
    return usd(sum(map(to_nanos, amounts)))


def rank_findings(
    cells: list[SavingSum], days: int, asked: Sequence[Filter]
) -> list[SavingFinding]:
    """Largest first."""
    by_lever: dict[str, Counter[tuple[str | None, ...]]] = defaultdict(Counter)
    for cell in cells:
        by_lever[cell.rule][cell.provider, cell.model, cell.feature] += cell.nanos
    caching, unread, fees = (by_lever[n] for n in (PREFIXES.name, UNREAD_WRITES.name, CACHE_FEES))
    sums: dict[str, dict[_Key, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for cell in cells:
        group, name = (cell.provider, cell.model, cell.feature), cell.rule
        if name == UNREAD_WRITES.name and unread[group] * 100 < fees[group] * MOSTLY_UNREAD_PERCENT:
            name = SOME_UNREAD_WRITES.name
        if cell.case is CachingCase.ALWAYS or (cell.case is CachingCase.CACHED) == (
            caching[group] > 0
        ):
            total = sums[name][*group, cell.detail]
            total[0] += cell.calls
            total[1] += cell.nanos
    levers = (lever for lever in (*RULES, SOME_UNREAD_WRITES) if sums[lever.name])
    found = [_finding(lever, sums[lever.name], days, asked) for lever in levers]
    return sorted(found, key=lambda finding: finding.saved_usd, reverse=True)


def _finding(
    lever: SavingRule, sums: dict[_Key, list[int]], days: int, asked: Sequence[Filter]
) -> SavingFinding:
    sources = [
        SavingSource(
            *key, calls, usd(nanos), _monthly_usd(nanos, days), _where(lever, [key], asked)
        )
        for key, (calls, nanos) in sorted(
            sums.items(), key=lambda item: (-item[1][1], str(item[0]))
        )
    ]
    top = sources[0]
    return SavingFinding(
        lever.name,
        lever.title,
        lever.certainty,
        sum(source.calls for source in sources),
        _sum(source.saved_usd for source in sources),
        _sum(source.monthly_usd for source in sources),
        lever.next_step(top.provider, top.model or "", top.detail),
        list(lever.assumptions),
        _where(lever, sums, asked),
        sources,
    )


def _where(lever: SavingRule, keys: Iterable[_Key], asked: Sequence[Filter]) -> list[str]:
    columns = zip((*SUM_FIELDS, lever.detail_field), zip(*keys, strict=True), strict=True)
    own = {name: sorted({value or "" for value in values}) for name, values in columns if name}
    # Two conditions on one field would widen the list, and ours is the narrower.
    return [
        *(f"{name}={value}" for name, values in own.items() for value in values),
        *(
            f"{condition.dimension}{'!=' if condition.exclude else '='}{value}"
            for condition in asked
            if condition.dimension not in own
            for value in condition.values
        ),
    ]


_SHORT_HISTORY_DAYS = 7
_PRUNED_NOTE = "Some calls of this period are pruned. No saving can be found in their summaries."


def build_savings(
    store: CallReader, prices: PriceBook, query: Query, cache_folder: Path, now_ms: int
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
    report = build_report(store, query, prices.catalog)

    # The days before the first billed call and those still to come say nothing of a month.
    span = store.time_span(Query(where=(ONLY_BILLED,))) or (now_ms, now_ms)
    began, ended = (from_ms(ms).astimezone(query.zone).date() for ms in span)
    first = min(max(since, began), until)
    last = max(min(until, max(today, ended)), first)
    days = (last - first).days + 1

    cells: list[SavingSum] = []
    if report.rows:
        on_cells = [c for c in query.where if c.dimension in SUM_FIELDS]
        on_calls = replace(query, where=tuple(c for c in query.where if c not in on_cells))
        cells = list(sums_for_days(store, prices, on_calls, (first, last), cache_folder, now_ms))
        for condition in on_cells:
            cells = [cell for cell in cells if _keeps(condition, cell)]

    def nanos_of(name: str) -> int:
        return sum(cell.nanos for cell in cells if cell.rule == name)

    total, findings = report.total, rank_findings(cells, days, query.where)
    models = [ModelFigures(row["model"], **asdict(row.figures)) for row in report.rows]
    reads, fees = nanos_of(CACHE_READS), nanos_of(CACHE_FEES)
    not_repriced = sum(cell.calls for cell in cells if cell.rule == NOT_REPRICED)
    best = min(findings, key=lambda f: f.certainty == "changes_answers", default=None)
    return Savings(
        since,
        until,
        report.timezone,
        ScalingPeriod(first, days),
        total,
        models,
        None if total.cost_usd is None else _monthly_usd(to_nanos(total.cost_usd), days),
        *_top_models(models),
        best.lever if best else None,
        findings,
        {
            certainty: MonthlySaving(
                _sum(f.monthly_usd for f in findings if f.certainty == certainty)
            )
            for certainty in HEADINGS
        },
        CacheEffect(usd(reads), usd(fees), usd(reads - fees)),
        total.not_priced,
        not_repriced,
        [*_notes(total, first, last, not_repriced), *pruned, *report.notes],
    )


def _keeps(condition: Filter, cell: SavingSum) -> bool:
    return ((getattr(cell, condition.dimension) or "") in condition.values) != condition.exclude


def _top_models(models: list[ModelFigures]) -> tuple[ModelCost | None, ModelTokens | None]:
    costs = (ModelCost(row.model, row.cost_usd) for row in models if row.cost_usd)
    tokens = (ModelTokens(row.model, row.tokens) for row in models if row.tokens)
    return (
        max(costs, key=lambda model: model.cost_usd, default=None),
        max(tokens, key=lambda model: model.tokens, default=None),
    )


def _notes(totals: ReportFigures, first: date, last: date, not_repriced: int) -> Iterator[str]:
    days = (last - first).days + 1
    period = f"the one day {first}" if days == 1 else f"the {days} days from {first} to {last}"
    scaling = "" if days == MONTH_DAYS else f", times {MONTH_DAYS}/{days}"
    rough = " So short a history is a rough guide." if days < _SHORT_HISTORY_DAYS else ""
    yield f"A month is {period}{scaling}, at the rates of each call's own day.{rough}"
    if unsure := totals.not_priced:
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
