"""Dollars for people, as they are or in another currency."""

from decimal import Decimal
from fractions import Fraction

import msgspec

from tokenbook.config.sections import DashboardSettings
from tokenbook.reconcile.currencies import USD, minor_places, rounded

_SIGNS = {USD: "$", "KRW": "₩", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_MOST_PLACES = 6


class Currency(msgspec.Struct, frozen=True):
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
        digits = rounded(abs(Fraction(usd) * Fraction(self.per_usd)), places)
        direction = "\N{MINUS SIGN}" if usd < 0 else "+" if signed and usd else ""
        if usd and not digits:
            return f"{direction}<{self.sign}{Decimal(1).scaleb(-places):f}"
        return f"{direction}{self.sign}{digits:,f}"


def currencies(settings: DashboardSettings) -> dict[str, Currency]:
    found = {USD: Currency()}
    if settings.currency and settings.rate:
        found[settings.currency] = Currency(settings.currency, settings.rate)
    return found
