"""Insights: why spend changed, and what to cut first."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenbook.model.periods import load_zone
from tokenbook.reports.comparison import choose_periods
from tokenbook.reports.savings.result import HEADINGS
from tokenbook.web.books import books_for
from tokenbook.web.explanation import Explanation, explanation
from tokenbook.web.measures import MEASURES
from tokenbook.web.parameters import Selection
from tokenbook.web.rendering import render
from tokenbook.web.savings import Savings, savings
from tokenbook.web.schemas import Selected

router = APIRouter()


class Asked(Selection):
    against: str | None = Field(
        None, description="The period to compare with: 2026-11, or 2026-11-01..2026-11-15."
    )


class Insights(Selected):
    explain: Explanation
    savings: Savings


@router.get("/api/insights")
def insights(request: Request, asked: Annotated[Asked, Query()]) -> Insights:
    """`explain` and `savings`. With no dates, each takes the period that its command does."""
    with books_for(request) as books:
        scope = asked.scope(books)
        scope = scope.between(scope.query.since, scope.query.until)
        explained = explanation(books, choose_periods(scope.query, asked.against))
        return Insights(
            **Selected.fields(books, scope, explained.after),
            explain=explained,
            savings=savings(books, scope.query),
        )


@router.get("/insights", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found = insights(request, asked)
    shown = {
        "headings": HEADINGS,
        "tokens": MEASURES["tokens"].read,
        "zone": load_zone(found.timezone),
    }
    return render(request, "insights", asked=asked, found=found, **shown)
