"""Short ways to write requests and native responses, and to read results with the real SDKs."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tokenbook.translate import Untranslatable, to_anthropic, to_gemini
from tokenbook.translate.request import read_request
from tokenbook.translate.translation import translate_request

MODELS = {"gemini": "gemini-3-flash-preview", "anthropic": "claude-sonnet-4-6"}
HELLO = {"role": "user", "content": "Hello"}
both_targets = pytest.mark.parametrize("target", MODELS)


def native(target, *messages, **fields):
    request = {"model": MODELS[target], "messages": list(messages or [HELLO]), **fields}
    return (to_gemini if target == "gemini" else to_anthropic)(request)


def refusal(target, *messages, **fields):
    with pytest.raises(Untranslatable) as raised:
        native(target, *messages, **fields)
    assert raised.value.param in str(raised.value)
    return raised.value


def translation(target, **fields):
    request = {"model": MODELS[target], "messages": [HELLO], **fields}
    return translate_request(read_request(json.dumps(request).encode()), target, request["model"])


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def call(call_id, name="weather", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name="weather", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def gemini_reply(*parts, reason="STOP", usage=None):
    candidate = {"content": {"role": "model", "parts": list(parts)}}
    if reason:
        candidate["finishReason"] = reason
    counts = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    head = {"responseId": "r1", "modelVersion": "gemini-3-flash-preview"}
    return {"candidates": [candidate], "usageMetadata": counts if usage is None else usage, **head}


def anthropic_reply(*blocks, reason="end_turn", usage=None):
    usage = {"input_tokens": 10, "output_tokens": 5} if usage is None else usage
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6"}
    return {**head, "content": list(blocks), "stop_reason": reason, "usage": usage}


def sse(events, ending="\n\n"):
    frames = (f"data: {json.dumps(event, ensure_ascii=False)}{ending}" for event in events)
    return "".join(frames).encode()


def payloads(stream):
    lines = [line[5:].strip() for line in stream.splitlines() if line.startswith(b"data:")]
    return [line.decode() if line == b"[DONE]" else json.loads(line) for line in lines]


def streamed(target, *pieces, cut=False, include_usage=True):
    options = {"include_usage": include_usage}
    stream = translation(target, stream=True, stream_options=options).stream()
    return payloads(b"".join([*map(stream.feed, pieces), stream.close(cut)]))


def accumulated(chunks):
    """What the OpenAI SDK makes of these chunks, each parsed as its client does."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        if chunk != "[DONE]":
            state.handle_chunk(ChatCompletionChunk.construct(**chunk))
    return state.current_completion_snapshot


def remembered(message):
    """An assistant's message, as kept by a client that drops unknown fields."""
    calls = [
        call(each["id"], each["function"]["name"], each["function"]["arguments"])
        for each in message.get("tool_calls") or ()
    ]
    return calling(*calls, content=message.get("content"))
