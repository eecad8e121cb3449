"""Derives from a bill how the provider's rates compare with the ledger's."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Context, Decimal
from fractions import Fraction

import msgspec

from tokenbook.config.prices import MAX_RATE_DECIMALS
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.reconcile.gap.cells import GapCell
from tokenbook.reconcile.gap.result import MatchingExchangeRate

SAME_RATE = Fraction(1)
# Without counts, this many days must share a ratio before it is treated as a price.
_MIN_DAYS_AT_RATIO = 3
# An amount shows a ratio only if it is this many times larger than its rounding error.
_MIN_PRECISION = 20
_MAX_DIGITS = 12
# A rate that comes out exactly at this many digits did not do so by chance, and is not shortened.
_EXACT_DIGITS = 4
# Discounts and surcharges are mostly multiples of this.
_ROUND_STEP = Fraction(5, 100)


class RateRatio(msgspec.Struct, frozen=True):
    """The provider's rate divided by the ledger's, for the usage that the ledger priced."""

    value: Fraction
    is_inferred: bool


def fits_ratio(cell: GapCell, ratio: Fraction, slack_multiple: int = 1) -> bool:
    top, bottom = ratio.as_integer_ratio()  # Integers are much faster than fractions.
    slack = cell.slack_nanos * slack_multiple
    return abs(cell.billed_nanos * bottom - cell.ledger_nanos * top) <= slack * bottom


def is_lagging(cell: GapCell) -> bool:
    """Whether the bill is lower than the ledger on an open day, and so may just be behind."""
    billed = sum(line.quantity or 0 for line in cell.costs) if cell.kind else 0
    return cell.period.is_open and cell.gap_nanos < -cell.slack_nanos and billed < cell.quantity


def find_ratios(cells: Iterable[GapCell]) -> dict[GapCell, RateRatio]:
    """Return the ratio of each cell for which there is evidence."""
    by_heading: dict[tuple[str | None, ...], list[GapCell]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.period.start_ms):
        if cell.costs and cell.ledger_nanos > 0 and cell.billed_nanos >= 0:
            by_heading[cell.family, cell.kind, cell.tier, cell.endpoint].append(cell)
    ratios: dict[GapCell, RateRatio] = {}
    for series in by_heading.values():
        counted, listed = filter(_counts_agree, series), filter(_list_price_agrees, series)
        known = {c: RateRatio(_amount_ratio(c), is_inferred=c.kind is None) for c in counted}
        known = _ratios_from_mean_rates(series) | known | ratios_from_amounts(series)
        known |= {c: RateRatio(_amount_ratio(c), is_inferred=True) for c in listed}
        for index, cell in enumerate(series):
            if ratio := known.get(cell) or _estimate(cell, _nearby_ratios(series, index, known)):
                ratios[cell] = ratio
    return ratios


def _amount_ratio(cell: GapCell) -> Fraction:
    is_same = fits_ratio(cell, SAME_RATE)
    return SAME_RATE if is_same else Fraction(cell.billed_nanos, cell.ledger_nanos)


def _is_precise(cell: GapCell) -> bool:
    return cell.ledger_nanos > _MIN_PRECISION * cell.slack_nanos


def _counts_agree(cell: GapCell) -> bool:
    if cell.unpriced or is_lagging(cell):
        return False
    if not cell.aggregate:
        return cell.billed_quantity == cell.quantity
    # An invoice's total, or one unrecognised item among others, may cover more than tokens.
    bill, is_only_line = cell.period.bill, len(cell.period.costs) == len(cell.costs) == 1
    is_tokens = cell.family or (is_only_line and bill and not bill.is_total)
    return cell.aggregate.agree and bool(is_tokens)


def _list_price_agrees(cell: GapCell) -> bool:
    """If the bill before its discount equals the ledger, both are for the same usage."""
    if cell.billed_quantity is not None or any(line.list_nanos is None for line in cell.costs):
        return False
    list_nanos = sum(line.list_nanos or 0 for line in cell.costs)
    return abs(list_nanos - cell.ledger_nanos) <= cell.slack_nanos


def ratios_from_amounts(series: list[GapCell]) -> dict[GapCell, RateRatio]:
    """Without counts, find the ratios that several days of different sizes share."""
    uncounted = (cell for cell in series if cell.billed_quantity is None)
    cells = [cell for cell in uncounted if _is_precise(cell) and not is_lagging(cell)]
    known = {c: RateRatio(SAME_RATE, is_inferred=True) for c in cells if fits_ratio(c, SAME_RATE)}
    for reference in sorted(cells, key=lambda cell: -cell.ledger_nanos):
        if reference in known:
            continue
        ratio = _amount_ratio(reference)
        alike = [c for c in cells if c not in known and fits_ratio(c, ratio, slack_multiple=2)]
        gaps = [cell.gap_nanos for cell in alike]
        # The same gap on every day could just as well be an untracked daily job.
        if len(alike) >= _MIN_DAYS_AT_RATIO and max(gaps) - min(gaps) > 4 * reference.slack_nanos:
            billed = sum(cell.billed_nanos for cell in alike)
            ratio = Fraction(billed, sum(cell.ledger_nanos for cell in alike))
            known |= dict.fromkeys(alike, RateRatio(ratio, is_inferred=True))
    return known


def _ratios_from_mean_rates(series: list[GapCell]) -> dict[GapCell, RateRatio]:
    """Where the counts differ, find the ratios of mean rates that several days share.

    One day's ratio may come from the long prompts that one side lacks, but that would not repeat.
    """
    # For each cell: what the ledger's mean rate would make of the billed quantity, and its error.
    expected = {
        c: (c.ledger_nanos * counted // c.priced, c.slack_nanos * (2 + counted // c.priced))
        for c in series
        if (counted := c.billed_quantity) and 0 < c.priced != counted
        if _is_precise(c) and not is_lagging(c)
    }

    def sharing(top: int, bottom: int) -> list[GapCell]:
        return [
            cell
            for cell, (nanos, slack) in expected.items()
            if abs(cell.billed_nanos * bottom - nanos * top) <= slack * bottom
        ]

    known: dict[GapCell, RateRatio] = {}
    largest_first = sorted(expected, key=lambda cell: -cell.ledger_nanos)
    for top, bottom in [(1, 1), *((c.billed_nanos, expected[c][0]) for c in largest_first)]:
        if len(known) < len(expected) and bottom:
            alike = [cell for cell in sharing(top, bottom) if cell not in known]
            sizes = {(cell.billed_quantity, cell.priced) for cell in alike}
            if len(sizes) >= _MIN_DAYS_AT_RATIO:
                known |= dict.fromkeys(alike, RateRatio(Fraction(top, bottom), is_inferred=False))
    return known


def _nearby_ratios(
    series: list[GapCell], index: int, known: dict[GapCell, RateRatio]
) -> list[Fraction]:
    """Return the ratios of the nearest earlier and later days that have one."""
    sides = (series[:index][::-1], series[index + 1 :])
    nearest = (next((c for c in side if c in known and _is_precise(c)), None) for side in sides)
    neighbours = [cell for cell in nearest if cell]
    if len(neighbours) == 1 and series[index].billed_quantity is None:
        # If many days differ, right up to one end of the bill, the price may have changed.
        other = series.index(neighbours[0])
        if (other if index < other else len(series) - 1 - other) > _MIN_DAYS_AT_RATIO:
            return []
    return [known[cell].value for cell in neighbours]


def _estimate(cell: GapCell, nearby: list[Fraction]) -> RateRatio | None:
    if fits_ratio(cell, SAME_RATE):  # The counts may differ because of free calls.
        return RateRatio(SAME_RATE, is_inferred=True)
    counted, priced = cell.billed_quantity, cell.priced
    # If the rate changed around this day, take the ratio that leaves the smallest gap.
    usual = min(nearby, key=lambda r: abs(cell.billed_nanos - cell.ledger_nanos * r), default=None)
    if not counted or priced <= 0 or is_lagging(cell):
        return None if usual is None else RateRatio(usual, is_inferred=True)
    for ratio in (SAME_RATE, *nearby):
        if fits_ratio(cell, ratio * counted / priced, slack_multiple=1 + counted // priced):
            return RateRatio(ratio, is_inferred=False)
    # The calls that one side lacks may have another tier or context size, which shifts the mean.
    if usual is None and len({line.item for line in cell.costs}) > 1:
        usual = SAME_RATE
    if usual is not None:
        rest = cell.billed_nanos - cell.ledger_nanos * usual
        if rest * (counted - priced) > 0:
            return RateRatio(usual, is_inferred=True)
    return RateRatio(Fraction(cell.billed_nanos * priced, counted * cell.ledger_nanos), True)


def shortest_decimal(value: Fraction, error: Fraction) -> Decimal:
    """Return the number with the fewest digits that is within `error` of the value."""
    if Context(prec=_EXACT_DIGITS).divide(value.numerator, value.denominator) == value:
        error = Fraction(0)
    for digits in range(1, _MAX_DIGITS + 1):
        number = Context(prec=digits).divide(value.numerator, value.denominator)
        if abs(Fraction(number) - value) <= error:
            break
    rounded = round(number, MAX_RATE_DECIMALS) if number < 1 else number
    return Decimal(f"{rounded.normalize():f}")


def simplest_ratio(value: Fraction, error: Fraction) -> tuple[Fraction, Fraction]:
    """Take a ratio as exactly 1 if it may be, or as a round percentage if it is precise enough."""
    if abs(value - SAME_RATE) <= error:
        return SAME_RATE, Fraction(0)
    nearest = round(value / _ROUND_STEP) * _ROUND_STEP
    is_round = nearest and abs(nearest - value) <= error < _ROUND_STEP
    return (nearest, Fraction(0)) if is_round else (value, error)


def matching_exchange_rate(ratios: Mapping[GapCell, RateRatio]) -> MatchingExchangeRate | None:
    """If all prices in another currency differ by one factor, return the rate that undoes it."""
    cells = [cell for cell in ratios if _is_precise(cell)]
    lines = [line for cell in cells for line in cell.costs]
    currencies, nanos = {line.currency for line in lines}, sum(c.billed_nanos for c in cells)
    if len(currencies) != 1 or not (currency := currencies.pop()) or nanos <= 0:
        return None
    largest = max(cells, key=lambda cell: cell.ledger_nanos)
    factor, error = ratios[largest].value, Fraction(largest.slack_nanos, largest.ledger_nanos)
    if factor in (0, SAME_RATE) or any(
        abs(ratios[cell].value - factor) > error + Fraction(cell.slack_nanos, cell.ledger_nanos)
        for cell in cells
    ):
        return None
    used = Fraction(sum(line.amount or 0 for line in lines)) * NANOS_PER_USD / nanos
    rate = shortest_decimal(used * factor, used * error)
    return MatchingExchangeRate(rate, currency)
