"""Numbers as people and spreadsheets write them, read exactly or not at all."""

import re
import unicodedata
from decimal import Decimal

import msgspec

from tokenbook.model.errors import InputError
from tokenbook.reconcile.currencies import currency_spelled
from tokenbook.reconcile.hints import DecimalMark

_LARGEST = Decimal(10) ** 15
_DIGITS = re.compile(r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?P<exponent>[eE][-+]?\d{1,4})?")
# Full-width forms, and typographers' signs and spaces. NFKC would make a digit of a footnote's ².
_PLAIN_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\uffe6\uffe5\u2212\u2019\xa0\u2009\u202f\u3000", "₩¥-'    "
)
_NEGATIVE = ("-", "()")


def _form(mark: str, separators: str) -> re.Pattern[str]:
    # Groups of two before the last are India's.
    grouped = rf"[1-9]\d{{0,2}}(?P<by>[{separators}])((\d{{3}}(?P=by))*|(\d\d(?P=by))+)\d{{3}}"
    return re.compile(rf"(?P<whole>\d*|{grouped})(?:[{mark}](?P<fraction>\d+))?")


_FORMS: dict[DecimalMark, re.Pattern[str]] = {
    "point": _form(".", ",' "),
    "comma": _form(",", ".' "),
}


class Numeral(msgspec.Struct, frozen=True, gc=False):
    text: str
    # Its value with each decimal mark that it can be read with.
    readings: dict[DecimalMark, Decimal]
    currency: str | None = None

    @property
    def proves(self) -> DecimalMark | None:
        return next(iter(self.readings)) if len(self.readings) == 1 else None

    def value(self, mark: DecimalMark | None) -> Decimal:
        if mark in self.readings:
            return self.readings[mark]
        if mark:
            raise InputError(
                f"{self.text!r} is not a number with a decimal {mark}, which --decimal or the "
                "other numbers call for. Write them all one way."
            )
        if len(set(self.readings.values())) > 1:
            raise InputError(
                f"{self.text!r} can be {self.readings['point']} or {self.readings['comma']}. "
                "Pass --decimal point for the first, or --decimal comma for the second."
            )
        return next(iter(self.readings.values()))

    def mark_in(self, currency: str | None) -> DecimalMark | None:
        """Those who pay in won or yen write no decimal comma."""
        return "point" if currency in ("KRW", "JPY") and "," in self.text else None


def plain_text(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_PLAIN_FORMS).strip("\ufeff\u200b")
    return text.strip()


def numeral(text: str) -> Numeral:
    plain = plain_text(text).replace("\u2013", "-").removeprefix("'")
    found = _DIGITS.search(plain)
    around = plain[: found.start()] + plain[found.end() :] if found else ""
    signs, word = re.sub(r"[^-+()]", "", around), re.sub(r"[-+()\s]", "", around)
    currency = currency_spelled(word)
    readings: dict[DecimalMark, Decimal] = {}
    if found and signs in ("", "+", *_NEGATIVE) and (currency or not word):
        sign = "-" if signs in _NEGATIVE else ""
        for mark, form in _FORMS.items():
            parts = form.fullmatch(found["digits"])
            if parts and not (found["exponent"] and parts["by"]):
                whole = re.sub(r"\D", "", parts["whole"])
                fraction = parts["fraction"] or ""
                value = Decimal(f"{sign}0{whole}.{fraction}{found['exponent'] or ''}")
                readings[mark] = value or Decimal(0)
    if not readings:
        raise InputError(f"{text!r} is not a number. Write it like 1234.56 or -1234.56.")
    if any(abs(value) >= _LARGEST for value in readings.values()):
        raise InputError(f"{text!r} is too large to be on a bill.")
    return Numeral(text, readings, currency)
