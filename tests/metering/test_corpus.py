from decimal import Decimal

import pytest

import tokenbook
from tests.support.corpus import FILES, needs_corpus, recordings

pytestmark = needs_corpus
NANO = Decimal("1e-9")


def summed(calls, field):
    known = [value for call in calls if (value := getattr(call, field)) is not None]
    return sum(known) if known else None


@pytest.mark.parametrize("name", FILES)
def test_every_count_is_read_as_labelled(name):
    for recording in recordings(name):
        calls, expected = tokenbook.meter(recording), recording["expect"]
        statuses = {call.usage_status for call in calls}
        if expected is None:
            assert statuses <= {"missing", "pending", "none"}, recording["id"]
            continue
        # A label leaves out the counts that cannot be true.
        doubtful = "input_tokens" not in expected and ("output_tokens" in expected or not expected)
        assert statuses == {"final"} or (calls and doubtful), recording["id"]
        for field, value in expected.items():
            if field == "model":
                assert {call.model for call in calls} == {value}, recording["id"]
            elif field == "billed_usd":
                assert summed(calls, "cost_usd") == Decimal(value).quantize(NANO), recording["id"]
            else:
                assert summed(calls, field) == value, (recording["id"], field)


def test_a_rejected_request_costs_nothing():
    for recording in recordings("errors"):
        calls = tokenbook.meter(recording)
        counts_tokens = "count" in recording["url"].rpartition("/")[2].lower()
        expected = [] if counts_tokens else [("none", 0, recording["status"])]
        assert [(c.usage_status, c.cost_usd, c.status) for c in calls] == expected, recording["id"]


@pytest.mark.parametrize("name", FILES)
def test_no_price_is_taken_from_a_response_that_states_none(name):
    for recording in recordings(name):
        if "billed_usd" not in (recording["expect"] or {}):
            stated = [call for call in tokenbook.meter(recording) if call.stated_nanos is not None]
            assert all("is_byok" in call.raw_usage_json for call in stated), recording["id"]
