"""The quick form of `python -m faults`, and proof that each rule of its audit can fail."""

import dataclasses
import sys
from decimal import Decimal

import pytest
from msgspec.structs import replace

if sys.platform != "linux":
    pytest.skip("it limits other processes' files, as only Linux can", allow_module_level=True)

import uvloop

from faults.audit import audit
from faults.caller import STUCK, WHOLE
from faults.disks import FileSizeLimit
from faults.run import run
from faults.script import FATES
from faults.upstream import Visit


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    return uvloop.run(run(folder, FileSizeLimit(), sys.executable, seed=7, calls=2500, kills=6))


def broken(evidence, **changes):
    found = audit(dataclasses.replace(evidence, **changes))
    return {rule: examples[:3] for rule, examples in found.items() if examples}


def test_the_books_are_right_after_every_kind_of_fault(evidence):
    assert broken(evidence) == {}


def test_the_faults_were_felt(evidence):
    assert evidence.kills == 6 and len(evidence.faults) == 6
    assert {visit.call.fate for visit in evidence.visits} == set(FATES)
    assert {WHOLE, "402", "502", "503"} <= set(evidence.outcomes.values())
    assert any("stopped while" in (row.usage_note or "") for row in evidence.rows)


@pytest.fixture(scope="module")
def answered(evidence):
    """A row whose caller got the whole reply, and all the others."""
    owed = {n for n, seen in evidence.outcomes.items() if seen == WHOLE} - evidence.past_saving
    row = next(r for r in evidence.rows if r.usage_status == "final" and int(r.session) in owed)
    return row, [other for other in evidence.rows if other is not row]


def test_the_audit_finds_a_dropped_row_and_a_doubled_one(evidence, answered):
    row, others = answered
    assert set(broken(evidence, rows=others)) == {"lost", "unsound"}
    assert set(broken(evidence, rows=[*others, row, row])) == {"doubled", "unsound"}


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"output_tokens": 1}, "wrong"),
        ({"cost_usd": Decimal("0.000000001")}, "wrong"),
        ({"cost_usd": Decimal(0)}, "free"),
        ({"usage_status": "none"}, "free"),
        ({"usage_status": "missing"}, "unfinished"),
        ({"usage_status": "pending"}, "pending"),
        ({"session": "-1"}, "invented"),
    ],
)
def test_the_audit_finds_a_changed_row(evidence, answered, change, rule):
    row, others = answered
    assert rule in broken(evidence, rows=[*others, replace(row, **change)])


def test_the_audit_finds_a_resent_request_a_passed_budget_and_a_stuck_caller(evidence):
    visits = evidence.visits
    assert "resent" in broken(evidence, visits=[*visits, Visit(visits[0].call)])
    as_one_user = [Visit(each.call._replace(allowance="a"), each.sent_counts) for each in visits]
    assert set(broken(evidence, visits=as_one_user)) == {"overspent"}
    assert set(broken(evidence, outcomes=evidence.outcomes | {-1: STUCK})) == {"stuck"}
