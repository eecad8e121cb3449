"""Compares one account's bills with its ledger."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from tokenbook.config.settings import Settings
from tokenbook.ledger.account_totals import AccountLedger, ChargeTotal, IncompleteCall
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.usage import unit_of
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.bills import Bill, billing_day, billing_period, days_text
from tokenbook.reconcile.gap.aggregate_lines import add_tallies
from tokenbook.reconcile.gap.causes import Split, split_gap
from tokenbook.reconcile.gap.cells import Cell, Grid, by_tier
from tokenbook.reconcile.gap.incomplete import credit_incomplete_calls
from tokenbook.reconcile.gap.midnight import move_straddlers
from tokenbook.reconcile.gap.model_matching import Families, Outline
from tokenbook.reconcile.gap.periods import Calendar, Span, cut_periods, days_in, joined
from tokenbook.reconcile.gap.price_lines import price_lines, shortest
from tokenbook.reconcile.gap.rates import Ratio, find_ratios
from tokenbook.reconcile.gap.result import GapRow, Reconciliation, UncoveredDays


def compare_bills(
    bills: Sequence[Bill],
    ledger: AccountLedger,
    book: PriceBook,
    since: date,
    until: date,
    now_ms: int,
) -> Reconciliation:
    provider = ledger.provider
    span = billing_period(provider, since, until)
    calendar = cut_periods(bills, span, provider, now_ms)
    charges = [total for day in days_in(span, provider) for total in ledger.charge_totals(*day)]
    cut = ledger.incomplete_calls(*span)
    families = Families(_aliases(book.settings, ledger), (charge.model for charge in charges))
    notes = list(_join_strangers(families, calendar, charges))
    grid = Grid(calendar, families)
    grid.add(charges)
    before = sum(cell.ledger_nanos for cell in grid.cells.values())
    move_straddlers(grid, ledger)
    cells = [
        part
        for cell in grid.cells.values()
        for part in by_tier(cell, provider)
        if part.costs or part.quantity or part.ledger_nanos
    ]
    add_tallies(cells, families)
    ratios = find_ratios(cells)
    others = list(_other_rows(bills, calendar, provider))
    has_others = any(row.category == "other" for row in others)
    splits = {cell: split_gap(cell, ratios.get(cell), has_others) for cell in cells}
    credit_incomplete_calls(splits, grid, ledger, cut)
    rows = [_row(cell, splits[cell], ratios.get(cell), families, provider) for cell in cells]
    has_new_prices = any("price_difference" in row.causes for row in rows)
    used = [period.bill for period in calendar.periods if period.bill]
    if any(cell.counts for cell in cells):
        used += [bill for bill in bills if bill.holds == "counts"]
    notes += [note for bill in used for note in bill.notes]
    notes += _too_long(bills, calendar, span)
    if behind := [row for row in rows if row.is_outdated and "not_yet_billed" in row.causes]:
        notes.append(
            f"The bill was taken before {min(row.since for row in behind)} was finished, and is "
            "out of date. What it lacks counts against the tolerance. Fetch or export it again."
        )
    return Reconciliation(
        provider=provider,
        account=ledger.account,
        since=since,
        until=until,
        tolerance=book.settings.bills,
        sources=list(dict.fromkeys(bill.source for bill in used)),
        rows=sorted(rows + others, key=lambda r: (r.since, r.model or "", r.kind or "")),
        uncovered=list(_uncovered(calendar, span, provider, charges, cut, now_ms)),
        straddling_nanos=sum(cell.ledger_nanos for cell in cells) - before,
        incomplete_calls=len(cut),
        has_unpriced=any(charge.unpriced for charge in charges),
        price_lines=price_lines(ratios, ledger, book) if has_new_prices else [],
        notes=list(dict.fromkeys(notes)),
    )


def _aliases(settings: Settings, ledger: AccountLedger) -> dict[str, str]:
    return settings.aliases | {
        name: model
        for account in settings.accounts()
        if (account.provider.name, account.name) == (ledger.provider, ledger.account)
        for name, model in account.settings.deployments.items()
    }


def _join_strangers(
    families: Families, calendar: Calendar, charges: list[ChargeTotal]
) -> Iterator[str]:
    billed: dict[str | None, Outline] = defaultdict(Outline)
    ours: dict[str | None, Outline] = defaultdict(Outline)
    for period in calendar.periods:
        for line in period.costs:
            family = families.of_line(line)
            billed[family].nanos[period.start_ms] += line.cost_nanos or 0
        for line in period.counts or period.costs:
            if (family := families.of_line(line)) in billed:
                billed[family].quantity += line.quantity or 0
    for charge in charges:
        if (found := calendar.at(charge.time_ms)) and found.bill:
            ours[families.of(charge.model)].nanos[found.start_ms] += charge.cost_nanos
            ours[families.of(charge.model)].quantity += charge.quantity
    for our_name, their_name in families.pair_strangers(billed, ours):
        yield f"{our_name} is inferred to be the bill's {their_name}, since they cost the same."


@lru_cache(maxsize=1024)
def _days(provider: str, start_ms: int, end_ms: int) -> tuple[date, date]:
    return billing_day(provider, start_ms), billing_day(provider, end_ms - 1)


def _row(
    cell: Cell, split: Split, ratio: Ratio | None, families: Families, provider: str
) -> GapRow:
    def rate(nanos: Fraction | int, quantity: int | None) -> Decimal | None:
        if not (cell.kind and quantity and quantity > 0 and nanos >= 0):
            return None
        each = Fraction(unit_of(cell.kind)[0], quantity * NANOS_PER_USD)
        return shortest(nanos * each, cell.slack_nanos * each)

    priced = cell.quantity - cell.unpriced
    ours, theirs = None, None
    if "price_difference" in split.nanos:
        ours = rate(cell.ledger_nanos, priced)
        theirs = rate(cell.ledger_nanos * ratio.value if ratio else cell.billed_nanos, priced)
    elif "unpriced_calls" in split.nanos:
        theirs = rate(split.nanos["unpriced_calls"], cell.unpriced)
    since, until = _days(provider, cell.period.start_ms, cell.period.end_ms)
    return GapRow(
        since=since,
        until=until,
        item="; ".join(dict.fromkeys(line.item for line in cell.costs)) or None,
        model=families.spelling[cell.family] if cell.family is not None else None,
        kind=cell.kind,
        tier=cell.tier if cell.kind else None,
        billed_nanos=cell.billed_nanos if cell.period.bill else None,
        ledger_nanos=cell.ledger_nanos,
        billed_quantity=cell.billed_quantity,
        ledger_quantity=cell.quantity if cell.kind else None,
        ledger_rate=ours,
        implied_rate=theirs,
        causes=split.nanos,
        inferred=split.inferred & split.nanos.keys(),
        rounding_nanos=split.rounding_nanos,
        is_outdated=cell.period.is_outdated,
    )


def _is_compared(calendar: Calendar, start_ms: int, end_ms: int) -> bool:
    return bool(calendar.at(start_ms) and calendar.at(end_ms - 1))


def _other_rows(bills: Sequence[Bill], calendar: Calendar, provider: str) -> Iterator[GapRow]:
    for line in (line for bill in bills if bill.holds == "costs" for line in bill.lines):
        span = line.start_ms, line.end_ms
        if line.category != "usage" and line.cost_nanos and _is_compared(calendar, *span):
            since, until = _days(provider, *span)
            yield GapRow(
                since=since,
                until=until,
                category=line.category,
                item=line.item,
                billed_nanos=line.cost_nanos,
                causes={"other_charges": line.cost_nanos},
            )


def _too_long(bills: Sequence[Bill], calendar: Calendar, span: Span) -> Iterator[str]:
    for bill in bills:
        for line in bill.lines if bill.holds == "costs" else ():
            overlaps = line.start_ms < span[1] and span[0] < line.end_ms
            if overlaps and not _is_compared(calendar, line.start_ms, line.end_ms):
                days = days_text(bill.provider, line.start_ms, line.end_ms)
                what = "usage" if line.category == "usage" else repr(line.item)
                yield (
                    f"The amount for {what} in {bill.source} is left out, since it is for all of "
                    f"{days}. Ask for all of those days to include it."
                )


def _uncovered(
    calendar: Calendar,
    span: Span,
    provider: str,
    charges: list[ChargeTotal],
    cut: list[IncompleteCall],
    now_ms: int,
) -> Iterator[UncoveredDays]:
    days = {day for day in days_in(span, provider) if not calendar.at(day[0])}
    for start, end in joined(days, touching=True):
        own = [charge for charge in charges if start <= charge.time_ms < end]
        has_calls = bool(own) or any(start <= call.time_ms < end for call in cut)
        if has_calls or start <= now_ms:
            nanos = sum(charge.cost_nanos for charge in own)
            yield UncoveredDays(*_days(provider, start, end), nanos, has_calls)
