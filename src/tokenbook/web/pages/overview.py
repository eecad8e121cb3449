"""Overview: what is being spent, on what, and how sure that is."""

from datetime import date
from typing import Annotated, Self

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenbook.model.periods import now_ms
from tokenbook.reports.comparison import PeriodTotal, change_nanos, month_outlook, period_before
from tokenbook.reports.rankings import cross_tabulate, days_spanned, rank_by, total_line
from tokenbook.services.budgets import current_standings
from tokenbook.web.books import books_for
from tokenbook.web.breakdown import groups, plot, scope_of
from tokenbook.web.charts import COLOURS
from tokenbook.web.measures import COST
from tokenbook.web.pages.budgets import Budget, budget_of
from tokenbook.web.parameters import LAST_30_DAYS, Selection
from tokenbook.web.rendering import currency_of, render
from tokenbook.web.schemas import Amount, Figures, Group, Selected, dollars
from tokenbook.web.scope import Scope

_TOP = 5
_MOST_DAYS = {"day": 120, "week": 730}

router = APIRouter()


class Asked(Selection):
    @property
    def usual_since(self) -> str:
        return LAST_30_DAYS


class Period(Figures):
    since: date
    until: date

    @classmethod
    def over(cls, stretch: PeriodTotal, scope: Scope) -> Self:
        days = stretch.query
        return cls.of(
            stretch.line, Scope(days, scope.home_zone), since=days.since, until=days.until
        )


class Overview(Selected):
    this_month: Period
    last_month: Period
    forecast_usd: Amount | None = Field(description="This month by its end, at the pace of `pace`.")
    pace: Period
    before: Period | None = Field(description="The period that `total` is compared with.")
    change_usd: Amount | None
    grain: str = Field(description="What each of `periods` is: a day, a week or a month.")
    periods: list[Group]
    models: list[Group]
    cells: list[list[Group]] = Field(description="For each of `periods`, each of `models`.")
    features: list[Group]
    users: list[Group]
    budgets: list[Budget] = Field(
        description="With the fullest allowance of each. No filter applies."
    )
    certainty: list[Group] = Field(description="The total by `cost_status`.")


@router.get("/api/overview")
def overview(request: Request, asked: Annotated[Asked, Query()]) -> Overview:
    """This month and its forecast, and a period (30 days by default) by model, feature and user."""
    with books_for(request) as books:
        scope, store = asked.scope(books), books.store
        query = scope.query
        total, ahead = total_line(store, query), month_outlook(store, query, now_ms())
        first, last = days_spanned(store, query)
        grain = next((g for g, most in _MOST_DAYS.items() if (last - first).days < most), "month")
        periods, features, users, certainty = (
            rank_by(store, query, name, total, _TOP)
            for name in (grain, "feature", "user", "cost_status")
        )
        models = rank_by(store, query, "model", total, COLOURS)
        cells = zip(periods.lines, cross_tabulate(store, query, periods, models), strict=True)
        before = period_before(store, query, now_ms())
        change = change_nanos(before.line, total) if before else None
        return Overview(
            **Selected.fields(books, scope, Figures.of(total, scope)),
            this_month=Period.over(ahead.month, scope),
            last_month=Period.over(ahead.last_month, scope),
            forecast_usd=dollars(ahead.forecast_nanos),
            pace=Period.over(ahead.recent, scope),
            before=Period.over(before, scope) if before else None,
            change_usd=dollars(change),
            grain=grain,
            periods=groups(Group, scope, periods),
            models=groups(Group, scope, models),
            cells=[groups(Group, scope_of(scope, periods, p), models, row) for p, row in cells],
            features=groups(Group, scope, features),
            users=groups(Group, scope, users),
            budgets=[budget_of(books, each, 1) for each in current_standings(books)],
            certainty=groups(Group, scope, certainty),
        )


@router.get("/", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found = overview(request, asked)
    chart = plot((found.grain, "model"), found.periods, found.cells, COST, currency_of(request))
    return render(request, "overview", asked=asked, found=found, chart=chart)
