"""Which key goes with a translated call, and where the in-process client sends the rest."""

import json

import openai
import pytest

import tokenbook
from tests.support import strict_providers
from tests.support.replies import MODEL, answer_chats
from tests.support.sdks import PROMPT
from tokenbook.capture.chat.dispatch import Refused, dispatch, read_chat
from tokenbook.capture.chat.models import ModelRoutes
from tokenbook.operations.books import load_prices


def headers_for(home, model, key):
    """Nothing is sent: these are the headers that would be."""
    book = load_prices(home)
    request = read_chat(json.dumps({"model": model, "messages": PROMPT}).encode())
    plan = dispatch(ModelRoutes(book, book.settings.accounts()), request)
    return dict(plan.headers([("OpenAI-Organization", "org-1"), ("anthropic-beta", "b")], key))


@pytest.mark.parametrize(
    ("model", "key"), [("gemini/m", "sk-proj-1"), ("gpt-5.4", "sk-ant-1"), ("claude-x", "AIza1")]
)
def test_one_providers_key_is_not_sent_to_another(home, model, key):
    with pytest.raises(Refused) as refusal:
        headers_for(home, model, key)
    assert (refusal.value.status, key in refusal.value.body.decode()) == (401, False)


def test_a_token_stays_a_bearer_and_openais_headers_stay_behind(home):
    headers = headers_for(home, "claude-x", "sk-ant-oat01-1")
    assert (headers["authorization"], headers["anthropic-beta"]) == ("Bearer sk-ant-oat01-1", "b")
    assert "OpenAI-Organization" not in headers


def test_a_key_for_each_provider(product, provider, monkeypatch):
    product.point_at(provider.url)
    provider.answer = strict_providers.either
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("GEMINI_API_KEY", "for-gemini")
    client = openai.OpenAI(http_client=tokenbook.http_client(keys={"anthropic": "for-anthropic"}))
    for target in ("gemini", "anthropic"):
        client.chat.completions.create(model=f"{target}/{MODEL}", messages=PROMPT)
    gemini, anthropic = (visit.headers for visit in provider.visits)
    assert (gemini["x-goog-api-key"], anthropic["x-api-key"]) == ("for-gemini", "for-anthropic")
    assert "for-openai" not in f"{gemini}{anthropic}"
    with pytest.raises(tokenbook.TokenbookError, match="Did you mean 'gemini'"):
        tokenbook.http_client(keys={"gemni": "k"})


def test_the_clients_own_base_url_serves_what_names_no_other_provider(product, provider):
    provider.answer = answer_chats
    options = {"base_url": f"{provider.url}/own/v1", "http_client": tokenbook.http_client()}
    client = openai.OpenAI(api_key="k", **options)
    client.chat.completions.create(model=MODEL, messages=PROMPT)
    client.responses.create(model=MODEL, input="a")
    assert [v.path for v in provider.visits] == ["/own/v1/chat/completions", "/own/v1/responses"]
    assert [call.api for call in product.rows()] == ["chat", "responses"]
