"""Builds the savings report: the top models, what each rule would save, and what caching saved."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from msgspec.structs import asdict, replace

from tokenbook.ledger.query import NOT_SUMMARIES, Filter, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError, count_text
from tokenbook.model.money import divide_half_even, to_nanos, usd
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.report import ReportFigures, build_report
from tokenbook.reports.savings import analysis, result
from tokenbook.reports.savings.analysis import CACHE_FEES, SUM_FIELDS, CachingCase, SavingSum
from tokenbook.reports.savings.cache import sums_for_days
from tokenbook.reports.savings.caching_rules import PREFIXES, SOME_UNREAD_WRITES, UNREAD_WRITES
from tokenbook.reports.savings.calls import ONLY_BILLED
from tokenbook.reports.savings.result import MONTH_DAYS, ModelFigures, SavingFinding, Savings
from tokenbook.reports.savings.scenarios import SavingRule

_SHORT_HISTORY_DAYS = 7
# If a feature's other writes are read, turning them all off would lose more than it saves.
_MOSTLY_UNREAD = Fraction(80, 100)
_PRUNED_NOTE = "Some calls of this period are pruned. No saving can be found in their summaries."
# A provider, a model, a feature and a detail.
_Key = tuple[str, str | None, str | None, str | None]


def _monthly_usd(nanos: int, days: int) -> Decimal:
    return usd(divide_half_even(nanos * MONTH_DAYS, days))


def _sum(amounts: Iterable[Decimal]) -> Decimal:
    """Add in nano-dollars, so that the caller's decimal context cannot round the sum."""
    return usd(sum(map(to_nanos, amounts)))


def rank_findings(
    sums: list[SavingSum], days: int, filters: Sequence[Filter]
) -> list[SavingFinding]:
    """Turn the sums into findings, largest first."""
    by_rule: dict[str, Counter[tuple[str | None, ...]]] = defaultdict(Counter)
    for each in sums:
        by_rule[each.rule][each.provider, each.model, each.feature] += each.nanos
    caching, unread, fees = (by_rule[n] for n in (PREFIXES.name, UNREAD_WRITES.name, CACHE_FEES))
    merged: dict[str, dict[_Key, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for each in sums:
        group, name = (each.provider, each.model, each.feature), each.rule
        if name == UNREAD_WRITES.name and unread[group] < fees[group] * _MOSTLY_UNREAD:
            name = SOME_UNREAD_WRITES.name
        case = CachingCase.CACHED if caching[group] > 0 else CachingCase.UNCACHED
        if each.case in (CachingCase.ALWAYS, case):
            total = merged[name][*group, each.detail]
            total[0] += each.calls
            total[1] += each.nanos
    rules = (rule for rule in (*analysis.RULES, SOME_UNREAD_WRITES) if merged[rule.name])
    findings = [_finding(rule, merged[rule.name], days, filters) for rule in rules]
    return sorted(findings, key=lambda finding: finding.saved_usd, reverse=True)


def _finding(
    rule: SavingRule, sums: dict[_Key, list[int]], days: int, filters: Sequence[Filter]
) -> SavingFinding:
    sources = []
    for key, (calls, nanos) in sorted(sums.items(), key=lambda item: (-item[1][1], str(item[0]))):
        amounts = usd(nanos), _monthly_usd(nanos, days)
        sources.append(result.SavingSource(*key, calls, *amounts, _where(rule, [key], filters)))
    top = sources[0]
    return SavingFinding(
        rule.name,
        rule.title,
        rule.certainty,
        sum(source.calls for source in sources),
        _sum(source.saved_usd for source in sources),
        _sum(source.monthly_usd for source in sources),
        rule.next_step(top.provider, top.model or "", top.detail),
        list(rule.assumptions),
        _where(rule, sums, filters),
        sources,
    )


def _where(rule: SavingRule, keys: Iterable[_Key], filters: Sequence[Filter]) -> list[str]:
    columns = zip((*SUM_FIELDS, rule.detail_field), zip(*keys, strict=True), strict=True)
    own = {name: sorted({value or "" for value in values}) for name, values in columns if name}
    # Two conditions on one field would widen the list, so keep only the finding's narrower one.
    conditions = [f"{name}={value}" for name, values in own.items() for value in values]
    for each in filters:
        if each.dimension not in own:
            sign = "!=" if each.exclude else "="
            conditions += [f"{each.dimension}{sign}{value}" for value in each.values]
    return conditions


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
    began, ended = map(query.day_of, store.time_span(Query(where=(ONLY_BILLED,))) or [now_ms] * 2)
    first = min(max(since, began), until)
    last = max(min(until, max(today, ended)), first)
    days = (last - first).days + 1

    sums: list[SavingSum] = []
    if report.rows:
        on_sums = [c for c in query.where if c.dimension in SUM_FIELDS]
        on_calls = tuple(c for c in query.where if c not in on_sums)
        analyzed = replace(query, where=on_calls, since=first, until=last)
        sums = list(sums_for_days(store, prices, analyzed, cache_folder, now_ms))
        for condition in on_sums:
            sums = [each for each in sums if _matches(condition, each)]

    total, findings = report.total, rank_findings(sums, days, query.where)
    models = [ModelFigures(row["model"], **asdict(row.figures)) for row in report.rows]
    costs = (result.ModelCost(row.model, row.cost_usd) for row in models if row.cost_usd)
    tokens = (result.ModelTokens(row.model, row.tokens) for row in models if row.tokens)
    reads = sum(each.nanos for each in sums if each.rule == analysis.CACHE_READS)
    fees = sum(each.nanos for each in sums if each.rule == CACHE_FEES)
    not_repriced = sum(each.calls for each in sums if each.rule == analysis.NOT_REPRICED)
    best = min(findings, key=lambda f: f.certainty == "changes_answers", default=None)
    return Savings(
        since,
        until,
        report.timezone,
        result.ScalingPeriod(first, days),
        total,
        models,
        None if total.cost_usd is None else _monthly_usd(to_nanos(total.cost_usd), days),
        max(costs, key=lambda model: model.cost_usd, default=None),
        max(tokens, key=lambda model: model.tokens, default=None),
        best.lever if best else None,
        findings,
        {certainty: _monthly_saving(findings, certainty) for certainty in result.HEADINGS},
        result.CacheEffect(usd(reads), usd(fees), usd(reads - fees)),
        total.not_priced,
        not_repriced,
        [*_notes(total, first, last, not_repriced), *pruned, *report.notes],
    )


def _monthly_saving(findings: list[SavingFinding], certainty: str) -> result.MonthlySaving:
    return result.MonthlySaving(_sum(f.monthly_usd for f in findings if f.certainty == certainty))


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
