"""Settles a bill's currency, checks exchange rates, and rounds amounts."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from math import lcm
from typing import TypeVar

from tokenbook.model.errors import InputError
from tokenbook.tables.currencies import CODES, DOLLAR_SIGN, USD, WITHOUT_CENTS

K = TypeVar("K")
_ABOVE_A_DOLLAR = ("EUR", "GBP", "CHF")
# A bill that was converted at such a rate is stored with a note that has these words.
LOOKS_INVERTED = "looks inverted"


def single_currency(stated: set[str], option: str | None) -> str | None:
    """Return the currency that the amounts and --currency agree on, or None if none is named."""
    codes = stated | {option} if option else set(stated)
    if DOLLAR_SIGN in codes:
        codes.remove(DOLLAR_SIGN)
        if not any(code.endswith("D") or code in ("MXN", "CLP") for code in codes):
            codes.add(USD)
    if len(codes) > 1:
        problem = f"The amounts are marked as being in {' and in '.join(sorted(codes))}."
        fix = "Correct --currency, or use" if option else "Use"
        raise InputError(f"{problem} {fix} one currency for the whole bill.")
    return codes.pop() if codes else None


def minor_places(currency: str) -> int:
    """Return the number of decimal places in the currency's smallest unit."""
    return 0 if currency in WITHOUT_CENTS else 2


def units_per_usd(currency: str, rate: Decimal | None) -> Fraction:
    """Check that --rate suits the currency, and return it as an exact number."""
    if currency == USD:
        if rate not in (None, 1):
            raise InputError(
                f"--rate {rate} has nothing to convert, because the amounts are read as USD. "
                "Name their currency with --currency, or leave out --rate."
            )
        return Fraction(1)
    if not rate:
        fix = f"Pass --rate with the number of {currency} to one US dollar."
        raise InputError(f"Amounts in {currency} need an exchange rate. {fix}")
    if currency in WITHOUT_CENTS and rate < 10:
        reason = f"it must be the number of {currency} to one US dollar"
        raise InputError(f"--rate {rate} cannot be right: {reason}.")
    return Fraction(rate)


def looks_inverted(currency: str, per_usd: Fraction) -> bool:
    """Whether a rate is on the other side of 1 from where the currency usually is."""
    return currency in CODES and (per_usd > 1 if currency in _ABOVE_A_DOLLAR else per_usd < 1)


def inversion_note(notes: Iterable[str]) -> str | None:
    return next((note for note in notes if LOOKS_INVERTED in note), None)


def round_half_up(amount: Fraction, places: int) -> Decimal:
    """Round halves away from zero, as invoices do."""
    units = (2 * abs(amount.numerator) * 10**places + amount.denominator) // (
        2 * amount.denominator
    )
    return Decimal(f"{-units if amount.numerator < 0 else units}E-{places}")


def round_parts(total: int, parts: Mapping[K, int], divisor: int) -> dict[K, int]:
    """Round each part ÷ `divisor` up or down, so that the results add up to `total`.

    Rounded separately, ten thousand users at a third of a cent each would add up to nothing.
    """
    if len(parts) == 1:
        return dict.fromkeys(parts, total)
    units = {key: part // divisor for key, part in parts.items()}
    if left_over := total - sum(units.values()):
        paying = [key for key, part in parts.items() if part] or list(parts)
        paying.sort(key=lambda key: (-(parts[key] % divisor), str(key)))
        # `each` is 0, unless the total is a sum of amounts that were rounded already.
        each, extra = divmod(left_over, len(paying))
        for place, key in enumerate(paying):
            units[key] += each + (place < extra)
    return units


def round_to_sum(amounts: Sequence[Fraction], places: int) -> list[Decimal]:
    """Round the amounts so that they add up to their rounded sum."""
    divisor = lcm(*(amount.denominator for amount in amounts))
    parts = {place: int(amount * divisor * 10**places) for place, amount in enumerate(amounts)}
    total = int(round_half_up(Fraction(sum(parts.values()), divisor), 0))
    return [Decimal(f"{units}E-{places}") for units in round_parts(total, parts, divisor).values()]
