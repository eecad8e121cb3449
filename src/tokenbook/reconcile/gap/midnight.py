"""Moves calls that straddle midnight to the day on which the provider booked them.

We date a call by its start, and a provider may by its end. Only calls that were near midnight can
move, and they do only where that makes a day agree with its bill.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import pairwise

from msgspec.structs import replace

from tokenbook.ledger.charge_totals import AccountLedger, ChargeTotal, charges_of
from tokenbook.reconcile.gap.cells import Cell, Grid, Key, is_billable
from tokenbook.reconcile.gap.periods import Period

_SKEW_MS = 60_000
_UNTIMED_MS = 10 * 60_000
_LONGEST_MS = 2 * 3_600_000
# Up to this many calls, every choice of them is tried. Past it, any amount up to theirs can move.
_FEW = 6

Charges = list[ChargeTotal]
Measure = Callable[[Iterable[ChargeTotal]], int]


def _quantity(charges: Iterable[ChargeTotal]) -> int:
    return sum(charge.quantity for charge in charges)


def _cost(charges: Iterable[ChargeTotal]) -> int:
    return sum(charge.cost_nanos for charge in charges)


def _scaled(charges: Charges, share: Fraction | int) -> Charges:
    return [
        replace(
            charge,
            lines=round(charge.lines * share),
            quantity=round(charge.quantity * share),
            unpriced=round(charge.unpriced * share),
            cost_nanos=round(charge.cost_nanos * share),
        )
        for charge in charges
    ]


class _Crossing:
    """What can pass over one midnight. What passes to the earlier day is negative."""

    def __init__(self, calls: list[Charges], measure: Measure) -> None:
        self._measure = measure
        self._later = _summed(charge for call in calls if measure(call) > 0 for charge in call)
        self._earlier = _summed(charge for call in calls if measure(call) < 0 for charge in call)
        self._is_fluid = len(calls) > _FEW
        self._choices: dict[int, Charges] = {0: []}
        for call in [] if self._is_fluid else calls:
            more = {size + measure(call): chosen + call for size, chosen in self._choices.items()}
            self._choices = more | self._choices

    def sizes(self, wanted: int) -> list[int]:
        """The amounts to try, smallest first."""
        return [0, self.within(wanted)] if self._is_fluid else sorted(self._choices, key=abs)

    def within(self, wanted: int) -> int:
        return max(self._measure(self._earlier), min(wanted, self._measure(self._later)))

    def nearest(self, wanted: int) -> int:
        return min(self.sizes(wanted), key=lambda size: abs(size - wanted))

    def charges(self, size: int) -> Charges:
        if size in self._choices:
            return self._choices[size]
        side = self._later if size > 0 else self._earlier
        part = _scaled(side, Fraction(size, self._measure(side)))
        # The shares were rounded one by one, and must still make the whole.
        field = "quantity" if self._measure is _quantity else "cost_nanos"
        whole = getattr(part[0], field) + size - self._measure(part)
        return [replace(part[0], **{field: whole}), *part[1:]]


def _summed(charges: Iterable[ChargeTotal]) -> Charges:
    sums: dict[tuple[str | None, str, str], ChargeTotal] = {}
    for charge in charges:
        key = charge.model, charge.kind, charge.tier
        so_far = sums.get(key)
        sums[key] = (
            replace(
                so_far,
                lines=so_far.lines + charge.lines,
                quantity=so_far.quantity + charge.quantity,
                unpriced=so_far.unpriced + charge.unpriced,
                cost_nanos=so_far.cost_nanos + charge.cost_nanos,
            )
            if so_far
            else charge
        )
    return list(sums.values())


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
    for midnight, period in midnights.items():
        for call in ledger.calls_around(midnight, _UNTIMED_MS, _LONGEST_MS, _SKEW_MS):
            parts: dict[Key, Charges] = defaultdict(list)
            for charge in filter(is_billable, charges_of(call)):
                parts[grid.key(period, charge.model, charge.kind)].append(charge)
            for key, charges in parts.items():
                signed = charges if call.time_ms < midnight else _scaled(charges, -1)
                near[key][midnight].append(signed)
    for key in sorted({key for _, key in differing} & near.keys(), key=str):
        cells = [grid.cell(period, key) for period in periods if period.bill]
        for midnight, charges in _crossings(cells, near[key]).items():
            _book(grid, grid.calendar.at(midnight - 1), _scaled(charges, -1))
            _book(grid, grid.calendar.at(midnight), charges)


def _book(grid: Grid, period: Period | None, charges: Charges) -> None:
    if period:
        for charge in charges:
            grid.add_to(period, charge)


def _crossings(cells: list[Cell], near: dict[int, list[Charges]]) -> dict[int, Charges]:
    """What crossed each midnight, for one heading of the bill."""
    has_counts = all(cell.billed_quantity is not None for cell in cells if cell.costs)
    measure = _quantity if has_counts else _cost
    crossings = {
        midnight: _Crossing(near.get(midnight, []), measure)
        for cell in cells
        for midnight in (cell.period.start_ms, cell.period.end_ms)
    }
    excess = {
        cell: (cell.billed_quantity or 0) - cell.quantity if has_counts else cell.gap_nanos
        for cell in cells
    }
    moved: dict[int, int] = {}
    for cell in cells:
        start, end = cell.period.start_ms, cell.period.end_ms
        slack = 0 if has_counts else cell.slack_nanos
        for came in [moved[start]] if start in moved else crossings[start].sizes(excess[cell]):
            wanted = came - excess[cell]
            left = 0 if abs(wanted) <= slack else crossings[end].nearest(wanted)
            if abs(wanted - left) <= slack:
                moved[start], moved[end] = came, left
                break
    # Between two days that each have a real gap, only what one lacks and the other has too much of.
    for earlier, later in pairwise(cells):
        midnight = earlier.period.end_ms
        if midnight == later.period.start_ms and midnight not in moved:
            lacking = moved.get(earlier.period.start_ms, 0) - excess[earlier]
            spare = excess[later] + moved.get(later.period.end_ms, 0)
            if lacking * spare > 0:
                moved[midnight] = crossings[midnight].nearest(min(lacking, spare, key=abs))
    return {midnight: crossings[midnight].charges(size) for midnight, size in moved.items() if size}
