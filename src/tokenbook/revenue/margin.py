"""Puts each customer's revenue beside their share of a month's statement."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

import msgspec

from tokenbook.reconcile.currencies import round_half_up
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.statement.result import Amounts, CallSpend, Division, Statement
from tokenbook.revenue.causes import text_of
from tokenbook.revenue.figures import Figures, folded_name, group_of
from tokenbook.revenue.markup import Markups, marked_up
from tokenbook.revenue.usage import UsageName, UsageSum

Customer = str | None
MarginStatus = Literal["loss", "profit", "no_revenue", "no_cost", "untagged"]
RevenueOrigin = Literal["stored", "markup", "both"]


class MarginFigures(msgspec.Struct, frozen=True, kw_only=True):
    """Amounts are rounded, and in the result's currency."""

    # Null if none is stored and no markup applies.
    revenue: Decimal | None
    # The ledger's cost of the calls. Null if none of them has a known cost.
    direct_cost: Decimal | None
    # The share of the rest of the invoices: their remainders, exchange differences and VAT.
    allocated_cost: Decimal
    # What this month's statement has for changes to closed months.
    adjustment: Decimal
    # The sum of those three, which is the total on `statement --allocate`, and the VAT in it.
    cost: Decimal | None
    vat: Decimal
    # The known revenue less the known cost, and that as a share of the revenue.
    margin: Decimal
    margin_percent: Decimal | None
    # Some cost is unknown, so the real margin is this or less.
    is_upper_bound: bool
    # The real margin may be more or less: a cost is estimated, or the revenue is incomplete too.
    is_estimate: bool
    calls: int
    not_priced: int


class CustomerMargin(MarginFigures, frozen=True, kw_only=True):
    """One customer's month. `customer` is null for the spend that names none."""

    customer: Customer
    status: MarginStatus
    revenue_from: RevenueOrigin | None
    # If the margin is negative: the feature and the model that cost the most together.
    loss_feature: str | None = None
    loss_model: str | None = None
    loss_cost: Decimal | None = None


class Margin(msgspec.Struct, frozen=True, kw_only=True):
    """A month's customers, worst first. `rate` is the units of `currency` to one US dollar."""

    month: str
    by: str
    currency: str
    rate: Decimal
    is_closed: bool
    rows: list[CustomerMargin]
    total: MarginFigures
    notes: list[str]


class Income(msgspec.Struct, frozen=True):
    """A customer's revenue. It is partial if a markup applies to usage that is not all known."""

    amount: Decimal
    origin: RevenueOrigin
    is_partial: bool = False


def respellings(paying: Collection[str], spending: Collection[str]) -> dict[str, str]:
    """Map names in the revenue that have no calls to the one name in the ledger that they mean."""
    alike = defaultdict(list)
    for name in spending:
        alike[folded_name(name)].append(name)
    found = {name: alike[folded_name(name)] for name in paying if name not in spending}
    return {name: own[0] for name, own in found.items() if len(own) == 1 and own[0] not in paying}


def stored_income(figures: Figures, currency: DisplayCurrency) -> dict[str, Fraction]:
    """An amount in the result's own currency stays as it was paid, whatever the rate."""
    sums: defaultdict[str, Fraction] = defaultdict(Fraction)
    per_usd = Fraction(currency.per_usd)
    for name, figure in figures.items():
        is_own = name.currency == currency.code
        amount = Fraction(figure.amount) if is_own else figure.dollars * per_usd
        sums[group_of(name.customer)] += amount
    return dict(sums)


def incomes(
    stored: Mapping[str, Fraction],
    usage: Mapping[UsageName, UsageSum],
    markups: Markups,
    currency: DisplayCurrency,
) -> dict[Customer, Income]:
    """Stored revenue takes the place of a markup, unless that is `on_top`."""
    nanos, partial = Counter[str](), set()
    for name, used in usage.items():
        customer, markup = name.customer, markups.of(name.customer)
        if customer and markup and (markup.on_top or customer not in stored):
            nanos[customer] += marked_up(used.list_nanos, markup)
            if used.unpriced:
                partial.add(customer)
    found: dict[Customer, Income] = {}
    for customer in {*stored, *nanos}:
        exact = stored.get(customer, Fraction(0))
        origin: RevenueOrigin = "stored"
        if customer in nanos:
            exact += currency.exact(nanos[customer])
            origin = "both" if customer in stored else "markup"
        found[customer] = Income(round_half_up(exact, currency.places), origin, customer in partial)
    return found


def customer_margins(
    statement: Statement, paid: Mapping[Customer, Income], lower_bounds: Collection[Customer]
) -> list[CustomerMargin]:
    """Return the worst first. The customers in `lower_bounds` have a partly priced call."""
    shares, adjusted = _by_customer(statement.invoices), _by_customer(statement.adjusted)
    zero, rows = statement.options.currency.rounded(0), []
    for customer in {*shares, *adjusted, *paid}:
        spend, own = shares.get(customer, (CallSpend(), Amounts(zero)))
        late_spend, late = adjusted.get(customer, (CallSpend(), Amounts()))
        income, cost = paid.get(customer), (own + late).total
        margin = (income.amount if income else zero) - (cost or zero)
        lacks_cost = bool(spend.unknown) or late_spend.unknown > 0 or customer in lower_bounds
        lacks_revenue = bool(income and income.is_partial)
        status: MarginStatus = "loss" if margin < 0 else "profit"
        if not income:
            status = "untagged" if customer is None else "no_revenue"
        elif customer not in shares and customer not in adjusted:
            status = "no_cost"
        row = CustomerMargin(
            customer=customer,
            status=status,
            revenue=income.amount if income else None,
            revenue_from=income.origin if income else None,
            direct_cost=own.direct,
            allocated_cost=(own.total or zero) - (own.direct or zero),
            adjustment=late.total or zero,
            cost=cost,
            vat=(own + late).vat or zero,
            margin=margin,
            margin_percent=_percent(margin, income.amount if income else None),
            is_upper_bound=lacks_cost and not lacks_revenue,
            is_estimate=lacks_revenue or (bool(spend.not_priced) and not lacks_cost),
            calls=spend.calls,
            not_priced=spend.not_priced,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (row.margin, row.customer or ""))


def _by_customer(division: Division) -> dict[Customer, tuple[CallSpend, Amounts]]:
    return {text_of(share.group[0]): (share.spend, share.amounts) for share in division.shares}


def _percent(margin: Decimal, revenue: Decimal | None) -> Decimal | None:
    if revenue is None or revenue <= 0:
        return None
    return round_half_up(100 * Fraction(margin) / Fraction(revenue), 1)


def total_margin(rows: Sequence[CustomerMargin], paid: Iterable[Income]) -> MarginFigures:
    def total(field: str) -> Decimal | None:
        known = [amount for row in rows if (amount := getattr(row, field)) is not None]
        return sum(known[1:], known[0]) if known else None

    amounts = "revenue", "direct_cost", "allocated_cost", "adjustment", "cost", "vat", "margin"
    sums: dict[str, Any] = {field: total(field) for field in (*amounts, "calls", "not_priced")}
    lacks_revenue = any(income.is_partial for income in paid)
    is_upper_bound = any(row.is_upper_bound for row in rows) and not lacks_revenue
    return MarginFigures(
        **sums,
        margin_percent=_percent(sums["margin"], sums["revenue"]),
        is_upper_bound=is_upper_bound,
        is_estimate=any(row.is_estimate for row in rows) and not is_upper_bound,
    )
