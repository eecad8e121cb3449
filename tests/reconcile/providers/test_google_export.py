from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.reconcile.files.reading import read_google_rows
from tests.support.bigquery_server import google_row
from tokenbook.model.errors import InputError

SKU = "Generate content input token count gemini 3.5 flash text"
NOON = "2026-03-08 20:00:00 UTC"


def read(*rows, provider="gemini", **options):
    return read_google_rows(rows, provider, **options)


def ms(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) * 1000


def test_a_day_is_rounded_once_and_follows_daylight_saving():
    third = google_row(NOON, SKU, 500, 1, currency="KRW", currency_conversion_rate=1500)
    (line,) = read(third, third, third).lines
    assert (line.cost_nanos, line.quantity, line.currency, line.amount) == (10**9, 3, "KRW", 1500)
    assert (line.start_ms, line.end_ms) == (ms("2026-03-08 08:00"), ms("2026-03-09 07:00"))


def test_credits_tax_and_adjustments_are_lines_of_their_own():
    bill = read(
        google_row(NOON, SKU, "10", credits='[{"name": "Free trial", "amount": -0.1}]'),
        google_row(NOON, SKU, "0.99", cost_type="tax"),
        google_row(NOON, SKU, "-2", cost_type="adjustment", invoice={"month": "202604"}),
    )
    assert {line.category: Decimal(line.cost_nanos) / 10**9 for line in bill.lines} == {
        "usage": 10,
        "credit": Decimal("-0.1"),
        "tax": Decimal("0.99"),
        "other": -2,
    }
    assert "invoice 2026-04" in bill.notes[0]


def test_rows_are_filtered_by_service_and_project():
    rows = [
        google_row(NOON, SKU, 1),
        google_row(NOON, SKU, 20, project="lab"),
        google_row(NOON, SKU, 300, service="Vertex AI"),
        google_row(NOON, "Output Tokens", 4000, service="Claude Opus 5"),
    ]

    def dollars(**options):
        return sum(line.cost_nanos for line in read(*rows, **options).lines) // 10**9

    assert (dollars(), dollars(projects=["lab"]), dollars(except_projects=["lab"])) == (21, 20, 1)
    assert dollars(provider="vertex") == 4300
    with pytest.raises(InputError, match=r"no rows for gemini.*other projects"):
        dollars(projects=["lba"])


def test_a_day_is_open_until_a_day_after_it_ends():
    row, ended = google_row(NOON, SKU, 1), ms("2026-03-10 07:00")
    assert read(row, obtained_ms=ended - 1).open_from_ms == ms("2026-03-08 08:00")
    assert read(row, obtained_ms=ended).open_from_ms is None


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"cost": ""}, "cost"),
        ({"cost": "1,5"}, "cost"),
        ({"currency": None}, "currency"),
        ({"currency": "KRW", "currency_conversion_rate": 0}, "currency_conversion_rate"),
        ({"usage_start_time": "2026-03-08"}, "usage_start_time"),
        ({"credits": [{"name": "x"}]}, "credits.amount"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(change, name):
    row = google_row(NOON, SKU, 1)
    with pytest.raises(InputError, match=f"row 2: .*`{name}`"):
        read(row, row | change)
