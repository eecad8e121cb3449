"""Keeps revenue in the change log: one figure for each month, customer, source and currency."""

import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import msgspec

from tokenbook.config.run_time import REVENUE
from tokenbook.ledger.changes.log import ChangeLog, Edit, join_name, split_name
from tokenbook.ledger.retention.erasure import ERASED
from tokenbook.model.money import NANOS_PER_USD, usd
from tokenbook.reconcile.currencies import minor_places, round_half_up
from tokenbook.tables.currencies import USD

DEFAULT_SOURCE = "default"


class FigureName(NamedTuple):
    """A customer's figures from different sources, or in different currencies, add up."""

    month: str
    customer: str
    source: str
    currency: str


class Figure(msgspec.Struct, frozen=True, omit_defaults=True):
    """An amount before VAT, less refunds."""

    amount: Decimal
    # Units of its currency for one US dollar. None for dollars.
    rate: Decimal | None = None
    # The name of the file that it was imported from.
    file: str | None = None

    @property
    def dollars(self) -> Fraction:
        return Fraction(self.amount) / Fraction(self.rate) if self.rate else Fraction(self.amount)


class Revenue(msgspec.Struct, frozen=True):
    """What one customer paid for one month, according to one source."""

    month: str
    customer: str
    source: str
    amount: Decimal
    currency: str
    rate: Decimal | None
    amount_usd: Decimal
    file: str | None


Figures = dict[FigureName, Figure]


def stored_figures(log: ChangeLog, *start: str) -> Figures:
    """Return the figures whose names start with these parts, such as a month and a customer."""
    changes = log.page(REVENUE, join_name(*start))
    return {FigureName(*split_name(change.name)): change.decode(Figure) for change in changes}


def edits(removed: Iterable[FigureName], stored: Figures) -> list[Edit]:
    values = dict.fromkeys(removed) | stored
    return [Edit(REVENUE, join_name(*name), figure) for name, figure in values.items()]


def describe(name: FigureName, figure: Figure) -> Revenue:
    return Revenue(
        **name._asdict(),
        amount=figure.amount,
        rate=figure.rate,
        amount_usd=usd(round(figure.dollars * NANOS_PER_USD)),
        file=figure.file,
    )


def new_figure(amount: Decimal, currency: str, rate: Decimal | None, file: str | None) -> Figure:
    """Write the amount in one way, so that 5 does not count as a change from 5.00."""
    rounded = round_half_up(Fraction(amount), minor_places(currency))
    exact = rounded if rounded == amount else amount.normalize()
    return Figure(exact, None if currency == USD else rate, file)


def folded_name(name: str) -> str:
    """People change a name's case, and spreadsheets drop an id's leading zeros."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return folded.lstrip("0") if folded.isdecimal() else folded


def erased_customer(erasure_ms: int, number: int = 0) -> str:
    """Name an erased user's figures. They stay apart, so that a corrected file replaces them."""
    return f"{ERASED} {erasure_ms:x}-{number}"


def group_of(customer: str) -> str:
    """Return the value under which the ledger has this customer's calls."""
    return ERASED if customer.startswith(f"{ERASED} ") else customer
