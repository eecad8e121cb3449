"""Sets the provider's counts beside ours where it bills unlike kinds as one amount."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from tokenbook.reconcile.gap.cells import Cell, Tally
from tokenbook.reconcile.gap.model_matching import Families, wider_kinds

_Heading = tuple[str | None, str]


def add_tallies(cells: Sequence[Cell], families: Families) -> None:
    nanos: Counter[_Heading] = Counter()
    priced: Counter[_Heading] = Counter()
    for charge in (charge for cell in cells for charge in cell.charges):
        for family in {families.of(charge.model), None}:
            nanos[family, charge.kind] += charge.cost_nanos
            priced[family, charge.kind] += charge.quantity - charge.unpriced
    rates = {heading: Fraction(nanos[heading], count) for heading, count in (+priced).items()}
    for cell in cells:
        if cell.kind is None and cell.counts:
            cell.tally = _tally(cell, families, rates)


def _tally(cell: Cell, families: Families, rates: dict[_Heading, Fraction]) -> Tally:
    beyond: Counter[_Heading] = Counter()
    for line in cell.counts:
        beyond[families.of(line.model), line.kind or ""] += line.quantity or 0
    counted = set(beyond)
    for charge in cell.charges:
        family = families.of(charge.model)
        headings = [(name, kind) for kind in wider_kinds(charge.kind) for name in (family, None)]
        beyond[next((h for h in headings if h in counted), headings[0])] -= charge.quantity
    more = +beyond
    return Tally(
        agrees=not any(beyond.values()),
        more_nanos=round(sum(count * rates.get(heading, 0) for heading, count in more.items())),
        has_more_without_rate=not more.keys() <= rates.keys(),
    )
