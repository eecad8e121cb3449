"""Breaks a total down by one or two dimensions, for the Overview, Explore and Calls pages."""

import re
from collections import Counter
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.ledger.orders import ORDER_FIELDS
from tokenbook.ledger.query import Query, Timings
from tokenbook.ledger.reader import RANKS, CallReader
from tokenbook.model.money import optional_usd, usd
from tokenbook.model.periods import from_ms, now_ms
from tokenbook.render.report import flat_table
from tokenbook.reports import report
from tokenbook.reports.attribution import alternatives_to_feature
from tokenbook.reports.comparison import (
    PeriodTotal,
    change_nanos,
    late_start,
    month_outlook,
    period_before,
)
from tokenbook.reports.report import (
    Ranking,
    ReportLine,
    cross_tabulate,
    percentiles_by_line,
    rank_by,
)
from tokenbook.reports.scores import Score
from tokenbook.services.context import AppContext
from tokenbook.services.dashboard import figures
from tokenbook.services.dashboard.budgets import BudgetCard, budget_cards
from tokenbook.services.dashboard.figures import GroupFigures, PeriodFigures, describe, groups
from tokenbook.services.dashboard.selection import Selection
from tokenbook.services.reports import report_totals

# A chart shows this many series, and has this many colours to choose from.
MAX_SERIES, COLOURS = 6, 12
_TOP = 5
# A period is charted by the first of these for which it has at most this many days.
_MAX_DAYS = {"hour": 1, "day": 120, "week": 730}
# File systems allow 255 for the whole name.
_MAX_NAME_BYTES = 150
_TIMINGS = Timings.__struct_fields__


Palette = Annotated[list[str], describe("The ledger's main models. Each keeps its colour.")]


class Breakdown(msgspec.Struct):
    """Some calls over time, and their top models, features and users."""

    measure: Annotated[
        Literal["cost", "subscription_worth", "calls"],
        describe("What the groups are ranked by: the first of these that is above 0."),
    ]
    grain: Annotated[str, describe("The length of each of `periods`: hour, day, week or month.")]
    periods: list[GroupFigures]
    models: list[GroupFigures]
    palette: Palette
    cells: Annotated[list[list[GroupFigures]], describe("One list of `models` for each period.")]
    features: list[GroupFigures]
    suggested_by: Annotated[str | None, describe("An automatic tag, if most calls lack a feature.")]
    suggested: Annotated[list[GroupFigures], describe("The top values of `suggested_by`.")]
    users: list[GroupFigures]


# A struct can have only one base with fields.
_WithBreakdown = msgspec.defstruct(
    "WithBreakdown", list(Breakdown.__annotations__.items()), bases=(figures.FilteredResult,)
)


class Overview(_WithBreakdown):  # type: ignore[misc,valid-type]
    """This month with its forecast, and the selected period by model, feature and user."""

    this_month: PeriodFigures
    last_month: PeriodFigures
    forecast_usd: Annotated[Decimal | None, describe("This month's total, projected from `pace`.")]
    pace: PeriodFigures
    pace_incidents_usd: Annotated[Decimal, describe("The part of `pace` that is not projected.")]
    before: Annotated[PeriodFigures | None, describe("The period that `total` is compared with.")]
    before_cut_at: Annotated[datetime | None, describe("Set if it ends within its last day.")]
    late_start: Annotated[date | None, describe("The first call's day, if too late for `before`.")]
    change_usd: Decimal | None
    budgets: Annotated[list[BudgetCard], describe("Unfiltered, with the most used allowance.")]
    certainty: Annotated[list[GroupFigures], describe("The total, split by `cost_status`.")]


class Percentiles(msgspec.Struct):
    """Percentiles of a duration, in milliseconds."""

    p50: int
    p95: int
    p99: int


class TimedGroup(GroupFigures):
    """A group with the percentiles of its calls' durations."""

    latency_ms: Percentiles | None
    first_token_ms: Percentiles | None


class Exploration(figures.FilteredResult):
    """A total broken down by one dimension (the rows), and optionally a second (the columns)."""

    total: TimedGroup
    by: str
    split: str | None
    rows: list[TimedGroup]
    columns: Annotated[list[TimedGroup], describe("They have percentiles if `measure` is one.")]
    cells: Annotated[list[list[TimedGroup]], describe("One list of `columns` for each row.")]
    palette: Palette


def break_down(store: CallReader, selection: Selection, total: ReportLine) -> Breakdown:
    query, sums = selection.query, total.totals
    measure: Any = "cost" if sums.cost_nanos else "subscription_worth"
    measure = measure if sums.cost_nanos or sums.subscription_nanos else "calls"

    def ranking(dimension: str, limit: int = _TOP) -> Ranking:
        order = "calls" if measure == "calls" else "cost_nanos"  # List value breaks its ties.
        return rank_by(store, query, dimension, total, limit, order)

    first, last = report.days_spanned(store, query)
    grain = next((name for name, days in _MAX_DAYS.items() if (last - first).days < days), "month")
    periods, models = ranking(grain), ranking("model", MAX_SERIES)
    table = zip(periods.lines, cross_tabulate(store, query, periods, models), strict=True)
    # Users have a list of their own.
    tag = next((name for name in alternatives_to_feature(store, query) if name != "user"), None)
    return Breakdown(
        measure=measure,
        grain=grain,
        periods=groups(selection, periods),
        models=groups(selection, models),
        palette=_palette(store),
        cells=[groups(selection.for_line(periods, row), models, cells) for row, cells in table],
        features=groups(selection, ranking("feature")),
        suggested_by=tag,
        suggested=groups(selection, ranking(tag)) if tag else [],
        users=groups(selection, ranking("user")),
    )


def _palette(store: CallReader) -> list[str]:
    """List the most expensive models in order of first use, so that a new one moves no other."""
    by_day = store.sums(Query(("day", "model"), zone=store.rollup_zone), ORDER_FIELDS["cost"])
    amounts = Counter[str]()
    for (_, model), sums in sorted(by_day.items(), key=lambda item: str(item[0])):
        if model is not None:
            amounts[str(model)] += sum(sums)
    main = dict(amounts.most_common(COLOURS))
    return [model for model in amounts if model in main]


def overview(context: AppContext, selection: Selection) -> Overview:
    store, query = context.store, selection.query
    total, outlook = report.total_line(store, query), month_outlook(store, query, now_ms())
    before = period_before(store, query, now_ms())

    def period_figures(period: PeriodTotal) -> PeriodFigures:
        calls, days = replace(selection, query=period.query), period.query
        return PeriodFigures.build(period.line.figures(), calls, since=days.since, until=days.until)

    result: Overview = Overview.build(
        context,
        query,
        total=figures.LinkedFigures.build(total.figures(), selection),
        this_month=period_figures(outlook.month),
        last_month=period_figures(outlook.last_month),
        forecast_usd=optional_usd(outlook.forecast_nanos),
        pace=period_figures(outlook.recent),
        pace_incidents_usd=usd(outlook.incident_nanos),
        before=period_figures(before) if before else None,
        change_usd=optional_usd(change_nanos(before.line, total)) if before else None,
        before_cut_at=from_ms(before.query.end_ms) if before and before.query.end_ms else None,
        late_start=late_start(store, before.query) if before else None,
        budgets=budget_cards(context, max_allowances=1)
        if context.principal.may("read_all")
        else [],
        certainty=groups(selection, _by_cost_status(store, selection, total)),
        **asdict(break_down(store, selection, total)),
    )
    return result


def _by_cost_status(store: CallReader, selection: Selection, total: ReportLine) -> Ranking:
    """Most calls are priced, so it is faster to sum the others and to subtract."""
    uncertain = selection.without("cost_status", ["priced"]).query
    ranked = rank_by(store, uncertain, "cost_status", total, _TOP).lines
    lines = [ReportLine(line.group or ("priced",), line.totals) for line in ranked]
    return Ranking("cost_status", sorted(lines, key=lambda line: -line.totals.cost_nanos))


def explore(
    context: AppContext,
    selection: Selection,
    dimensions: tuple[str, ...],
    limit: int,
    order: str | Score,
    with_cell_times: bool,
) -> Exploration:
    """Break the total down, keeping the `limit` rows that come first in that order.

    Percentiles are expensive, so columns and cells get them only on request.
    """
    store, query = context.store, selection.query
    by, split = dimensions[0], dimensions[1] if dimensions[1:] else None
    total = report.total_line(store, query)

    def timed_groups(ranking: Ranking, is_timed: bool = True) -> list[TimedGroup]:
        timings = percentiles_by_line(store, query, ranking) if is_timed else {}
        timed = ((line, _percentiles(timings.get((line.group,)))) for line in ranking.lines)
        return [TimedGroup.for_line(line, ranking, selection, **p) for line, p in timed]

    rows = rank_by(store, query, by, total, limit, order)
    column_groups, table = [], []
    if split:
        columns = rank_by(store, query, split, total, MAX_SERIES, order)
        column_groups = timed_groups(columns, with_cell_times)
        timings = percentiles_by_line(store, query, rows, columns) if with_cell_times else {}
        for row, cells in zip(rows.lines, cross_tabulate(store, query, rows, columns), strict=True):
            in_row = selection.for_line(rows, row)
            timed = ((cell, _percentiles(timings.get((row.group, cell.group)))) for cell in cells)
            table.append([TimedGroup.for_line(cell, columns, in_row, **p) for cell, p in timed])
    overall = _percentiles(percentiles_by_line(store, query).get(()))
    return Exploration.build(
        context,
        query,
        total=TimedGroup.build(total.figures(), selection, value=None, is_rest=False, **overall),
        by=by,
        split=split,
        rows=timed_groups(rows),
        columns=column_groups,
        cells=table,
        palette=_palette(store) if "model" in dimensions else [],
    )


def _percentiles(timings: Timings | None) -> dict[str, Percentiles | None]:
    by_name = ((name, getattr(timings, name, None)) for name in _TIMINGS)
    return {name: Percentiles(*(ms[p] for p in RANKS)) if ms else None for name, ms in by_name}


def explore_table(context: AppContext, query: Query) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the columns and rows of `tokenbook report --format csv`, with percentiles added."""
    totals = report_totals(context, query, with_history=False)
    timings = context.store.percentiles(query, RANKS)
    columns, rows = flat_table(totals, query)
    added = {name: {rank: f"p{rank}_{name}" for rank in RANKS} for name in _TIMINGS}
    for report_row, row in zip(totals.rows, rows, strict=True):
        timed = timings.get(report_row.group)
        for name, titles in added.items():
            for rank, ms in getattr(timed, name, {}).items():
                row[titles[rank]] = ms
    return [*columns, *(title for titles in added.values() for title in titles.values())], rows


def csv_name(query: Query) -> str:
    """Name a download by its grouping, its filters, its period and its currency."""
    filters = [
        f"{each.dimension}-{'not-' * each.exclude}{'-'.join(v or 'none' for v in each.values)}"
        for each in query.where
    ]
    content = re.sub(r"[^\w.]+", "-", "_".join([f"by-{'-and-'.join(query.by)}", *filters]))
    content = content.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip("-")
    days = f"{query.since or 'start'}-to-{query.until or datetime.now(query.zone).date()}"
    return f"tokenbook_{content}_{days}_USD.csv"
