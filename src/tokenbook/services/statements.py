"""Builds a month's statement, and closes the month."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import load_zone
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import Conflict, InputError, suggest
from tokenbook.model.months import Month
from tokenbook.reconcile.checklist import ChecklistItem, checklist, require_ended
from tokenbook.reconcile.currencies import units_per_usd
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.hints import parse_percent, parse_rate
from tokenbook.reconcile.statement.build import MonthData
from tokenbook.reconcile.statement.closed import ClosedMonths
from tokenbook.reconcile.statement.closing import close_month
from tokenbook.reconcile.statement.result import Statement
from tokenbook.reconcile.statement.terms import (
    AllocationRules,
    StatementOptions,
    account_name,
)
from tokenbook.reports.queries import parse_query
from tokenbook.services.context import AppContext
from tokenbook.tables.currencies import USD, parse_currency_code


class StatementTerms(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options that a close keeps, as the user wrote them."""

    currency: str | None = None
    rate: str | None = None
    # Each is written like openai=1452.
    invoice_rate: Sequence[str] = ()
    vat_percent: str | None = None
    tz: str | None = None


class StatementRequest(StatementTerms, frozen=True, kw_only=True):
    """The options of `tokenbook statement`, as the user wrote them."""

    by: Sequence[str] = ()
    where: Sequence[str] = ()
    provider: Sequence[str] = ()
    allocate: bool = False


class CloseRequest(StatementTerms, frozen=True, kw_only=True):
    """The options of `tokenbook close`, as the user wrote them."""

    # The names of open items of the checklist.
    accept: Sequence[str] = ()


class CloseResult(msgspec.Struct, frozen=True, kw_only=True):
    """What closing a month did, or would do."""

    month: str
    # Whether this request closed it.
    applied: bool
    # None while the month is open.
    closed_at: datetime | None
    # Empty if the month was closed already.
    checklist: list[ChecklistItem]
    accepted: list[str]
    currency: str
    rate: Decimal
    vat_percent: Decimal | None
    # With VAT. None if the amount is unknown, or there is none.
    invoices: Decimal | None
    adjustments: Decimal | None


def read_statement(context: AppContext, month: str, request: StatementRequest) -> Statement:
    """Return the statement, frozen if the month is closed. It may be empty."""
    return statement_with_data(context, month, request)[0]


def statement_with_data(
    context: AppContext, month: str, request: StatementRequest
) -> tuple[Statement, MonthData]:
    """Also return what the statement was worked out from."""
    closed = ClosedMonths(context.store)
    options = _parse_options(context, closed, Month.parse(month), request)
    with context.store.reading():
        data = closed.data(options.month, _rules(context))
        statement = closed.statement(options, data)
    _check_invoice_rates(statement)
    return statement, data


def monthly_statement(context: AppContext, month: str, request: StatementRequest) -> Statement:
    """Like `read_statement`, but a request that matches nothing is an error."""
    statement = read_statement(context, month, request)
    options = statement.options
    present = {s.provider for s in statement.sections} | {a.provider for a in statement.adjustments}
    if options.where and not present:
        raise InputError(f"No billed call in {options.month} matches {' '.join(request.where)}.")
    if absent := [name for name in options.providers if name not in present]:
        problem = f"There are no billed calls and no bill of {absent[0]!r}"
        raise InputError(f"{problem} in {options.month}.")
    if not present and not statement.closed_at:
        raise InputError(f"There are no billed calls and no bills in {options.month}.")
    return statement


def close(context: AppContext, month: str, request: CloseRequest, apply: bool) -> CloseResult:
    """Check a month, and with `apply` close it. Repeating that changes nothing."""
    store, earlier = context.store, ClosedMonths(context.store).closes.get(Month.parse(month))
    currency = request.currency or (earlier or context.settings.dashboard).currency
    fields = msgspec.structs.asdict(replace(request, currency=currency))
    accept = [name.strip() for text in fields.pop("accept") for name in text.split(",")]
    statement = read_statement(context, month, StatementRequest(by=["provider"], **fields))
    options, items = statement.options, []
    if earlier and (earlier.currency, earlier.vat_percent) != _terms_of(options):
        raise Conflict(f"{options.month} is closed already, on other terms. They cannot change.")
    if not earlier:
        require_ended(statement)
        with store.reading():
            items = checklist(store, context.prices, statement, accept)
    accepted = earlier.accepted if earlier else [i.name for i in items if i.status == "accepted"]
    is_closing = apply and not earlier
    if is_closing:
        if open_items := [item for item in items if item.status == "open"]:
            problems = "".join(f"\n  {i.name}: {i.detail} {i.fix}" for i in open_items)
            names = ",".join(item.name for item in open_items)
            raise Conflict(
                f"{options.month} was not closed, as these items are open:{problems}\n"
                f"Fix them, or close the month as it is with --accept {names}."
            )
        close_month(store, context.principal.name, options, _rules(context), accepted)
    return CloseResult(
        month=str(options.month),
        applied=is_closing,
        closed_at=ClosedMonths(store).closed_at.get(options.month),
        checklist=items,
        accepted=accepted,
        currency=options.currency.code,
        rate=options.currency.per_usd,
        vat_percent=options.vat_percent,
        invoices=statement.invoices.amounts.total,
        adjustments=statement.adjusted.amounts.total,
    )


def closed_months(context: AppContext) -> dict[str, datetime]:
    """Return when each closed month was closed, oldest month first."""
    return {str(month): at for month, at in sorted(ClosedMonths(context.store).closed_at.items())}


def _terms_of(options: StatementOptions) -> tuple[str, Decimal | None]:
    return options.currency.code, options.vat_percent


def _rules(context: AppContext) -> AllocationRules:
    return AllocationRules(context.settings.assign, context.settings.weights)


def _parse_options(
    context: AppContext, closed: ClosedMonths, month: Month, request: StatementRequest
) -> StatementOptions:
    settings, close = context.settings, closed.closes.get(month)
    code, rate = parse_currency_code(request.currency or USD), parse_rate(request.rate)
    if rate is None and close and code == close.currency:
        rate = close.rate
    elif rate is None and code == settings.dashboard.currency and not close:
        rate = settings.dashboard.rate  # A closed month must not depend on a setting.
    units_per_usd(code, rate)  # Raises if the rate is missing or makes no sense.
    zone = load_zone(request.tz or (close or settings).timezone)
    query = parse_query(zone, request.by or ["feature"], request.where)
    if not query.by or query.dimensions & set(PERIOD_DIMENSIONS):
        raise InputError("A statement is for the whole month. Use feature, user or tag:NAME.")
    return StatementOptions(
        month=month,
        by=query.by,
        where=query.where,
        zone=zone,
        currency=DisplayCurrency(code, rate or Decimal(1)),
        invoice_rates=dict(_parse_invoice_rate(text, code) for text in request.invoice_rate),
        vat_percent=parse_percent(request.vat_percent),
        providers=tuple(name.lower() for name in request.provider),
        allocate=request.allocate,
    )


def _parse_invoice_rate(text: str, code: str) -> tuple[str, Decimal]:
    name, equals, number = text.partition("=")
    if code == USD:
        raise InputError("--invoice-rate needs the currency that was paid. Pass --currency.")
    try:
        if equals and (rate := parse_rate(number.strip())) and units_per_usd(code, rate):
            return name.strip().lower(), rate
    except InputError as error:
        raise InputError(str(error).replace("--rate ", f"--invoice-rate {name}=")) from None
    raise InputError(f"--invoice-rate {text} names no account. Write it like openai=1452.")


def _check_invoice_rates(statement: Statement) -> None:
    billed = (section for section in statement.sections if section.basis != "no bill")
    rates = {account_name(s.provider, s.account): s.invoice_rate for s in billed}
    for name, rate in statement.options.invoice_rates.items():
        if not (own := statement.options.currency.per_usd) / 2 < rate < own * 2:
            problem = f"--invoice-rate {name}={rate:f} cannot be right"
            raise InputError(f"{problem}: it is far from the statement's rate of {own:,f}.")
        if name not in rates and not (statement.options.providers or statement.options.where):
            fix = suggest(name, rates) if rates else "Add it with `tokenbook reconcile`."
            raise InputError(f"--invoice-rate: {name!r} has no bill in this month. {fix}")
        if rates.get(name, rate) != rate:
            raise InputError(
                f"--invoice-rate: the bill of {name} is in {statement.options.currency.code} "
                f"already, at {rates[name]:,f}. To change that, reconcile it again with --rate."
            )
