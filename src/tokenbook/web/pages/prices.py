"""Prices: the rates in force, and the models that have none."""

from datetime import UTC, date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import asdict
from pydantic import Field

from tokenbook.ledger import query as ledger
from tokenbook.render.money import MAIN_KINDS, price_details_text, price_entry_template
from tokenbook.reports.price_list import prices_in_use, providers_in, search_prices
from tokenbook.reports.queries import parse_days
from tokenbook.services.unpriced import LACKS_A_RATE, unpriced_models
from tokenbook.web.books import books_for
from tokenbook.web.parameters import Parameters
from tokenbook.web.rendering import render
from tokenbook.web.schemas import Amount, Answer, Figures
from tokenbook.web.scope import Scope

_MOST_MODELS = 100
_MOST_SHOWN = 200

router = APIRouter()


class Asked(Parameters):
    search: str = Field("", max_length=200, description="Part of a model's name.")
    provider: str = ""
    on: str = Field("", description="The day. The default is today.")
    history: bool = Field(False, description="Every dated price.")


class Price(Answer):
    """As `tokenbook prices` has it. Tokens are in USD per million."""

    provider: str
    model: str
    since: date | None
    until: date | None
    hours: str | None
    rates: dict[str, Amount]
    long_context: dict[int, dict[str, Amount]]
    tiers: list[str]
    source: str
    note: str | None
    other_terms: str


class UnpricedModel(Figures):
    provider: str
    model: str | None
    is_priced_now: bool = Field(description="Whether `tokenbook reprice` would price its calls.")
    settings_lines: list[str]


class Prices(Answer):
    as_of: date
    are_in_use: bool = Field(description="With no search or provider, the ledger's own models.")
    prices: list[Price]
    unpriced: list[UnpricedModel]
    providers: list[str]
    notes: list[str]


@router.get("/api/prices")
def prices(request: Request, asked: Annotated[Asked, Query()]) -> Prices:
    """Rates with their dates and sources, and the models whose calls lack one."""
    day = None if asked.history else parse_days(asked.on or "today", UTC)[0]
    with books_for(request) as books:
        book, search = books.prices, asked.search.strip()
        used = books.store.top(ledger.Query(("provider", "model")), _MOST_MODELS)
        are_in_use = bool(used) and not (search or asked.provider)
        if are_in_use:
            found = prices_in_use(book, [(str(p), str(model)) for p, model in used if model], day)
        else:
            found = search_prices(book, search, asked.provider or None, day)
        scope = Scope(ledger.Query(where=LACKS_A_RATE, zone=book.settings.zone), book.settings.zone)
        return Prices(
            as_of=book.catalog.as_of,
            are_in_use=are_in_use,
            prices=[
                Price(**asdict(price), other_terms=price_details_text(price)) for price in found
            ],
            unpriced=[
                UnpricedModel.of(
                    each.line,
                    scope.only("provider", provider).only("model", model),
                    provider=provider,
                    model=model,
                    is_priced_now=each.is_priced_now,
                    settings_lines=list(map(price_entry_template, each.entries)),
                )
                for each in unpriced_models(books)
                for provider, model in [each.line.group]
            ],
            providers=providers_in(book),
            notes=list(filter(None, [book.catalog.age_warning])),
        )


@router.get("/prices", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    shown = {"found": prices(request, asked), "kinds": MAIN_KINDS}
    return render(request, "prices", asked=asked, most=_MOST_SHOWN, **shown)
