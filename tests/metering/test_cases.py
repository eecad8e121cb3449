import json
from decimal import Decimal

import pytest

from tests.support.product import CASES, Product

EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    product = Product(tmp_path_factory.mktemp("cases"))
    (product.home / "tokenbook.toml").write_bytes((CASES / "tokenbook.toml").read_bytes())
    product.run("import", CASES / "exchanges.jsonl")
    return product.report("--by", "feature"), product.calls()


@pytest.mark.parametrize("name", EXPECTED)
def test_each_case_is_metered_as_expected(imported, name):
    report, calls = imported
    (row,) = (row for row in report["rows"] if row["feature"] == name)
    for field, expected in EXPECTED[name].items():
        if field.endswith("_status"):
            assert {call[field] for call in calls if call["feature"] == name} == {expected}
        elif field != "rule":
            assert row[field] == expected, EXPECTED[name]["rule"]


def test_the_total_is_the_sum_of_the_cases(imported):
    total = imported[0]["total"]
    assert total["calls"] == sum(case["calls"] for case in EXPECTED.values())
    assert Decimal(total["cost_usd"]) == sum(Decimal(c["cost_usd"] or 0) for c in EXPECTED.values())
