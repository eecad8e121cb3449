"""A failure is an error in OpenAI's shape: never an answer, and never a traceback."""

import asyncio
import copy
import json
import random
import sys

import pytest

from tests.support.strict_providers import TOOLS
from tests.translate.helpers import (
    HELLO,
    MODELS,
    anthropic_reply,
    both_targets,
    call,
    calling,
    gemini_reply,
    result,
    sse,
    streamed,
    text,
    translation,
    user,
)
from tests.translate.test_responses import CALL, EVENTS, USE
from tests.translate.test_schemas import Owner, wanting
from tokenbook import translate
from tokenbook.translate.errors import Untranslatable, retry_after
from tokenbook.translate.request import read_request
from tokenbook.translate.translation import for_compatible_host, translate_request

ERRORS = {
    "gemini": {"error": {"code": 429, "message": "Slow down", "status": "RESOURCE_EXHAUSTED"}},
    "anthropic": {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down"}},
}
CODES = {"gemini": "RESOURCE_EXHAUSTED", "anthropic": "rate_limit_error"}
REPLIES = {
    "gemini": gemini_reply({"text": "a"}, CALL),
    "anthropic": anthropic_reply(text("a"), USE),
}


def stated(target):
    fields = {"message": "Slow down", "type": "rate_limit_error", "param": None}
    return {"error": fields | {"code": CODES[target]}}


def replied(target, status, body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    status, reply = translation(target).response(status, body)
    return status, json.loads(reply)


def assert_failed(chunks):
    *before, last = chunks
    assert last["error"]["message"]
    assert not any(choice["finish_reason"] for chunk in before for choice in chunk["choices"])


@both_targets
@pytest.mark.parametrize("status", [429, 200])
def test_a_provider_error_is_converted_to_openais_format(target, status):
    assert replied(target, status, ERRORS[target]) == (429, stated(target))
    assert replied(target, status, [ERRORS[target]]) == (429, stated(target))


@both_targets
@pytest.mark.parametrize("body", [b"", b"<html>sk-secret</html>", b"\xff", b"[]", b"{}", b"null"])
@pytest.mark.parametrize(("status", "ours"), [(200, 502), (302, 502), (413, 413), (529, 529)])
def test_an_error_body_with_no_message_is_not_quoted(target, body, status, ours):
    got, reply = replied(target, status, body)
    assert got == ours
    assert reply["error"]["message"].startswith("tokenbook: ")
    assert "sk-secret" not in reply["error"]["message"]


def test_a_prompt_that_is_too_long_has_openais_code():
    error = {"type": "invalid_request_error", "message": "prompt is too long: 9 tokens > 8 maximum"}
    assert replied("anthropic", 400, {"error": error})[1]["error"]["code"] == (
        "context_length_exceeded"
    )


def test_geminis_delay_is_rounded_up():
    assert retry_after(b'{"error": {"details": [{"retryDelay": "34.2s"}]}}') == "35"
    assert retry_after(json.dumps(ERRORS["gemini"]).encode()) is None


@both_targets
def test_an_error_ends_a_stream(target):
    events = EVENTS[target]
    chunks = streamed(target, sse(events[:-1]), sse([ERRORS[target]]), sse(events[-1:]))
    assert_failed(chunks)
    assert chunks[-1] == stated(target)


def test_gemini_can_write_its_error_outside_any_event():
    error = json.dumps(ERRORS["gemini"], indent=2).encode()
    assert streamed("gemini", sse(EVENTS["gemini"]), error)[-1] == stated("gemini")


@both_targets
@pytest.mark.parametrize("cut", [False, True])
def test_a_stream_that_ends_early_never_looks_complete(target, cut):
    body = sse(EVENTS[target])
    for end in range(len(body) - 2):
        assert_failed(streamed(target, body[:end], cut=cut))


def test_only_a_clean_close_ends_geminis_stream():
    body = sse(EVENTS["gemini"])
    assert_failed(streamed("gemini", body, cut=True))
    assert streamed("gemini", body.rstrip())[-1] == "[DONE]"


@both_targets
@pytest.mark.parametrize("garbage", [b"data: {\n\n", b"<html>\n\n", b"data: 7\n\n"])
def test_an_unreadable_event_is_not_skipped(target, garbage):
    assert_failed(streamed(target, sse(EVENTS[target][:1]), garbage, sse(EVENTS[target][1:])))


def test_an_oversized_event_ends_the_stream_with_an_error():
    chunks = streamed("gemini", b"data: ", b"a" * (64 * 2**20))
    assert "too large" in chunks[-1]["error"]["message"]


@both_targets
def test_the_python_functions_raise_on_failure(target):
    whole, stream = (getattr(translate, f"from_{target}{end}") for end in ("", "_stream"))
    for fail, status in [
        (lambda: whole(ERRORS[target]), 429),
        (lambda: whole(object()), 502),
        (lambda: list(stream([*EVENTS[target][:-1], ERRORS[target]])), 429),
        (lambda: list(stream(EVENTS[target][:-1])), 502),
        (lambda: list(stream(["text"])), 502),
    ]:
        with pytest.raises(translate.FailedReply) as raised:
            fail()
        assert raised.value.status == status


@both_targets
def test_an_async_stream_gives_what_a_plain_one_does(target):
    stream = getattr(translate, f"from_{target}_stream")

    async def collect(events):
        async def arriving():
            for event in events:
                yield event

        return [(chunk["choices"], chunk["usage"]) async for chunk in stream(arriving())]

    plain = [(chunk["choices"], chunk["usage"]) for chunk in stream(EVENTS[target])]
    assert asyncio.run(collect(EVENTS[target])) == plain
    with pytest.raises(translate.FailedReply, match="ended before"):
        asyncio.run(collect(EVENTS[target][:-1]))


def test_a_key_that_google_quotes_is_left_out():
    error = {"code": 403, "message": "Consumer 'api_key:AIza-1_x' has been suspended."}
    with pytest.raises(translate.FailedReply) as raised:
        translate.from_gemini({"error": error})
    assert str(raised.value) == "Consumer 'api_key:...' has been suspended."


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(document, chance):
    document = copy.deepcopy(document)
    holder, key = chance.choice(list(places(document)))
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice([None, True, -1, 1.5, "", "x", [], [[]], [{}], {}, {"a": {}}])
    return document


@both_targets
def test_any_damaged_request_is_translated_or_rejected_by_name(target):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    request = {
        "model": MODELS[target],
        "messages": [user(text("a"), picture), calling(call("a__tbg")), result("a__tbg")],
        "tools": TOOLS[:1],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "reasoning_effort": "low",
        **wanting(Owner.model_json_schema()),
    }
    chance, outcomes = random.Random(4), set()
    for _ in range(3000):
        try:
            read = read_request(json.dumps(damaged(request, chance)).encode())
            assert json.loads(for_compatible_host(read, "m"))["model"] == "m"
            outcomes.add(type(json.loads(translate_request(read, target, MODELS[target]).body)))
        except Untranslatable as refusal:
            assert refusal.param
            outcomes.add(Untranslatable)
    assert outcomes == {dict, Untranslatable}


@both_targets
def test_any_damaged_response_is_an_answer_or_an_error(target):
    chance = random.Random(5)
    for _ in range(1500):
        status, reply = replied(target, 200, damaged(REPLIES[target], chance))
        assert ("choices" if status == 200 else "error") in reply
        *before, last = streamed(target, sse(damaged(EVENTS[target], chance)))
        assert last == "[DONE]" or "error" in last
        assert all("choices" in chunk for chunk in before)


@both_targets
def test_nesting_near_pythons_limit(target):
    request = json.dumps({"model": "m", "messages": [HELLO], "tools": TOOLS, "x": None})
    reply = (
        json.dumps(REPLIES[target]).replace("functionCall", "other").replace("tool_use", "other")
    )
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        nested = "[" * depth + "]" * depth
        try:
            read = read_request(request.replace('["city"]', nested).encode())
            assert nested.encode() in translate_request(read, target, "m").body
        except Untranslatable as refusal:
            assert "deep" in str(refusal)
        status, _ = translation(target).response(200, reply.replace("null", nested).encode())
        assert status in (200, 502)
