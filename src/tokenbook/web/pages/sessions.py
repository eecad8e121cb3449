"""Sessions: the calls that share a session tag."""

from datetime import datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenbook.model.periods import from_ms
from tokenbook.reports.report import ReportLine
from tokenbook.web.books import books_for
from tokenbook.web.parameters import Selection
from tokenbook.web.rendering import render
from tokenbook.web.schemas import Figures, Selected

MOST_SESSIONS = 500

router = APIRouter()


class Asked(Selection):
    order: Literal["recent", "cost"] = "recent"
    limit: int = Field(50, ge=1, le=MOST_SESSIONS)


class Session(Figures):
    name: str
    first_time: datetime
    last_time: datetime
    user: str | None = Field(description="That of its latest call, as is `feature`.")
    feature: str | None


class Sessions(Selected):
    sessions: list[Session]
    has_more: bool


@router.get("/api/sessions")
def sessions(request: Request, asked: Annotated[Asked, Query()]) -> Sessions:
    """The latest or the dearest sessions. `total` is of all calls that have one."""
    with books_for(request) as books:
        selected = asked.scope(books)
        scope = selected.without("session", [None])
        found = books.store.sessions(scope.query, asked.limit + 1, asked.order)
        return Sessions(
            **Selected.fields(books, scope, Figures.read(books, scope)),
            sessions=[
                Session.of(
                    ReportLine((), each.totals),
                    selected.only("session", each.name),
                    name=each.name,
                    first_time=from_ms(each.first_ms),
                    last_time=from_ms(each.last_ms),
                    user=each.user,
                    feature=each.feature,
                )
                for each in found[: asked.limit]
            ],
            has_more=len(found) > asked.limit,
        )


@router.get("/sessions", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found = sessions(request, asked)
    shown = {"zone": ZoneInfo(found.timezone), "most": MOST_SESSIONS}
    return render(request, "sessions", section="calls", asked=asked, found=found, **shown)
