"""Converts money between whole nano-dollars, which the code uses, and Decimals or text."""

from decimal import Context, Decimal

import msgspec

NANOS_PER_USD = 10**9
CENT_NANOS = 10**7
# No real request costs this much. The limit also keeps sums within the store's 64-bit integers.
MAX_LINE_NANOS = 1_000_000 * NANOS_PER_USD
# A context of our own, so that the caller's precision cannot round an amount.
_EXACT = Context(prec=50)
_ZERO, _NANOS_PER_USD = Decimal(0), Decimal(NANOS_PER_USD)
# For JSON that may hold an amount, which must never pass through a float.
EXACT_JSON = msgspec.json.Decoder(float_hook=Decimal)


def decimal_text(number: Decimal) -> str:
    """Write a number in plain digits, never with an exponent."""
    text = _EXACT.to_sci_string(number)
    return f"{number:f}" if "E" in text else text


# Encodes public JSON, in which a Decimal is a string of plain digits.
JSON_ENCODER = msgspec.json.Encoder(decimal_format=decimal_text)
encode_json = JSON_ENCODER.encode


def usd_text(nanos: int) -> str:
    """Format an amount as plain decimal digits, with no exponent and no trailing zeros."""
    if 0 < nanos < NANOS_PER_USD:  # As most are. Padding by format takes twice as long.
        return "0." + str(nanos).zfill(9).rstrip("0")
    dollars, fraction = divmod(abs(nanos), NANOS_PER_USD)
    digits = f"{dollars}.{fraction:09d}".rstrip("0").rstrip(".")
    return f"-{digits}" if nanos < 0 else digits


def format_usd(nanos: int, digits: int = 2) -> str:
    """Format an amount for a sentence: in cents, or with this many significant digits if small."""
    size = abs(nanos)
    step = 10 ** min(max(len(str(size)) - digits, 0), 7)
    dollars, _, fraction = usd_text(divide_half_even(size, step) * step).partition(".")
    return f"{'-' * (nanos < 0)}${int(dollars):,}.{fraction:0<2}"


def usd(nanos: int) -> Decimal:
    return _ZERO if nanos == 0 else _EXACT.divide(nanos, _NANOS_PER_USD)


def optional_usd(nanos: int | None) -> Decimal | None:
    return None if nanos is None else usd(nanos)


def to_nanos(amount: Decimal, per_usd: int = 1) -> int:
    numerator, denominator = amount.as_integer_ratio()
    return divide_half_even(numerator * NANOS_PER_USD, denominator * per_usd)


def divide_half_even(numerator: int, denominator: int) -> int:
    """It works on NumPy's arrays too."""
    quotient, remainder = numerator // denominator, numerator % denominator
    return quotient + (2 * remainder + quotient % 2 > denominator)
