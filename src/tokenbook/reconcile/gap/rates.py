"""How the provider's rate stands to ours, as far as the days of one heading show it."""

from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction

import msgspec

from tokenbook.reconcile.gap.cells import Cell

# Without counts, it takes this many days at one ratio to call it a price.
_RUN = 3
# A ratio can be read only from an amount this many times larger than its rounding.
_LEGIBLE = 20
SAME = Fraction(1)


class Ratio(msgspec.Struct, frozen=True):
    """What the provider charges for the usage that we priced, over what we did."""

    value: Fraction
    is_inferred: bool


def _series_of(cells: Iterable[Cell]) -> list[list[Cell]]:
    """The cells of each heading, in order of time."""
    series: dict[tuple[str | None, ...], list[Cell]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.period.start_ms):
        series[cell.family, cell.kind, cell.tier].append(cell)
    return list(series.values())


def fits(cell: Cell, ratio: Fraction) -> bool:
    top, bottom = ratio.as_integer_ratio()  # Whole numbers are far quicker than fractions.
    return abs(cell.billed_nanos * bottom - cell.ledger_nanos * top) <= cell.slack_nanos * bottom


def find_ratios(cells: Iterable[Cell]) -> dict[Cell, Ratio]:
    """A cell is left out if nothing shows its rate."""
    ratios: dict[Cell, Ratio] = {}
    priced = (c for c in cells if c.costs and c.ledger_nanos > 0 and c.billed_nanos >= 0)
    for whole in _series_of(priced):
        shown = _shown_by_counts(whole) | shown_by_amounts(whole) | _shown_by_list_prices(whole)
        for place, cell in enumerate(whole):
            if ratio := shown.get(cell) or _estimate(cell, _around(whole, place, shown)):
                ratios[cell] = ratio
    return ratios


def _own_ratio(cell: Cell) -> Fraction:
    return SAME if fits(cell, SAME) else Fraction(cell.billed_nanos, cell.ledger_nanos)


def _is_legible(cell: Cell) -> bool:
    return cell.ledger_nanos > _LEGIBLE * cell.slack_nanos


def _shown_by_counts(series: list[Cell]) -> dict[Cell, Ratio]:
    return {
        cell: Ratio(_own_ratio(cell), is_inferred=cell.kind is None)
        for cell in series
        if _has_our_counts(cell) and not cell.unpriced and not is_lagging(cell)
    }


def _has_our_counts(cell: Cell) -> bool:
    if not cell.tally:
        return cell.billed_quantity == cell.quantity
    # An invoice's total, or an item that we cannot name, may well be for more than tokens.
    bill, is_all = cell.period.bill, len(cell.period.costs) == len(cell.costs) == 1
    return cell.tally.agrees and bool(cell.family or (is_all and bill and not bill.is_total))


def _shown_by_list_prices(series: list[Cell]) -> dict[Cell, Ratio]:
    """With no counts, a bill that equals the ledger before its discount is for the same usage."""
    return {
        cell: Ratio(_own_ratio(cell), is_inferred=True)
        for cell in series
        if cell.billed_quantity is None
        and all(line.list_nanos is not None for line in cell.costs)
        and abs(sum(line.list_nanos or 0 for line in cell.costs) - cell.ledger_nanos)
        <= cell.slack_nanos
    }


def is_lagging(cell: Cell) -> bool:
    """Whether the bill is short, on an unfinished day, and may only be behind."""
    stated = sum(line.quantity or 0 for line in cell.costs) if cell.kind else 0
    return cell.period.is_open and cell.gap_nanos < -cell.slack_nanos and stated < cell.quantity


def shown_by_amounts(series: list[Cell]) -> dict[Cell, Ratio]:
    cells = [
        cell
        for cell in series
        if cell.billed_quantity is None and _is_legible(cell) and not is_lagging(cell)
    ]
    shown = {cell: Ratio(SAME, is_inferred=True) for cell in cells if fits(cell, SAME)}
    for model in sorted(cells, key=lambda cell: -cell.ledger_nanos):
        if model in shown:
            continue
        ratio = _own_ratio(model)
        alike = [
            cell
            for cell in cells
            if cell not in shown
            and abs(cell.billed_nanos - cell.ledger_nanos * ratio) <= 2 * cell.slack_nanos
        ]
        gaps = [cell.gap_nanos for cell in alike]
        # The same gap each day is as likely a daily job that we do not see.
        if len(alike) >= _RUN and max(gaps) - min(gaps) > 4 * model.slack_nanos:
            billed = sum(cell.billed_nanos for cell in alike)
            ratio = Fraction(billed, sum(cell.ledger_nanos for cell in alike))
            shown |= dict.fromkeys(alike, Ratio(ratio, is_inferred=True))
    return shown


def _around(series: list[Cell], place: int, shown: dict[Cell, Ratio]) -> list[Fraction]:
    """The ratios of the nearest earlier and later days that show one."""
    sides = (series[:place][::-1], series[place + 1 :])
    nearest = (next((c for c in side if c in shown and _is_legible(c)), None) for side in sides)
    found = [cell for cell in nearest if cell]
    if len(found) == 1 and series[place].billed_quantity is None:
        # Many days that all differ, up to the end of the bill, may as well be a new price.
        other = series.index(found[0])
        if (other if place < other else len(series) - 1 - other) > _RUN:
            return []
    return [shown[cell].value for cell in found]


def _estimate(cell: Cell, around: list[Fraction]) -> Ratio | None:
    if fits(cell, SAME):  # The counts may differ by calls that are free.
        return Ratio(SAME, is_inferred=True)
    counted, priced = cell.billed_quantity, cell.quantity - cell.unpriced
    # Where the rate changed about this day, the ratio that leaves the least to explain.
    usual = min(around, key=lambda r: abs(cell.billed_nanos - cell.ledger_nanos * r), default=None)
    if not counted or priced <= 0 or is_lagging(cell):
        return None if usual is None else Ratio(usual, is_inferred=True)

    def is_borne_out(ratio: Fraction) -> bool:
        top, bottom = ratio.numerator * counted, ratio.denominator * priced
        slack = cell.slack_nanos * (1 + counted // priced)
        return abs(cell.billed_nanos * bottom - cell.ledger_nanos * top) <= slack * bottom

    for ratio in (SAME, *around):
        if is_borne_out(ratio):
            return Ratio(ratio, is_inferred=False)
    # The calls that one side lacks may be of another tier or context size, which moves the mean.
    if usual is None and len({line.item for line in cell.costs}) > 1:
        usual = SAME
    if usual is not None:
        rest = cell.billed_nanos - cell.ledger_nanos * usual
        if rest * (counted - priced) > 0:
            return Ratio(usual, is_inferred=True)
    return Ratio(Fraction(cell.billed_nanos * priced, counted * cell.ledger_nanos), True)
