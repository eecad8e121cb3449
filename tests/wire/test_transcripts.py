"""Transcripts of made-up responses, and of recorded ones compared with what the SDKs read."""

import base64
import gzip
import json
import random

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.support import responses
from tests.support.corpus import needs_corpus, recordings
from tests.support.responses import sse
from tokenbook.model.transcript import Turn
from tokenbook.wire.formats.openai_responses import RESPONSES
from tokenbook.wire.framing import JsonLines
from tokenbook.wire.request import PromptLayout
from tokenbook.wire.transcripts import answer_turns, prompt_turns

ANSWER = [
    Turn("assistant", "reasoning", "Let me see."),
    Turn("assistant", "text", "서울 is next."),
    Turn("assistant", "tool_call", '{"city":"Seoul"}', "weather"),
]
THOUGHT, TEXT, ARGUMENTS = (turn.text for turn in ANSWER)
CITY = {"city": "Seoul"}


def halves(text, make):
    return [make(text[:4]), make(text[4:])]


def chat_stream():
    def call(**function):
        return {"tool_calls": [{"index": 0, "function": function}]}

    deltas = [
        *halves(THOUGHT, lambda text: {"reasoning_content": text}),
        *halves(TEXT, lambda text: {"content": text}),
        call(name="weather"),
        *halves(ARGUMENTS, lambda text: call(arguments=text)),
    ]
    return sse([*({"choices": [{"index": 0, "delta": delta}]} for delta in deltas), "[DONE]"])


def block_stream(prefix, opening, blocks):
    events = []
    for index, (block, kind, field, text) in enumerate(blocks):
        events.append({"type": f"{prefix}start", "index": index, opening: block})
        for half in halves(text, str):
            delta = {"type": kind, field: half}
            events.append({"type": f"{prefix}delta", "index": index, "delta": delta})
    return sse(events)


def responses_stream():
    events = []
    for index, (item, kind, text) in enumerate([
        ({"type": "reasoning"}, "reasoning_summary_text", THOUGHT),
        ({"type": "message", "role": "assistant"}, "output_text", TEXT),
        ({"type": "function_call", "name": "weather"}, "function_call_arguments", ARGUMENTS),
    ]):  # fmt: skip
        events.append({"type": "response.output_item.added", "output_index": index, "item": item})
        for half in halves(text, str):
            events.append({"type": f"response.{kind}.delta", "output_index": index, "delta": half})
    return sse(events)


def converse_stream():
    def event(index, delta):
        return b":event-type", b"contentBlockDelta", {"contentBlockIndex": index, "delta": delta}

    start = {"contentBlockIndex": 2, "start": {"toolUse": {"name": "weather"}}}
    return responses.aws_events(
        *halves(THOUGHT, lambda text: event(0, {"reasoningContent": {"text": text}})),
        event(0, {"reasoningContent": {"signature": "opaque"}}),
        *halves(TEXT, lambda text: event(1, {"text": text})),
        (b":event-type", b"contentBlockStart", start),
        *halves(ARGUMENTS, lambda text: event(2, {"toolUse": {"input": text}})),
    )


GEMINI_EVENTS = [
    responses.generated(part=part)
    for part in (
        *halves(THOUGHT, lambda text: {"text": text, "thought": True}),
        *halves(TEXT, lambda text: {"text": text}),
        {"functionCall": {"name": "weather", "args": CITY}, "thoughtSignature": "opaque"},
    )
]
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
TOOL_USE = {"type": "tool_use", "name": "weather", "input": {}}
CHAT_MESSAGE = {"reasoning": THOUGHT, "content": TEXT, "tool_calls": [{"function": FUNCTION}]}
RESPONSES_BY_FORM = {
    "chat": {"choices": [{"message": CHAT_MESSAGE}]},
    "chat-stream": chat_stream(),
    "responses": responses.response(output=[
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
        {"type": "message", "content": [{"type": "output_text", "text": TEXT}]},
        {"type": "function_call"} | FUNCTION,
    ]),
    "responses-stream": responses_stream(),
    "messages": responses.message(content=[
        {"type": "thinking", "thinking": THOUGHT, "signature": "opaque"},
        {"type": "text", "text": TEXT},
        TOOL_USE | {"input": CITY},
    ]),
    "messages-stream": block_stream("content_block_", "content_block", [
        ({"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", THOUGHT),
        ({"type": "text", "text": ""}, "text_delta", "text", TEXT),
        (TOOL_USE, "input_json_delta", "partial_json", ARGUMENTS),
    ]),
    "interactions-stream": block_stream("step.", "step", [
        ({"type": "thought"}, "thought_summary", "content", THOUGHT),
        ({"type": "model_output"}, "text", "text", TEXT),
        ({"type": "function_call", "name": "weather"}, "arguments_delta", "arguments", ARGUMENTS),
    ]),
    "gemini-stream": sse(GEMINI_EVENTS),
    "gemini-array": GEMINI_EVENTS,
    "converse": {"output": {"message": {"role": "assistant", "content": [
        {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
        {"text": TEXT},
        {"toolUse": {"name": "weather", "input": CITY}},
    ]}}},
    "converse-stream": converse_stream(),
}  # fmt: skip


def encoded(reply):
    text = reply if isinstance(reply, str | bytes) else json.dumps(reply)
    return text if isinstance(text, bytes) else text.encode()


@pytest.mark.parametrize("encoding", [None, "gzip"])
@pytest.mark.parametrize("form", RESPONSES_BY_FORM)
def test_every_form_gives_the_same_turns_byte_by_byte(form, encoding):
    body = (
        gzip.compress(encoded(RESPONSES_BY_FORM[form]))
        if encoding
        else encoded(RESPONSES_BY_FORM[form])
    )
    assert answer_turns((body[at : at + 1] for at in range(len(body))), encoding) == (ANSWER, True)


def test_a_stream_cut_inside_an_event_keeps_what_came_before():
    body = chat_stream().encode()
    cut = body[: body.index(b"tool_calls")]
    assert answer_turns([cut], None) == (ANSWER[:2], False)


def test_calls_that_share_an_index_are_distinguished_by_their_ids():
    calls = [{"index": 0, "id": name, "function": FUNCTION} for name in "ab"]
    body = sse({"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls)
    assert answer_turns([body.encode()], None)[0] == [ANSWER[2], ANSWER[2]]


def test_text_that_comes_both_as_a_delta_and_whole_is_kept_once():
    def event(delta, so_far):
        return {"choices": [{"delta": {"content": delta}, "message": {"content": so_far}}]}

    stream = sse([event(TEXT[:4], TEXT[:4]), event(TEXT[4:], TEXT), event("", TEXT)])
    for reply in (stream, event("", TEXT)):
        assert answer_turns([encoded(reply)], None)[0] == [ANSWER[1]]


def test_ollamas_lines_are_joined():
    lines = halves(TEXT, lambda text: json.dumps({"message": {"content": text}}).encode() + b"\n")
    assert answer_turns(lines, None, JsonLines)[0] == [ANSWER[1]]


def test_an_error_is_the_answer():
    body = encoded({"error": {"message": "Too long.", "type": "invalid_request_error"}})
    assert answer_turns([body], None)[0] == [Turn("assistant", "error", "Too long.")]


def test_a_prompt_keeps_its_words_and_none_of_its_media_or_tool_definitions():
    signed = "https://files.example/a.png?sig=opaque"
    request = {
        "tools": [
            {"type": "mcp", "server_label": "crm", "authorization": "opaque"},
            {"type": "function", "function": {"name": "weather", "description": "opaque"}},
            {"functionDeclarations": [{"name": "clock"}]},
        ],
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": signed}}]},
            {"parts": [{"inlineData": {"mimeType": "audio/wav", "data": "opaque"}}]},
            {"role": "assistant"} | CHAT_MESSAGE,
            {"role": "tool", "content": "Sunny"},
            {"role": "user", "content": [{"type": "tool_result", "content": "Windy"}]},
            {"type": "function_call_output", "output": "Cold"},
            {"type": "invented_later", "payload": "opaque"},
        ],
    }
    layout = PromptLayout(tools=("tools",), system=("systemInstruction",), messages=("messages",))
    assert prompt_turns(request, layout) == [
        Turn("system", "tools", "crm, weather, clock"),
        Turn("system", "text", "Be brief."),
        Turn("user", "media", "[image]"),
        Turn("user", "media", "[audio/wav]"),
        *ANSWER,
        *(Turn("tool", "tool_result", text) for text in ("Sunny", "Windy", "Cold")),
        Turn("user", "media", "[invented_later]"),
    ]


def corrupted(value, chance):
    if chance.random() < 0.08:
        return chance.choice([None, 1, "x", [], [[1]], {}, {"type": []}, True])
    if isinstance(value, dict):
        return {name: corrupted(inner, chance) for name, inner in value.items()}
    return [corrupted(inner, chance) for inner in value] if isinstance(value, list) else value


def events_of(body):
    return [json.loads(line[5:]) for line in body.split("\n") if line.startswith("data: {")]


def test_values_of_the_wrong_type_cause_no_error(caplog):
    chance = random.Random(3)
    for reply in [r for r in RESPONSES_BY_FORM.values() if not isinstance(r, bytes)] * 60:
        events = corrupted(events_of(reply) if isinstance(reply, str) else [reply], chance)
        body = sse([json.dumps(events)] if not isinstance(events, list) else events)
        turns = answer_turns([body.encode()], None)[0] + prompt_turns(
            {"input": events}, RESPONSES.prompt
        )
        assert all(type(turn.text) is str for turn in turns)
    assert not caplog.records


def recorded_answer(exchange):
    body = exchange.get("body", "").encode() or base64.b64decode(exchange["body_base64"])
    turns, is_read = answer_turns([body], None)
    assert is_read, exchange["id"]
    return turns


def text_of(turns, kind="text"):
    return "".join(turn.text for turn in turns if turn.kind == kind)


def streams(name):
    found = [(e, events_of(e["body"])) for e in recordings(name) if e["request"].get("stream")]
    assert len(found) > 100
    return [(exchange, events) for exchange, events in found if events]


@needs_corpus
def test_real_chat_streams_read_as_in_openais_sdk():
    for exchange, events in streams("openai-chat"):
        if "/chat/" not in exchange["url"]:
            continue
        state = ChatCompletionStreamState()
        for event in events:
            state.handle_chunk(ChatCompletionChunk.construct(**event))
        messages = [choice.message for choice in state.current_completion_snapshot.choices]
        turns = recorded_answer(exchange)
        assert text_of(turns) == "".join(m.content or m.refusal or "" for m in messages)
        calls = [c.function for m in messages for c in m.tool_calls or ()]
        calls += [m.function_call for m in messages if m.function_call]
        found = [(turn.name, turn.text) for turn in turns if turn.kind == "tool_call"]
        assert found == [(call.name, call.arguments) for call in calls], exchange["id"]


@needs_corpus
def test_real_responses_read_as_their_last_event_or_if_cut_as_their_deltas():
    for exchange in recordings("openai-responses"):
        events = events_of(exchange["body"])
        if exchange["method"] == "POST" and events and events[-1]["type"] == "response.completed":
            parts = [p for o in events[-1]["response"]["output"] for p in o.get("content") or ()]
            text = "".join(p.get("text") or p.get("refusal", "") for p in parts)
            deltas = sse(e for e in events[:-1] if not e["type"].endswith(".done"))
            adding = ("response.output_text.delta", "response.refusal.delta")
            streamed = "".join(e["delta"] for e in events if e["type"] in adding)
            assert text_of(recorded_answer({"id": "", "body": deltas})) == streamed, exchange["id"]
            assert text_of(recorded_answer(exchange)) == text, exchange["id"]


@needs_corpus
def test_real_anthropic_streams_lose_no_delta():
    for exchange, events in streams("anthropic-messages"):
        deltas, turns = [event.get("delta", {}) for event in events], recorded_answer(exchange)
        assert text_of(turns, "reasoning") == "".join(d.get("thinking", "") for d in deltas)
        text = "".join(d.get("text") or d.get("content") or "" for d in deltas)
        assert text_of(turns) == text, exchange["id"]
        arguments = "".join(d.get("partial_json", "") for d in deltas)
        assert text_of(turns, "tool_call") == arguments, exchange["id"]
