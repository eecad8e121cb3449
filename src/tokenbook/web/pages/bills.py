"""Bills: the ledger beside each stored bill, and the causes of the gap."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenbook.model.errors import InputError
from tokenbook.model.money import usd
from tokenbook.reconcile.account import AccountOutcome, billed_calls_query, daily_gaps, find_account
from tokenbook.reconcile.gap.result import GapCause
from tokenbook.render import reconciliation as said
from tokenbook.render.money import DisplayCurrency
from tokenbook.reports.report import sum_totals
from tokenbook.services.context import AppContext
from tokenbook.services.reconcile import months_to_compare, reconcile_everywhere
from tokenbook.web import charts, wording
from tokenbook.web.books import books_for
from tokenbook.web.measures import COST
from tokenbook.web.parameters import DATES, Parameters
from tokenbook.web.rendering import currency_of, render
from tokenbook.web.schemas import Amount, Answer, Figures, Spend, dollars
from tokenbook.web.scope import Scope

router = APIRouter()


class Asked(Parameters):
    since: str | None = Field(None, description=f"{DATES}. The default is the month of a week ago.")
    until: str | None = None
    provider: str | None = Field(None, description="The default is the one that differs most.")
    account: str | None = None


class Account(Answer):
    """As `tokenbook reconcile` has it."""

    provider: str
    account: str
    name: str
    status: str
    timezone: str
    calls: Spend = Field(description="Its billed calls, on days with no bill too.")
    ledger_usd: Amount = Field(description="What is compared with the bill.")
    billed_usd: Amount | None
    gap_usd: Amount | None
    disputed_usd: Amount
    tolerance_usd: Amount
    within_tolerance: bool


class Days(Answer):
    since: date
    until: date
    calls: Figures
    moved_usd: Amount = Field(description="Calls near midnight that were billed a day apart.")
    billed_usd: Amount | None
    gap_usd: Amount | None


class Part(Answer):
    cause: GapCause
    usd: Amount
    meaning: str


class Difference(Answer):
    what: str
    cause: GapCause
    since: date
    until: date
    usd: Amount


class Gap(Account):
    days: list[Days] = Field(description="Usage alone, without tax, credits and other charges.")
    causes: list[Part]
    differences: list[Difference]
    next_steps: list[str]
    implied_rates: list[str]
    price_lines: list[str]
    notes: list[str]


class Bills(Answer):
    since: date
    until: date
    accounts: list[Account]
    chosen: Gap | None


def _account(books: AppContext, outcome: AccountOutcome) -> Account:
    found = outcome.reconciliation
    scope, has_bill = (
        Scope(billed_calls_query(found), books.prices.settings.zone),
        bool(found.sources),
    )
    return Account(
        provider=found.provider,
        account=found.account,
        name=said.account_label(found),
        status=said.status_text(outcome).replace("_", " "),
        timezone=str(scope.query.zone),
        calls=Spend.read(books, scope),
        ledger_usd=usd(found.ledger_nanos),
        billed_usd=usd(found.billed_nanos) if has_bill else None,
        gap_usd=usd(found.gap_nanos) if has_bill else None,
        disputed_usd=usd(found.disputed_nanos),
        tolerance_usd=usd(found.tolerated_nanos),
        within_tolerance=found.is_within_tolerance,
    )


def _gap(books: AppContext, outcome: AccountOutcome, account: Account) -> Gap:
    found = outcome.reconciliation
    scope, causes = Scope(billed_calls_query(found), books.prices.settings.zone), found.causes
    return Gap(
        **dict(account),
        days=[
            Days(
                since=days.since,
                until=days.until,
                calls=Figures.of(sum_totals(days.calls), scope.between(days.since, days.until)),
                moved_usd=usd(days.moved_nanos),
                billed_usd=dollars(days.billed_nanos),
                gap_usd=dollars(days.gap_nanos),
            )
            for days in daily_gaps(books.store, found)
        ],
        causes=[
            Part(cause=cause, usd=usd(causes[cause]), meaning=meaning)
            for cause, meaning in said.cause_descriptions(found).items()
        ],
        differences=[
            Difference(**d._asdict(), usd=usd(d.nanos)) for d in said.largest_differences(found)
        ],
        next_steps=said.next_steps(found),
        implied_rates=said.implied_rates(found),
        price_lines=found.price_lines,
        notes=list(said.reconciliation_notes(found)) if found.sources else [],
    )


@router.get("/api/bills")
def bills(request: Request, asked: Annotated[Asked, Query()]) -> Bills:
    """Each account against its stored bills, and one by day and cause. Nothing is fetched."""
    if asked.account and not asked.provider:
        raise InputError("Name the account's provider too, as in provider=openai.")
    with books_for(request) as books:
        settings = books.prices.settings
        since, until = months_to_compare(asked.since, asked.until, settings.zone)
        outcomes = reconcile_everywhere(books, since, until, fetch=False)
        accounts = [_account(books, outcome) for outcome in outcomes]
        choices = list(zip(outcomes, accounts, strict=True))
        if asked.provider:
            named = find_account(settings, asked.provider, asked.account)
            wanted = named.provider.name, named.name
            choices = [(o, a) for o, a in choices if (a.provider, a.account) == wanted]
        chosen = max(choices, key=lambda c: (c[1].disputed_usd, c[1].ledger_usd), default=None)
        return Bills(
            since=since,
            until=until or max([since, *(outcome.reconciliation.until for outcome in outcomes)]),
            accounts=accounts,
            chosen=_gap(books, *chosen) if chosen else None,
        )


def _chart(gap: Gap, money: DisplayCurrency) -> charts.Plot:
    def point(days: Days, side: str) -> charts.Point | None:
        amount = days.billed_usd if side == "Bill" else days.calls.cost_usd
        tip = [wording.days(days.since, days.until), f"{side}: {money.text(amount)}"]
        tip += [f"Gap: {money.text(days.gap_usd, signed=True)}"] if days.gap_usd else []
        link = None if side == "Bill" else days.calls.link
        return None if amount is None else charts.Point(amount, "\n".join(tip), link)

    series = [
        charts.Series(ink, [point(days, side) for days in gap.days])
        for side, ink in (("Ledger", "c0"), ("Bill", "c1"))
    ]
    labels = [wording.day(days.since) for days in gap.days]
    return charts.bars(labels, series, COST.axis(money), stack=False)


@router.get("/bills", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found = bills(request, asked)
    chart = _chart(found.chosen, currency_of(request)) if found.chosen else None
    months = wording.latest_months(request.app.state.shelf.prices.settings.zone)
    return render(request, "bills", asked=asked, found=found, chart=chart, months=months)
