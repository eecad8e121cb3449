"""The same answer in each provider's wire format. `%x` is replaced by a unique response id."""

import json
from typing import NamedTuple

STREAM_CHUNKS = 200
PROMPT_TOKENS, CACHED_TOKENS = 500, 128
ANSWER = "A sentence of the answer. " * 24
MODEL = "gpt-5.4-mini-2026-03-17"
UPSTAGE_MODEL = "solar-mini4"
USAGE = {
    "prompt_tokens": PROMPT_TOKENS,
    "completion_tokens": STREAM_CHUNKS,
    "total_tokens": PROMPT_TOKENS + STREAM_CHUNKS,
    "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
}


class ResponseTemplate(NamedTuple):
    """A complete JSON response, and the opening, repeated and closing parts of a stream."""

    whole: bytes
    opening: bytes
    text: bytes
    closing: bytes


def compact(document):
    return json.dumps(document, separators=(",", ":")).encode()


def event(document):
    name = b"event: %s\n" % document["type"].encode() if "type" in document else b""
    return name + b"data: " + compact(document) + b"\n\n"


def chat(kind, choice, usage=None):
    response = {"id": "chatcmpl-%x", "object": kind, "created": 1798848000, "model": MODEL}
    choices = [{"index": 0, "finish_reason": None} | choice] if choice else []
    return response | {"service_tier": "default", "choices": choices, "usage": usage}


def openai():
    message, chunk = {"role": "assistant", "content": ANSWER}, "chat.completion.chunk"
    whole = chat("chat.completion", {"message": message, "finish_reason": "stop"}, USAGE)
    closing = event(chat(chunk, {"delta": {}, "finish_reason": "stop"}))
    closing += event(chat(chunk, None, USAGE)) + b"data: [DONE]\n\n"
    return ResponseTemplate(
        compact(whole), b"", event(chat(chunk, {"delta": {"content": " word"}})), closing
    )


def responses():
    def response(status, output, usage):
        named = {"id": "resp_%x", "object": "response", "created_at": 1798848000, "model": MODEL}
        return named | {
            "status": status,
            "service_tier": "default",
            "output": output,
            "usage": usage,
        }

    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": STREAM_CHUNKS}
    usage |= {"total_tokens": PROMPT_TOKENS + STREAM_CHUNKS}
    usage |= {"input_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
    content = [{"type": "output_text", "text": ANSWER, "annotations": []}]
    message = {"id": "msg_%x", "type": "message", "role": "assistant", "content": content}
    whole, delta = response("completed", [message], usage), {"item_id": "msg_%x", "delta": " word"}
    return ResponseTemplate(
        compact(whole),
        event({"type": "response.created", "response": response("in_progress", [], None)}),
        event({"type": "response.output_text.delta"} | delta),
        event({"type": "response.completed", "response": whole}),
    )


def gemini():
    def response(text, written, **ending):
        candidate = {"content": {"parts": [{"text": text}], "role": "model"}, "index": 0} | ending
        usage = {"promptTokenCount": PROMPT_TOKENS, "candidatesTokenCount": written}
        usage |= {"totalTokenCount": PROMPT_TOKENS + written}
        usage |= {"cachedContentTokenCount": CACHED_TOKENS}
        named = {"modelVersion": "gemini-2.5-flash-lite", "responseId": "%x"}
        return {"candidates": [candidate], "usageMetadata": usage} | named

    whole, last = (response(text, STREAM_CHUNKS, finishReason="STOP") for text in (ANSWER, "."))
    return ResponseTemplate(compact(whole), b"", event(response(" word", 1)), event(last))


def anthropic():
    usage = {"input_tokens": PROMPT_TOKENS - CACHED_TOKENS, "output_tokens": STREAM_CHUNKS}
    usage |= {"cache_read_input_tokens": CACHED_TOKENS, "cache_creation_input_tokens": 0}
    message = {"id": "msg_%x", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6"}
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    whole = message | {"content": [{"type": "text", "text": ANSWER}], "usage": usage} | ending
    begun = message | {"content": [], "usage": usage | {"output_tokens": 1}}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": " word"}
    opening = event({"type": "message_start", "message": begun})
    opening += event({"type": "content_block_start", "index": 0, "content_block": block})
    closing = event({"type": "content_block_stop", "index": 0})
    closing += event({"type": "message_delta", "delta": ending, "usage": usage})
    closing += event({"type": "message_stop"})
    text = event({"type": "content_block_delta", "index": 0, "delta": delta})
    return ResponseTemplate(compact(whole), opening, text, closing)


OPENAI, RESPONSES, GEMINI, ANTHROPIC = openai(), responses(), gemini(), anthropic()
UPSTAGE = ResponseTemplate(
    *(part.replace(MODEL.encode(), UPSTAGE_MODEL.encode()) for part in OPENAI)
)
