"""Lays the ledger's charges beside the bill's lines, as finely as the bill allows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import msgspec

from tokenbook.ledger.account_totals import ChargeTotal
from tokenbook.model.usage import STANDARD_TIER
from tokenbook.providers.bills import BillLine
from tokenbook.reconcile.gap.model_matching import Families, wider_kinds
from tokenbook.reconcile.gap.periods import FINEST_NANOS, Calendar, Period
from tokenbook.reconcile.providers.registry import billing_for

# A model's family and a kind. None stands for all those that the bill does not name.
Key = tuple[str | None, str | None]
# Tokens that replies show and that providers neither bill nor count.
_FREE_KINDS = ("input_refused", "input_search")
# A cost line may give its quantity in thousands.
_COARSEST_COUNT = 1000


class Tally(msgspec.Struct, frozen=True):
    """How the provider's counts stand to ours, for an amount that holds several kinds."""

    agrees: bool
    # What it counted beyond ours, at our mean rate for each model and kind.
    more_nanos: int
    has_more_without_rate: bool


class Cell(msgspec.Struct, eq=False, dict=True):
    period: Period
    family: str | None
    kind: str | None
    tier: str | None = None
    costs: list[BillLine] = []
    counts: list[BillLine] = []
    charges: list[ChargeTotal] = []
    tally: Tally | None = None

    def add(self, charge: ChargeTotal) -> None:
        self.charges.append(charge)
        vars(self).clear()  # The sums below, which are asked for many times each.

    @cached_property
    def billed_nanos(self) -> int:
        return sum(line.cost_nanos or 0 for line in self.costs)

    @cached_property
    def ledger_nanos(self) -> int:
        return sum(charge.cost_nanos for charge in self.charges)

    @cached_property
    def gap_nanos(self) -> int:
        return self.billed_nanos - self.ledger_nanos

    @cached_property
    def quantity(self) -> int:
        return sum(charge.quantity for charge in self.charges)

    @cached_property
    def unpriced(self) -> int:
        return sum(charge.unpriced for charge in self.charges)

    @cached_property
    def billed_quantity(self) -> int | None:
        """None if the provider does not say, or if unlike kinds are billed as one amount."""
        if self.kind is None:
            return None
        charged, counted = _stated(self.costs), _stated(self.counts)
        if charged is None or counted is None:
            return counted if charged is None else charged
        # Counts hold free tokens too, and run ahead of costs. They are only the more exact.
        is_close = abs(charged - counted) < _COARSEST_COUNT * len(self.costs)
        return counted if is_close and not self.period.is_open else charged

    @cached_property
    def slack_nanos(self) -> int:
        """How far rounding alone can set the two sides apart."""
        ours = FINEST_NANOS + abs(sum(charge.lines for charge in self.charges))
        return max(len(self.costs), 1) * self.period.step_nanos // 2 + ours


def _stated(lines: list[BillLine]) -> int | None:
    if lines and all(line.quantity is not None for line in lines):
        return sum(line.quantity or 0 for line in lines)
    return None


class Grid:
    def __init__(self, calendar: Calendar, families: Families) -> None:
        self.calendar, self.families = calendar, families
        self.cells: dict[tuple[Period, Key], Cell] = {}
        self._keys: dict[str | None, set[Key]] = defaultdict(set)
        self._found: dict[tuple[str | None, str | None, str | None], Key] = {}
        for period in calendar.periods:
            for line in period.costs:
                key = families.of_line(line), line.kind
                self._keys[_source(period)].add(key)
                self.cell(period, key).costs.append(line)
        for period in calendar.periods:
            for line in period.counts:
                if line.kind and line.quantity is not None:
                    self.cell(period, self.key(period, line.model, line.kind)).counts.append(line)

    def cell(self, period: Period, key: Key) -> Cell:
        if (period, key) not in self.cells:
            self.cells[period, key] = Cell(period, *key)
        return self.cells[period, key]

    def key(self, period: Period, model: str | None, kind: str) -> Key:
        """The narrowest of the bill's headings that holds this; if none does, its own."""
        asked = _source(period), model, kind
        if asked not in self._found:
            family, kinds = self.families.of(model), list(wider_kinds(kind))
            headings: list[Key] = [(family, wider) for wider in kinds]
            headings += [(None, kind), (family, None)]
            headings += [(None, wider) for wider in (*kinds, None)]
            named = self._keys[_source(period)]
            self._found[asked] = next((key for key in headings if key in named), (family, kind))
        return self._found[asked]

    def add(self, charges: Iterable[ChargeTotal]) -> None:
        for charge in filter(is_billable, charges):
            if period := self.calendar.at(charge.time_ms):
                self.add_to(period, charge)

    def add_to(self, period: Period, charge: ChargeTotal) -> None:
        self.cell(period, self.key(period, charge.model, charge.kind)).add(charge)


def is_billable(charge: ChargeTotal) -> bool:
    return bool(charge.cost_nanos) or charge.kind not in _FREE_KINDS


def _source(period: Period) -> str | None:
    return period.bill.source if period.bill else None


def _tier(entry: BillLine | ChargeTotal) -> str:
    return entry.tier or STANDARD_TIER


def by_tier(cell: Cell, provider: str) -> Iterator[Cell]:
    """Tiers are compared apart where the bill has an amount for each that was used."""
    billed = set(map(_tier, cell.costs))
    used = set(map(_tier, cell.counts)) | set(map(_tier, cell.charges))
    if not all(tier in billed or tier in billing_for(provider).prepaid_tiers for tier in used):
        yield cell
        return
    if len(tiers := billed | used) == 1:
        cell.tier = tiers.pop()  # A copy would have to work out its sums again.
        yield cell
        return
    for tier in sorted(tiers):
        yield msgspec.structs.replace(
            cell,
            tier=tier,
            costs=[line for line in cell.costs if _tier(line) == tier],
            counts=[line for line in cell.counts if _tier(line) == tier],
            charges=[charge for charge in cell.charges if charge.tier == tier],
        )
