"""What is held for a request. The invented card has $2 in and $10 out, for a million tokens."""

import json
from decimal import Decimal
from itertools import chain

import pytest

import tokenbook
from tests.support import corpus
from tests.support.replies import MODEL
from tokenbook.budgets.estimate import hold_for
from tokenbook.core.budget import HoldSettings
from tokenbook.core.call import Call
from tokenbook.core.money import usd
from tokenbook.operations.books import load_prices
from tokenbook.wire.ceiling import ceiling_of
from tokenbook.wire.prompt_size import prompt_size
from tokenbook.wire.request import read_request

GUESSES = HoldSettings()


def hold(book, request, api="chat", provider="upstage", start=None):
    body = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode()
    asked = read_request(body)
    named = {"provider": provider, "api": api, "model": asked.model_name or MODEL}
    start = start or Call(id="", time_ms=0, recorded_ms=0, source="", endpoint="", **named)
    return hold_for(book, start, ceiling_of(start.provider, start.api, asked, body, GUESSES))


def text(tokens):
    return [{"role": "user", "content": "abc" * tokens}]


@pytest.mark.parametrize(
    ("api", "request_", "dollars"),
    [
        pytest.param("chat", {"max_tokens": 100_000}, "1", id="cap"),
        pytest.param("chat", {"max_completion_tokens": 50_000, "n": 2}, "1", id="each-choice"),
        pytest.param("chat", {"max_tokens": "100000"}, "1", id="cap-as-text"),
        pytest.param("chat", {}, "0.08192", id="no-cap"),
        pytest.param("chat", {"max_tokens": -1}, "0.08192", id="negative-cap-is-none"),
        pytest.param("chat", {"max_output_tokens": 1}, "0.08192", id="another-apis-cap-is-none"),
        pytest.param("chat", {"max_tokens": 100_000, "service_tier": "priority"}, "2", id="tier"),
        pytest.param("responses", {"max_output_tokens": 100_000}, "1", id="responses"),
        pytest.param("converse", {"inferenceConfig": {"maxTokens": 100_000}}, "1", id="converse"),
        pytest.param(
            "generate_content",
            {"generationConfig": {"maxOutputTokens": 25_000, "candidateCount": 4}},
            "1",
            id="gemini",
        ),
        pytest.param("embeddings", {"input": "abc" * 100_000}, "0.2", id="no-output"),
        pytest.param("chat", {"max_tokens": 1, "messages": text(150_000)}, "0.3", id="prompt"),
        pytest.param(
            "chat", {"max_tokens": 100_000, "messages": text(250_000)}, "2.5", id="long-context"
        ),
        pytest.param(
            "messages",
            {"max_tokens": 1, "messages": text(100_000), "cache_control": {"ttl": "1h"}},
            "0.4",
            id="cache-write",
        ),
        pytest.param(
            "responses",
            {"max_output_tokens": 1, "previous_response_id": "resp_1"},
            "0.064",
            id="stored-conversation",
        ),
        pytest.param(
            "responses",
            {"max_output_tokens": 1, "tools": [{"type": "web_search"}]},
            "0.116",
            id="five-searches-their-results-and-the-tool-preamble",
        ),
        pytest.param(
            "batch",
            {"requests": [{"params": {"model": MODEL, "max_tokens": 100_000}}] * 3},
            "1.5",
            id="batch",
        ),
    ],
)
def test_hold(home, api, request_, dollars):
    held = usd(hold(load_prices(home), request_, api).nanos)
    # The rest is the request's own JSON, and the providers' preamble.
    assert Decimal(dollars) <= held <= Decimal(dollars) * Decimal("1.01") + Decimal("0.002")


def test_a_free_model_needs_no_hold_and_an_unknown_one_has_none(home):
    book = load_prices(home)
    assert hold(book, {"model": "llama3"}, provider="ollama").nanos == 0
    assert hold(book, {"model": "brand-new"}) is None


def test_an_image_counts_as_one_and_the_same_bytes_in_a_text_do_not():
    image = "data:image/png;base64," + "AAAA" * 300_000

    def tokens(part):
        return prompt_size(json.dumps({"content": [part]}).encode(), GUESSES).tokens

    assert 5000 < tokens({"type": "image_url", "image_url": {"url": image}}) < 5100
    assert tokens({"type": "text", "text": json.dumps({"url": image})}) > 400_000


@corpus.needs_corpus
def test_few_real_calls_cost_more_than_their_hold(tmp_path):
    book, held = load_prices(tmp_path), []
    for exchange in chain.from_iterable(map(corpus.recordings, corpus.FILES)):
        if not (exchange["request"] and exchange["expect"]):
            continue
        call, *others = tokenbook.meter(exchange) or [None]
        if call and call.creates and call.cost_status in ("priced", "estimated") and not others:
            found = hold(book, exchange["request"], start=call)
            held += [call.cost_nanos <= found.nanos] if found else []
    assert len(held) > 3000
    assert sum(held) > 0.99 * len(held)
