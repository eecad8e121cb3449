"""Compares one account's bills with its calls in the ledger."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial

from msgspec.structs import replace

from tokenbook.ledger.account_totals import AccountLedger, ChargeTotal
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.periods import period_days
from tokenbook.model.usage import unit_of
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.bills import Bill, billing_days, billing_period, days_text
from tokenbook.reconcile.currencies import inversion_note
from tokenbook.reconcile.gap.causes import GapSplit, split_gap
from tokenbook.reconcile.gap.cells import CellGrid, GapCell
from tokenbook.reconcile.gap.incomplete import attribute_excesses, model_days, untracked_origins
from tokenbook.reconcile.gap.long_prompts import separate_prompt_lengths
from tokenbook.reconcile.gap.midnight import move_midnight_calls
from tokenbook.reconcile.gap.model_matching import ModelMatcher
from tokenbook.reconcile.gap.origins import divide_by_origin, separate_shortfalls
from tokenbook.reconcile.gap.periods import (
    BillCalendar,
    BillPeriod,
    build_calendar,
    split_into_days,
)
from tokenbook.reconcile.gap.price_entries import price_entries, rates_by_threshold
from tokenbook.reconcile.gap.rates import (
    SAME_RATE,
    RateRatio,
    find_ratios,
    matching_exchange_rate,
    shortest_decimal,
    simplest_ratio,
)
from tokenbook.reconcile.gap.result import GapRow, Origin, Reconciliation, UncoveredDays
from tokenbook.reconcile.hints import Days, SpanMs
from tokenbook.reconcile.providers.registry import billing_for

_EVIDENCE_MARGIN = timedelta(7)


def evidence_days(period: Days) -> Days:
    """Return the days whose bills and calls are used to explain the days of a period."""
    first, last = period_days("month", period[0])[0], period_days("month", period[1])[1]
    return first - _EVIDENCE_MARGIN, last + _EVIDENCE_MARGIN


def _months(period: Days) -> Iterator[Days]:
    day = period[0]
    while day <= period[1]:
        month = period_days("month", day)
        yield month
        day = month[1] + timedelta(1)


class _Comparison:
    """Explains the days of a period, a calendar month at a time.

    Rates, crossings of midnight and the usual untracked traffic are learnt from other days. Each
    month always learns from the same days, so a day's result does not depend on the period.
    """

    def __init__(
        self, bills: Sequence[Bill], ledger: AccountLedger, prices: PriceBook, period: Days
    ) -> None:
        self._provider, self._account, self._prices = ledger.provider, ledger.account, prices
        self._cost_bills = [bill for bill in bills if bill.holds == "costs"]
        span = billing_period(ledger.provider, *evidence_days(period))
        self.incomplete = ledger.incomplete_calls(*span)
        self._day_charges = cache(ledger.charge_totals)
        self._calls_around = cache(ledger.calls_around)
        self._rates_of = partial(rates_by_threshold, prices, ledger)
        self.rows: dict[GapCell, GapRow] = {}
        self.ratios: dict[GapCell, RateRatio] = {}
        self.notes: list[str] = []

    def charges(self, spans: Iterable[SpanMs]) -> list[ChargeTotal]:
        days = (day for span in spans for day in split_into_days(span, self._provider))
        return [charge for day in days for charge in self._day_charges(*day)]

    def add_month(self, month: Days, everything: BillCalendar, wanted: BillCalendar) -> None:
        provider = self._provider
        start_ms, end_ms = billing_period(provider, *month)
        in_month = {period for period in everything.periods if start_ms <= period.start_ms < end_ms}
        if not (own := in_month.intersection(wanted.periods)):
            return
        start_ms, end_ms = billing_period(provider, *evidence_days(month))
        around = (p for p in everything.periods if start_ms <= p.start_ms and p.end_ms <= end_ms)
        calendar = BillCalendar(in_month.union(around))
        charges = self.charges(period.span for period in calendar.periods)
        models = ModelMatcher(self._prices, provider, self._account, (c.model for c in charges))
        matches = models.match_unpaired(calendar, charges)

        grid = CellGrid(calendar, models, charges)
        ratios, splits = self._split_gaps(grid, in_month, ())
        days = model_days(splits, grid, self.incomplete)
        if origins := untracked_origins(days):
            # Without those origins, more days agree, which shows more calls that crossed midnight.
            grid = CellGrid(calendar, models, charges)
            ratios, splits = self._split_gaps(grid, in_month, origins)
            separate_shortfalls(splits, origins)
            days = model_days(splits, grid, self.incomplete)
        attribute_excesses(days, origins)

        cells = [cell for cell in splits if cell.period in own]
        for cell in cells:
            row = _usage_row(cell, splits[cell], ratios.get(cell), models, provider)
            if untracked := row.causes.get("untracked_traffic"):
                row = replace(row, untracked_from=dict(divide_by_origin(cell, untracked, origins)))
            self.rows[cell] = row
        self.ratios |= {cell: ratios[cell] for cell in cells if cell in ratios}
        families = {cell.family for cell in cells}
        self.notes += [note for note, family in matches.items() if family in families]

    def _split_gaps(
        self, grid: CellGrid, month: Collection[BillPeriod], untracked: Collection[Origin]
    ) -> tuple[dict[GapCell, RateRatio], dict[GapCell, GapSplit]]:
        move_midnight_calls(grid, month, self._calls_around, untracked)
        cells = grid.cells_by_price(billing_for(self._provider).prepaid_tiers)
        others = _non_usage_rows(self._cost_bills, grid.calendar, self._provider)
        ratios, has_others = find_ratios(cells), any(row.category == "other" for row in others)
        by_length = separate_prompt_lengths(cells, self._rates_of)
        ratios |= dict.fromkeys(by_length, RateRatio(SAME_RATE, is_inferred=True))
        splits = {cell: split_gap(cell, ratios.get(cell), has_others) for cell in cells}
        return ratios, splits | by_length


def compare_bills(
    bills: Sequence[Bill], ledger: AccountLedger, prices: PriceBook, period: Days, now_ms: int
) -> Reconciliation:
    """`bills` should cover the period's `evidence_days`, as far as any are stored."""
    provider, (since, until) = ledger.provider, period
    span = billing_period(provider, since, until)
    evidence_span = billing_period(provider, *evidence_days(period))
    everything = build_calendar(bills, evidence_span, provider, now_ms)
    calendar = everything.within(span)
    comparison = _Comparison(bills, ledger, prices, period)
    for month in _months(period):
        comparison.add_month(month, everything, calendar)
    rows, charges = list(comparison.rows.values()), comparison.charges([span])
    incomplete = [call for call in comparison.incomplete if span[0] <= call.time_ms < span[1]]
    before_moves = sum(charge.cost_nanos for charge in charges if calendar.at(charge.time_ms))

    bills = [bill for bill in bills if bill.start_ms < span[1] and span[0] < bill.end_ms]
    cost_bills = [bill for bill in bills if bill.holds == "costs"]
    used = [each.bill for each in calendar.periods if each.bill]
    if any(cell.counts for cell in comparison.rows):
        used += [bill for bill in bills if bill.holds == "counts"]
    notes = comparison.notes + [note for bill in used for note in bill.notes]
    notes += _skipped_line_notes(cost_bills, calendar, span)
    outdated = [row.since for row in rows if row.is_outdated and "not_yet_billed" in row.causes]
    if outdated:
        notes.append(
            f"The bill was obtained before {min(outdated)} was final, and is out of date. "
            "What it lacks counts against the tolerance. Fetch or export it again."
        )
    uncovered = []
    for start, end in calendar.gaps(split_into_days(span, provider)):
        costs = [charge.cost_nanos for charge in charges if start <= charge.time_ms < end]
        has_calls = bool(costs) or any(start <= call.time_ms < end for call in incomplete)
        if has_calls or start <= now_ms:
            first, last = billing_days(provider, start, end)
            uncovered.append(UncoveredDays(first, last, sum(costs), has_calls))
    has_new_prices = not inversion_note(notes) and any(
        "price_difference" in row.causes for row in rows
    )
    other_rows = list(_non_usage_rows(cost_bills, calendar, provider))
    return Reconciliation(
        provider=provider,
        account=ledger.account,
        since=since,
        until=until,
        tolerance=prices.settings.bills,
        sources=list(dict.fromkeys(bill.source for bill in used)),
        rows=sorted(rows + other_rows, key=lambda r: (r.since, r.model or "", r.kind or "")),
        uncovered=uncovered,
        straddling_nanos=sum(row.ledger_nanos for row in rows) - before_moves,
        incomplete_calls=len(incomplete),
        has_unpriced=any(charge.unpriced for charge in charges),
        price_lines=price_entries(comparison.ratios, ledger, prices) if has_new_prices else [],
        matching_exchange_rate=matching_exchange_rate(comparison.ratios),
        notes=list(dict.fromkeys(notes)),
    )


def _usage_row(
    cell: GapCell, split: GapSplit, ratio: RateRatio | None, models: ModelMatcher, provider: str
) -> GapRow:
    def rate(nanos: Fraction | int, quantity: int, slack: Fraction | int) -> Decimal | None:
        if not (cell.kind and quantity > 0 and nanos >= 0):
            return None
        scale = Fraction(unit_of(cell.kind)[0], quantity * NANOS_PER_USD)
        return shortest_decimal(nanos * scale, slack * scale)

    ledger_rate = implied_rate = None
    if "price_difference" in split.nanos:
        ledger_rate = rate(cell.ledger_nanos, cell.priced, cell.ledger_slack_nanos)
        implied_rate = rate(cell.billed_nanos, cell.priced, cell.slack_nanos)
        if ratio:
            value, error = simplest_ratio(
                ratio.value, Fraction(cell.slack_nanos, cell.ledger_nanos)
            )
            slack = cell.ledger_nanos * error + cell.ledger_slack_nanos
            implied_rate = rate(cell.ledger_nanos * value, cell.priced, slack)
    elif "unpriced_calls" in split.nanos:
        implied_rate = rate(split.nanos["unpriced_calls"], cell.unpriced, cell.slack_nanos)
    return GapRow(
        *billing_days(provider, *cell.period.span),
        item="; ".join(dict.fromkeys(line.item for line in cell.costs)) or None,
        model=models.label(cell.family, cell.endpoint) if cell.family is not None else None,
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
