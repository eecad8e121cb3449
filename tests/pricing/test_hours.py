"""Prices that depend on the hour and on the day of the week."""

from datetime import datetime
from decimal import Decimal
from itertools import chain, product

import pytest

from tests.pricing.test_book import MILLION, cost
from tokenbook.config.loading import parse_settings
from tokenbook.model.errors import SettingsError
from tokenbook.model.periods import to_ms
from tokenbook.model.usage import UsageItem
from tokenbook.pricing.book import PriceBook, PricingInput
from tokenbook.pricing.catalog import Catalog
from tokenbook.pricing.tariff import PricingTerms


@pytest.mark.parametrize(
    ("model", "time", "rate"),
    [
        ("deepseek-v4-pro", "2026-12-18T09:59", "1.32"),  # A Friday.
        ("deepseek-v4-pro", "2026-12-18T10:00", "0.66"),
        ("deepseek-v4-pro", "2026-12-19T02:00", "0.66"),
        ("deepseek-v4-pro", "2026-12-20T07:00", "0.66"),
        ("deepseek-v4-pro", "2026-12-21T01:00", "1.32"),
        ("deepseek-v4-pro", "2026-08-14T02:00", "0.435"),  # Before there were peak hours.
        ("deepseek-v4-pro", "2026-08-22T02:00", "1.32"),  # The last Saturday with them.
        ("deepseek-v4-pro", "2026-08-23T02:00", "0.66"),
        ("deepseek-v4-flash", "2026-09-01T02:00", "0.44"),  # Twice that period's own rate.
        ("deepseek-v4-flash", "2026-09-10T02:00", "0.30"),
        ("deepseek-flash", "2026-12-19T02:00", "0.15"),
    ],
)
def test_deepseeks_peak_rate(model, time, rate):
    assert cost(f"deepseek/{model}", {"input": MILLION}, time) == (Decimal(rate), "priced")


def entries(*lines):
    head = '[[prices]]\nprovider = "*"\nmodel = "m"\n'
    return "".join(f"{head}{each}\n" for each in lines)


OWN = entries(
    'weekdays = "Sat-Sun"\ninput = 2',
    'hours = ["22:00-01:30", "12-13"]\nweekdays = ["mon-wed", "Friday"]\ninput = 3',
    "from = 2026-12-01\ninput = 1",
)


@pytest.mark.parametrize(
    ("time", "rate"),
    [
        ("21T21:59", 1),  # A Monday.
        ("21T22:00", 3),
        ("22T01:29", 3),
        ("22T01:30", 1),
        ("24T12:30", 1),
        ("25T12:30", 3),
        ("26T00:30", 2),
        ("27T23:59", 2),
    ],
)
def test_the_users_hours_and_weekdays_are_exceptions_to_their_other_prices(time, rate):
    assert cost("openai/m", {"input": MILLION}, f"2026-12-{time}", settings=OWN) == (rate, "priced")


def test_outside_the_users_hours_the_list_price_applies():
    own = entries('hours = "01:00-02:00"\ninput = 1').replace('"m"', '"gpt-5.4"')
    found = cost("openai/gpt-5.4", {"input": MILLION}, "2026-12-21T02:00", settings=own)
    assert found == (Decimal("2.5"), "priced")


@pytest.mark.parametrize(
    "line",
    [
        'hours = "9am-5pm"',
        'hours = "25:00-26:00"',
        'hours = "22:00-24:30"',
        'hours = "09:00-09:00"',
        "hours = []",
        "hours = [1, 4]",
        'weekdays = "weekend"',
        'weekdays = "t"',
        'weekdays = "mon-"',
        "weekdays = [1, 2]",
        "weekdays = []",
    ],
)
def test_times_that_cannot_be_read_are_rejected(line):
    with pytest.raises(SettingsError, match=line.split()[0]):
        parse_settings(entries(f"{line}\ninput = 1"))


def test_two_prices_for_the_same_time_are_rejected():
    early, late = 'hours = "01:00-04:00"\ninput = 1', 'hours = "04:00-06:00"\ninput = 2'
    assert len(parse_settings(entries(early, late)).prices) == 2
    with pytest.raises(SettingsError, match="#1 already prices"):
        parse_settings(entries(early, late.replace("04:00", "03:59")))


def test_one_book_follows_every_change_of_rate_in_any_order():
    """The book keeps the rates that it last used, which must never outlast their period."""
    settings = entries(
        'hours = "12-13"\nweekdays = "Mon"\ninput = 3',
        "from = 2026-12-01\ninput = 1\n[prices.long_context]\nabove = 1000\ninput = 5",
    )
    settings += '[[discounts]]\nprovider = "openai"\npercent = 50\nfrom = 2026-12-22\n'
    settings += 'until = 2026-12-22\n[[discounts]]\nprovider = "openai"\npercent = 10\n'
    settings += 'key = "0123456789ab"\n'
    book = PriceBook(parse_settings(settings), Catalog())
    cases = [
        ("m", "11-30T23:59", 0, None, None),
        ("m", "12-01T00:00", 1000, None, "1"),
        ("m", "12-01T00:00", 1001, None, "5"),
        ("m", "12-21T11:59", 0, None, "1"),  # A Monday.
        ("m", "12-21T12:00", 0, None, "3"),
        ("m", "12-21T13:00", 0, None, "1"),
        ("m", "12-22T12:00", 0, None, "1"),
        ("gpt-4o", "12-21T23:59", 0, None, "2.5"),
        ("gpt-4o", "12-21T23:59", 0, "0123456789ab", "2.25"),
        ("gpt-4o", "12-22T00:00", 0, None, "1.25"),
        ("gpt-4o", "12-22T23:59", 0, None, "1.25"),
        ("gpt-4o", "12-23T00:00", 0, None, "2.5"),
    ]
    for model, time, context, key, rate in chain.from_iterable(product(cases, cases)):
        time_ms = to_ms(datetime.fromisoformat(f"2026-{time}Z"))
        items = [UsageItem("input", MILLION, context)]
        inputs = PricingInput(items, "final", model, time_ms, PricingTerms("openai"), key)
        assert book.cost(inputs).charges[0].rate == (rate and Decimal(rate)), (model, time)
