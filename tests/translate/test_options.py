"""Request options other than messages and schemas."""

import json

import pydantic
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.translate.helpers import (
    HELLO,
    both_targets,
    native,
    refusal,
    text,
    tool,
    translation,
    user,
)
from tests.translate.sdk_types import validate
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.request import read_request
from tokenbook.translate.translation import translate_request

TOOLS = [tool("weather"), tool("clock")]
SAMPLING = {
    "temperature": 0,
    "top_p": 0.5,
    "seed": 7,
    "presence_penalty": 1,
    "logit_bias": {"1": 2},
}


def test_gemini_settings():
    fields = {"max_tokens": 9, "stop": "END", "n": 2, "service_tier": "flex", "user": "u1"}
    body = native("gemini", model="gemini/gemini-2.0-flash", **fields, **SAMPLING)
    validate("gemini", body)
    assert body["serviceTier"] == "flex"
    assert body["generationConfig"] == {
        "temperature": 0,
        "topP": 0.5,
        "seed": 7,
        "presencePenalty": 1,
        "maxOutputTokens": 9,
        "stopSequences": ["END"],
        "candidateCount": 2,
    }
    assert set(body.dropped) == {"logit_bias", "user"}
    assert native("gemini", model="gemini-4-neon", presence_penalty=1).dropped == (
        "presence_penalty",
    )


def test_anthropic_settings():
    fields = {"max_tokens": 5, "max_completion_tokens": 9, "stop": ["END"], "user": "u1", "n": 1}
    body = native("anthropic", model="anthropic/claude-haiku-4-5", **fields, **SAMPLING)
    validate("anthropic", body)
    assert body == {
        "model": "claude-haiku-4-5",
        "max_tokens": 9,
        "messages": [user(text("Hello"))],
        "stop_sequences": ["END"],
        "metadata": {"user_id": "u1"},
    }
    assert set(body.dropped) == set(SAMPLING)
    assert "@" not in native("anthropic", user="a@example.com")["metadata"]["user_id"]


@pytest.mark.parametrize(
    ("model", "stream", "limit"),
    [
        ("claude-sonnet-5", False, 16_384),
        ("claude-sonnet-5", True, 64_000),
        ("claude-opus-4-20250514", True, 32_000),
        ("claude-3-5-haiku-20241022", True, 8192),
    ],
)
def test_anthropic_needs_a_limit(model, stream, limit):
    assert native("anthropic", model=model, stream=stream)["max_tokens"] == limit


def test_paths_and_headers():
    made = translation("gemini", model="models/a/../b?key=1#", stream=True)
    assert made.path == "/v1beta/models/a%2F..%2Fb%3Fkey%3D1%23:streamGenerateContent?alt=sse"
    made = translation("anthropic")
    assert (made.path, made.headers["anthropic-version"]) == ("/v1/messages", "2026-10-21")


def allowed(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("clock")]}}


@pytest.mark.parametrize(
    ("choice", "gemini", "anthropic", "offered"),
    [
        ("auto", {"mode": "AUTO"}, {"type": "auto"}, 2),
        ("none", {"mode": "NONE"}, {"type": "none"}, 2),
        ("required", {"mode": "ANY"}, {"type": "any"}, 2),
        (
            tool("clock"),
            {"mode": "ANY", "allowedFunctionNames": ["clock"]},
            {"type": "tool", "name": "clock"},
            2,
        ),
        (allowed("auto"), {"mode": "AUTO"}, {"type": "auto"}, 1),
        (allowed("required"), {"mode": "ANY"}, {"type": "any"}, 1),
    ],
)
def test_tool_choice(choice, gemini, anthropic, offered):
    names = ["weather", "clock"][-offered:]
    body = native("gemini", tools=TOOLS, tool_choice=choice)
    assert body["toolConfig"] == {"functionCallingConfig": gemini}
    assert body["tools"] == [{"functionDeclarations": [{"name": name} for name in names]}]
    body = native("anthropic", tools=TOOLS, tool_choice=choice)
    assert body["tool_choice"] == anthropic
    empty = {"type": "object", "properties": {}}
    assert body["tools"] == [{"name": name, "input_schema": empty} for name in names]


def test_one_call_at_a_time():
    fields = {"tools": TOOLS, "parallel_tool_calls": False}
    choice = native("anthropic", **fields)["tool_choice"]
    assert choice == {"type": "auto", "disable_parallel_tool_use": True}
    assert native("gemini", **fields).dropped == ("parallel_tool_calls",)


@pytest.mark.parametrize(
    ("model", "effort", "config", "is_dropped"),
    [
        ("gemini-2.0-flash", "high", None, True),
        ("gemini-2.0-flash", "none", None, False),
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}, False),
        ("gemini-2.5-flash", "low", {"thinkingBudget": 1024}, False),
        ("gemini-2.5-flash", "medium", {"thinkingBudget": 8192}, False),
        ("gemini-2.5-pro", "high", {"thinkingBudget": 24_576}, False),
        ("gemini-2.5-pro", "none", {"thinkingBudget": 128}, True),
        ("gemini-3-flash-preview", "minimal", {"thinkingLevel": "MINIMAL"}, False),
        ("gemini-3-flash-preview", "max", {"thinkingLevel": "HIGH"}, False),
        ("gemini-3-pro-preview", "medium", {"thinkingLevel": "HIGH"}, False),
        ("gemini-4-neon", "none", {"thinkingLevel": "LOW"}, True),
        ("gemini-4-neon", "xhigh", {"thinkingLevel": "XHIGH"}, False),
        ("gemini-flash-latest", "medium", {"thinkingLevel": "MEDIUM"}, False),
    ],
)
def test_gemini_reasoning(model, effort, config, is_dropped):
    body = native("gemini", model=model, reasoning_effort=effort)
    validate("gemini", body)
    assert body.get("generationConfig", {}).get("thinkingConfig") == config
    assert body.dropped == ("reasoning_effort",) * is_dropped


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


@pytest.mark.parametrize(
    ("model", "effort", "fields", "thinking", "level", "is_dropped"),
    [
        ("claude-3-5-haiku-20241022", "low", {}, None, None, True),
        ("claude-sonnet-4-20250514", "medium", {}, budget(8192), None, False),
        ("claude-haiku-4-5", "high", {"max_tokens": 4000}, budget(3000), None, False),
        ("claude-haiku-4-5", "high", {"max_tokens": 1025}, budget(1024), None, False),
        ("claude-haiku-4-5", "high", {"max_tokens": 1024}, None, None, True),
        ("claude-haiku-4-5", "low", {"tools": TOOLS, "tool_choice": "required"}, None, None, True),
        ("claude-opus-4-6", "xhigh", {}, {"type": "adaptive"}, "max", False),
        ("claude-opus-4-7", "xhigh", {}, {"type": "adaptive"}, "xhigh", False),
        ("claude-sonnet-5", "minimal", {}, {"type": "adaptive"}, "low", False),
        ("claude-sonnet-5", "none", {}, {"type": "disabled"}, None, False),
        ("claude-sonnet-5-5", "none", {}, {"type": "between_tools"}, None, False),
        ("claude-opus-5-5", "none", {}, {"type": "adaptive"}, "low", True),
    ],
)
def test_anthropic_reasoning(model, effort, fields, thinking, level, is_dropped):
    body = native("anthropic", model=model, reasoning_effort=effort, **fields)
    validate("anthropic", body)
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, level)
    assert body.dropped == ("reasoning_effort",) * is_dropped


@both_targets
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": True}, "logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [tool(), tool("a b")]}, "tools[1].function.name"),
        ({"tools": [tool(parameters={"type": "array"})]}, "tools[0].function.parameters.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": pydantic.BaseModel}, "response_format"),
        ({"model": ""}, "model"),
    ],
)
def test_rejections_name_the_field(target, fields, param):
    assert refusal(target, **fields).param == param


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"service_tier": "flex"}, "service_tier"),
        ({"modalities": ["image"]}, "modalities"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"model": "claude-opus-5-5", "tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"model": "anthropic/"}, "model"),
    ],
)
def test_what_anthropic_cannot_honour(fields, param):
    assert refusal("anthropic", **fields).param == param


def test_a_wrong_value_is_answered_with_the_choices_and_not_quoted():
    message = str(refusal("gemini", reasoning_effort="sk-secret"))
    assert "high, low, max, medium, minimal, none, xhigh" in message
    assert "sk-secret" not in message


@both_targets
def test_every_field_that_openai_defines_is_known_and_null_means_unset(target):
    names = CompletionCreateParamsStreaming.__annotations__.keys() - {"model", "messages"}
    unset = dict.fromkeys(names)
    body = json.dumps({"model": "m", "messages": [HELLO], **unset}).encode()
    assert read_request(body).decoded is not None
    assert native(target, **unset, min_p=None) == native(target)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", "body"),
        (b"[]", "body"),
        (b'{"model": "\xff"}', "body"),
        (b'{"model": "m", "metadata": ' + b"[" * 100_000, "body"),
        (b'{"messages": []}', "model"),
        (b'{"model": "%b"}' % (b"m" * 257), "model"),
        (b'{"model": "m", "stream": "yes"}', "stream"),
    ],
    ids=range(7),
)
def test_a_body_that_cannot_be_routed(body, param):
    with pytest.raises(Untranslatable) as raised:
        read_request(body)
    assert raised.value.param == param


def test_text_cut_inside_an_emoji_is_still_sent():
    request = read_request(rb'{"model": "m", "messages": [{"role": "user", "content": "a\ud83d"}]}')
    body = json.loads(translate_request(request, "gemini", "m").body)
    assert body["contents"][0]["parts"] == [{"text": "a\ufffd"}]


@pytest.mark.parametrize(
    ("target", "damage"),
    [
        ("anthropic", {"temperature": 1}),
        ("anthropic", {"messages": [user({"type": "text"})]}),
        ("anthropic", {"messages": [user(text("a", mood="glad"))]}),
        ("anthropic", {"tools": [{"name": "f"}]}),
        ("gemini", {"model": "m"}),
        ("gemini", {"contents": [{"parts": [{"txt": "a"}]}]}),
        ("gemini", {"generationConfig": {"maxTokens": 1}}),
    ],
)
def test_the_check_against_sdk_types_can_fail(target, damage):
    with pytest.raises((pydantic.ValidationError, AssertionError)):
        validate(target, native(target) | damage)
