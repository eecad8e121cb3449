"""Calls: the log, newest first."""

from datetime import datetime
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenbook.model.call import PUBLIC_FIELDS, Call
from tokenbook.model.usage import CostStatus, UsageStatus
from tokenbook.web.books import books_for
from tokenbook.web.parameters import Selection
from tokenbook.web.rendering import render
from tokenbook.web.schemas import Amount, Answer, Figures, Selected

router = APIRouter()


class Asked(Selection):
    limit: int = Field(50, ge=1, le=500)
    before: str | None = Field(
        None, pattern=r"^[0-9]{1,15}:.+$", description="The `next` of an earlier answer."
    )


class LoggedCall(Answer):
    """The fields of `tokenbook calls`."""

    id: str
    time: datetime
    provider: str
    account: str
    api: str
    model: str | None
    response_id: str | None
    request_id: str | None
    attempt: int | None
    source: str
    key: str | None
    billing: str
    recorded_at: datetime
    endpoint: str
    client: str | None
    status: int | None
    error: str | None
    finish_reason: str | None
    tier: str | None
    region: str | None
    completion_window: str | None
    mode: str | None
    latency_ms: int | None
    first_token_ms: int | None
    feature: str | None
    user: str | None
    session: str | None
    tags: dict[str, str]
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    cost_usd: Amount | None
    list_usd: Amount | None
    usage_status: UsageStatus
    usage_note: str | None
    cost_status: CostStatus
    cost_note: str | None
    list_status: CostStatus | None
    retold: bool
    summarizes: int | None = Field(description="Set if it is the sum of so many pruned calls.")

    @classmethod
    def of(cls, call: Call, **more: Any) -> Self:
        return cls(**{name: getattr(call, name) for name in PUBLIC_FIELDS} | more)


class Log(Selected):
    calls: list[LoggedCall]
    next: str | None = Field(description="Pass it as `before` for older calls. Null at the end.")


@router.get("/api/calls")
def calls(request: Request, asked: Annotated[Asked, Query()]) -> Log:
    """One page of the calls, and the total of them all."""
    time_ms, _, call_id = (asked.before or "").partition(":")
    with books_for(request) as books:
        scope = asked.scope(books)
        before = (int(time_ms), call_id) if asked.before else None
        found = books.store.page(scope.query, asked.limit + 1, before)
        shown = found[: asked.limit]
        return Log(
            **Selected.fields(books, scope, Figures.read(books, scope)),
            calls=list(map(LoggedCall.of, shown)),
            next=f"{shown[-1].time_ms}:{shown[-1].id}" if len(found) > len(shown) else None,
        )


@router.get("/calls", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found = calls(request, asked)
    return render(request, "calls", asked=asked, found=found, zone=ZoneInfo(found.timezone))
