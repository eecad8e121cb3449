"""Dollars for people, as they are or in another currency."""

import json
from decimal import Decimal
from fractions import Fraction

import msgspec

from tokenbook.config.sections import DashboardSettings
from tokenbook.model.usage import unit_of
from tokenbook.reconcile.currencies import USD, minor_places, round_half_up
from tokenbook.render.tables import printable
from tokenbook.reports.price_list import ListedPrice
from tokenbook.services.doctor import MissingRates

MAIN_KINDS = ("input", "cache_read", "cache_write", "output")


def rate_text(rate: Decimal | None) -> str:
    return "" if rate is None else f"{round(rate, 6).normalize():f}"


def price_details_text(price: ListedPrice) -> str:
    parts = [
        f"above {above:,}: {rate_text(rates.get('input'))} in, {rate_text(rates.get('output'))} out"
        for above, rates in price.long_context.items()
    ]
    parts += [
        f"{kind} {rate_text(rate)} {unit_of(kind)[1]}"
        for kind, rate in sorted(price.rates.items())
        if kind not in MAIN_KINDS
    ]
    tiers = price.tiers and f"tiers: {', '.join(price.tiers)}"
    return "; ".join(
        filter(None, [price.note, price.hours and f"{price.hours} UTC", *parts, tiers or None])
    )


def price_entry_template(entry: MissingRates) -> str:
    # A JSON string is a TOML string too. The rates are left open: a 0 would book the calls as free.
    provider, model = (
        printable(json.dumps(name, ensure_ascii=False)) for name in (entry.provider, entry.model)
    )
    lines = [f"[[prices]]  # {entry.calls:,} calls", f"provider = {provider}", f"model = {model}"]
    return "\n".join(
        lines + [f"{kind} = ?  # USD {unit_of(kind)[1]}" for kind in sorted(entry.kinds)]
    )


_SIGNS = {USD: "$", "KRW": "₩", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_MOST_PLACES = 6


class DisplayCurrency(msgspec.Struct, frozen=True):
    code: str = USD
    per_usd: Decimal = Decimal(1)

    @property
    def sign(self) -> str:
        return _SIGNS.get(self.code, f"{self.code} ")

    @property
    def fine_places(self) -> int:
        """Enough for the cost of one call."""
        return minor_places(self.code) + 2

    @property
    def remark(self) -> str:
        return (
            f"Amounts are in {self.code}, at your rate of {self.per_usd:,f} to the US dollar. "
            "Those with a $ are not converted."
        )

    def text(self, usd: Decimal | None, signed: bool = False, places: int = 0) -> str:
        """With at least `places`. A small amount gets those for two digits."""
        needed = min(1 - (usd * self.per_usd).adjusted(), _MOST_PLACES) if usd else 0
        return self._to_places(usd, signed, max(places, needed, minor_places(self.code)))

    def cents(self, usd: Decimal | None, signed: bool = False) -> str:
        return self._to_places(usd, signed, minor_places(self.code))

    def _to_places(self, usd: Decimal | None, signed: bool, places: int) -> str:
        """Nothing is rounded to 0."""
        if usd is None:
            return "unknown"
        digits = round_half_up(abs(Fraction(usd) * Fraction(self.per_usd)), places)
        direction = "\N{MINUS SIGN}" if usd < 0 else "+" if signed and usd else ""
        if usd and not digits:
            return f"{direction}<{self.sign}{Decimal(1).scaleb(-places):f}"
        return f"{direction}{self.sign}{digits:,f}"


def display_currencies(settings: DashboardSettings) -> dict[str, DisplayCurrency]:
    found = {USD: DisplayCurrency()}
    if settings.currency and settings.rate:
        found[settings.currency] = DisplayCurrency(settings.currency, settings.rate)
    return found
