"""Every recorded Chat request is translated or rejected by name, and every response comes back."""

import json
import re
from collections import Counter

import pytest
from openai.types.chat import ChatCompletion

from tests.support.corpus import FILES, needs_corpus, recordings
from tests.translate.helpers import (
    MODELS,
    accumulated,
    both_targets,
    payloads,
    sse,
    streamed,
    translation,
)
from tests.translate.sdk_types import validate
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.request import read_request
from tokenbook.translate.translation import for_compatible_host, translate_request

# The SDK warns, and goes on, where a value is not in one of its enums.
pytestmark = [needs_corpus, pytest.mark.filterwarnings("error:.*is not a valid")]


def chat_requests():
    exchanges = [each for name in FILES for each in recordings(name)]
    return [e["request"] for e in exchanges if "chat/completions" in e["url"] and e["request"]]


def strings(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


def contents(message):
    """Each text, URL or run of data that a message holds."""
    content = message.get("content") or []
    for part in [{"text": content}] if isinstance(content, str) else content:
        source = part.get("image_url") or part.get("input_audio") or part.get("file")
        if not source:
            yield part["text"]
            continue
        if isinstance(source, dict):
            source = source.get("url") or source.get("data") or source["file_data"]
        if not source.startswith("data:text/"):
            yield source.partition(",")[2] if source.startswith("data:") else source


def field_at(request, path):
    for step in re.findall(r"\w+", path):
        request = request[int(step) if step.isdigit() else step]
    return request


@both_targets
def test_every_recorded_request_is_translated_or_rejected_by_field(target):
    requests, refusals = chat_requests(), Counter()
    for request in requests:
        try:
            made = translate_request(
                read_request(json.dumps(request).encode()), target, MODELS[target]
            )
        except Untranslatable as refusal:
            is_absent = "is required" in str(refusal)
            field_at(request, refusal.param.rpartition(".")[0] if is_absent else refusal.param)
            refusals[re.sub(r"\[\d+]", "[]", str(refusal))] += 1
            continue
        body = json.loads(made.body)
        validate(target, body)
        carried = set(strings(body))
        for message in request["messages"]:
            assert {each for each in contents(message) if each.strip()} <= carried
            assert {each["function"]["name"] for each in message.get("tool_calls") or ()} <= carried
    print(f"\n{target}: {len(requests) - refusals.total()} of {len(requests)} translated")
    print(*(f"{count:5} {why}" for why, count in refusals.most_common()), sep="\n")
    assert len(requests) > 1900
    assert refusals.total() < len(requests) / 3


def test_requests_reach_a_compatible_host_as_they_were():
    for request in chat_requests():
        body = for_compatible_host(read_request(json.dumps(request).encode()), "other", True)
        assert json.loads(body) == request | {"model": "other"}


def events_of(body):
    if not body.lstrip().startswith(("{", "[")):
        return payloads(body.encode())
    document = json.loads(body)
    return document if isinstance(document, list) else [document]


def said_by_gemini(events):
    candidates = [each for event in events for each in event.get("candidates", ())]
    firsts = [each.get("content", {}) for each in candidates if not each.get("index")]
    parts = [part for content in firsts for part in content.get("parts", ())]
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    return text, [(call["name"], call["args"]) for call in calls]


def said_by_anthropic(events):
    blocks = events[0].get("content", [])
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for field in ("text", "partial_json"):
                block[field] = block.get(field, "") + event["delta"].get(field, "")
    uses = [block for block in blocks if block["type"] == "tool_use"]
    inputs = [json.loads(u["partial_json"]) if u.get("partial_json") else u["input"] for u in uses]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    return text, [(use["name"], each) for use, each in zip(uses, inputs, strict=True)]


def completion_from(target, body):
    if not body.lstrip().startswith("{"):
        is_array = body.lstrip().startswith("[")
        chunks = streamed(target, sse(events_of(body)) if is_array else body.encode())
        assert chunks[-1] == "[DONE]"
        return accumulated(chunks)
    status, reply = translation(target).response(200, body.encode())
    assert status == 200
    reply = json.loads(reply)
    if reply["choices"][0]["finish_reason"] in ("pause_turn", "UNEXPECTED_TOOL_CALL"):
        return ChatCompletion.construct(**reply)
    return ChatCompletion.model_validate(reply)


@pytest.mark.parametrize(
    ("target", "file", "said"),
    [
        ("gemini", "gemini-generate", said_by_gemini),
        ("anthropic", "anthropic-messages", said_by_anthropic),
    ],
)
def test_every_recorded_response_is_translated(target, file, said):
    assert len(recordings(file)) > 700
    for exchange in recordings(file):
        completion, expect = completion_from(target, exchange["body"]), exchange["expect"]
        message, usage = completion.choices[0].message, completion.usage
        calls = [each.function for each in message.tool_calls or ()]
        ours = message.content or "", [(each.name, json.loads(each.arguments)) for each in calls]
        assert ours == said(events_of(exchange["body"])), exchange["id"]
        counts = usage and {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.completion_tokens,
            "cache_read_tokens": usage.prompt_tokens_details.cached_tokens,
            "cache_write_tokens": usage.prompt_tokens_details.cache_write_tokens,
            "reasoning_tokens": getattr(usage.completion_tokens_details, "reasoning_tokens", None),
        }
        for name in expect.keys() - {"model"}:
            assert counts[name] == expect[name], exchange["id"]
        assert not usage or usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_errors_keep_their_status_and_message():
    hosts = {"anthropic": "api.anthropic.com", "gemini": "googleapis.com"}
    for target, host in hosts.items():
        exchanges = [each for each in recordings("errors") if host in each["url"]]
        assert exchanges
        for exchange in exchanges:
            status, body = translation(target).response(
                exchange["status"], exchange["body"].encode()
            )
            stated = json.loads(exchange["body"])["error"]["message"]
            assert (status, json.loads(body)["error"]["message"]) == (exchange["status"], stated)
