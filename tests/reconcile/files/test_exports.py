"""The consoles' exports, and Google's billing export."""

import csv
import os
import re
from datetime import date
from decimal import Decimal

import pytest

from tests.reconcile.files.reading import SAMPLES, by_category, costs, decimals, period, read
from tokenbook.model.errors import InputError

RAW = (SAMPLES / "openai-cost.csv").read_text("utf-8")
REPORT = (SAMPLES / "google-report.csv").read_text("utf-8")


def saved(tmp_path, text):
    (tmp_path / "bill.csv").write_text(text, "utf-8")
    return tmp_path / "bill.csv"


def counts(bill):
    return [(line.tier, line.kind, line.quantity, line.requests) for line in bill.lines]


def test_openai_costs_cover_their_empty_days():
    bill = read("openai-cost.csv", "openai")
    assert (bill.holds, period(bill)) == ("costs", "2026-12-12 to 2026-12-14")
    assert [(x.category, x.model, x.kind, x.quantity, x.cost_nanos) for x in bill.lines] == [
        ("usage", "gpt-5.4", "input", 500_200_000, 1250_500_000_000),
        ("usage", "gpt-5.4", "cache_read", 500_000, 125_000_000),
        ("usage", "gpt-5.4", "output", 0, 0),
        ("other", None, "storage", None, 3_100_000_000),
    ]


def test_openai_counts_do_not_overlap():
    bill = read("openai-usage.csv", "openai")
    assert (bill.holds, period(bill)) == ("counts", "2026-12-12 to 2026-12-14")
    assert counts(bill) == [
        ("standard", "input", 1_000_000, 40),
        ("standard", "cache_read", 200_000, None),
        ("standard", "output", 11_512, None),
        ("batch", "input", 4000, 2),
        ("batch", "cache_write", 1000, None),
        ("batch", "output", 300, None),
    ]


def test_anthropic_costs_are_dollars():
    bill = read("anthropic-cost.csv", "anthropic")
    assert [(x.model, x.kind, x.cost_nanos, x.list_nanos) for x in bill.lines] == [
        ("claude-opus-4-6", "input", 1234_560_000_000, 1371_730_000_000),
        ("claude-opus-4-6", "output", 7_500_000_000, 8_330_000_000),
        ("claude-sonnet-4-6", "cache_read", 150_000_000, 150_000_000),
        (None, "web_search", 400_000_000, 400_000_000),
    ]


def test_anthropic_tokens_of_one_workspace():
    bill = read("anthropic-tokens.csv", "anthropic", "연구")
    assert period(bill) == "2026-12-12 to 2026-12-14"
    assert counts(bill) == [
        ("batch", "input", 1500, None),
        ("batch", "cache_write_1h", 700, None),
        ("batch", "output", 250, None),
        ("batch", "web_search", 40, None),
    ]
    assert bill.notes == ("Rows of other projects were left out: 'Default'.",)


def test_google_report_keeps_credits_apart_and_other_services_out():
    bill = read("google-report.csv", "gemini")
    assert by_category(bill) == decimals(usage="1500.111105", credit="-100")
    assert [line.quantity for line in bill.lines] == [10**9, None, 12_345]
    assert "'Compute Engine'" in bill.notes[0]


@pytest.mark.parametrize(("rows", "tax"), [(3, {"tax": Decimal("140.01")}), (4, {})])
def test_google_reports_tax_is_kept_only_if_no_row_is_left_out(tmp_path, rows, tax):
    subtotal = Decimal("1400.11" if tax else "1400.80")
    footer = {"Subtotal": subtotal, "Tax": "140.01", "Filtered total": subtotal + Decimal("140.01")}
    lines = [*REPORT.splitlines()[:rows], *(f"{',' * 10}{k},{v},{v}" for k, v in footer.items())]
    bill = read(saved(tmp_path, "\n".join(lines)), "gemini")
    assert by_category(bill) == decimals(usage="1500.111105", credit="-100") | tax
    assert any("Tax of 140.01" in note for note in bill.notes) == (not tax)


def test_a_report_without_dates_needs_its_period(tmp_path):
    path = saved(tmp_path, "\n".join(line.partition(",")[2] for line in REPORT.splitlines()))
    with pytest.raises(InputError, match="--since and --until"):
        read(path, "gemini")
    bill = read(path, "gemini", since=date(2026, 12, 1), until=date(2026, 12, 31))
    assert {days for days, _, _ in costs(bill)} == {"2026-12-01 to 2026-12-31"}


@pytest.mark.parametrize("form", ["jsonl", "array", "csv", "csv from Excel"])
def test_google_export_is_in_pacific_days_and_dollars(tmp_path, form):
    text = (SAMPLES / f"google-export.{'csv' if 'csv' in form else 'jsonl'}").read_text("utf-8")
    if form == "array":
        text = f"[{','.join(text.splitlines())}]"
    if "Excel" in form:
        text = text.replace("2026-12-13 03:00:00 UTC", "12/13/2026 3:00")
    assert costs(read(saved(tmp_path, text), "gemini")) == [
        ("2026-12-12", "usage", Decimal("1.5")),
        ("2026-12-12", "credit", Decimal("-0.5")),
        ("2026-12-14", "usage", Decimal("0.1125")),
    ]


@pytest.mark.parametrize(
    ("sample", "provider", "message"),
    [
        ("openai-cost.csv", "anthropic", "OpenAI's cost export, and was given for anthropic"),
        ("anthropic-tokens.csv", "upstage", "`tokenbook reconcile anthropic`"),
        ("google-export.jsonl", "openai", "Google's billing export"),
        ("google-report.csv", "vertex", "no rows for vertex"),
        ("plain.csv", "openai", "Line 2: 'solar-pro4 input' is billed by upstage"),
    ],
)
def test_another_providers_file_is_rejected(sample, provider, message):
    with pytest.raises(InputError, match=message):
        read(sample, provider)


def test_projects_are_known_by_id_or_name():
    assert by_category(read("openai-cost.csv", "openai", "proj_b")) == decimals(other="3.1")
    assert by_category(read("openai-cost.csv", "openai", "shop")) == decimals(usage="1250.625")
    rest = read("openai-cost.csv", "openai", other_projects=frozenset(["proj_a"]))
    assert by_category(rest) == decimals(other="3.1")
    with pytest.raises(InputError, match="'Default', '연구'"):
        read("anthropic-cost.csv", "anthropic", "wrkspc_01")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RAW.replace("1797033600", "1.797E+09"), "Line 2, start_time: '1.797E.09' is not an exact"),
        (RAW.replace("1797033600", "1797066000"), "cut at 2026-12-12 09:00 UTC"),
        (RAW.replace("3.1,usd", ",usd"), "Line 5, amount_value: it is empty"),
        (RAW + "Total,,,,1300.00\n", "its total is 1,300.00, but the rows add up to 1,253.725"),
    ],
    ids=["rounded time", "part of a day", "no amount", "wrong total"],
)
def test_a_damaged_export_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, text), "openai")


@pytest.mark.parametrize("unit", ["Count", "count.", "\uff43\uff4f\uff55\uff4e\uff54"])
def test_a_unit_spelled_another_way(tmp_path, unit):
    bill = read(saved(tmp_path, REPORT.replace(",count,", f",{unit},")), "gemini")
    assert bill.lines[0].quantity == 10**9


@pytest.mark.parametrize(
    ("encoding", "delimiter", "mark"),
    [("utf-8-sig", ",", "."), ("cp949", ",", "."), ("utf-16", "\t", "."), ("utf-8", ";", ",")],
)
@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.glob("*-*.csv")))
def test_saving_a_file_again_changes_nothing(tmp_path, sample, encoding, delimiter, mark):
    provider = sample.partition("-")[0].replace("google", "gemini").replace("plain", "upstage")
    hints = {"rate": Decimal(1400)} if provider == "upstage" else {}
    marks = str.maketrans(".,", ",." if mark == "," else ".,")
    rows = [
        [cell.translate(marks) if re.fullmatch(r"-?[\d.,]+", cell) else cell for cell in row]
        for row in csv.reader((SAMPLES / sample).read_text("utf-8").splitlines())
    ]
    with (tmp_path / sample).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["12월 내역"], [], *rows, []])
    assert read(tmp_path / sample, provider, **hints).lines == read(sample, provider, **hints).lines


def test_a_lost_count_is_not_zero(tmp_path):
    text = (SAMPLES / "anthropic-tokens.csv").read_text("utf-8").replace("1000000", "")
    with pytest.raises(InputError, match="Line 2, usage_input_tokens_no_cache: it is empty"):
        read(saved(tmp_path, text), "anthropic")


def test_the_day_on_which_a_file_was_saved_is_not_finished(tmp_path):
    path = saved(tmp_path, RAW)
    last_day = 1797206400
    os.utime(path, (last_day + 20 * 3600,) * 2)
    assert read(path, "openai").open_from_ms == last_day * 1000
    os.utime(path, (last_day + 48 * 3600,) * 2)
    assert read(path, "openai").open_from_ms is None


def test_a_workspace_may_be_called_total(tmp_path):
    text = (
        "usage_date_utc,model,workspace,token_type,cost_usd\n"
        "2026-12-01,Claude Opus 4.6,Default,output,0.50\n"
        "2026-12-01,Claude Opus 4.6,Total Rewards,output,0.50\n2026-12-01,Day's total,,,1.00"
    )
    assert by_category(read(saved(tmp_path, text), "anthropic")) == decimals(usage="1")


def test_joined_exports_that_overlap_are_not_doubled(tmp_path):
    with pytest.raises(InputError, match="it repeats row 2"):
        read(saved(tmp_path, RAW + RAW), "openai")


def test_googles_export_of_a_utc_month_gets_a_warning(tmp_path):
    text = (SAMPLES / "google-export.csv").read_text("utf-8").replace("12-13 03", "12-01 03")
    assert "begins on 2026-11-30 in Pacific" in read(saved(tmp_path, text), "gemini").notes[-1]
