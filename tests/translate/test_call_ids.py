"""Signatures and thinking blocks survive a round trip through tool-call ids."""

import base64
import json
import random
import re

import pytest

from tests.support import strict_providers as strict
from tests.translate.helpers import (
    HELLO,
    accumulated,
    anthropic_reply,
    both_targets,
    call,
    calling,
    gemini_reply,
    native,
    remembered,
    result,
    text,
    tool,
    user,
)
from tokenbook.translate import FailedReply, from_anthropic, from_anthropic_stream, from_gemini
from tokenbook.translate.request import read_request
from tokenbook.translate.translation import for_compatible_host

THINKING = strict.thinking(0)
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}


def signed(signature, **fields):
    return {"functionCall": {"name": "f", "args": {}, **fields}, "thoughtSignature": signature}


def step(completion):
    message = remembered(completion["choices"][0]["message"])
    return [message, *(result(each["id"]) for each in message["tool_calls"])]


def step_from(target):
    if target == "gemini":
        return step(from_gemini(gemini_reply(signed(strict.signature(0)))))
    return step(from_anthropic(anthropic_reply(*THINKING, text("Hm"), USE, reason="tool_use")))


def test_any_signature_comes_back_exactly():
    chance = random.Random(1)
    signatures = [base64.b64encode(chance.randbytes(size)).decode() for size in range(1, 200)]
    for signature in [*signatures, "url-safe_", "unpadded+/", "=", "서명 __tb"]:
        part = signed(signature, id="native-1")
        messages = step(from_gemini(gemini_reply(part)))
        assert re.fullmatch(r"[\w-]+", messages[1]["tool_call_id"], re.ASCII)
        assert native("gemini", HELLO, *messages)["contents"][1]["parts"] == [part]


def random_blocks(chance):
    def words():
        return "".join(chance.choices('ab 한🤔"\\\n', k=chance.randrange(20))) + "."

    blocks = [{"type": "thinking", "thinking": "", "signature": words()}]
    for at in range(chance.randint(1, 4)):
        for _ in range(chance.randrange(4)):
            thought = {"type": "thinking", "thinking": words(), "signature": words()}
            hidden = {"type": "redacted_thinking", "data": words()}
            blocks.append(chance.choice([text(words()), thought, hidden]))
        blocks.append(USE | {"id": f"toolu_{at}", "input": chance.choice([{}, {"q": words()}])})
    return blocks


@pytest.mark.parametrize("stream", [False, True])
def test_any_order_of_blocks_comes_back_exactly(stream):
    chance = random.Random(2)
    for _ in range(100):
        blocks = random_blocks(chance)
        reply = anthropic_reply(*blocks, reason="tool_use")
        if stream:
            completion = accumulated(
                from_anthropic_stream(strict.anthropic_events(reply))
            ).to_dict()
        else:
            completion = from_anthropic(reply)
        assert native("anthropic", HELLO, *step(completion))["messages"][1]["content"] == blocks


def test_thinking_stays_first_even_if_the_client_edits_or_moves_the_text():
    message, answer = step_from("anthropic")
    edited = [message | {"content": "Edited"}]
    moved = [{"role": "assistant", "content": "Edited"}, message | {"content": None}]
    for messages in (edited, moved):
        turns = native("anthropic", HELLO, *messages, answer)["messages"]
        assert turns[1]["content"] == [*THINKING, text("Edited"), USE]


@both_targets
def test_earlier_turns_never_change(target):
    messages, before = [HELLO], []
    for origin in ("gemini", "anthropic", "anthropic", "gemini"):
        messages += [*step_from(origin), {"role": "assistant", "content": "So"}, HELLO]
        body = native(target, *messages)
        turns = body.get("contents") or body["messages"]
        assert turns[: len(before)] == before
        assert not body.dropped
        before = turns


@both_targets
def test_a_damaged_id_loses_its_state_and_says_so(target):
    message, answer = step_from(target)
    whole = answer["tool_call_id"]
    start = whole.index("__tb") + 5
    cut = [whole[:end] for end in range(start, len(whole))]
    flipped = [whole[:at] + "é" + whole[at + 1 :] for at in range(start + 8, len(whole), 11)]
    for damaged in cut + flipped:
        body = native(target, HELLO, message | {"tool_calls": [call(damaged)]}, result(damaged))
        assert body.dropped == ("tool_call_state",)
        assert not re.search("thinking|__tb|[+]{2}", json.dumps(body))


def test_googles_own_way_to_carry_a_signature_is_read():
    carrying = call("a") | {"extra_content": {"google": {"thought_signature": "AAAA"}}}
    turns = native("gemini", HELLO, calling(carrying), result("a"))["contents"]
    assert turns[1]["parts"][0]["thoughtSignature"] == "AAAA"


def test_thinking_before_a_new_system_message_is_dropped_for_new_models():
    messages = [HELLO, *step_from("anthropic"), {"role": "system", "content": "New rule"}]
    assert native("anthropic", *messages)["messages"][1]["content"][:2] == THINKING
    body = native("anthropic", *messages, model="claude-opus-5-5")
    assert body["messages"][1]["content"] == [text("Hm"), USE]
    assert body.dropped == ("tool_call_state",)


def test_state_is_limited_in_size():
    assert step(from_gemini(gemini_reply(signed("A" * 4 * 2**20))))
    with pytest.raises(FailedReply, match="4 MiB"):
        from_gemini(gemini_reply(signed("A" * (4 * 2**20 + 4))))


def for_host(*messages, model="m", cache_markers=False, **fields):
    body = json.dumps({"model": "m", "messages": messages, **fields}).encode()
    return json.loads(for_compatible_host(read_request(body), model, cache_markers))


@both_targets
@pytest.mark.parametrize("fields", [{}, {"provider": {"only": ["x"]}}])
def test_state_is_stripped_for_a_compatible_host(target, fields):
    message, answer = step_from(target)
    ours = {"reasoning_content": "Hm", "native_parts": [{"part": {"citations": []}}]}
    theirs = calling(call("functions.x:0__tbd" + "y" * 50)) | {"reasoning_content": "Mine"}
    sent = for_host(HELLO, message | ours, answer, theirs, **fields)
    plain = answer["tool_call_id"].partition("__tb")[0]
    assert len(plain) <= 40
    (made,) = message["tool_calls"]
    messages = [HELLO, message | {"tool_calls": [made | {"id": plain}]}, result(plain), theirs]
    assert sent == {"model": "m", "messages": messages, **fields}


@pytest.mark.parametrize("place", ["part", "message", "tool", "request"])
def test_cache_markers_are_stripped_unless_the_host_accepts_them(place):
    def request(place):
        marker = {place: {"cache_control": {"type": "ephemeral"}}}
        schema = {"properties": {"cache_control": {"type": "string"}}}
        message = user(text("a", **marker.get("part", {}))) | marker.get("message", {})
        tools = [tool(parameters=schema) | marker.get("tool", {})]
        return message, {"tools": tools, **marker.get("request", {})}

    (marked, fields), (bare, bare_fields) = request(place), request(None)
    assert for_host(marked, **fields) == {"model": "m", "messages": [bare], **bare_fields}
    kept = for_host(marked, cache_markers=True, **fields)
    assert kept == {"model": "m", "messages": [marked], **fields}


def test_other_values_reach_a_compatible_host_byte_for_byte():
    values = rb'"messages":[7, {"content": "\u00e9 __tb", "tool_calls": 1}],"x":[1.10, 1e999]'
    body = b'{"model":"openai/m",%b}' % values
    assert for_compatible_host(read_request(body), "openai/m").count(values) == 1
    assert for_compatible_host(read_request(body), "m") == b'{"model":"m",%b}' % values


def test_a_frameworks_placeholder_does_not_replace_the_signature():
    message, answer = step_from("gemini")
    extra = {"google": {"thought_signature": strict.SKIP_SIGNATURE}}
    message["tool_calls"][0]["extra_content"] = extra
    turns = native("gemini", HELLO, message, answer)["contents"]
    assert turns[1]["parts"][0]["thoughtSignature"] == strict.signature(0)
