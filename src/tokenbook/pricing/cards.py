"""The data model of list prices: each model has dated rate cards, and each card has rates.

These structs are stored in `prices.json`, so their field names and order are fixed.
"""

import re
from collections.abc import Iterable
from decimal import Context, Decimal

import msgspec

from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.config.prices import PriceEntry, parse_hours, parse_weekdays
from tokenbook.model.periods import DAY_MS, day_start_ms

Rates = dict[str, Decimal]
# Two cards that have the same rates for these kinds describe the same price.
_MAIN_KINDS = {"input", "output", "audio", "characters", "page", "image_generation"}
# Price lists round some rates differently.
_TOLERANCE = Decimal("0.01")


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
    # The UTC days of the week that it covers. Monday is 1.
    weekdays: tuple[int, ...] | None = None
    # The provider also bills something that we cannot count, such as a fee for each request.
    has_hidden_fee: bool = False
    # A tier has either its own rates or a multiplier of the standard ones.
    tier_bands: dict[str, tuple[Band, ...]] = {}
    tier_multipliers: dict[str, Decimal] = {}
    # Single rates of a tier, which replace those that its multiplier or rule gives.
    tier_rates: dict[str, tuple[Band, ...]] = {}
    # What using the card assumes.
    assumption: str | None = None
    # The card comes from the user's settings, so the rules for list prices may not apply to it.
    configured: bool = False

    @property
    def tiers(self) -> set[str]:
        return {*self.tier_bands, *self.tier_multipliers, *self.tier_rates}

    @property
    def is_part_time(self) -> bool:
        return bool(self.hours or self.weekdays)

    def covers(self, time_ms: int) -> bool:
        return (
            (self.since_ms is None or self.since_ms <= time_ms)
            and (self.until_ms is None or time_ms < self.until_ms)
            and (self.hours is None or self.hours[0] <= time_ms % DAY_MS < self.hours[1])
            and (self.weekdays is None or _weekday(time_ms) in self.weekdays)
        )

    def edges(self, time_ms: int) -> list[int]:
        """Return moments at which `covers` may change, including the nearest ones to this time."""
        edges = [each for each in (self.since_ms, self.until_ms) if each is not None]
        if self.is_part_time:
            edges += [time_ms - time_ms % DAY_MS + ms for ms in (0, *(self.hours or ()), DAY_MS)]
        return edges

    def next_moment(self, day_ms: int) -> int:
        """Return the first moment in its hours and weekdays from a midnight on, at any date."""
        days = range(day_ms, day_ms + 7 * DAY_MS, DAY_MS)
        covered = (day for day in days if not self.weekdays or _weekday(day) in self.weekdays)
        return next(covered, day_ms) + (self.hours[0] if self.hours else 0)

    def agrees_with(self, other: "RateCard") -> bool:
        own, others = self.bands[0].rates, other.bands[0].rates
        shared = own.keys() & others.keys() & _MAIN_KINDS
        return bool(shared) and all(rates_agree(own[kind], others[kind]) for kind in shared)


def band_edges(cards: Iterable[RateCard]) -> list[int]:
    """Return the prompt sizes above which a rate changes."""
    tables = (t for c in cards for t in (c.bands, *c.tier_bands.values(), *c.tier_rates.values()))
    return sorted({band.above for bands in tables for band in bands} - {0})


def rates_agree(first: Decimal, second: Decimal) -> bool:
    return abs(first - second) <= _TOLERANCE * max(first, second)


def _weekday(time_ms: int) -> int:
    return (time_ms // DAY_MS + 3) % 7 + 1  # The first day of 1970 was a Thursday.


class PriceMatch(msgspec.Struct, frozen=True):
    """A rate card that may apply to a model, and what using it assumes."""

    card: RateCard
    # The model name and the provider that the card is listed under.
    model: str
    provider: str
    requested_model: str
    assumption: str | None = None
    is_for_any_provider: bool = False
    # Set if the card has the price of this one region.
    region: str | None = None
    # The other list's card for the same model. Where the two agree, it fills in missing rates.
    second: RateCard | None = None
    # Both cards describe the same period, so a difference between them is a disagreement.
    is_compared: bool = False
    # The user's rates that replace some of this list card's standard ones.
    amendment: RateCard | None = None

    @property
    def has_own_rates(self) -> bool:
        return self.card.configured or self.amendment is not None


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


def tier_bands(tier: dict[int, Rates], standard: dict[int, Rates]) -> tuple[Band, ...]:
    """Long context raises a tier's rate too, even if the tier lists only one rate."""
    bands, exact = [], Context(prec=18)
    for above, rates in sorted(standard.items()):
        raised = {
            kind: exact.divide(exact.multiply(usd, rates[kind]), standard[0][kind])
            for kind, usd in tier.get(0, {}).items()
            if kind in rates and standard[0].get(kind)
        }
        bands.append(Band(above, raised | tier.get(above, {})))
    return tuple(bands)


def build_cards(entry: PriceEntry, configured: bool) -> list[RateCard]:
    """Return one card for each span of hours."""
    bands = [Band(0, entry.by_kind())]
    if entry.long_context:
        bands.append(Band(entry.long_context.above, entry.long_context.by_kind()))
    standard = {band.above: band.rates for band in bands}
    card = RateCard(
        source=entry.source or SETTINGS_FILE,
        bands=tuple(bands),
        since_ms=day_start_ms(entry.since) if entry.since else None,
        until_ms=day_start_ms(entry.until) + DAY_MS if entry.until else None,
        weekdays=None if entry.weekdays is None else parse_weekdays(entry.weekdays),
        tier_multipliers=entry.tiers,
        tier_rates={
            tier: tier_bands({0: rates.by_kind()}, standard)
            for tier, rates in entry.tier_rates.items()
        },
        configured=configured,
    )
    spans = [None] if entry.hours is None else parse_hours(entry.hours)
    return [msgspec.structs.replace(card, hours=hours) for hours in spans]
