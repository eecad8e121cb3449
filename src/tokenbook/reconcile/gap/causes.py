"""Attributes each cell's gap to causes. Whatever no cause has evidence for is `unexplained`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from fractions import Fraction

import msgspec

from tokenbook.ledger.account_totals import AccountLedger, IncompleteCall
from tokenbook.ledger.query import CallSizes
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.usage import is_token_kind
from tokenbook.reconcile.gap.cells import AggregateCounts, CellGrid, GapCell
from tokenbook.reconcile.gap.periods import BillPeriod
from tokenbook.reconcile.gap.rates import SAME_RATE, RateRatio, fits_ratio, is_lagging
from tokenbook.reconcile.gap.result import GapCause

# Without billed counts, unpriced usage is assumed to cost at most $200 per million output tokens,
# $30 per million other tokens, and $1 for each unit of anything else.
_MAX_OUTPUT_NANOS, _MAX_INPUT_NANOS, _MAX_UNIT_NANOS = 200_000, 30_000, 10**9
# The ledger can price these kinds, but bills list them under other charges.
_OTHER_CHARGE_KINDS = ("storage", "container")
# An incomplete call can explain this many times the cost of its model's most expensive complete
# call. The higher limit applies if the provider's counts rule out any other traffic.
_MAX_MULTIPLE, _MAX_MULTIPLE_IF_ALONE = 4, 50
_SIZES_OF_UNSEEN_MODEL = CallSizes(mean_nanos=0, max_nanos=NANOS_PER_USD // 4)
_MAX_INPUT_TOKENS, _MAX_OUTPUT_TOKENS = 1_050_000, 128_000

_PeriodAndFamily = tuple[BillPeriod, str | None]


class GapSplit(msgspec.Struct):
    """One cell's gap, by cause."""

    nanos: dict[GapCause, int] = {}
    inferred: set[GapCause] = set()
    # The part of `unexplained` that comes from the rounding of the bill's lines.
    rounding_nanos: int = 0
    # The part of `unexplained` that is an excess on a bill without counts.
    uncounted_nanos: int = 0

    def add(self, cause: GapCause, nanos: int, is_inferred: bool = False) -> None:
        if total := self.nanos.pop(cause, 0) + nanos:
            self.nanos[cause] = total
        if nanos and is_inferred:
            self.inferred.add(cause)

    @property
    def excess_nanos(self) -> int:
        """The billed amount for which the ledger has no usage."""
        return self.nanos.get("untracked_traffic", 0) + self.uncounted_nanos


_Splits = Mapping[GapCell, GapSplit]


def split_gap(cell: GapCell, ratio: RateRatio | None, has_other_charges: bool) -> GapSplit:
    split = GapSplit()
    may_be_unpriced = cell.unpriced and cell.gap_nanos > 0
    if not may_be_unpriced and fits_ratio(cell, SAME_RATE) and cell.period.bill:
        split.rounding_nanos = cell.gap_nanos
    elif is_lagging(cell) or not cell.period.bill:
        split.add("not_yet_billed", max(cell.gap_nanos, -_open_days_nanos(cell)))
    elif not cell.costs:
        if has_other_charges and cell.kind in _OTHER_CHARGE_KINDS:
            split.add("other_charges", cell.gap_nanos, is_inferred=True)
    else:
        if ratio and ratio.value != SAME_RATE:
            # The rate applies only to the share of the ledger's usage that the provider counted.
            counted, share = cell.billed_quantity, Fraction(1)
            if counted is not None and 0 <= counted < cell.priced:
                share = Fraction(counted, cell.priced)
            difference = round(cell.ledger_nanos * share * (ratio.value - 1))
            split.add("price_difference", difference, ratio.is_inferred)
        rest = cell.gap_nanos - sum(split.nanos.values())
        if abs(rest) <= 2 * cell.slack_nanos and split.nanos and not cell.unpriced:
            split.rounding_nanos = rest
        elif rest > 0 and cell.aggregate:
            _split_aggregate_excess(split, cell, cell.aggregate, rest, ratio)
        elif rest > 0:
            _split_excess(split, cell, rest, ratio)
    split.add("unexplained", cell.gap_nanos - sum(split.nanos.values()))
    return split


def _open_days_nanos(cell: GapCell) -> int:
    """Return the most that can be unbilled yet. A long period may be open only at its end."""
    open_from_ms = cell.period.bill.open_from_ms if cell.period.bill else None
    if open_from_ms is None or open_from_ms <= cell.period.start_ms:
        return abs(cell.gap_nanos)
    return sum(charge.cost_nanos for charge in cell.charges if charge.time_ms >= open_from_ms)


def _split_excess(split: GapSplit, cell: GapCell, excess: int, ratio: RateRatio | None) -> None:
    """Attribute the amount that is billed on top of the ledger's usage at the provider's rate."""
    counted = cell.billed_quantity
    if counted is not None:
        extra = counted - cell.priced
        if extra > 0:
            unpriced = excess * min(cell.unpriced, extra) // extra
            split.add("unpriced_calls", unpriced)
            split.add("untracked_traffic", excess - unpriced, bool(ratio and ratio.is_inferred))
        elif not cell.ledger_nanos and counted:  # The ledger's rate was 0.
            split.add("price_difference", excess)
    elif cell.unpriced and excess <= _max_unpriced_nanos(cell):
        split.add("unpriced_calls", excess, is_inferred=True)
    elif not cell.quantity:
        split.add("untracked_traffic", excess)
    elif ratio and not cell.unpriced:  # Other days show the rate, so the excess is more usage.
        split.add("untracked_traffic", excess, is_inferred=True)
    else:
        split.uncounted_nanos = excess


def _split_aggregate_excess(
    split: GapSplit, cell: GapCell, counts: AggregateCounts, excess: int, ratio: RateRatio | None
) -> None:
    """In an amount for several kinds, the extra counts limit how much is untracked."""
    extra = round(counts.extra_nanos * (ratio.value if ratio else SAME_RATE))
    if abs(excess - extra) <= cell.slack_nanos and extra:
        split.add("untracked_traffic", excess, bool(ratio and ratio.value != SAME_RATE))
        return
    split.add("untracked_traffic", min(excess, extra), is_inferred=True)
    rest = max(excess - extra, 0)
    if cell.unpriced and rest <= _max_unpriced_nanos(cell):
        split.add("unpriced_calls", rest, is_inferred=True)
    elif counts.has_extra_without_rate:
        split.add("untracked_traffic", rest, is_inferred=bool(cell.quantity))


def _max_unpriced_nanos(cell: GapCell) -> int:
    def max_rate(kind: str) -> int:
        if not is_token_kind(kind):
            return _MAX_UNIT_NANOS
        return _MAX_OUTPUT_NANOS if kind.startswith("output") else _MAX_INPUT_NANOS

    return sum(charge.unpriced * max_rate(charge.kind) for charge in cell.charges)


def attribute_incomplete_calls(
    splits: _Splits, grid: CellGrid, ledger: AccountLedger, calls: list[IncompleteCall]
) -> None:
    """Move to `incomplete_calls` the part of each excess that those calls could have cost."""
    cells: dict[_PeriodAndFamily, list[GapCell]] = defaultdict(list)
    for cell in splits:
        cells[cell.period, cell.family].append(cell)
    groups: dict[_PeriodAndFamily, list[IncompleteCall]] = defaultdict(list)
    for call in calls:
        if period := grid.calendar.at(call.time_ms):
            groups[period, grid.heading(period, call.model, "output")[0]].append(call)
    groups = {g: own for g, own in groups.items() if any(splits[c].excess_nanos for c in cells[g])}
    if not groups:
        return
    periods = grid.calendar.periods
    sizes: dict[str | None, CallSizes] = {}
    for model, size in ledger.call_sizes(periods[0].start_ms, periods[-1].end_ms).items():
        family = grid.models.family(model)
        sizes[family] = max(size, sizes.get(family, size), key=lambda each: each.max_nanos)
    for group, own in groups.items():
        own_sizes = [sizes.get(grid.models.family(c.model), _SIZES_OF_UNSEEN_MODEL) for c in own]
        untracked = _untracked_requests(group, cells[group], own, grid)
        _attribute({cell: splits[cell] for cell in cells[group]}, own, own_sizes, untracked)


def _is_input(cell: GapCell) -> bool:
    return (cell.kind or "").startswith(("input", "cache_"))


def _untracked_requests(
    group: _PeriodAndFamily, cells: list[GapCell], calls: list[IncompleteCall], grid: CellGrid
) -> int | None:
    """Return how many more requests the provider counted than the ledger has, if that is known."""
    period, family = group
    reported = (line for line in period.counts if line.requests is not None)
    counted = [line.requests or 0 for line in reported if grid.models.family(line.model) == family]
    if not counted:
        # Every call has input, so if the input counts agree, there were no other calls.
        inputs = [cell for cell in cells if _is_input(cell)]
        return 0 if inputs and all(c.billed_quantity == c.quantity for c in inputs) else None
    lines: Counter[str] = Counter()
    for cell in cells:
        for charge in cell.charges:
            lines[charge.kind] += charge.lines
    # A call has at most one charge of each kind, and nearly every call has the most common kind.
    recorded = max(lines.values(), default=0) + sum(not call.knows_input for call in calls)
    return sum(counted) - recorded


def _extra_tokens_fit(cells: Collection[GapCell], calls: int) -> bool:
    """Whether this many calls could have used all the tokens that only the provider counted."""
    room = {True: calls * _MAX_INPUT_TOKENS, False: calls * _MAX_OUTPUT_TOKENS}
    for cell in cells:
        if cell.billed_quantity is None:
            return False
        if is_token_kind(cell.kind or ""):
            room[_is_input(cell)] -= cell.billed_quantity - cell.quantity
    return min(room.values()) >= 0


def _attribute(
    splits: _Splits, calls: list[IncompleteCall], sizes: list[CallSizes], other_requests: int | None
) -> None:
    # A stream that was cut after it reported its input can explain only output.
    is_input_unknown = not all(call.knows_input for call in calls)
    eligible = [split for cell, split in splits.items() if is_input_unknown or not _is_input(cell)]
    excess = sum(split.excess_nanos for split in eligible)
    all_excess = sum(split.excess_nanos for split in splits.values())
    has_other_traffic = (other_requests or 0) > 0 or all_excess > excess
    is_alone = other_requests is not None and not has_other_traffic
    multiple = _MAX_MULTIPLE_IF_ALONE if is_alone else _MAX_MULTIPLE
    is_plausible = excess <= multiple * sum(size.max_nanos for size in sizes)
    # With no other traffic, or no complete call to compare with, only token limits bound a call.
    if is_alone or _SIZES_OF_UNSEEN_MODEL in sizes:
        is_plausible |= _extra_tokens_fit([c for c in splits if splits[c].excess_nanos], len(calls))
    share = excess
    if has_other_traffic or not is_plausible:
        share = min(excess, sum(size.mean_nanos for size in sizes))
    if other_requests and other_requests > 0:  # Those requests cost something too.
        share = min(share, excess * len(calls) // (len(calls) + other_requests))
    is_shared = share < excess or has_other_traffic
    for split in eligible:
        if not (own := split.excess_nanos):
            continue
        part = share * own // excess
        share, excess = share - part, excess - own
        if split.uncounted_nanos:
            split.add("unexplained", -part)
        else:
            split.add("untracked_traffic", -part)
            if is_shared:
                split.inferred.add("untracked_traffic")
        split.add("incomplete_calls", part, is_shared or not is_alone)
