"""Currencies as people write them, and amounts in them as dollars."""

import re
from decimal import Decimal
from fractions import Fraction

from tokenbook.model.errors import InputError
from tokenbook.model.money import NANOS_PER_USD

USD = "USD"
# Many currencies share this sign. It is the US dollar unless something else names one of them.
DOLLAR_SIGN = "$"
_WITHOUT_CENTS = ("KRW", "JPY", "VND", "CLP")
# fmt: off
_CODES = (
    *_WITHOUT_CENTS, USD, "EUR", "GBP", "CNY", "INR", "CAD", "AUD", "NZD", "SGD", "HKD", "TWD",
    "CHF", "SEK", "NOK", "DKK", "PLN", "CZK", "HUF", "BRL", "MXN", "IDR", "THB", "MYR", "ILS",
    "ZAR", "AED",
)
_SPELLINGS = {code.lower(): code for code in _CODES} | {
    "$": DOLLAR_SIGN, "dollar": DOLLAR_SIGN, "dollars": DOLLAR_SIGN, "달러": DOLLAR_SIGN,
    "us$": USD, "ca$": "CAD", "a$": "AUD", "r$": "BRL", "hk$": "HKD", "nt$": "TWD",
    # Korean Windows keeps the won sign where others have the backslash.
    "₩": "KRW", "\\": "KRW", "원": "KRW", "원화": "KRW", "won": "KRW",
    "€": "EUR", "euro": "EUR", "euros": "EUR", "£": "GBP", "₹": "INR",
    "¥": "JPY", "円": "JPY", "yen": "JPY",
}
# fmt: on
_WORD = re.compile(r"[a-z]*\$|[₩€£₹¥]|[^\W\d_]+")


def currency_spelled(text: str) -> str | None:
    return _SPELLINGS.get(text.strip().lower())


def currencies_in(text: str) -> set[str]:
    return {code for word in _WORD.findall(text.lower()) if (code := currency_spelled(word))}


def parse_currency_code(text: str) -> str:
    """The code for what was given as --currency, or in a currency column."""
    code = currency_spelled(text) or text.strip().upper()
    if code != DOLLAR_SIGN and not re.fullmatch("[A-Z]{3}", code):
        raise InputError(f"{text!r} is not a currency. Write its code, such as USD or KRW.")
    return USD if code == DOLLAR_SIGN else code


def one_currency(stated: set[str], given: str | None) -> str | None:
    """The currency on which the amounts and --currency agree; None if nothing names one."""
    named = stated | {given} if given else set(stated)
    if DOLLAR_SIGN in named:
        named.remove(DOLLAR_SIGN)
        if not any(code.endswith("D") or code in ("MXN", "CLP") for code in named):
            named.add(USD)
    if len(named) > 1:
        fix = "Correct --currency, or keep" if given else "Keep"
        raise InputError(
            f"The amounts are said to be in {' and in '.join(sorted(named))}. "
            f"{fix} to one currency in a bill."
        )
    return named.pop() if named else None


def minor_places(currency: str) -> int:
    return 0 if currency in _WITHOUT_CENTS else 2


def units_per_usd(currency: str, rate: Decimal | None) -> Fraction:
    if currency == USD:
        if rate not in (None, 1):
            raise InputError(
                f"--rate {rate} has nothing to convert, as the amounts are taken to be in USD. "
                "Name their currency with --currency, or leave out --rate."
            )
        return Fraction(1)
    if not rate:
        raise InputError(
            f"Amounts in {currency} need an exchange rate. "
            f"Pass --rate with the number of {currency} to one US dollar."
        )
    if currency in _WITHOUT_CENTS and rate < 10:
        raise InputError(f"--rate {rate} cannot be right: it is {currency} to one US dollar.")
    return Fraction(rate)


def nanos_of(amount: Decimal, per_usd: Fraction) -> int:
    return round(Fraction(amount) * NANOS_PER_USD / per_usd)


def round_half_up(amount: Fraction, places: int) -> Decimal:
    """Halves go away from zero, as on invoices."""
    units = int(abs(amount) * 10**places + Fraction(1, 2))
    return Decimal(f"{-units if amount < 0 else units}E-{places}")
