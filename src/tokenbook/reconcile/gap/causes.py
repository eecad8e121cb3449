"""Splits one cell's gap into causes. Each takes what it has evidence for, and the rest is left."""

from fractions import Fraction
from typing import Literal, get_args

import msgspec

from tokenbook.model.usage import is_token_kind
from tokenbook.reconcile.gap.cells import Cell, Tally
from tokenbook.reconcile.gap.rates import SAME, Ratio, fits, is_lagging

GapCause = Literal[
    "untracked_traffic",
    "incomplete_calls",
    "unpriced_calls",
    "price_difference",
    "other_charges",
    "not_yet_billed",
    "unexplained",
]
CAUSES: tuple[GapCause, ...] = get_args(GapCause)
# The most that one of each is believed to cost, where the bill has no count: $200 and $30 for a
# million tokens, and $1 for anything else.
_DEAREST_OUTPUT_NANOS, _DEAREST_INPUT_NANOS, _DEAREST_ITEM_NANOS = 200_000, 30_000, 10**9
# We can price these, and bills put them among their other charges.
_OTHER_KINDS = ("storage", "container")


class Split(msgspec.Struct):
    nanos: dict[GapCause, int] = {}
    inferred: set[GapCause] = set()
    # The part of `unexplained` that is only the rounding of the bill's lines.
    rounding_nanos: int = 0
    # What the bill has too much of, and no count says why. It is a part of `unexplained` too.
    uncounted_nanos: int = 0

    def add(self, cause: GapCause, nanos: int, is_inferred: bool = False) -> None:
        if total := self.nanos.pop(cause, 0) + nanos:
            self.nanos[cause] = total
        if nanos and is_inferred:
            self.inferred.add(cause)


def split_gap(cell: Cell, ratio: Ratio | None, has_other_charges: bool) -> Split:
    split = Split()
    if not (cell.unpriced and cell.gap_nanos > 0) and fits(cell, SAME) and cell.period.bill:
        split.rounding_nanos = cell.gap_nanos
    elif is_lagging(cell) or not cell.period.bill:
        split.add("not_yet_billed", max(cell.gap_nanos, -_unfinished_nanos(cell)))
    elif not cell.costs:
        if has_other_charges and cell.kind in _OTHER_KINDS:
            split.add("other_charges", cell.gap_nanos, is_inferred=True)
    else:
        if ratio and ratio.value != SAME:
            difference = round(cell.ledger_nanos * _share_counted(cell) * (ratio.value - 1))
            split.add("price_difference", difference, ratio.is_inferred)
        rest = cell.gap_nanos - sum(split.nanos.values())
        if abs(rest) <= 2 * cell.slack_nanos and split.nanos and not cell.unpriced:
            split.rounding_nanos = rest
        elif rest > 0 and cell.tally:
            _split_lump(split, cell, cell.tally, rest, ratio)
        elif rest > 0:
            _split_excess(split, cell, rest, ratio)
    split.add("unexplained", cell.gap_nanos - sum(split.nanos.values()))
    return split


def _unfinished_nanos(cell: Cell) -> int:
    """Our cost on the unfinished days. An amount for many days may have only one such day."""
    opens = cell.period.bill.open_from_ms if cell.period.bill else None
    if opens is None or opens <= cell.period.start_ms:
        return abs(cell.gap_nanos)
    return sum(charge.cost_nanos for charge in cell.charges if charge.time_ms >= opens)


def _share_counted(cell: Cell) -> Fraction:
    """Of the usage that we priced, the part that the provider counted too."""
    counted, priced = cell.billed_quantity, cell.quantity - cell.unpriced
    return Fraction(counted, priced) if counted is not None and 0 <= counted < priced else SAME


def _split_excess(split: Split, cell: Cell, excess: int, ratio: Ratio | None) -> None:
    """What is billed beyond the usage that we priced, at the provider's rate."""
    counted = cell.billed_quantity
    if counted is not None:
        beyond = counted - (cell.quantity - cell.unpriced)
        if beyond > 0:
            unpriced = excess * min(cell.unpriced, beyond) // beyond
            split.add("unpriced_calls", unpriced)
            split.add("untracked_traffic", excess - unpriced, bool(ratio and ratio.is_inferred))
        elif not cell.ledger_nanos and counted:  # Our rate was 0.
            split.add("price_difference", excess)
    elif cell.unpriced and excess <= _most_for_unpriced(cell):
        split.add("unpriced_calls", excess, is_inferred=True)
    elif not cell.quantity:
        split.add("untracked_traffic", excess)
    elif ratio and not cell.unpriced:  # Other days show the rate, so this is more usage.
        split.add("untracked_traffic", excess, is_inferred=True)
    else:
        split.uncounted_nanos = excess


def _split_lump(split: Split, cell: Cell, tally: Tally, excess: int, ratio: Ratio | None) -> None:
    """An excess in an amount for several kinds is untracked as far as the counts go beyond ours."""
    worth = round(tally.more_nanos * (ratio.value if ratio else SAME))
    if abs(excess - worth) <= cell.slack_nanos and worth:
        split.add("untracked_traffic", excess, bool(ratio and ratio.value != SAME))
        return
    split.add("untracked_traffic", min(excess, worth), is_inferred=True)
    rest = max(excess - worth, 0)
    if cell.unpriced and rest <= _most_for_unpriced(cell):
        split.add("unpriced_calls", rest, is_inferred=True)
    elif tally.has_more_without_rate:
        split.add("untracked_traffic", rest, is_inferred=bool(cell.quantity))


def _most_for_unpriced(cell: Cell) -> int:
    def dearest(kind: str) -> int:
        if not is_token_kind(kind):
            return _DEAREST_ITEM_NANOS
        return _DEAREST_OUTPUT_NANOS if kind.startswith("output") else _DEAREST_INPUT_NANOS

    return sum(charge.unpriced * dearest(charge.kind) for charge in cell.charges)
