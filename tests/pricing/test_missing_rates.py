"""A missing rate makes a cost estimated or unknown, never exact."""

from decimal import Decimal

import pytest

import tokenbook
from tests.support import responses
from tests.support.responses import chat, chat_usage, exchange, gemini_usage, generated
from tokenbook.services.context import open_context

pytestmark = pytest.mark.usefixtures("home")


def configure(home, text):
    with (home / "tokenbook.toml").open("a") as file:
        file.write(text)


def metered(url, body, **fields):
    (call,) = tokenbook.meter(exchange(url, body, **fields))
    return call


def outcome(call):
    return call.cost_usd, call.cost_status


def test_a_reseller_of_grok_does_not_state_a_price_of_zero():
    body = chat(usage=chat_usage(cost_in_usd_ticks=0))
    call = metered("https://a.services.ai.azure.com/openai/v1/chat/completions", body)
    assert call.cost_usd == Decimal("0.003")


def test_tokens_of_a_model_billed_by_time_are_not_free_alone():
    usage = {"type": "tokens", "input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    url = "https://api.openai.com/v1/audio/transcriptions"
    assert outcome(metered(url, {"usage": usage}, model="whisper-1")) == (None, "unknown")


def test_a_model_listed_with_no_price_is_not_free():
    call = metered("https://api.cerebras.ai/v1/chat/completions", chat(model="qwen-3-coder-480b"))
    assert outcome(call) == (None, "unknown")


def test_a_users_text_rate_is_not_used_for_separately_priced_media(home):
    model = "gemini-2.5-flash-image"
    configure(home, f'[[prices]]\nprovider = "gemini"\nmodel = "{model}"\ninput = 1\noutput = 2')
    drawn = [{"modality": "IMAGE", "tokenCount": 1000}]
    usage = gemini_usage(1000, 1000, 0, candidatesTokensDetails=drawn)
    call = metered(responses.gemini_url(model), generated(model=model, usage=usage))
    assert outcome(call) == (Decimal("0.001") + Decimal("0.03"), "estimated")


@pytest.mark.parametrize(("prompt", "status"), [(200_000, "priced"), (300_000, "estimated")])
def test_a_users_price_with_no_long_context_rate_is_an_estimate(home, prompt, status):
    configure(home, '[[prices]]\nprovider = "openai"\nmodel = "gpt-5.4"\ninput = 1\noutput = 0')
    call = metered(responses.CHAT_URL, chat(model="gpt-5.4", usage=chat_usage(prompt)))
    assert outcome(call) == (Decimal(prompt) / 10**6, status)


@pytest.mark.parametrize(("model", "usd"), [("4-5", "0.0045"), ("4-6", "0.00495")])
def test_only_recent_claude_models_cost_more_in_the_us(home, model, usd):
    configure(home, '[providers.anthropic]\nregion = "us"')
    call = metered(responses.MESSAGES_URL, responses.message(model=f"claude-sonnet-{model}"))
    assert outcome(call) == (Decimal(usd), "priced")


def test_a_region_that_is_set_later_reaches_a_reprice(home):
    call = metered("https://a.openai.azure.com/openai/v1/chat/completions", chat(model="gpt-5.4"))
    configure(home, '[providers.azure]\nregion = "global"')
    with open_context(home) as context:
        statuses = call.cost_status, context.prices.reprice(call).cost_status
    assert statuses == ("estimated", "priced")


def test_a_bedrock_call_is_repriced_by_the_model_of_its_url(home):
    configure(home, '[[free]]\nprovider = "bedrock"\nmodel = "global.*"')
    url = "https://bedrock-runtime.us-east-1.amazonaws.com/model/global.anthropic.claude-x/invoke"
    call = metered(url, responses.message(model="claude-x"))
    with open_context(home) as context:
        assert (call.billing, context.prices.reprice(call)) == ("free", call)


def test_annotated_pages_have_their_own_rate(home):
    configure(home, '[[prices]]\nprovider = "mistral"\nmodel = "m"\npage = 1\npage_annotated = 3')
    asked = {"model": "m", "document_annotation_format": {"type": "json_schema"}}
    body = {"model": "m", "usage_info": {"pages_processed": 2}}
    assert metered("https://api.mistral.ai/v1/ocr", body, request=asked).cost_usd == 6


def test_a_local_model_with_a_users_price_is_not_free(home):
    configure(home, '[[prices]]\nprovider = "ollama"\nmodel = "m"\ninput = 1\noutput = 1')
    url = "http://localhost:11434/v1/chat/completions"
    assert [metered(url, chat(model=name)).cost_usd for name in "mn"] == [Decimal("0.0011"), 0]


def test_a_path_that_is_free_at_openai_can_be_billed_elsewhere():
    assert tokenbook.meter(exchange("https://api.openai.com/v1/conversations", {})) == []
    assert outcome(metered("https://api.mistral.ai/v1/conversations", {})) == (None, "unknown")


def test_an_images_output_with_empty_details_is_an_image():
    usage = {"input_tokens": 0, "output_tokens": 1000, "output_tokens_details": {}}
    call = metered("https://api.openai.com/v1/images/generations", {"usage": usage})
    assert [line.kind for line in call.charges] == ["output_image"]
