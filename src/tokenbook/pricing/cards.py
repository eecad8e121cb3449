"""The data model of list prices: each model has dated rate cards, and each card has rates.

These structs are stored in `prices.json`, so their field names and order are fixed.
"""

import re
from decimal import Decimal

import msgspec

from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.config.prices import PriceEntry
from tokenbook.model.periods import DAY_MS, day_start_ms

Rates = dict[str, Decimal]


class Band(msgspec.Struct, frozen=True, array_like=True):
    """The rates for a whole request whose prompt has more than `above` tokens."""

    above: int
    rates: Rates
    # The kinds for which the tier lists no rate, and so uses the standard one.
    inherited: tuple[str, ...] = ()


class RateCard(msgspec.Struct, frozen=True, omit_defaults=True, eq=False):
    """A model's rates during one period."""

    source: str
    bands: tuple[Band, ...]
    since_ms: int | None = None
    until_ms: int | None = None
    # The start and end of the part of each UTC day that it covers, in milliseconds.
    hours: tuple[int, int] | None = None
    # The provider also bills something that we cannot count, such as a fee for each request.
    has_hidden_fee: bool = False
    # A tier has either its own rates or a multiplier of the standard ones.
    tier_bands: dict[str, tuple[Band, ...]] = {}
    tier_multipliers: dict[str, Decimal] = {}
    # The card comes from the user's settings, so the rules for list prices may not apply to it.
    configured: bool = False

    def covers(self, time_ms: int) -> bool:
        return (
            (self.since_ms is None or self.since_ms <= time_ms)
            and (self.until_ms is None or time_ms < self.until_ms)
            and (self.hours is None or self.hours[0] <= time_ms % DAY_MS < self.hours[1])
        )


class NameRule(msgspec.Struct, frozen=True, array_like=True):
    """A genai-prices rule that says which names refer to a model."""

    operator: str
    text: str = ""
    clauses: tuple["NameRule", ...] = ()

    def accepts(self, name: str) -> bool:
        match self.operator:
            case "or":
                return any(clause.accepts(name) for clause in self.clauses)
            case "and":
                return all(clause.accepts(name) for clause in self.clauses)
            case "starts_with":
                return name.startswith(self.text)
            case "ends_with":
                return name.endswith(self.text)
            case "contains":
                return self.text in name
            case "regex":
                return re.search(self.text, name) is not None
        return name == self.text

    def check(self) -> None:
        """Raise re.error for an invalid pattern now, instead of during a call."""
        if self.operator == "regex":
            re.compile(self.text)
        for clause in self.clauses:
            clause.check()

    def spells_out(self, name: str) -> bool:
        """Return whether the rule names exactly this model, instead of merely matching it."""
        if self.clauses:
            return any(clause.spells_out(name) for clause in self.clauses)
        if self.operator == "regex":
            return self.text.endswith("$") and self.accepts(name)
        return name == self.text.strip("/@-")


class Listing(msgspec.Struct, frozen=True, array_like=True):
    """A model in a price list."""

    model: str
    match: NameRule
    # If several cards cover a moment, the last one applies.
    cards: tuple[RateCard, ...]


def build_card(entry: PriceEntry, configured: bool) -> RateCard:
    bands = [Band(0, entry.by_kind())]
    if entry.long_context:
        bands.append(Band(entry.long_context.above, entry.long_context.by_kind()))
    return RateCard(
        source=entry.source or SETTINGS_FILE,
        bands=tuple(bands),
        since_ms=day_start_ms(entry.since) if entry.since else None,
        until_ms=day_start_ms(entry.until) + DAY_MS if entry.until else None,
        tier_multipliers=entry.tiers,
        configured=configured,
    )
