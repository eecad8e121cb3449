"""Works out each customer's margin for a month, from their revenue and the month's statement."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from msgspec.structs import replace

from tokenbook.ledger.query import Query
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.retention.pruning import PRUNED
from tokenbook.model.errors import InputError, count_text
from tokenbook.model.months import Month
from tokenbook.reconcile.statement.invoices import surrounding_span
from tokenbook.reconcile.statement.result import SPEND_MEASURES, Statement
from tokenbook.reconcile.statement.terms import account_name
from tokenbook.reconcile.tables.table import quote_names
from tokenbook.revenue.causes import CAUSE_FIELDS, main_causes, partly_priced
from tokenbook.revenue.figures import folded_name, stored_figures
from tokenbook.revenue.margin import (
    CustomerMargin,
    Margin,
    customer_margins,
    incomes,
    respellings,
    stored_income,
    total_margin,
)
from tokenbook.revenue.markup import Markups
from tokenbook.revenue.usage import listed_usage
from tokenbook.services.billable import customers_query
from tokenbook.services.context import AppContext
from tokenbook.services.statements import StatementRequest, closed_months, statement_with_data


def monthly_margin(
    context: AppContext,
    month: str,
    by: str,
    currency: str | None = None,
    rate: str | None = None,
    markup: str | None = None,
    invoice_rate: Sequence[str] = (),
    vat_percent: str | None = None,
    explained: int | None = None,
) -> Margin:
    """The terms are as the user wrote them. The costs are those of `statement --allocate`.

    With `explained`, only that many of the largest losses get their cause.
    """
    query, store = customers_query(context, month, by), context.store
    month = f"{query.since:%Y-%m}"
    markups = Markups(context.settings.markups, month, markup)
    request = StatementRequest(
        by=[by],
        allocate=True,
        currency=currency,
        rate=rate,
        invoice_rate=invoice_rate,
        vat_percent=vat_percent,
    )
    with store.reading():
        if markups or month not in closed_months(context):
            _announce_reads(store, query, bool(markups))
        statement, data = statement_with_data(context, month, request)
        money = statement.options.currency
        stored = stored_income(stored_figures(store.changes, month), money)
        usage = listed_usage(store, context.prices, query) if markups else {}
        divisions = [s.division for s in statement.sections]
        divisions += (adjustment.division for adjustment in statement.adjustments)
        groups = {share.group[0] for division in divisions for share in division.shares}
        spending = {str(name) for name in groups | {name.customer for name in usage} if name}
        respelled = respellings(stored, spending)
        for name, meant in respelled.items():
            stored[meant] = stored.get(meant, 0) + stored.pop(name)
        paid = incomes(stored, usage, markups, money)
        rows = customer_margins(statement, paid, partly_priced(statement, data))
        losing = [row.customer for row in rows if row.margin < 0][:explained]
        causes = main_causes(statement, data, losing)
    if not rows:
        raise InputError(f"There are no billed calls, no bills and no revenue in {month}.")
    for place, row in enumerate(rows):
        if row.margin < 0 and (cause := causes.get(row.customer)):
            feature, model, cost = cause.feature, cause.model, money.rounded(cause.nanos)
            rows[place] = replace(row, loss_feature=feature, loss_model=model, loss_cost=cost)
    return Margin(
        month=month,
        by=query.by[0],
        currency=money.code,
        rate=money.per_usd,
        is_closed=statement.closed_at is not None,
        rows=rows,
        total=total_margin(rows, paid.values()),
        notes=[
            *_revenue_notes(rows, query.by[0], respelled, bool(markup)),
            *_cost_notes(rows, statement),
        ],
    )


def _announce_reads(store: CallReader, month: Query, has_markups: bool) -> None:
    fields = *month.by, *CAUSE_FIELDS, "provider", "account", "billing"
    start_ms, end_ms = surrounding_span(Month.parse(f"{month.since:%Y-%m}"))
    query = Query((*fields, *["usage_status"] * has_markups), start_ms=start_ms, end_ms=end_ms)
    store.will_read(query, [*SPEND_MEASURES, "partial"], has_markups)


def _revenue_notes(
    rows: Sequence[CustomerMargin], by: str, respelled: Mapping[str, str], has_markup: bool
) -> Iterator[str]:
    idle = [row for row in rows if row.status == "no_cost"]
    unpaid = [row for row in rows if row.status == "no_revenue"]
    paying = [row for row in rows if row.revenue is not None]
    if not paying:
        yield (
            "There is no revenue for this month. Add it with `tokenbook revenue import FILE`, or "
            "pass --markup."
        )
    elif len(idle) == len(paying) < len(rows):
        yield f"No call has a paying customer as its {by}. --by names the field that has them."
    elif idle and unpaid:
        yield (
            f"Cost but no revenue: {count_text(len(unpaid), 'customer')}. Revenue but no cost: "
            f"{len(idle):,}. If some are the same, spell them in the revenue as the calls do."
        )
    if has_markup and all(row.revenue_from in ("stored", None) for row in rows):
        yield "No markup applies. Stored revenue takes its place, and untagged calls have none."
    alike = Counter(folded_name(row.customer or "") for row in paying)
    if twice := {str(row.customer) for row in idle if alike[folded_name(row.customer or "")] > 1}:
        yield f"Revenue may count twice, under another spelling too: {quote_names(twice)}."
    if respelled:
        names = quote_names({f"{name} as {meant}" for name, meant in respelled.items()})
        yield f"Revenue is matched in spite of its case or leading zeros: {names}."
    if any(row.customer == PRUNED for row in rows):
        yield f"Pruning forgot the {by} of some calls, so customers' own margins may be lower."


def _cost_notes(rows: Sequence[CustomerMargin], statement: Statement) -> Iterator[str]:
    if any(row.is_upper_bound for row in rows):
        yield "≤ Some cost is unknown, so the margin is at most this. `tokenbook doctor` says why."
    if any(row.is_estimate for row in rows):
        yield "~ Some cost is estimated, or some usage that a markup applies to is not known."
    unbilled = (section for section in statement.sections if section.basis != "invoice")
    if accounts := {account_name(section.provider, section.account) for section in unbilled}:
        yield f"There is no whole invoice of {quote_names(accounts)}, so its cost may change."
    if vat := sum((row.vat for row in rows), Decimal(0)):
        amount = statement.options.currency.with_code(vat)
        yield f"The cost includes {amount} of VAT. If you reclaim it, the margin is that much more."
    if months := sorted({str(adjustment.month) for adjustment in statement.adjustments}):
        yield f"The adjustments are changes to the closed {' and '.join(months)}."
