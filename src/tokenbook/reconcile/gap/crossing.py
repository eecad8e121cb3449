"""What the calls near one midnight could have carried over it."""

from bisect import bisect_left
from collections.abc import Iterable
from fractions import Fraction
from typing import Literal

from msgspec.structs import replace

from tokenbook.ledger.account_totals import ChargeTotal

# Every choice among this many of the nearest calls is tried.
_FEW = 6
_SUMS = ("lines", "quantity", "unpriced", "cost_nanos")

Charges = list[ChargeTotal]
Measure = Literal["quantity", "cost_nanos"]


def scaled(charges: Charges, share: Fraction | int) -> Charges:
    return [
        replace(charge, **{name: round(getattr(charge, name) * share) for name in _SUMS})
        for charge in charges
    ]


def _summed(charges: Iterable[ChargeTotal]) -> Charges:
    sums: dict[tuple[str | None, str, str], ChargeTotal] = {}
    for charge in charges:
        key = charge.model, charge.kind, charge.tier
        if so_far := sums.get(key):
            both = {name: getattr(so_far, name) + getattr(charge, name) for name in _SUMS}
            sums[key] = replace(so_far, **both)
        else:
            sums[key] = charge
    return list(sums.values())


class Crossing:
    """The calls come nearest first. What passes to the earlier day is negative.

    With `may_be_any`, and too many calls to try each choice, any amount up to theirs can pass.
    """

    def __init__(self, calls: list[Charges], measure: Measure, may_be_any: bool) -> None:
        self._measure = measure
        self.is_any = may_be_any and len(calls) > _FEW
        self._choices: dict[int, Charges] = {0: []}
        for call in calls[:_FEW]:
            size = self._size(call)
            more = {n + size: chosen + call for n, chosen in self._choices.items()}
            self._choices = more | self._choices
        # Of the rest: any one call, or all on one side up to some moment.
        self._sides: dict[bool, Charges] = {True: [], False: []}
        for call in calls:
            is_later = self._size(call) > 0
            side = self._sides[is_later] = _summed(self._sides[is_later] + call)
            for chosen in (call, side):
                self._choices.setdefault(self._size(chosen), chosen)
        self._sizes = sorted(self._choices)

    def _size(self, charges: Charges) -> int:
        return sum(getattr(charge, self._measure) for charge in charges)

    @property
    def limits(self) -> tuple[int, int]:
        return self._sizes[0], self._sizes[-1]

    def sizes(self) -> list[int]:
        """The amounts that whole calls make, smallest first."""
        return sorted(self._sizes, key=abs)

    def nearest(self, wanted: int) -> int:
        if self.is_any:
            return max(self._sizes[0], min(wanted, self._sizes[-1]))
        place = bisect_left(self._sizes, wanted)
        return min(self._sizes[max(place - 1, 0) : place + 1], key=lambda n: abs(n - wanted))

    def charges(self, size: int) -> Charges:
        if size in self._choices:
            return self._choices[size]
        side = self._sides[size > 0]
        first, *rest = scaled(side, Fraction(size, self._size(side)))
        # The shares were rounded one by one, and must still make the whole.
        return [replace(first, **{str(self._measure): size - self._size(rest)}), *rest]
