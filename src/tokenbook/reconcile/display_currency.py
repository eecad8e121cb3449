"""Converts and shows dollar amounts in another currency, at one rate that the user has chosen."""

from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction
from operator import add, sub

import msgspec

from tokenbook.config.sections import DashboardSettings
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.units import Unit, format_amount
from tokenbook.reconcile.currencies import minor_places, round_half_up, round_to_sum, units_per_usd
from tokenbook.reconcile.hints import parse_rate
from tokenbook.tables.currencies import USD, parse_currency_code

_SIGNS = {USD: "$", "KRW": "₩", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_MAX_PLACES = 6
_ZERO = Decimal(0)
_EXACT = Context(prec=100)


class DisplayCurrency(msgspec.Struct, frozen=True):
    """A currency in which to show dollar amounts, at a rate that the user set."""

    code: str = USD
    per_usd: Decimal = Decimal(1)

    @property
    def sign(self) -> str:
        return _SIGNS.get(self.code, f"{self.code} ")

    @property
    def places(self) -> int:
        return minor_places(self.code)

    @property
    def fine_places(self) -> int:
        """Enough decimal places to show the cost of one call."""
        return self.places + 2

    @property
    def at_rate(self) -> str:
        return f"at your rate of {self.per_usd:,f} to the US dollar"

    @property
    def remark(self) -> str:
        return f"Amounts are in {self.code}, {self.at_rate}. Those with a $ are not converted."

    def text(self, usd: Decimal | None, signed: bool = False, places: int = 0) -> str:
        """Show at least `places` decimals, and two significant digits of a small amount."""
        return self._format(usd, signed, max(places, self._places_for(usd, digits=2)))

    def in_unit(self, amount: Decimal, unit: Unit) -> str:
        """Show an amount of a budget, which may be a count."""
        return self.text(amount) if unit == "usd" else format_amount(int(amount), unit)

    def cents(self, usd: Decimal | None, signed: bool = False) -> str:
        return self._format(usd, signed, self.places)

    def difference(self, usd: Decimal, less_usd: Decimal) -> Decimal:
        """Subtract the amounts as `cents` shows them, so that a row with all three adds up."""
        first, second = (self._round(amount, self.places) for amount in (usd, less_usd))
        return (first - second) / self.per_usd

    def convert(self, usd: Decimal) -> Decimal:
        """The result is not rounded, so converted amounts add up exactly as the dollars do."""
        return _EXACT.multiply(usd, self.per_usd).normalize(_EXACT)

    def exact(self, nanos: int) -> Fraction:
        numerator, denominator = self.per_usd.as_integer_ratio()
        return Fraction(nanos * numerator, NANOS_PER_USD * denominator)

    def rounded(self, nanos: int) -> Decimal:
        """Convert nano-dollars to an amount that an invoice in this currency could have."""
        return round_half_up(self.exact(nanos), self.places)

    def with_code(self, amount: Decimal | None) -> str:
        """Show an amount that is already in this currency, as a statement does."""
        return "unknown" if amount is None else f"{amount:,f} {self.code}"

    def parts_and_sum(
        self, parts: Sequence[Decimal | None], included: Sequence[Decimal | None] | None = None
    ) -> list[str]:
        """Show the parts and then their sum, rounded so that what is shown adds up.

        Each part may include an amount that is shown beside it. Where the two are equal, so are
        their texts.
        """
        included = parts if included is None else included
        largest = max((abs(part) for part in included if part), default=None)
        places = self._places_for(largest or max(filter(None, parts), default=None), digits=3)
        whole, base = ([Fraction(self.convert(a or _ZERO)) for a in b] for b in (parts, included))
        rest = list(map(sub, whole, base))
        rounded = list(map(add, round_to_sum(base, places), round_to_sum(rest, places)))
        known = [part for part in parts if part is not None]
        total = sum(known, _ZERO) if known or not parts else None
        pairs = *zip(parts, rounded, strict=True), (total, sum(rounded, _ZERO.scaleb(-places)))
        return [self._signed(usd, shown, False, places) for usd, shown in pairs]

    def _places_for(self, usd: Decimal | None, digits: int) -> int:
        needed = min(digits - 1 - self.convert(usd).adjusted(), _MAX_PLACES) if usd else 0
        return max(needed, self.places)

    def _format(self, usd: Decimal | None, signed: bool, places: int) -> str:
        return self._signed(usd, self._round(usd or _ZERO, places), signed, places)

    def _round(self, usd: Decimal, places: int) -> Decimal:
        return round_half_up(Fraction(self.convert(usd)), places)

    def _signed(self, usd: Decimal | None, rounded: Decimal, signed: bool, places: int) -> str:
        """An amount that was rounded to 0 is shown as less than the smallest step."""
        if usd is None:
            return "unknown"
        digits = rounded.copy_abs()
        direction = "\N{MINUS SIGN}" if usd < 0 else "+" if signed and usd else ""
        if usd and not digits:
            return f"{direction}<{self.sign}{Decimal(1).scaleb(-places):f}"
        return f"{direction}{self.sign}{digits:,f}"


def display_currencies(settings: DashboardSettings) -> dict[str, DisplayCurrency]:
    currencies = {USD: DisplayCurrency()}
    if settings.currency and settings.rate:
        currencies[settings.currency] = DisplayCurrency(settings.currency, settings.rate)
    return currencies


def second_currency(
    settings: DashboardSettings, code: str | None, rate: str | None
) -> DisplayCurrency | None:
    """Read --currency and --rate. The settings supply whichever is missing. USD gives None."""
    code = (settings.currency or USD) if code is None else parse_currency_code(code)
    per_usd = parse_rate(rate) or (settings.rate if code == settings.currency else None)
    units_per_usd(code, per_usd)  # Raises if the rate is missing or makes no sense.
    return DisplayCurrency(code, per_usd) if per_usd and code != USD else None
