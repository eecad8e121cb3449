"""The chargeback statement. Records made by hand cost what they are given."""

import csv
import io
import random
from datetime import UTC, date
from decimal import Decimal
from zoneinfo import ZoneInfo

import openpyxl
import pytest

from tests.reconcile.files.reading import SAMPLES, account, read_google_rows
from tests.support.bigquery_server import google_row
from tests.support.months import FIRST, LAST, bill, spend
from tokenbook.ledger.bills import store_bills
from tokenbook.model.months import Month
from tokenbook.reconcile.display_currency import DisplayCurrency
from tokenbook.reconcile.files.read import bill_from_total
from tokenbook.reconcile.hints import BillHints
from tokenbook.reconcile.statement.closed import ClosedMonths
from tokenbook.reconcile.statement.result import Amounts
from tokenbook.reconcile.statement.terms import AllocationRules, StatementOptions
from tokenbook.render.statement_workbook import workbook
from tokenbook.services.context import open_context

WON = DisplayCurrency("KRW", Decimal("1387.45"))


@pytest.fixture
def store(home):
    with open_context(home) as context:
        yield context.store


def statement(store, by="feature", zone=UTC, **terms):
    options = StatementOptions(month=Month(FIRST), by=(by,), zone=zone, **terms)
    closed = ClosedMonths(store)
    return closed.statement(options, closed.data(options.month, AllocationRules()))


def test_shares_and_remainder_make_the_invoice(store):
    spend(
        store,
        ("2026-12-05 10:00", "6", {"feature": "chat"}),
        ("2026-12-05 11:00", None, {"feature": "chat"}),
        ("2026-12-06 10:00", "2.5", {}),
        ("2026-12-06 11:00", None, {"feature": "lost"}),
        ("2026-12-07 10:00", "0", {"feature": "trial", "billing": "free"}),
        ("2026-12-07 11:00", "0", {"feature": "agent", "billing": "subscription"}),
    )
    bill(store, usage="9", other="2", credit="-1", tax="1")
    (found,) = statement(store).sections
    shares = found.division.shares
    assert [(*s.group, s.spend.calls, s.spend.not_priced, s.amounts.total) for s in shares] == [
        ("chat", 2, 1, 6),
        (None, 1, 0, Decimal("2.5")),
        ("lost", 1, 1, None),
    ]
    assert found.division.amounts == Amounts(8.5, 1.5, None, 1)
    assert found.basis == "invoice"
    assert "The remainder includes credits: -1.00 USD." in found.notes


@pytest.mark.parametrize(
    ("money", "total", "ledger"), [(DisplayCurrency(), "13.58", "1.00"), (WON, "18842", "1387")]
)
def test_rounding_loses_nothing(store, money, total, ledger):
    cuts = sorted(random.Random(1).sample(range(1, 10**9), 299))
    parts = [Decimal(b - a) / 10**9 for a, b in zip([0, *cuts], [*cuts, 10**9], strict=True)]
    spend(store, *(("2026-12-05 10:00", part, {"user": f"u{n}"}) for n, part in enumerate(parts)))
    bill(store, usage="12.345", tax="1.2345")  # An invoice of $13.58: 18,841.57 won.
    (found,) = statement(store, "user", currency=money).sections
    amounts = found.division.amounts
    assert (amounts.direct, amounts.total) == (Decimal(ledger), Decimal(total))
    for share in found.division.shares:
        exact = parts[int(share.group[0][1:])] * money.per_usd
        assert abs(share.amounts.direct - exact) < Decimal(10) ** -money.places


def test_an_invoice_in_won_is_matched_to_the_won_at_any_rate(store):
    spend(store, ("2026-12-05 10:00", "10", {"provider": "upstage"}))
    hints = BillHints(since=FIRST, until=LAST, rate=Decimal(1400), vat="included")
    store_bills(store, [bill_from_total(account("upstage"), "₩100,000", hints)])
    (found,) = statement(store, currency=DisplayCurrency("KRW", Decimal(1300))).sections
    # Before VAT it is 90,909 won, or $64.935, which would be 84,416 won at 1,300.
    assert found.division.amounts == Amounts(13_000, 84_416 - 13_000, 90_909 - 84_416, 9091)
    assert found.invoice_rate == 1400


def test_a_missing_or_partial_bill_is_never_zero(store):
    spend(
        store,
        ("2026-12-05 10:00", "4", {}),
        ("2026-12-20 10:00", "3", {}),
        ("2026-12-20 10:00", "5", {"provider": "anthropic"}),
        ("2026-12-20 10:00", "7", {"account": "research"}),
    )
    bill(store, until=date(2026, 12, 10), usage="4.25")
    bill(store, provider="gemini", open_from_ms=1798704000_000, usage="2")
    found = statement(store, vat_percent=Decimal(10))
    amounts = [(s.basis, s.division.amounts) for s in found.sections]
    assert [(basis, a.remainder, a.before_vat, str(a.vat)) for basis, a in amounts] == [
        ("no bill", None, 5, "0.50"),
        ("unfinished bill", 2, 2, "0.20"),
        ("part of a bill", 0.25, 7.25, "0.73"),
        ("no bill", None, 7, "0.70"),
    ]
    assert any("No bill covers 2026-12-11 to 2026-12-31" in n for n in found.sections[2].notes)
    assert not found.is_invoiced


def test_a_total_across_two_months_is_not_divided(store):
    spend(store, ("2026-12-05 10:00", "4", {}))
    bill(store, date(2026, 11, 15), date(2026, 12, 14), usage="50")
    (found,) = statement(store).sections
    assert (found.basis, found.division.amounts.total) == ("no bill", 4)
    assert "one figure for 2026-11-15 to 2026-12-14" in found.notes[0]


@pytest.mark.parametrize(
    ("provider", "zone", "figures"),
    [
        ("openai", "Asia/Seoul", [60, 3, -48, 15]),
        ("openai", "Asia/Kolkata", [60, 2, -32, 30]),
        ("openai", "America/New_York", [60, -4, 64, 120]),
        ("gemini", "UTC", [120, 4, -64, 60]),
        ("upstage", "Asia/Seoul", [15, 15]),
    ],
)
def test_the_bridge_leads_to_the_local_month(store, provider, zone, figures):
    times = "11-30 18:29", "11-30 18:30", "12-01 00:00", "12-15 00:00", "12-31 15:00", "12-31 23:59"
    moments = [*(f"2026-{time}" for time in times), "2027-01-01 00:00"]
    spend(store, *((when, 2**n, {"provider": provider}) for n, when in enumerate(moments)))
    (found,) = statement(store, zone=ZoneInfo(zone)).sections
    assert [
        found.division.amounts.direct,
        *(s.amount for s in found.bridge),
        found.local_ledger,
    ] == figures


@pytest.fixture
def month(store, product):
    spend(
        store,
        ("2026-12-05 10:00", "6", {"tags": {"team": "=1+1"}}),
        ("2026-12-31 20:00", "4", {"tags": {"team": "검색\x07"}}),
        ("2026-12-05 10:00", "1", {"provider": "anthropic"}),
    )
    bill(store, usage="9", tax="0.9")
    options = "--by", "tag:team", "--currency", "KRW", "--rate", "1400", "--tz", "Asia/Seoul"
    return lambda *more: product.run("statement", "2026-12", *options, *more).stdout


def test_the_table(month):
    text = " ".join(month().split())
    for expected in (
        "Statement for 2026-12, by tag:team, in KRW at 1,400 to the US dollar",
        "2026-12-01 00:00 to 2027-01-01 00:00 UTC, which is 2026-12-01 09:00 to 2027-01-01 09:00",
        "검색\\x07 1 0 5,600 Remainder of the bill -1,400 Before VAT 2 0 12,600 VAT 1,260",
        "Invoice total 13,860",
        "Less 2027-01-01 00:00 to 2027-01-01 09:00 Asia/Seoul 1 0 -5,600",
        "Total (ledger only, no bill) 1,400",
        "Total (not all invoiced) 15,260",
    ):
        assert expected in text


def test_computed_vat_is_labelled_as_computed(month):
    text = " ".join(month("--vat-percent", "10").split())
    assert "Total (ledger only, no bill), plus computed VAT 1,540" in text
    assert "Invoice total 13,860" in text


def test_the_csvs_amounts_sum_to_the_invoice(month):
    text = month("--format", "csv", "--provider", "openai")
    rows = list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))
    assert text.startswith("\ufeff")
    assert [row["tag:team"] for row in rows[:2]] == ["'=1+1", "검색\x07"]
    assert [row["amount"] for row in rows if row["amount"]] == ["8400", "5600", "-1400"]
    assert [row["vat"] for row in rows if row["vat"]] == ["1260"]


def test_the_workbook_has_numbers_and_no_formula(month, tmp_path):
    month("--output", tmp_path / "december.xlsx")
    file = openpyxl.load_workbook(tmp_path / "december.xlsx")
    header, *rows = file["2026-12"].rows
    titles = [cell.value for cell in header]
    amounts = [row[titles.index("amount")].value for row in rows]
    assert list(filter(None, amounts)) == [1400, 8400, 5600, -1400]
    cells = [cell for sheet in file for row in sheet.rows for cell in row]
    assert {cell.data_type for cell in cells if cell.value == "=1+1"} == {"s"}
    summary = {row[0]: row[-1] for row in file.active.iter_rows(values_only=True)}
    assert (summary["=1+1"], summary["openai"], summary["Total"]) == (8400, 13_860, 15_260)


@pytest.mark.parametrize(
    "name", ["007", "<r><t>a</t></r>", "<r>&</r>", "http://a.example", "김\u3000a"]
)
def test_a_name_stays_text_in_the_workbook(store, name):
    spend(store, ("2026-12-05 10:00", "6", {"user": name}))
    file = openpyxl.load_workbook(io.BytesIO(workbook(statement(store, "user"))))
    for sheet in file:
        assert name in [cell.value for row in sheet.rows for cell in row if not cell.hyperlink]


def test_a_reconciled_file_is_the_statements_invoice(product):
    product.run("reconcile", "upstage", "--file", SAMPLES / "plain-korean.csv", "--rate", "1400")
    text = product.run("statement", "2026-12", "--currency", "KRW", "--rate", "1400").stdout
    assert "Before VAT 0 0 1,421,000 VAT 142,100" in " ".join(text.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("2026-12-05",), "not a month"),
        (("2026-12", "--currency", "KRW"), "Pass --rate"),
        (("2026-12",), "no billed calls and no bills"),
    ],
)
def test_invalid_arguments_are_rejected(product, arguments, message):
    assert message in product.run("statement", *arguments, status=1).stderr


def test_late_usage_is_on_the_invoice_that_google_names(store):
    rows = [
        google_row(f"{day} 20:00:00 UTC", "input", cost, invoice={"month": month})
        for day, cost, month in [
            ("2026-11-30", "1", "202611"),
            ("2026-11-30", "2", "202612"),
            ("2026-12-15", "4", "202612"),
            ("2026-12-31", "8", "202701"),
        ]
    ]
    store_bills(store, [read_google_rows(rows, "gemini")])
    (found,) = statement(store).sections
    assert found.division.amounts.total == 2 + 4
