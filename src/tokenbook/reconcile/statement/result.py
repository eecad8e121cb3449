"""A statement's sections and adjustments. Amounts are rounded, and in the statement's currency."""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Literal

import msgspec

from tokenbook.ledger.query import Group
from tokenbook.model.months import Month
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.hints import SpanMs
from tokenbook.reconcile.statement.terms import StatementOptions

# What a section's total is based on.
InvoiceBasis = Literal["invoice", "unfinished bill", "part of a bill", "no bill"]
# The fields of Totals that `CallSpend.from_sums` takes.
SPEND_MEASURES = ("calls", "priced", "unknown", "cost_nanos")


def _add(one: Decimal | None, other: Decimal | None) -> Decimal | None:
    return other if one is None else one if other is None else one + other


class CallSpend(msgspec.Struct, frozen=True, gc=False):
    """A number of calls and their cost."""

    calls: int = 0
    # The calls whose cost is an estimate, a lower bound or unknown.
    not_priced: int = 0
    unknown: int = 0
    nanos: int = 0

    @classmethod
    def from_sums(cls, sums: tuple[int, ...]) -> "CallSpend":
        calls, priced, unknown, nanos = sums
        return cls(calls, calls - priced, unknown, nanos)

    @property
    def is_known(self) -> bool:
        return not 0 != self.calls == self.unknown or bool(self.nanos)

    def __add__(self, other: "CallSpend") -> "CallSpend":
        calls, not_priced = self.calls + other.calls, self.not_priced + other.not_priced
        return CallSpend(calls, not_priced, self.unknown + other.unknown, self.nanos + other.nanos)

    def __neg__(self) -> "CallSpend":
        return CallSpend(-self.calls, -self.not_priced, -self.unknown, -self.nanos)


class Amounts(msgspec.Struct, frozen=True, gc=False):
    """The parts of an invoice, or of a share of one. A part is None if it is unknown or absent."""

    # The ledger's cost of the calls.
    direct: Decimal | None = None
    # What the bill has beyond that, at the statement's exchange rate.
    remainder: Decimal | None = None
    # What the invoice's own exchange rate adds.
    exchange: Decimal | None = None
    vat: Decimal | None = None

    def __add__(self, other: "Amounts") -> "Amounts":
        return Amounts(
            _add(self.direct, other.direct),
            _add(self.remainder, other.remainder),
            _add(self.exchange, other.exchange),
            _add(self.vat, other.vat),
        )

    def __neg__(self) -> "Amounts":
        return Amounts(*(part and -part for part in msgspec.structs.astuple(self)))

    def __bool__(self) -> bool:
        return bool(self.direct or self.remainder or self.exchange or self.vat)

    @property
    def before_vat(self) -> Decimal | None:
        return _add(self.direct, _add(self.remainder, self.exchange))

    @property
    def total(self) -> Decimal | None:
        return _add(self.before_vat, self.vat)


class GroupShare(msgspec.Struct, frozen=True, gc=False):
    """What one feature, user or tag pays. It has only a direct amount, unless it is allocated."""

    group: Group
    spend: CallSpend
    amounts: Amounts

    def __add__(self, other: "GroupShare") -> "GroupShare":
        return GroupShare(self.group, self.spend + other.spend, self.amounts + other.amounts)

    def __neg__(self) -> "GroupShare":
        return GroupShare(self.group, -self.spend, -self.amounts)


class Division(msgspec.Struct, frozen=True):
    """Money divided among groups, most expensive first, and the rest that no group pays."""

    shares: list[GroupShare] = []
    rest: Amounts = Amounts()

    @classmethod
    def of(cls, shares: Iterable[GroupShare], rest: Amounts) -> "Division":
        return cls(sorted(shares, key=lambda s: (-abs(s.spend.nanos), str(s.group))), rest)

    @classmethod
    def sum(cls, divisions: Iterable["Division"]) -> "Division":
        shares: dict[Group, GroupShare] = {}
        rest = Amounts()
        for division in divisions:
            rest += division.rest
            for new in division.shares:
                shares[new.group] = shares[new.group] + new if new.group in shares else new
        return cls.of(shares.values(), rest)

    def __neg__(self) -> "Division":
        return Division([-share for share in self.shares], -self.rest)

    @property
    def spend(self) -> CallSpend:
        return sum((share.spend for share in self.shares), CallSpend())

    @property
    def amounts(self) -> Amounts:
        return sum((share.amounts for share in self.shares), self.rest)


class BridgeStep(msgspec.Struct, frozen=True):
    """Calls that are only in the local month (added) or only in the invoice month (subtracted)."""

    span: SpanMs
    is_added: bool
    spend: CallSpend
    amount: Decimal | None


class StatementSection(msgspec.Struct, frozen=True, kw_only=True):
    """One account's invoice month."""

    provider: str
    account: str
    span: SpanMs
    basis: InvoiceBasis
    division: Division
    # The statement's currency for one US dollar on this invoice.
    invoice_rate: Decimal
    is_vat_computed: bool
    # The steps from the direct amount to `local_ledger`, the ledger's amount for the local month.
    bridge: list[BridgeStep] = []
    local_ledger: Decimal | None = None
    notes: list[str]


class Adjustment(msgspec.Struct, frozen=True):
    """How one account's closed month has changed since it was last on a statement."""

    month: Month
    provider: str
    account: str
    # With the rate of the closed month.
    currency: DisplayCurrency
    division: Division
    # The month had a bill for all its days, and no longer has.
    has_lost_bill: bool
    notes: list[str]


class Statement(msgspec.Struct, frozen=True):
    """A month's statement, with one section for each account."""

    options: StatementOptions
    sections: list[StatementSection]
    adjustments: list[Adjustment] = []
    closed_at: datetime | None = None

    @property
    def is_invoiced(self) -> bool:
        return all(section.basis == "invoice" for section in self.sections)

    @property
    def invoices(self) -> Division:
        """The sum of the sections."""
        return Division.sum(section.division for section in self.sections)

    @property
    def adjusted(self) -> Division:
        """The sum of the adjustments for earlier months."""
        return Division.sum(adjustment.division for adjustment in self.adjustments)
