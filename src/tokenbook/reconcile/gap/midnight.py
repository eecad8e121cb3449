"""Moves calls that straddle midnight to the day on which the provider booked them.

We date a call by its start, and a provider may by its end. Only calls that were near midnight can
move, and they do only where that makes a day agree with its bill.
"""

from collections import defaultdict
from fractions import Fraction
from itertools import pairwise

from tokenbook.ledger.account_totals import AccountLedger, charge_totals_of
from tokenbook.providers.bills import SKEW_MS, UNTIMED_MS
from tokenbook.reconcile.gap.cells import Cell, Grid, Key, is_billable
from tokenbook.reconcile.gap.crossing import Charges, Crossing, Measure, scaled
from tokenbook.reconcile.gap.periods import Period
from tokenbook.reconcile.gap.rates import SAME, shown_by_amounts

_LONGEST_MS = 2 * 3_600_000


def move_straddlers(grid: Grid, ledger: AccountLedger) -> None:
    differing = {
        (cell.period, key)
        for (_, key), cell in grid.cells.items()
        if cell.period.bill and (cell.unpriced or abs(cell.gap_nanos) > cell.slack_nanos)
    }
    if not differing:
        return
    periods = grid.calendar.periods
    # For each heading and midnight, the calls that could have crossed it.
    near: dict[Key, dict[int, list[Charges]]] = defaultdict(lambda: defaultdict(list))
    midnights = {ms: p for p in periods if p.bill for ms in (p.start_ms, p.end_ms)}
    # An empty bill may be the wrong one, so it takes more than a guess to excuse a call from it.
    untimed_ms = UNTIMED_MS if any(period.costs for period in periods) else 0
    for midnight, period in midnights.items():
        calls = ledger.calls_around(midnight, untimed_ms, _LONGEST_MS, SKEW_MS)
        for call in sorted(calls, key=lambda call: abs(call.time_ms - midnight)):
            parts: dict[Key, Charges] = defaultdict(list)
            for charge in filter(is_billable, charge_totals_of(call)):
                parts[grid.key(period, charge.model, charge.kind)].append(charge)
            for key, charges in parts.items():
                signed = charges if call.time_ms < midnight else scaled(charges, -1)
                near[key][midnight].append(signed)
    for key in sorted({key for _, key in differing} & near.keys(), key=str):
        cells = [grid.cell(period, key) for period in periods if period.bill]
        for midnight, charges in _crossings(cells, near[key]).items():
            _book(grid, grid.calendar.at(midnight - 1), scaled(charges, -1))
            _book(grid, grid.calendar.at(midnight), charges)


def _book(grid: Grid, period: Period | None, charges: Charges) -> None:
    if period:
        for charge in charges:
            grid.add_to(period, charge)


def _crossings(cells: list[Cell], near: dict[int, list[Charges]]) -> dict[int, Charges]:
    """What crossed each midnight, for one heading of the bill."""
    has_counts = all(cell.billed_quantity is not None for cell in cells if cell.costs)
    measure: Measure = "quantity" if has_counts else "cost_nanos"
    excesses = _counted_excesses(cells) if has_counts else _billed_excesses(cells)
    slacks = {cell: 0 if has_counts else cell.slack_nanos for cell in cells}
    agreeing = [cell for cell in cells if abs(excesses[cell][0]) <= slacks[cell]]
    # Where most days agree as they are, crossings are rare, and only whole calls are believed.
    may_be_any = 2 * len(agreeing) < len(cells) and len(cells) > 1
    crossings = {
        midnight: Crossing(near.get(midnight, []), measure, may_be_any)
        for midnight in {ms for cell in cells for ms in _ends(cell)}
    }
    moved = {ms: 0 for cell in agreeing for ms in _ends(cell) if crossings[ms].is_any}
    for place, cell in enumerate(cells):
        start = cell.period.start_ms
        if start in moved:
            arrivals = [moved[start]]
        elif crossings[start].is_any:
            arrivals = [_least_arrival(cells[place:], excesses, crossings)]
        else:
            arrivals = crossings[start].sizes()
        for excess in excesses[cell]:
            if found := _balance(cell, arrivals, excess, slacks[cell], crossings, moved):
                moved |= found
                break
    # Between two days that each have a real gap, only what one lacks and the other has too much of.
    for earlier, later in pairwise(cells):
        midnight = earlier.period.end_ms
        if midnight == later.period.start_ms and midnight not in moved:
            lacking = moved.get(earlier.period.start_ms, 0) - excesses[earlier][0]
            spare = excesses[later][0] + moved.get(later.period.end_ms, 0)
            if lacking * spare > 0:
                moved[midnight] = crossings[midnight].nearest(min(lacking, spare, key=abs))
    return {midnight: crossings[midnight].charges(size) for midnight, size in moved.items() if size}


def _ends(cell: Cell) -> tuple[int, int]:
    return cell.period.start_ms, cell.period.end_ms


def _counted_excesses(cells: list[Cell]) -> dict[Cell, list[int]]:
    return {cell: [(cell.billed_quantity or 0) - cell.quantity] for cell in cells}


def _billed_excesses(cells: list[Cell]) -> dict[Cell, list[int]]:
    """What each day is billed beyond ours, at each rate that other days show; the least first."""
    ratios = {SAME, *(ratio.value for ratio in shown_by_amounts(cells).values() if ratio.value)}
    return {
        cell: sorted(
            (round(Fraction(cell.billed_nanos) / ratio) - cell.ledger_nanos for ratio in ratios),
            key=abs,
        )
        for cell in cells
    }


def _least_arrival(
    cells: list[Cell], excesses: dict[Cell, list[int]], crossings: dict[int, Crossing]
) -> int:
    """The least that can have come into the first day, for the most days in a row to agree."""
    low, high = crossings[cells[0].period.start_ms].limits
    absorbed = 0
    for cell in cells:
        absorbed += excesses[cell][0]
        least, most = (limit + absorbed for limit in crossings[cell.period.end_ms].limits)
        if most < low or high < least:
            break
        low, high = max(low, least), min(high, most)
    return max(low, min(0, high))


def _balance(
    cell: Cell,
    arrivals: list[int],
    excess: int,
    slack: int,
    crossings: dict[int, Crossing],
    moved: dict[int, int],
) -> dict[int, int] | None:
    """What must have come into the day and left it, for it to agree with the bill."""
    start, end = _ends(cell)
    for came in arrivals:
        wanted = came - excess
        left = moved.get(end, 0 if abs(wanted) <= slack else crossings[end].nearest(wanted))
        if abs(wanted - left) <= slack:
            return {start: came, end: left}
    return None
