"""What a statement covers, and the terms on which its amounts are worked out."""

from datetime import tzinfo
from decimal import Decimal

import msgspec

from tokenbook.config.allocation import AssignRule, FixedWeights
from tokenbook.ledger.query import Filter
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.months import Month
from tokenbook.reconcile.display_currency import DisplayCurrency


class AllocationRules(msgspec.Struct, frozen=True):
    """The settings that decide who pays."""

    assign: tuple[AssignRule, ...] = ()
    weights: tuple[FixedWeights, ...] = ()


class StatementOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a statement should cover, and how to present it."""

    month: Month
    by: tuple[str, ...]
    # The user's time zone, which defines the local month.
    zone: tzinfo
    currency: DisplayCurrency = DisplayCurrency()
    # The rate at which an invoice in another currency was paid, by `account_name`.
    invoice_rates: dict[str, Decimal] = {}
    # The VAT to add if a bill states no tax.
    vat_percent: Decimal | None = None
    providers: tuple[str, ...] = ()
    where: tuple[Filter, ...] = ()
    allocate: bool = False


def account_name(provider: str, account: str) -> str:
    """The name by which commands know an account."""
    return provider if account == DEFAULT_ACCOUNT else account
