"""Tool loops against mock providers that validate requests as the real ones do."""

import base64
import json

import anthropic
import httpx
import pytest
from google import genai

from tests.support import strict_providers as strict
from tests.translate.helpers import (
    HELLO,
    MODELS,
    accumulated,
    both_targets,
    payloads,
    remembered,
    result,
    translation,
    user,
)
from tokenbook import translate

KEY_HEADERS = {"gemini": "x-goog-api-key", "anthropic": "x-api-key"}


@pytest.fixture
def http(provider):
    provider.answer = strict.either
    with httpx.Client(base_url=provider.url, verify=False) as client:
        yield client


def post(http, target, made, body=None):
    headers = made.headers | {KEY_HEADERS[target]: strict.KEY}
    return http.post(made.path, headers=headers, content=json.dumps(body) if body else made.body)


def ask(http, target, messages, stream=False):
    options = {"stream": stream, "stream_options": {"include_usage": True}}
    made = translation(target, messages=messages, tools=strict.TOOLS, **options)
    reply = post(http, target, made)
    assert reply.status_code == 200, reply.text
    if not stream:
        return json.loads(made.response(200, reply.content)[1])
    reader = made.stream()
    return accumulated(payloads(reader.feed(reply.content) + reader.close(False))).to_dict()


def answered(completion):
    """The response and its results, which come back in another order than the calls'."""
    message = remembered(completion["choices"][0]["message"])
    results = []
    for each in reversed(message["tool_calls"]):
        name, arguments = each["function"]["name"], json.loads(each["function"]["arguments"])
        results.append(result(each["id"], strict.run_tool(name, arguments)))
    return [message, *results]


@both_targets
@pytest.mark.parametrize("stream", [False, True])
def test_three_turns_of_parallel_calls(http, target, stream):
    messages = [HELLO]
    for _ in strict.ROUNDS:
        completion = ask(http, target, messages, stream)
        assert completion["choices"][0]["finish_reason"] == "tool_calls"
        messages += answered(completion)
    completion = ask(http, target, messages, stream)
    assert completion["choices"][0]["finish_reason"] == "stop"
    assert completion["choices"][0]["message"]["content"] == strict.FINAL_TEXT
    assert completion["usage"] == {
        "prompt_tokens": 1000,
        "completion_tokens": 80,
        "total_tokens": 1080,
        "prompt_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 30},
    }


@pytest.mark.parametrize("targets", [("gemini", "anthropic"), ("anthropic", "gemini")])
def test_a_history_moves_between_providers_and_back(http, targets):
    messages = [HELLO]
    for target in targets:
        messages += answered(ask(http, target, messages))
    for target in targets:
        assert ask(http, target, messages)["choices"][0]["message"]["content"] == strict.FINAL_TEXT


def split_results(turns, field):
    turns.append({"role": "user", field: [turns[-1][field].pop()]})


def part(body, turn, at):
    return body["contents"][turn]["parts"][at]


def block(body, at):
    return body["messages"][1]["content"][at]


DAMAGE = {
    "gemini": {
        "missing a thought_signature": lambda b: part(b, 1, 1).pop("thoughtSignature"),
        "corrupted": lambda b: part(b, 1, 1).update(thoughtSignature="AAAA"),
        "corrupted thought": lambda b: part(b, 1, 1).update(thoughtSignature=strict.SKIP_SIGNATURE),
        "as many responses": lambda b: split_results(b["contents"], "parts"),
        "name cannot be empty": lambda b: part(b, 2, 0)["functionResponse"].update(name=""),
        "another function": lambda b: b["contents"][2]["parts"][0]["functionResponse"].update(
            name="clock"
        ),
        "too long": lambda b: part(b, 1, 1)["functionCall"].update(id="x" * 65),
        "unknown field": lambda b: b.update(model="gemini"),
    },
    "anthropic": {
        "expected a thinking": lambda b: b["messages"][1].update(
            content=b["messages"][1]["content"][2:]
        ),
        "invalid signature": lambda b: block(b, 0).update(signature="AAAA"),
        "in thinking block": lambda b: block(b, 0).update(thinking="edited"),
        "in the next turn": lambda b: split_results(b["messages"], "content"),
        "at least 1 character": lambda b: block(b, 3).update(name=""),
        "id is not valid": lambda b: block(b, 3).update(id="functions.weather:0"),
        "temperature": lambda b: b.update(temperature=0.5),
    },
}


@pytest.mark.parametrize(("target", "why"), [(t, why) for t in DAMAGE for why in DAMAGE[t]])
def test_the_providers_reject(http, target, why):
    messages = [HELLO, *answered(ask(http, target, [HELLO]))]
    made = translation(target, messages=messages, tools=strict.TOOLS)
    body = json.loads(made.body)
    assert post(http, target, made, body).status_code == 200
    DAMAGE[target][why](body)
    reply = post(http, target, made, body)
    assert reply.status_code == 400
    assert why in reply.json()["error"]["message"]


@pytest.mark.parametrize(("target", "status"), [("gemini", 400), ("anthropic", 401)])
def test_the_providers_want_their_own_key_header(http, target, status):
    made = translation(target)
    (others,) = set(KEY_HEADERS.values()) - {KEY_HEADERS[target]}
    headers = made.headers | {others: strict.KEY}
    reply = http.post(made.path, headers=headers, content=made.body)
    assert reply.status_code == status
    assert KEY_HEADERS[target] in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_google_client_takes_our_contents(provider, stream):
    provider.answer = strict.gemini
    client = genai.Client(api_key=strict.KEY, http_options={"base_url": provider.url})
    picture = bytes(range(256))
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    messages = [
        {"role": "system", "content": "Be brief."},
        user({"type": "image_url", "image_url": {"url": url}}),
    ]
    tools = [{"function_declarations": [{"name": "weather"}, {"name": "clock"}]}]
    for _ in range(3):
        contents, system = translate.gemini_contents(messages)
        config = {"system_instruction": system, "tools": tools}
        arguments = {"model": MODELS["gemini"], "contents": contents, "config": config}
        if stream:
            chunks = client.models.generate_content_stream(**arguments)
            completion = accumulated(translate.from_gemini_stream(chunks)).to_dict()
        else:
            completion = translate.from_gemini(client.models.generate_content(**arguments))
        messages += answered(completion)
    assert messages[-1]["content"] == strict.FINAL_TEXT
    assert completion["usage"]["total_tokens"] == 1080
    sent = json.loads(provider.visits[-1].body)
    assert sent["systemInstruction"]["parts"] == [{"text": "Be brief."}]
    assert base64.urlsafe_b64decode(part(sent, 0, 0)["inlineData"]["data"]) == picture


@pytest.mark.parametrize("way", ["whole", "events", "helper"])
def test_the_anthropic_client_takes_our_body(provider, way):
    provider.answer = strict.anthropic
    client = anthropic.Anthropic(base_url=provider.url, api_key=strict.KEY)
    messages = [HELLO]
    for _ in range(3):
        request = {"model": "anthropic/claude-sonnet-4-6", "messages": messages}
        body = translate.to_anthropic(request | {"tools": strict.TOOLS})
        if way == "whole":
            completion = translate.from_anthropic(client.messages.create(**body))
        else:
            opened = (
                client.messages.stream(**body)
                if way == "helper"
                else client.messages.create(**body, stream=True)
            )
            with opened as events:
                completion = accumulated(translate.from_anthropic_stream(events)).to_dict()
        messages += answered(completion)
    assert messages[-1]["content"] == strict.FINAL_TEXT
    assert completion["model"] == "claude-sonnet-4-6"
    assert completion["usage"]["total_tokens"] == 1080
