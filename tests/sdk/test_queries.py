"""`tokenbook.record` and `tokenbook.report`, with no command run in between."""

from datetime import date
from decimal import Decimal

import openai
import pytest

import tokenbook
from tests.support import responses
from tests.support.responses import TIME
from tests.support.sdks import ask_chat


@pytest.fixture
def recorded(product):
    tokenbook.record(responses.chat("a"), provider="openai", feature="<b>chat</b>", user=17)
    tokenbook.record(responses.chat("b", "unlisted"), provider="openai", time=TIME)
    return product


def test_report_matches_the_command(recorded):
    found = tokenbook.report("feature", since=date(2026, 12, 20), tz="Asia/Seoul")
    asked = "--by", "feature", "--since", "2026-12-20", "--tz", "Asia/Seoul"
    assert found.to_json() == recorded.report(*asked)
    assert f"{found}\n" == recorded.run("report", *asked).stdout
    assert [row["cost_usd"] for row in found["rows"]] == [Decimal("0.003"), None]


@pytest.mark.parametrize(
    ("where", "calls"),
    [({"user": 17}, 1), ({"user": None}, 1), ({"user": [17, None]}, 2), ("user!=17", 1)],
)
def test_report_filters(recorded, where, calls):
    assert tokenbook.report(where=where).total["calls"] == calls


def test_in_a_notebook_tags_stay_text(recorded):
    page = tokenbook.report("feature")._repr_html_()
    assert ("&lt;b&gt;chat" in page, "<b>" in page) == (True, False)
    assert "Not priced: 1 of 2" in page


def test_a_dataframe_has_no_floats_and_no_made_up_zeros(recorded):
    frame = tokenbook.report("model").to_dataframe()
    assert list(frame["cost_usd"]) == [Decimal("0.003"), None]
    assert frame["input_tokens"].sum() == 2000
    assert frame["reasoning_tokens"].isna().all()
    assert tokenbook.report(where={"user": "nobody"}).to_dataframe().empty


def test_a_recorded_response_counts_in_its_block_and_joins_the_tracked_one(tracked, provider):
    provider.answer = responses.answer_chats
    with tokenbook.tags(feature="seen") as spent:
        reply = ask_chat(openai.OpenAI(base_url=provider.url, api_key="k"), False)
        assert tokenbook.record(reply, provider="openai").cost_usd == Decimal("0.003")
    assert [(call.source, call.feature) for call in tracked.rows()] == [("track", "seen")]
    assert spent.calls == tracked.rows()


def test_counts_that_would_be_underpriced_are_not_accepted_unchanged(product):
    printed = {"provider": "openai", "model": responses.MODEL}
    langchains = {"input_tokens": 100, "output_tokens": 10, "input_token_details": {"audio": 100}}
    with pytest.raises(tokenbook.TokenbookError, match="'audio' is no provider's own count"):
        tokenbook.record(langchains, **printed)
    with pytest.raises(tokenbook.TokenbookError, match="service_tier= would only be a tag"):
        tokenbook.record(responses.chat_usage(), service_tier="flex", **printed)
    call = tokenbook.record({"prompt_tokens": 1000, "completion_tokens": None}, **printed)
    assert (call.output_tokens, call.cost_status) == (None, "partial")
