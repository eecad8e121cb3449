"""Dollars for people, as they are or in another currency."""

from decimal import Decimal
from fractions import Fraction

import msgspec

from tokenbook.core.dashboard_settings import DashboardSettings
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
        return f"Amounts are in {self.code}, at your rate of {self.per_usd:,f} to the US dollar."

    def text(self, usd: Decimal | None, signed: bool = False, places: int | None = None) -> str:
        """A small amount gets the places for two digits. Nothing is rounded to 0."""
        if usd is None:
            return "unknown"
        amount = abs(usd * self.per_usd)
        if places is None:
            needed = min(1 - amount.adjusted(), _MOST_PLACES) if amount else 0
            places = max(needed, minor_places(self.code))
        digits = rounded(Fraction(amount), places)
        direction = "\N{MINUS SIGN}" if usd < 0 else "+" if signed and usd else ""
        if amount and not digits:
            return f"{direction}<{self.sign}{Decimal(1).scaleb(-places):f}"
        return f"{direction}{self.sign}{digits:,f}"


def currencies(settings: DashboardSettings) -> dict[str, Currency]:
    found = {USD: Currency()}
    if settings.currency and settings.rate:
        found[settings.currency] = Currency(settings.currency, settings.rate)
    return found
