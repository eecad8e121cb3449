"""One call, down to its rates, its raw usage and any stored prompt."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import Field

from tokenbook.model.periods import from_ms, load_zone
from tokenbook.model.transcript import Transcript, TurnKind
from tokenbook.model.usage import unit_of
from tokenbook.services.calls import read_transcript
from tokenbook.web.books import books_for
from tokenbook.web.pages.calls import LoggedCall
from tokenbook.web.parameters import Parameters
from tokenbook.web.rendering import render
from tokenbook.web.schemas import Amount, Answer, dollars
from tokenbook.web.scope import address, field_name

router = APIRouter()


class Asked(Parameters):
    tz: str | None = None


class ChargeLine(Answer):
    model: str | None
    kind: str
    quantity: int
    rate: Amount | None
    per: int = Field(description="The quantity that `rate` is the price of.")
    source: str | None
    cost_usd: Amount | None


class Repricing(Answer):
    time: datetime
    old_usd: Amount | None
    new_usd: Amount | None


class Turn(Answer):
    heading: str
    role: str
    kind: TurnKind
    name: str | None
    text: str


class Conversation(Answer):
    prompt: list[Turn]
    answer: list[Turn]
    notes: list[str]


class CallDetail(LoggedCall):
    charges: list[ChargeLine]
    raw_usage: Any = Field(description="The provider's usage object.")
    raw_usage_json: str | None = Field(description="The same as text, with every digit as sent.")
    repricings: list[Repricing]
    transcript: Conversation | None = Field(description="Null unless stored and not expired.")
    timezone: str


def _conversation(stored: Transcript | None) -> Conversation | None:
    return Conversation.model_validate(stored, from_attributes=True) if stored else None


@router.get("/api/calls/{identifier:path}")
def call(request: Request, identifier: str, asked: Annotated[Asked, Query()]) -> CallDetail:
    """By its id, or by the provider's reply or request id."""
    with books_for(request) as books:
        found = books.store.find(identifier.strip())
        if len(found) != 1:
            ids = ", ".join(each.id for each in found[:10])
            several = f"{len(found)} calls have that id. Ask for one of: {ids}"
            raise HTTPException(404, several if found else f"No call has the id {identifier!r}.")
        (one,) = found
        return CallDetail.of(
            one,
            charges=[charge.to_json() for charge in one.charges],
            raw_usage=one.raw_usage_json and msgspec.json.decode(one.raw_usage_json),
            raw_usage_json=one.raw_usage_json,
            repricings=[
                Repricing(
                    time=from_ms(change.changed_ms),
                    old_usd=dollars(change.old_cost_nanos),
                    new_usd=dollars(change.new_cost_nanos),
                )
                for change in books.store.reprices([one.id])
            ],
            transcript=_conversation(read_transcript(books, one)),
            timezone=str(load_zone(asked.tz or books.prices.settings.timezone)),
        )


@router.get("/calls/{identifier:path}", include_in_schema=False)
def page(request: Request, identifier: str, asked: Annotated[Asked, Query()]) -> Response:
    found = call(request, identifier, asked)
    return render(
        request,
        "call",
        section="calls",
        found=found,
        zone=load_zone(found.timezone),
        raw_usage=found.raw_usage_json and msgspec.json.format(found.raw_usage_json, indent=2),
        unit_of=unit_of,
        calls_with=lambda name, value: address(
            "/calls", [("where", f"{field_name(name)}={value}")]
        ),
    )
