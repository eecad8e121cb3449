"""Compares one account's bills with its calls in the ledger."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction

from tokenbook.ledger.account_totals import AccountLedger
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.usage import unit_of
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.bills import Bill, billing_days, billing_period, days_text
from tokenbook.reconcile.gap.causes import GapSplit, attribute_incomplete_calls, split_gap
from tokenbook.reconcile.gap.cells import CellGrid, GapCell, ModelMatcher
from tokenbook.reconcile.gap.midnight import move_midnight_calls
from tokenbook.reconcile.gap.periods import BillCalendar, build_calendar, split_into_days
from tokenbook.reconcile.gap.rates import RateRatio, find_ratios, price_entries, shortest_decimal
from tokenbook.reconcile.gap.result import GapRow, Reconciliation, UncoveredDays
from tokenbook.reconcile.hints import Days, SpanMs
from tokenbook.reconcile.providers.registry import billing_for


def compare_bills(
    bills: Sequence[Bill], ledger: AccountLedger, prices: PriceBook, period: Days, now_ms: int
) -> Reconciliation:
    provider, (since, until) = ledger.provider, period
    span = billing_period(provider, since, until)
    calendar = build_calendar(bills, span, provider, now_ms)
    days = list(split_into_days(span, provider))
    charges = [charge for day in days for charge in ledger.charge_totals(*day)]
    incomplete = ledger.incomplete_calls(*span)
    aliases = dict(prices.settings.aliases)
    for account in prices.settings.accounts():
        if (account.provider.name, account.name) == (provider, ledger.account):
            aliases |= account.settings.deployments
    models = ModelMatcher(aliases, (charge.model for charge in charges))
    notes = [
        f"{ledger_name} is inferred to be the bill's {bill_name}, since they cost the same."
        for ledger_name, bill_name in models.match_unpaired(calendar, charges)
    ]

    grid = CellGrid(calendar, models, charges)
    nanos_before_moves = sum(cell.ledger_nanos for cell in grid.cells.values())
    move_midnight_calls(grid, ledger)
    cells = grid.cells_by_tier(billing_for(provider).prepaid_tiers)

    ratios, cost_bills = find_ratios(cells), [bill for bill in bills if bill.holds == "costs"]
    other_rows = list(_non_usage_rows(cost_bills, calendar, provider))
    has_other_charges = any(row.category == "other" for row in other_rows)
    splits = {cell: split_gap(cell, ratios.get(cell), has_other_charges) for cell in cells}
    attribute_incomplete_calls(splits, grid, ledger, incomplete)
    rows = [_usage_row(cell, splits[cell], ratios.get(cell), models, provider) for cell in cells]

    used = [each.bill for each in calendar.periods if each.bill]
    if any(cell.counts for cell in cells):
        used += [bill for bill in bills if bill.holds == "counts"]
    notes += [note for bill in used for note in bill.notes]
    notes += _skipped_line_notes(cost_bills, calendar, span)
    outdated = [row.since for row in rows if row.is_outdated and "not_yet_billed" in row.causes]
    if outdated:
        notes.append(
            f"The bill was obtained before {min(outdated)} was final, and is out of date. "
            "What it lacks counts against the tolerance. Fetch or export it again."
        )
    uncovered = []
    for start, end in calendar.gaps(days):
        costs = [charge.cost_nanos for charge in charges if start <= charge.time_ms < end]
        has_calls = bool(costs) or any(start <= call.time_ms < end for call in incomplete)
        if has_calls or start <= now_ms:
            first, last = billing_days(provider, start, end)
            uncovered.append(UncoveredDays(first, last, sum(costs), has_calls))
    has_new_prices = any("price_difference" in row.causes for row in rows)
    return Reconciliation(
        provider=provider,
        account=ledger.account,
        since=since,
        until=until,
        tolerance=prices.settings.bills,
        sources=list(dict.fromkeys(bill.source for bill in used)),
        rows=sorted(rows + other_rows, key=lambda r: (r.since, r.model or "", r.kind or "")),
        uncovered=uncovered,
        straddling_nanos=sum(cell.ledger_nanos for cell in cells) - nanos_before_moves,
        incomplete_calls=len(incomplete),
        has_unpriced=any(charge.unpriced for charge in charges),
        price_lines=price_entries(ratios, ledger, prices) if has_new_prices else [],
        notes=list(dict.fromkeys(notes)),
    )


def _usage_row(
    cell: GapCell, split: GapSplit, ratio: RateRatio | None, models: ModelMatcher, provider: str
) -> GapRow:
    def rate(nanos: Fraction | int, quantity: int) -> Decimal | None:
        if not (cell.kind and quantity > 0 and nanos >= 0):
            return None
        scale = Fraction(unit_of(cell.kind)[0], quantity * NANOS_PER_USD)
        return shortest_decimal(nanos * scale, cell.slack_nanos * scale)

    ledger_rate = implied_rate = None
    if "price_difference" in split.nanos:
        billed = cell.ledger_nanos * ratio.value if ratio else cell.billed_nanos
        ledger_rate, implied_rate = rate(cell.ledger_nanos, cell.priced), rate(billed, cell.priced)
    elif "unpriced_calls" in split.nanos:
        implied_rate = rate(split.nanos["unpriced_calls"], cell.unpriced)
    return GapRow(
        *billing_days(provider, *cell.period.span),
        item="; ".join(dict.fromkeys(line.item for line in cell.costs)) or None,
        model=models.display_names[cell.family] if cell.family is not None else None,
        kind=cell.kind,
        tier=cell.tier if cell.kind else None,
        billed_nanos=cell.billed_nanos if cell.period.bill else None,
        ledger_nanos=cell.ledger_nanos,
        billed_quantity=cell.billed_quantity,
        ledger_quantity=cell.quantity if cell.kind else None,
        ledger_rate=ledger_rate,
        implied_rate=implied_rate,
        causes=split.nanos,
        inferred=split.inferred & split.nanos.keys(),
        rounding_nanos=split.rounding_nanos,
        is_outdated=cell.period.is_outdated,
    )


def _non_usage_rows(bills: list[Bill], calendar: BillCalendar, provider: str) -> Iterator[GapRow]:
    for line in (line for bill in bills for line in bill.lines):
        span, nanos = (line.start_ms, line.end_ms), line.cost_nanos
        if line.category != "usage" and nanos and calendar.covers(*span):
            heading = *billing_days(provider, *span), line.category, line.item
            yield GapRow(*heading, billed_nanos=nanos, causes={"other_charges": nanos})


def _skipped_line_notes(bills: list[Bill], calendar: BillCalendar, span: SpanMs) -> Iterator[str]:
    for bill in bills:
        for line in bill.lines:
            overlaps = line.start_ms < span[1] and span[0] < line.end_ms
            if overlaps and not calendar.covers(line.start_ms, line.end_ms):
                days = days_text(bill.provider, line.start_ms, line.end_ms)
                what = "usage" if line.category == "usage" else repr(line.item)
                yield (
                    f"The amount for {what} in {bill.source} is left out, since it is for all of "
                    f"{days}. Ask for all of those days to include it."
                )
