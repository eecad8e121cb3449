import pytest

import tokenbook
from tests.support.corpus import needs_corpus, recordings

pytestmark = needs_corpus
FILES = ["openai-chat", "openai-responses", "anthropic-messages", "gemini-generate", "upstage"]


@pytest.mark.parametrize("name", FILES)
def test_every_count_is_read_as_labelled(name):
    for recording in recordings(name):
        (call,) = tokenbook.meter(recording)
        expected = recording["expect"]
        if expected is None:
            assert call.usage_status in ("missing", "pending"), recording["id"]
            assert (call.input_tokens, call.cost_usd) == (None, None), recording["id"]
        else:
            assert call.usage_status == "final", recording["id"]
            assert {field: getattr(call, field) for field in expected} == expected, recording["id"]


def test_a_refused_request_costs_nothing():
    for recording in recordings("errors"):
        calls = tokenbook.meter(recording)
        counts_tokens = "count" in recording["url"].rpartition("/")[2].lower()
        expected = [] if counts_tokens else [("none", 0, recording["status"])]
        assert [(c.usage_status, c.cost_usd, c.status) for c in calls] == expected, recording["id"]
