"""The HTML pages. Each renders the result of its API route, and adds any charts."""

from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.usage import unit_of
from tokenbook.render.money import MAIN_KINDS, DisplayCurrency
from tokenbook.reports.savings.result import HEADINGS
from tokenbook.services.dashboard.bills import BilledDays
from tokenbook.services.dashboard.budgets import BudgetCard
from tokenbook.services.dashboard.figures import GroupFigures
from tokenbook.web import api, charts, formatting, parameters
from tokenbook.web.measures import COST, MEASURES, Measure
from tokenbook.web.rendering import chosen_currency, render

_MAX_PRICES = 200

router = APIRouter(include_in_schema=False)


@router.get("/")
def overview(request: Request, params: Annotated[parameters.OverviewParams, Query()]) -> Response:
    result, money = api.overview(request, params), chosen_currency(request)
    plot = _time_plot(result.grain, "model", result.periods, result.cells, COST, money)
    return render(request, "overview", params, result, plot=plot)


@router.get("/explore")
def explore(request: Request, params: Annotated[parameters.ExploreParams, Query()]) -> Response:
    result, measure, plot = api.explore(request, params), MEASURES[params.measure], None
    if result.by in PERIOD_DIMENSIONS:
        money = chosen_currency(request)
        plot = _time_plot(result.by, result.split, result.rows, result.cells, measure, money)
    return render(request, "explore", params, result, measure=measure, measures=MEASURES, plot=plot)


@router.get("/calls")
def calls(request: Request, params: Annotated[parameters.CallsParams, Query()]) -> Response:
    return render(request, "calls", params, api.calls(request, params))


@router.get("/sessions")
def sessions(request: Request, params: Annotated[parameters.SessionsParams, Query()]) -> Response:
    result = api.sessions(request, params)
    return render(request, "sessions", params, result, section="calls")


@router.get("/calls/{identifier:path}")
def call(
    request: Request, identifier: str, params: Annotated[parameters.CallParams, Query()]
) -> Response:
    result = api.call(request, identifier, params)
    usage = result.raw_usage_json and msgspec.json.format(result.raw_usage_json, indent=2)
    return render(
        request, "call", params, result, section="calls", raw_usage=usage, unit_of=unit_of
    )


@router.get("/bills")
def bills(request: Request, params: Annotated[parameters.BillsParams, Query()]) -> Response:
    result = api.bills(request, params)
    plot = _bill_plot(result.chosen.days, chosen_currency(request)) if result.chosen else None
    months = formatting.latest_months(request.app.state.settings_cache.prices.settings.zone)
    return render(request, "bills", params, result, plot=plot, months=months)


@router.get("/budgets")
def budgets(request: Request, params: Annotated[parameters.BudgetsParams, Query()]) -> Response:
    result, money = api.budgets(request, params), chosen_currency(request)
    plots = {budget.name: _budget_plot(budget, result.today, money) for budget in result.budgets}
    return render(request, "budgets", params, result, plots=plots)


@router.get("/insights")
def insights(request: Request, params: Annotated[parameters.InsightsParams, Query()]) -> Response:
    result, tokens = api.insights(request, params), MEASURES["tokens"].read
    return render(request, "insights", params, result, headings=HEADINGS, tokens=tokens)


@router.get("/prices")
def prices(request: Request, params: Annotated[parameters.PricesParams, Query()]) -> Response:
    result = api.prices(request, params)
    return render(request, "prices", params, result, max_rows=_MAX_PRICES, kinds=MAIN_KINDS)


def _time_plot(
    period: str,
    split: str | None,
    rows: Sequence[GroupFigures],
    cells: Sequence[Sequence[GroupFigures]],
    measure: Measure,
    money: DisplayCurrency,
) -> charts.Plot:
    """Plot periods along the x axis, with one series for each column of the cells."""
    labels = [formatting.label(row.value, period) for row in rows]

    def point(label: str, row: GroupFigures, cell: GroupFigures) -> charts.Point | None:
        value = measure.read(cell) if cell.calls else None
        if value is None:
            return None
        name = formatting.label(cell.value, split, cell.is_rest) if split else measure.title
        tooltip = [label, f"{name}: {measure.text(cell, money)}", formatting.calls(cell.calls)]
        if split and measure.is_additive:
            tooltip[0] += f" · {measure.text(row, money)} in total"
        if not_priced := cell.calls - cell.cost_status.priced:
            tooltip[-1] += f", {not_priced:,} not priced"
        return charts.Point(value, "\n".join(tooltip), measure.link(cell))

    columns = zip(*cells, strict=True) if split else [tuple(rows)]
    series = [
        charts.Series(charts.colour(n, column[0].is_rest), list(map(point, labels, rows, column)))
        for n, column in enumerate(columns)
    ]
    draw = charts.bars if measure.is_additive else charts.lines
    return draw(labels, series, measure.axis(money))


def _bill_plot(periods: Sequence[BilledDays], money: DisplayCurrency) -> charts.Plot:
    """Plot the ledger's cost and the billed amount side by side."""

    def point(days: BilledDays, side: str) -> charts.Point | None:
        amount = days.billed_usd if side == "Bill" else days.calls.cost_usd
        tooltip = [formatting.date_range(days.since, days.until), f"{side}: {money.text(amount)}"]
        tooltip += [f"Gap: {money.text(days.gap_usd, signed=True)}"] if days.gap_usd else []
        link = None if side == "Bill" else days.calls.link
        return None if amount is None else charts.Point(amount, "\n".join(tooltip), link)

    series = [
        charts.Series(colour, [point(days, side) for days in periods])
        for side, colour in (("Ledger", "c0"), ("Bill", "c1"))
    ]
    labels = [formatting.day(days.since) for days in periods]
    return charts.bars(labels, series, COST.axis(money), stack=False)


def _budget_plot(budget: BudgetCard, today: date, money: DisplayCurrency) -> charts.Plot | None:
    """Plot cumulative usage, with dashed lines for the limit and the forecast."""
    if not budget.burn_down:
        return None
    by_day = {usage.day: usage for usage in budget.burn_down}
    first, latest = budget.since or min(by_day), max(today, *by_day)
    days = [first + timedelta(n) for n in range(((budget.until or latest) - first).days + 1)]

    def point(day: date, name: str, amount: Decimal, link: str | None = None) -> charts.Point:
        return charts.Point(amount, f"{formatting.day(day)}\n{name}: {money.text(amount)}", link)

    used: list[charts.Point | None] = []
    amount, link = Decimal(0), None
    for day in days:
        if day in by_day:
            amount, link = by_day[day].used_usd, by_day[day].link
        used.append(point(day, "Used", amount, link) if day <= latest else None)
    limit_line = dict.fromkeys((days[0], days[-1]), budget.limit_usd)
    forecast = budget.allowances[0].forecast_usd
    forecast_line = {} if forecast is None else {latest: amount, days[-1]: forecast}
    dashed = [
        charts.Series(colour, [point(d, "", line[d]) if d in line else None for d in days], True)
        for colour, line in (("over", limit_line), ("rest", forecast_line))
    ]
    series = [*dashed, charts.Series("c0", used)]
    return charts.lines(list(map(formatting.day, days)), series, COST.axis(money))
