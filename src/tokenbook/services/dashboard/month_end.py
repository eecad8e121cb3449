"""The Statement and Margin pages: one month, with what to choose from."""

from collections.abc import Callable, Hashable
from datetime import datetime
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Query
from tokenbook.ledger.versioned_cache import VersionedCache
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.errors import InputError
from tokenbook.model.months import Month
from tokenbook.model.periods import from_ms
from tokenbook.reconcile.statement.closed import ClosedMonths, day_versions
from tokenbook.reconcile.statement.invoices import load_invoices
from tokenbook.reconcile.statement.result import Amounts, CallSpend
from tokenbook.reconcile.statement.terms import StatementOptions
from tokenbook.render.money import display_currencies
from tokenbook.render.statement_lines import LineTable, StatementLine, detail_tables, summary_table
from tokenbook.revenue.margin import Margin
from tokenbook.services.context import AppContext
from tokenbook.services.margin import monthly_margin
from tokenbook.services.statements import StatementRequest, read_statement
from tokenbook.tables.currencies import USD

T = TypeVar("T")
_results = VersionedCache(8)
_MAX_MONTHS = 60
# A tag that has one of these in its name probably names the customer.
_CUSTOMER_WORDS = ("customer", "tenant", "org", "workspace", "client")


class MonthChoice(msgspec.Struct, frozen=True):
    """The month and the terms that a page shows, and the others that it offers."""

    month: Month
    has_ended: bool
    # Whether each month is closed, newest first.
    months: dict[str, bool]
    tags: list[str]
    currency: str
    # None in dollars, or if the month was closed in this currency and so has its own rate.
    rate: str | None


class ShownStatement(msgspec.Struct, frozen=True):
    """A statement's tables, with the one for all providers first. An empty month has none."""

    options: StatementOptions
    closed_at: datetime | None
    is_invoiced: bool
    tables: list[LineTable]


def choose_month(context: AppContext, text: str, currency: str) -> MonthChoice:
    """The default is last month, unless the ledger began later."""
    store, zone = context.store, context.settings.zone
    closes, span = ClosedMonths(store).closes, store.time_span(Query())
    current = Month(datetime.now(zone).date().replace(day=1))
    first = Month(from_ms(span[0]).astimezone(zone).date().replace(day=1)) if span else current
    month = Month.parse(text) if text else min(max(current.previous, first), current)
    recent = [current]
    while recent[-1] > first and len(recent) < _MAX_MONTHS:
        recent.append(recent[-1].previous)
    months = {str(each): each in closes for each in sorted({*recent, *closes, month}, reverse=True)}
    names = store.tag_names(Query(since=month.first, until=month.last, zone=zone))
    money = display_currencies(context.settings.dashboard).get(currency)
    has_rate = currency == USD or (month in closes and closes[month].currency == currency)
    rate = None if has_rate or not money else f"{money.per_usd:f}"
    tags = sorted(TAG_PREFIX + name for name in names)
    return MonthChoice(month, month < current, months, tags, money.code if money else USD, rate)


def shown_statement(
    context: AppContext, choice: MonthChoice, by: str, allocate: bool, limit: int
) -> ShownStatement:
    def build() -> ShownStatement:
        terms = StatementRequest(currency=choice.currency, rate=choice.rate)
        request = replace(terms, by=[by], allocate=allocate)
        whole, tables = read_statement(context, str(choice.month), request), []
        if whole.sections or whole.adjustments:
            tables = [_shortened(t, limit) for t in (summary_table(whole), *detail_tables(whole))]
        return ShownStatement(whole.options, whole.closed_at, whole.is_invoiced, tables)

    return _cached(context, choice, ("statement", by, allocate, limit), build)


def _shortened(table: LineTable, limit: int) -> LineTable:
    """Put the groups beyond `limit` on one line, so that the table still adds up."""
    groups = [line for line in table.lines if line.kind == "spend"]
    if len(rest := groups[limit:]) < 2:
        return table
    amounts = sum((line.amounts for line in rest), Amounts())
    spend = sum((line.spend for line in rest if line.spend), CallSpend())
    others = StatementLine("spend", f"The other {len(rest):,}", amounts, spend)
    return replace(table, lines=[*groups[:limit], others, *table.lines[len(groups) :]])


def customer_field(choice: MonthChoice) -> str:
    likely = (tag for word in _CUSTOMER_WORDS for tag in choice.tags if word in tag)
    return next(likely, "user")


def shown_margin(
    context: AppContext, choice: MonthChoice, by: str, markup: str, explained: int | None
) -> Margin | str:
    """Return the reason if there is none, so that the page can keep its controls."""
    terms = choice.currency, choice.rate, markup.strip() or None
    try:
        build = partial(monthly_margin, context, str(choice.month), by, *terms, explained=explained)
        return _cached(context, choice, ("margin", by, markup, explained), build)
    except InputError as error:
        return str(error)


def _cached(context: AppContext, choice: MonthChoice, view: Hashable, build: Callable[[], T]) -> T:
    """A month depends on its calls and bills, on those of the months that it adjusts, on the
    settings, and on the change log, which has the revenue and the closes.
    """
    store, month = context.store, choice.month
    months = [month, *ClosedMonths(store).adjusted_in(month)]
    states = [(day_versions(store, each), load_invoices(store, each)) for each in months]
    key = context.home, month, choice.currency, choice.rate, view
    return _results.get(key, (context.prices, store.changes.last(), states), build)
