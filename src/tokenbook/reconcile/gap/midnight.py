"""Moves calls that span midnight to the day on which the provider billed them.

The ledger dates a call by its start, but a provider may use its end. Only calls near midnight can
move, and only if that makes a day agree with its bill. Amounts that move to the later day are
positive, and amounts that move to the earlier day are negative.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from fractions import Fraction
from itertools import pairwise, product
from typing import Literal

from msgspec.structs import replace

from tokenbook.ledger.account_totals import ChargeTotal, charge_totals_of
from tokenbook.model.call import Call
from tokenbook.model.periods import HOUR_MS
from tokenbook.providers.bills import SKEW_MS, UNTIMED_MS
from tokenbook.reconcile.gap.cells import CellGrid, GapCell, Heading, is_billable
from tokenbook.reconcile.gap.origins import nanos_from, quantity_from
from tokenbook.reconcile.gap.periods import BillPeriod
from tokenbook.reconcile.gap.rates import SAME_RATE, ratios_from_amounts
from tokenbook.reconcile.gap.result import Origin

_LONGEST_CALL_MS = 2 * HOUR_MS
# Every subset of this many calls nearest to midnight is tried.
_MAX_SUBSET_CALLS = 6
_SUMMED_FIELDS = ("lines", "quantity", "unpriced", "cost_nanos")

_Charges = list[ChargeTotal]
_SizeField = Literal["quantity", "cost_nanos"]


def move_midnight_calls(
    grid: CellGrid,
    own: Collection[BillPeriod],
    calls_around: Callable[..., list[Call]],
    untracked: Collection[Origin] = (),
) -> None:
    """Move the calls of the `own` periods, and then those of the others without changing these.

    `calls_around` is that method of the account's ledger. A day may also agree with what its bill
    has apart from the `untracked` origins.
    """
    billed = [period for period in grid.calendar.periods if period.bill]
    _move_between(grid, [p for p in billed if p in own], (), calls_around, untracked)
    settled = {ms for period in own for ms in period.span}
    _move_between(grid, [p for p in billed if p not in own], settled, calls_around, untracked)


def _move_between(
    grid: CellGrid,
    periods: list[BillPeriod],
    settled: Collection[int],
    calls_around: Callable[..., list[Call]],
    untracked: Collection[Origin],
) -> None:
    included = set(periods)
    billed = ((heading, c) for (period, heading), c in grid.cells.items() if period in included)
    differing = {heading for heading, c in billed if c.unpriced or abs(c.gap_nanos) > c.slack_nanos}
    if not differing:
        return
    # For each heading and midnight, the calls that could have crossed it.
    candidates: dict[Heading, dict[int, list[_Charges]]] = defaultdict(lambda: defaultdict(list))
    midnights = {ms: period for period in periods for ms in period.span if ms not in settled}
    # An empty bill may be the wrong bill, so only calls with a known duration can be moved off it.
    untimed_ms = UNTIMED_MS if any(period.costs for period in periods) else 0
    for midnight, period in midnights.items():
        calls = calls_around(midnight, untimed_ms, _LONGEST_CALL_MS, SKEW_MS)
        for call in sorted(calls, key=lambda call: abs(call.time_ms - midnight)):
            by_heading: dict[Heading, _Charges] = defaultdict(list)
            for charge in filter(is_billable, charge_totals_of(call)):
                by_heading[grid.heading(period, charge.model, charge.kind)].append(charge)
            for heading, charges in by_heading.items():
                signed = charges if call.time_ms < midnight else _scale(charges, -1)
                candidates[heading][midnight].append(signed)
    for heading in sorted(differing & candidates.keys(), key=str):
        cells = [grid.cell(period, heading) for period in periods]
        for midnight, charges in _find_moves(cells, candidates[heading], untracked).items():
            grid.add(grid.calendar.at(midnight - 1), *_scale(charges, -1))
            grid.add(grid.calendar.at(midnight), *charges)


def _scale(charges: _Charges, factor: Fraction | int) -> _Charges:
    return [
        replace(charge, **{name: round(getattr(charge, name) * factor) for name in _SUMMED_FIELDS})
        for charge in charges
    ]


def _combine(charges: Iterable[ChargeTotal]) -> _Charges:
    sums: dict[tuple[str | None, str, str], ChargeTotal] = {}
    for charge in charges:
        key = charge.model, charge.kind, charge.tier
        if so_far := sums.get(key):
            both = {name: getattr(so_far, name) + getattr(charge, name) for name in _SUMMED_FIELDS}
            sums[key] = replace(so_far, **both)
        else:
            sums[key] = charge
    return list(sums.values())


class _PossibleMoves:
    """The amounts that could have crossed one midnight, given its calls from nearest to farthest.

    If `allow_partial` is set and there are too many calls to try every subset, then any amount up
    to their sum is possible.
    """

    def __init__(self, calls: list[_Charges], size_field: _SizeField, allow_partial: bool) -> None:
        self._size_field = size_field
        self.is_continuous = allow_partial and len(calls) > _MAX_SUBSET_CALLS
        self._by_size: dict[int, _Charges] = {0: []}
        for call in calls[:_MAX_SUBSET_CALLS]:
            size = self._size(call)
            with_call = {n + size: subset + call for n, subset in self._by_size.items()}
            self._by_size = with_call | self._by_size
        # Also try each call alone, and each call together with all nearer calls on its side.
        self._sides: dict[bool, _Charges] = {True: [], False: []}
        # By size, how many of a side's charges make it up. They are combined only if chosen.
        self._nearest_charges: dict[int, int] = {}
        totals = {True: 0, False: 0}
        for call in calls:
            moves_later = (size := self._size(call)) > 0
            self._sides[moves_later] += call
            totals[moves_later] += size
            if size not in self._nearest_charges:
                self._by_size.setdefault(size, call)
            self._nearest_charges.setdefault(totals[moves_later], len(self._sides[moves_later]))
        # The amounts that whole calls add up to.
        self.sizes = sorted({*self._by_size, *self._nearest_charges})
        self.limits = self.sizes[0], self.sizes[-1]

    def _size(self, charges: _Charges) -> int:
        return sum(getattr(charge, self._size_field) for charge in charges)

    def nearest(self, target: int) -> int:
        if self.is_continuous:
            return max(self.sizes[0], min(target, self.sizes[-1]))
        index = bisect_left(self.sizes, target)
        return min(self.sizes[max(index - 1, 0) : index + 1], key=lambda n: abs(n - target))

    def charges(self, size: int) -> _Charges:
        if size in self._by_size:
            return self._by_size[size]
        side = _combine(self._sides[size > 0][: self._nearest_charges.get(size)])
        if size in self._nearest_charges:
            return side
        first, *rest = _scale(side, Fraction(size, self._size(side)))
        # The first charge absorbs the rounding of the others, so that they add up to `size`.
        return [replace(first, **{str(self._size_field): size - self._size(rest)}), *rest]


def _find_moves(
    cells: list[GapCell], candidates: dict[int, list[_Charges]], untracked: Collection[Origin]
) -> dict[int, _Charges]:
    """Return the charges that crossed each midnight, for one heading."""
    has_counts = all(cell.billed_quantity is not None for cell in cells if cell.costs)
    size_field: _SizeField = "quantity" if has_counts else "cost_nanos"
    excesses = (_count_excesses if has_counts else _cost_excesses)(cells, untracked)
    slacks = {cell: 0 if has_counts else cell.slack_nanos for cell in cells}
    agreeing = [cell for cell in cells if abs(excesses[cell][0]) <= slacks[cell]]
    # If most days already agree, crossings are rare, so only whole calls are allowed to move.
    allow_partial = 2 * len(agreeing) < len(cells) and len(cells) > 1
    possible = {
        midnight: _PossibleMoves(candidates.get(midnight, []), size_field, allow_partial)
        for midnight in {ms for cell in cells for ms in cell.period.span}
    }
    moved = {ms: 0 for cell in agreeing for ms in cell.period.span if possible[ms].is_continuous}
    for index, cell in enumerate(cells):
        (start, end), slack = cell.period.span, slacks[cell]
        if start in moved:
            inflows = [moved[start]]
        elif possible[start].is_continuous:
            inflows = [_smallest_inflow(cells[index:], excesses, possible)]
        else:
            inflows = sorted(possible[start].sizes, key=abs)
        # Take the first moves at the day's start and end that make it agree with the bill.
        for excess, inflow in product(excesses[cell], inflows):
            needed = inflow - excess
            outflow = moved.get(end, 0 if abs(needed) <= slack else possible[end].nearest(needed))
            if abs(needed - outflow) <= slack:
                moved |= {start: inflow, end: outflow}
                break
    # Between two days that both have a real gap, move only what one lacks and the other has extra.
    for earlier, later in pairwise(cells):
        midnight = earlier.period.end_ms
        if midnight == later.period.start_ms and midnight not in moved:
            lacking = moved.get(earlier.period.start_ms, 0) - excesses[earlier][0]
            spare = excesses[later][0] + moved.get(later.period.end_ms, 0)
            if lacking * spare > 0:
                moved[midnight] = possible[midnight].nearest(min(lacking, spare, key=abs))
    return {midnight: possible[midnight].charges(size) for midnight, size in moved.items() if size}


def _count_excesses(
    cells: list[GapCell], untracked: Collection[Origin]
) -> dict[GapCell, list[int]]:
    """Return each day's extra count with and without the untracked origins, smallest first."""
    extras = {cell: (cell.billed_quantity or 0) - cell.quantity for cell in cells}
    return {c: sorted({n, n - quantity_from(c, untracked)}, key=abs) for c, n in extras.items()}


def _cost_excesses(cells: list[GapCell], untracked: Collection[Origin]) -> dict[GapCell, list[int]]:
    """Return each day's billed excess at each rate that the days show, smallest first."""
    ratios = {SAME_RATE, *(r.value for r in ratios_from_amounts(cells).values() if r.value)}
    excesses = {}
    for cell in cells:
        amounts = {cell.billed_nanos, cell.billed_nanos - nanos_from(cell, untracked)}
        options = (
            round(nanos / ratio) - cell.ledger_nanos for nanos in amounts for ratio in ratios
        )
        excesses[cell] = sorted(options, key=abs)
    return excesses


def _smallest_inflow(
    cells: list[GapCell], excesses: dict[GapCell, list[int]], possible: dict[int, _PossibleMoves]
) -> int:
    """Return the smallest move into the first day that lets the longest run of days agree."""
    low, high = possible[cells[0].period.start_ms].limits
    absorbed = 0
    for cell in cells:
        absorbed += excesses[cell][0]
        least, most = (limit + absorbed for limit in possible[cell.period.end_ms].limits)
        if most < low or high < least:
            break
        low, high = max(low, least), min(high, most)
    return max(low, min(0, high))
