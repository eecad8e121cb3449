"""Native responses, whole and streamed, in OpenAI's shape."""

import json
import random
from itertools import pairwise

import pytest
from google.genai import types
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.strict_providers import anthropic_events, thinking
from tests.translate.helpers import (
    accumulated,
    anthropic_reply,
    both_targets,
    gemini_reply,
    payloads,
    sse,
    streamed,
    text,
    translation,
)
from tokenbook.translate import from_anthropic, from_gemini, from_gemini_stream

CALL = {"functionCall": {"id": "c1", "name": "weather", "args": {"city_name": "서울", "x": None}}}
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": CALL["functionCall"]["args"]}
EVENTS = {
    "gemini": [
        gemini_reply({"text": "Hm", "thought": True}, {"text": "안녕\u2028"}, reason=None),
        gemini_reply({"text": "🤔\n\n"}, reason=None),
        gemini_reply(CALL | {"thoughtSignature": "AAAA"}),
    ],
    "anthropic": list(
        anthropic_events(
            anthropic_reply(*thinking(0), text("안녕\u2028🤔\n\n"), USE, reason="tool_use")
        )
    ),
}


def both_ways(target, reply):
    """The completion, after checking that the response's stream adds up to the same."""
    whole = (from_gemini if target == "gemini" else from_anthropic)(reply)
    events = [reply] if target == "gemini" else anthropic_events(reply)
    added_up = accumulated(streamed(target, sse(events))).to_dict()
    assert added_up.get("usage") == whole["usage"]
    for ours, theirs in zip(whole["choices"], added_up["choices"], strict=True):
        assert ours["finish_reason"] == theirs["finish_reason"]
        assert ours["message"]["content"] == theirs["message"].get("content")
    return whole


@pytest.mark.parametrize(
    ("target", "reply", "reason"),
    [
        ("gemini", gemini_reply({"text": "a"}), "stop"),
        ("gemini", gemini_reply(CALL), "tool_calls"),
        ("gemini", gemini_reply(CALL, reason="MAX_TOKENS"), "length"),
        ("gemini", gemini_reply(reason="CONTINUATION"), "length"),
        ("gemini", gemini_reply(reason="RECITATION"), "content_filter"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "content_filter"),
        ("gemini", gemini_reply(reason="MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        ("anthropic", anthropic_reply(text("a"), reason="stop_sequence"), "stop"),
        ("anthropic", anthropic_reply(USE, reason="tool_use"), "tool_calls"),
        ("anthropic", anthropic_reply(reason="model_context_window_exceeded"), "length"),
        ("anthropic", anthropic_reply(reason="refusal"), "content_filter"),
        ("anthropic", anthropic_reply(reason="pause_turn"), "pause_turn"),
    ],
)
def test_finish_reasons(target, reply, reason):
    assert both_ways(target, reply)["choices"][0]["finish_reason"] == reason


def test_gemini_usage_counts_thoughts_and_tool_prompts():
    counts = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "toolUsePromptTokenCount": 7}
    counts |= {"candidatesTokenCount": 20, "thoughtsTokenCount": 30, "totalTokenCount": 157}
    completion = both_ways("gemini", gemini_reply({"text": "a"}, usage=counts))
    usage = ChatCompletion.model_validate(completion).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (107, 50, 157)
    assert usage.prompt_tokens_details.cached_tokens == 60
    assert usage.completion_tokens_details.reasoning_tokens == 30


def test_anthropic_usage_counts_the_cache_and_does_not_guess_at_reasoning():
    counts = {"input_tokens": 5, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 40}
    reply = anthropic_reply(text("a"), usage=counts | {"output_tokens": 20})
    assert both_ways("anthropic", reply)["usage"] == {
        "prompt_tokens": 105,
        "completion_tokens": 20,
        "total_tokens": 125,
        "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 40},
    }


@pytest.mark.parametrize(
    ("target", "usage"),
    [
        ("gemini", {"trafficType": "ON_DEMAND"}),
        ("gemini", {"promptTokenCount": 10}),
        ("gemini", {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 12}),
        ("gemini", {"promptTokenCount": -1, "candidatesTokenCount": 5}),
        ("anthropic", {"input_tokens": 10}),
        ("anthropic", {"output_tokens": 10}),
        ("anthropic", {"input_tokens": "many", "output_tokens": 1}),
    ],
)
def test_unknown_usage_is_null_and_the_answer_still_comes(target, usage):
    build, part = (
        (gemini_reply, {"text": "a"}) if target == "gemini" else (anthropic_reply, text("a"))
    )
    completion = both_ways(target, build(part, usage=usage))
    assert (completion["choices"][0]["message"]["content"], completion["usage"]) == ("a", None)


def test_running_counts_are_not_passed_off_as_totals():
    chunks = [gemini_reply({"text": "a"}, reason=None), gemini_reply({"text": "b"}, usage={})]
    assert accumulated(from_gemini_stream(chunks)).usage is None
    chunks.append({"usageMetadata": {"promptTokenCount": 9, "totalTokenCount": 9}})
    assert accumulated(from_gemini_stream(chunks)).usage.total_tokens == 9


@both_targets
@pytest.mark.parametrize("ending", ["\n\n", "\r\n\r\n"])
def test_a_stream_is_the_same_wherever_it_is_cut(target, ending):
    def timeless(chunks):
        return [chunk if chunk == "[DONE]" else chunk | {"created": 0} for chunk in chunks]

    body = b": a comment\n\n" + sse(EVENTS[target], ending)
    expected = timeless(streamed(target, body))
    for chunk in expected[:-1]:
        ChatCompletionChunk.model_validate(chunk)
    message = accumulated(expected).choices[0].message
    assert message.content == "안녕\u2028🤔\n\n"
    assert message.reasoning_content in ("Hm", thinking(0)[0]["thinking"])
    assert json.loads(message.tool_calls[0].function.arguments) == USE["input"]
    chance = random.Random(3)
    for count in [*range(1, 150), len(body) - 1]:
        cuts = [0, *sorted(chance.sample(range(1, len(body)), count)), len(body)]
        pieces = [body[start:end] for start, end in pairwise(cuts)]
        assert timeless(streamed(target, *pieces)) == expected


@both_targets
def test_text_is_passed_on_at_once_and_usage_only_if_asked_for(target):
    stream = translation(target, stream=True).stream()
    early = payloads(stream.feed(sse(EVENTS[target][:-1])))
    assert accumulated(early).choices[0].message.content == "안녕\u2028🤔\n\n"
    assert accumulated(early).choices[0].finish_reason is None
    *chunks, done = payloads(stream.feed(sse(EVENTS[target][-1:])) + stream.close(False))
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in early + chunks)
    assert stream.close(False) == b""


def test_geminis_stop_before_running_code_is_not_the_end():
    code = {"executableCode": {"language": "PYTHON", "code": "1"}}
    assert "error" in streamed("gemini", sse([gemini_reply(code)]))[-1]
    chunks = streamed("gemini", sse([gemini_reply(code), gemini_reply({"text": "One"})]))
    message = accumulated(chunks).choices[0].message
    assert (message.content, message.native_parts) == ("One", [{"index": 0, "part": code}])
    assert json.dumps(chunks).count('"stop"') == 1


def test_several_candidates():
    reply = gemini_reply({"text": "a"})
    second = gemini_reply({"text": "b"}, reason="MAX_TOKENS")["candidates"][0]
    reply["candidates"].insert(0, second | {"index": 1})
    choices = both_ways("gemini", reply)["choices"]
    said = [(each["message"]["content"], each["finish_reason"]) for each in choices]
    assert said == [("a", "stop"), ("b", "length")]


def test_parts_with_no_openai_equivalent_become_native_parts():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    cited = text("a", citations=[{"url": "https://example.com"}])
    reply = anthropic_reply(search, cited)
    added_up = accumulated(streamed("anthropic", sse(anthropic_events(reply)))).to_dict()
    for completion in (from_anthropic(reply), added_up):
        message = completion["choices"][0]["message"]
        assert not message.get("tool_calls")
        parts = [each["part"] for each in message["native_parts"]]
        assert parts == [search, {"citations": cited["citations"]}]
    refused = anthropic_reply(reason="refusal") | {"stop_details": {"explanation": "No."}}
    assert from_anthropic(refused)["choices"][0]["message"]["refusal"] == "No."


@pytest.mark.parametrize(
    "dump", [lambda r: r, lambda r: r.model_dump(), lambda r: r.to_json_dict()]
)
def test_googles_objects_and_their_dumps(dump):
    reply = gemini_reply({"inlineData": {"mimeType": "image/png", "data": "++//"}}, CALL)
    completion = from_gemini(dump(types.GenerateContentResponse.model_validate(reply)))
    message = completion["choices"][0]["message"]
    assert message["images"][0]["image_url"]["url"] == "data:image/png;base64,++//"
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == USE["input"]
    assert (completion["id"], completion["usage"]["total_tokens"]) == ("r1", 15)
    assert "native_parts" not in message
