"""Gives our incomplete calls the part of a day's excess that they could have cost."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from tokenbook.ledger.account_totals import AccountLedger, IncompleteCall
from tokenbook.ledger.query import CallSizes
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.usage import is_token_kind
from tokenbook.reconcile.gap.causes import Split
from tokenbook.reconcile.gap.cells import Cell, Grid
from tokenbook.reconcile.gap.periods import Period

# One call is believed to cost up to this many times the dearest complete call to its model...
_PLAUSIBLE = 4
# ...or this many, where the provider's count of requests leaves no other call that it could be.
_PLAUSIBLE_IF_COUNTED = 50
_WITH_NO_PRECEDENT = CallSizes(mean_nanos=0, max_nanos=NANOS_PER_USD // 4)
# The most tokens that one call takes in, and gives out.
_MOST_IN, _MOST_OUT = 1_050_000, 128_000

Group = tuple[Period, str | None]


def credit_incomplete_calls(
    splits: Mapping[Cell, Split], grid: Grid, ledger: AccountLedger, calls: list[IncompleteCall]
) -> None:
    cells: dict[Group, list[Cell]] = defaultdict(list)
    for cell in splits:
        cells[cell.period, cell.family].append(cell)
    groups: dict[Group, list[IncompleteCall]] = defaultdict(list)
    for call in calls:
        if period := grid.calendar.at(call.time_ms):
            groups[period, grid.key(period, call.model, "output")[0]].append(call)
    groups = {g: cut for g, cut in groups.items() if any(_excess(splits[c]) for c in cells[g])}
    if not groups:
        return
    periods = grid.calendar.periods
    sizes: dict[str | None, CallSizes] = {}
    for model, size in ledger.call_sizes(periods[0].start_ms, periods[-1].end_ms).items():
        family = grid.families.of(model)
        sizes[family] = max(size, sizes.get(family, size), key=lambda each: each.max_nanos)
    for group, cut in groups.items():
        own = [sizes.get(grid.families.of(call.model), _WITH_NO_PRECEDENT) for call in cut]
        unseen = _unseen_requests(group, cells[group], cut, grid)
        _credit({cell: splits[cell] for cell in cells[group]}, cut, own, unseen)


def _excess(split: Split) -> int:
    return split.nanos.get("untracked_traffic", 0) + split.uncounted_nanos


def _is_input(cell: Cell) -> bool:
    return (cell.kind or "").startswith(("input", "cache_"))


def _unseen_requests(
    group: Group, cells: list[Cell], cut: list[IncompleteCall], grid: Grid
) -> int | None:
    """How many more requests the provider counted than we have rows for, if it says."""
    period, family = group
    stated = [
        line.requests
        for line in period.counts
        if line.requests is not None and grid.families.of(line.model) == family
    ]
    if not stated:
        # Every call has input, so if the provider counted none beyond ours there was no other.
        inputs = [cell for cell in cells if _is_input(cell)]
        return 0 if inputs and all(c.billed_quantity == c.quantity for c in inputs) else None
    lines: Counter[str] = Counter()
    for cell in cells:
        for charge in cell.charges:
            lines[charge.kind] += charge.lines
    # A call has one line of a kind, and nearly every call has one of the commonest kind.
    ours = max(lines.values(), default=0) + sum(not call.knows_input for call in cut)
    return sum(stated) - ours


def _could_hold(cells: Collection[Cell], calls: int) -> bool:
    """Whether so many calls have room for all the tokens that were counted beyond ours."""
    room = {True: calls * _MOST_IN, False: calls * _MOST_OUT}
    for cell in cells:
        if cell.billed_quantity is None:
            return False
        if is_token_kind(cell.kind or ""):
            room[_is_input(cell)] -= cell.billed_quantity - cell.quantity
    return min(room.values()) >= 0


def _credit(
    splits: Mapping[Cell, Split],
    cut: list[IncompleteCall],
    sizes: list[CallSizes],
    unseen: int | None,
) -> None:
    # A stream that was cut after it gave its input count can only have hidden output.
    hides_input = not all(call.knows_input for call in cut)
    open_to = [split for cell, split in splits.items() if hides_input or not _is_input(cell)]
    excess = sum(map(_excess, open_to))
    has_other_traffic = (unseen or 0) > 0 or sum(map(_excess, splits.values())) > excess
    is_counted = unseen is not None and not has_other_traffic
    times = _PLAUSIBLE_IF_COUNTED if is_counted else _PLAUSIBLE
    is_plausible = excess <= times * sum(size.max_nanos for size in sizes)
    # Where no other call shows, or no complete one to go by, only a call's own limits count.
    if is_counted or _WITH_NO_PRECEDENT in sizes:
        is_plausible |= _could_hold([cell for cell in splits if _excess(splits[cell])], len(cut))
    claim = excess
    if has_other_traffic or not is_plausible:
        claim = min(excess, sum(size.mean_nanos for size in sizes))
    if unseen and unseen > 0:  # The requests that we never saw cost something too.
        claim = min(claim, excess * len(cut) // (len(cut) + unseen))
    is_shared = claim < excess or has_other_traffic
    for split in open_to:
        if not (own := _excess(split)):
            continue
        part = claim * own // excess
        claim, excess = claim - part, excess - own
        if split.uncounted_nanos:
            split.add("unexplained", -part)
        else:
            split.add("untracked_traffic", -part)
            if is_shared:
                split.inferred.add("untracked_traffic")
        split.add("incomplete_calls", part, is_shared or not is_counted)
