from decimal import Decimal

import pytest

from tokenbook.render.money import DisplayCurrency
from tokenbook.render.tables import format_amounts

WON = DisplayCurrency("KRW", Decimal(1400))


@pytest.mark.parametrize(
    ("currency", "usd", "text"),
    [
        (DisplayCurrency(), "1234.565", "$1,234.57"),
        (DisplayCurrency(), "0", "$0.00"),
        (DisplayCurrency(), "0.0042", "$0.0042"),
        (DisplayCurrency(), "0.000000001", "<$0.000001"),
        (DisplayCurrency(), "-2", "\N{MINUS SIGN}$2.00"),
        (WON, "2.5", "₩3,500"),
        (WON, "0.0001", "₩0.14"),
        (DisplayCurrency("CHF", Decimal("0.8")), "10", "CHF 8.00"),
    ],
)
def test_an_amount_is_never_rounded_to_zero(currency, usd, text):
    assert currency.text(Decimal(usd)) == text


def test_a_half_is_rounded_alike_on_a_page_and_in_a_terminal():
    assert DisplayCurrency().text(Decimal("0.00905")) == format_amounts([9_050_000])[0] == "$0.0091"
