"""Budgets: how much of each is used, where that is heading, and the alerts so far."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from msgspec import to_builtins
from msgspec.structs import replace
from pydantic import Field

from tokenbook.alerts.alert import AlertLevel
from tokenbook.alerts.state import alert_history
from tokenbook.budgets import scope as counted
from tokenbook.budgets.status import BudgetStatus, burn_down
from tokenbook.model.money import usd
from tokenbook.model.periods import from_ms, load_zone, now_ms
from tokenbook.render.budgets import budget_limit_text, used_percent
from tokenbook.render.money import DisplayCurrency
from tokenbook.reports.queries import budget_query
from tokenbook.services.budgets import current_standings
from tokenbook.services.context import AppContext
from tokenbook.web import charts, wording
from tokenbook.web.books import books_for
from tokenbook.web.measures import COST
from tokenbook.web.parameters import Parameters
from tokenbook.web.rendering import currency_of, render
from tokenbook.web.schemas import Amount, Answer, Link
from tokenbook.web.scope import Scope

MOST = 500

router = APIRouter()


class Asked(Parameters):
    limit: int = Field(5, ge=1, le=MOST, description="Of each budget's allowances, the fullest.")
    alerts: int = Field(12, ge=1, le=MOST, description="Of the alerts, the newest.")


class Allowance(Answer):
    value: str | None
    spent_usd: Amount
    assumed_usd: Amount
    held_usd: Amount
    used_usd: Amount = Field(description="What is spent and what is assumed.")
    used: str = Field(description="In whole percent of the limit.")
    remaining_usd: Amount
    forecast_usd: Amount | None
    not_priced: int
    link: Link | None


class UsedBy(Answer):
    day: date
    used_usd: Amount
    link: Link | None


class Budget(Answer):
    """As `tokenbook budgets` has it."""

    name: str
    terms: str
    action: Literal["alert", "block"]
    limit_usd: Amount
    period: str
    per: str | None
    since: date | None
    until: date | None
    resets_at: datetime | None
    allowance_count: int
    allowances: list[Allowance]
    burn_down: list[UsedBy] = Field([], description="Of the fullest allowance, by each day's end.")


class Delivery(Answer):
    channel: str
    attempts: int
    failure: str | None


class Alert(Answer):
    time: datetime
    rule: str
    level: AlertLevel
    title: str
    body: str
    status: Literal["recorded", "pending", "delivered"]
    deliveries: list[Delivery]


class Budgets(Answer):
    timezone: str
    today: date
    budgets: list[Budget]
    alerts: list[Alert]


def budget_of(
    books: AppContext, standing: BudgetStatus, most: int, with_days: bool = False
) -> Budget:
    budget, zone, shown = standing.budget, books.prices.settings.zone, standing.allowances[:most]
    rule = counted.BudgetScope(budget, zone)
    query = budget_query(books.store, rule, standing)

    def link(value: str | None, until: date | None) -> str | None:
        if query is None:
            return None
        scope = Scope(query, zone).between(standing.first_day, until)
        return (scope.only(budget.per, value) if budget.per else scope).link()

    has_days = with_days and budget.period != "day"
    days = burn_down(books.store, rule, shown[0].value, now_ms()) if has_days else []
    fields = replace(standing, allowances=[]).to_json()
    fields["allowances"] = [
        Allowance(
            **each.to_json(),
            used_usd=usd(each.used_nanos),
            used=used_percent(each),
            link=link(each.value, standing.last_day),
        )
        for each in shown
    ]
    return Budget(
        **fields,
        terms=budget_limit_text(budget),
        until=standing.last_day,
        allowance_count=len(standing.allowances),
        burn_down=[
            UsedBy(day=day, used_usd=usd(nanos), link=link(shown[0].value, day))
            for day, nanos in days
        ],
    )


@router.get("/api/budgets")
def budgets(request: Request, asked: Annotated[Asked, Query()]) -> Budgets:
    """Each budget as it stands in its present period, and the history of alerts."""
    with books_for(request) as books:
        zone = books.prices.settings.zone
        return Budgets(
            timezone=str(zone),
            today=datetime.now(zone).date(),
            budgets=[
                budget_of(books, each, asked.limit, True) for each in current_standings(books)
            ],
            alerts=[
                Alert.model_validate(
                    to_builtins(alert) | {"time": from_ms(alert.time_ms), "status": alert.status}
                )
                for alert in alert_history(
                    books.home, asked.alerts, books.prices.settings.counters_service
                )
            ],
        )


def _chart(budget: Budget, today: date, money: DisplayCurrency) -> charts.Plot | None:
    if not budget.burn_down:
        return None
    known = {each.day: each for each in budget.burn_down}
    first, latest = budget.since or min(known), max(today, *known)
    days = [first + timedelta(n) for n in range(((budget.until or latest) - first).days + 1)]

    def point(day: date, name: str, amount: Decimal, link: str | None = None) -> charts.Point:
        return charts.Point(amount, f"{wording.day(day)}\n{name}: {money.text(amount)}", link)

    used: list[charts.Point | None] = []
    amount, link = Decimal(0), None
    for day in days:
        amount, link = (known[day].used_usd, known[day].link) if day in known else (amount, link)
        used.append(point(day, "Used", amount, link) if day <= latest else None)
    limit = dict.fromkeys((days[0], days[-1]), budget.limit_usd)
    forecast = budget.allowances[0].forecast_usd
    ahead = {} if forecast is None else {latest: amount, days[-1]: forecast}
    guides = [
        charts.Series(ink, [point(d, ink, ends[d]) if d in ends else None for d in days], True)
        for ink, ends in (("over", limit), ("rest", ahead))
    ]
    series = [*guides, charts.Series("c0", used)]
    return charts.lines(list(map(wording.day, days)), series, COST.axis(money))


@router.get("/budgets", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found, money = budgets(request, asked), currency_of(request)
    plots = {budget.name: _chart(budget, found.today, money) for budget in found.budgets}
    shown = {"plots": plots, "zone": load_zone(found.timezone), "most": MOST}
    return render(request, "budgets", asked=asked, found=found, **shown)
