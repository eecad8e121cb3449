from decimal import Decimal

import pytest

from tokenbook.render.currency import Currency
from tokenbook.render.tables import amounts

WON = Currency("KRW", Decimal(1400))


@pytest.mark.parametrize(
    ("currency", "usd", "text"),
    [
        (Currency(), "1234.565", "$1,234.57"),
        (Currency(), "0", "$0.00"),
        (Currency(), "0.0042", "$0.0042"),
        (Currency(), "0.000000001", "<$0.000001"),
        (Currency(), "-2", "\N{MINUS SIGN}$2.00"),
        (WON, "2.5", "₩3,500"),
        (WON, "0.0001", "₩0.14"),
        (Currency("CHF", Decimal("0.8")), "10", "CHF 8.00"),
    ],
)
def test_an_amount_is_never_rounded_to_nothing(currency, usd, text):
    assert currency.text(Decimal(usd)) == text


def test_a_half_is_rounded_alike_on_a_page_and_in_a_terminal():
    assert Currency().text(Decimal("0.00905")) == amounts([9_050_000])[0] == "$0.0091"
