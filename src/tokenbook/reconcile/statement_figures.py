"""A statement's figures: calls with their cost, and amounts rounded so that they still add up."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from math import floor
from operator import add, neg

import msgspec
from msgspec.structs import astuple

from tokenbook.ledger.query import Totals
from tokenbook.model.call import Call
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.reconcile.currencies import USD, minor_places, rounded


class Spend(msgspec.Struct, frozen=True):
    calls: int = 0
    # Estimated, a lower bound, or unknown.
    not_priced: int = 0
    unknown: int = 0
    nanos: int = 0

    @classmethod
    def of(cls, totals: Totals) -> "Spend":
        return cls(totals.calls, totals.calls - totals.priced, totals.unknown, totals.cost_nanos)

    @classmethod
    def of_call(cls, call: Call) -> "Spend":
        is_priced, nanos = call.cost_status == "priced", call.cost_nanos
        calls = call.weight
        return cls(calls, calls * (not is_priced), calls * (nanos is None), nanos or 0)

    @property
    def is_known(self) -> bool:
        return not 0 < self.calls == self.unknown

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(*map(add, astuple(self), astuple(other)))

    def __neg__(self) -> "Spend":
        return Spend(*map(neg, astuple(self)))


class Denomination(msgspec.Struct, frozen=True):
    currency: str = USD
    per_usd: Decimal = Decimal(1)

    @property
    def places(self) -> int:
        return minor_places(self.currency)

    def exact(self, nanos: int) -> Fraction:
        return Fraction(nanos, NANOS_PER_USD) * Fraction(self.per_usd)

    def rounded(self, amount: Fraction) -> Decimal:
        return rounded(amount, self.places)

    def of(self, nanos: int) -> Decimal:
        return self.rounded(self.exact(nanos))

    def text(self, amount: Decimal | None) -> str:
        return "unknown" if amount is None else f"{amount:,f} {self.currency}"


def apportioned(amounts: Sequence[Fraction], places: int) -> list[Decimal]:
    """Each is rounded down or up, so that together they make their rounded sum.

    Rounded one by one, ten thousand users at a third of a cent would come to nothing.
    """
    scaled = [amount * 10**places for amount in amounts]
    units = [floor(amount) for amount in scaled]
    left_over = int(rounded(sum(scaled, Fraction(0)), 0)) - sum(units)
    for index in sorted(range(len(units)), key=lambda i: units[i] - scaled[i])[:left_over]:
        units[index] += 1
    return [Decimal(count).scaleb(-places) for count in units]
