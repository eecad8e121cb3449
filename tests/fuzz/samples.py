"""Valid input of each kind, to be damaged. Each sample is what it is for, and its bytes."""

import base64
import io
import json
from pathlib import Path

import openpyxl
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import agent_logs as logs
from tests.support import responses
from tests.support.product import CASES
from tests.support.responses import MODEL, sse
from tokenbook.wire.otlp import JSON, PROTOBUF

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GENERATE = f"/v1beta/models/{MODEL}:streamGenerateContent"


def _bytes(value):
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value)).encode()


def _samples(*pairs):
    return [(about, _bytes(value)) for about, value in pairs]


def _wrapped(event):
    return b":event-type", b"chunk", {"bytes": base64.b64encode(_bytes(event)).decode()}


_OLLAMA = [{"done": False}, {"done": True, "prompt_eval_count": 1000, "eval_count": 100}]
_TOTALS = {"total_input_tokens": 1000, "total_output_tokens": 100, "total_tokens": 1100}
_INTERACTION = [
    {"event_type": "step.stop", "usage": {"total_input_tokens": 900}},
    {"event_type": "interaction.completed", "interaction": {"id": "i", "usage": _TOTALS}},
]
_RESULTS = [
    {"id": "r", "custom_id": "a", "response": {"status_code": 200, "body": responses.chat()}},
    {"custom_id": "b", "result": {"type": "succeeded", "message": responses.message()}},
    {"key": "c", "response": responses.generated()},
]

# Each is of 1,000 tokens in and 100 out.
REPLIES = _samples(
    (("openai", CHAT), responses.chat()),
    (("openai", CHAT), sse(responses.chat_events())),
    (("upstage", CHAT), sse(responses.chat_events(), newline="\r")),
    (("openrouter", CHAT), responses.chat(usage=responses.chat_usage(cost=0.003))),
    (("openai", RESPONSES), responses.response()),
    (("openai", RESPONSES), sse(responses.response_events(), named=True)),
    (("anthropic", MESSAGES), responses.message()),
    (("anthropic", MESSAGES), sse(responses.message_events(), named=True)),
    (("gemini", GENERATE), responses.generated()),
    (("gemini", GENERATE), sse(responses.generated_events(), newline="\r\n")),
    (("gemini", GENERATE), responses.generated_events()),
    (("gemini", "/v1beta/interactions"), sse(_INTERACTION)),
    (("ollama", "/api/chat"), logs.jsonl(*_OLLAMA)),
    (
        ("bedrock", f"/model/{MODEL}/converse-stream"),
        responses.aws_events(*responses.CONVERSE_EVENTS),
    ),
    (
        ("bedrock", f"/model/{MODEL}/invoke-with-response-stream"),
        responses.aws_events(*map(_wrapped, responses.message_events())),
    ),
)

_TOOL = {
    "name": "f",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {
            "a": {"$ref": "#/$defs/b"},
            "c": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"enum": ["x"]}}]},
        },
        "required": ["a"],
        "$defs": {"b": {"type": ["string", "null"], "minLength": 1}},
    },
}
_CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}}
_ASKED = {"model": MODEL, "stream": True, "max_tokens": 50, "service_tier": "auto", "n": 1}
_CHAT = _ASKED | {
    "messages": [
        {"role": "system", "content": "Be brief. " * 110},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, _IMAGE]},
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ],
    "tools": [{"type": "function", "function": _TOOL}],
    "tool_choice": "auto",
    "stop": ["x"],
    "temperature": 1,
}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": _TOOL["parameters"]}}
_BRIEF = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
CHATS = _samples(
    *(
        (target, chat)
        for target in ("gemini", "anthropic")
        for chat in (_CHAT, _BRIEF | {"response_format": _FORMAT, "reasoning_effort": "low"})
    )
)
REQUESTS = _samples(
    (("openai", CHAT), _CHAT),
    (("openai", CHAT), _ASKED | {"stream_options": {"include_usage": False}}),
    (("openai", RESPONSES), _ASKED | {"input": "Hi", "tools": [{"type": "web_search"}]}),
    (("anthropic", "/v1/messages/batches"), {"requests": [{"params": _CHAT}]}),
    (("gemini", GENERATE), {"contents": [], "generationConfig": {"maxOutputTokens": 5}}),
    (("gemini", "/v1beta/cachedContents"), {"model": MODEL, "ttl": "60s"}),
    (("openai", "/v1/audio/speech"), {"model": MODEL, "input": "Hi"}),
    (("openai", "/v1/videos"), {"model": MODEL, "seconds": "8"}),
    (("upstage", "/v1/information-extraction"), _CHAT | {"mode": "auto"}),
    (
        ("openai", "/v1/audio/transcriptions"),
        '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n',
    ),
)


def _talk(sent, *received):
    """A line for each message. The caller's begin with >."""
    return f">{json.dumps(sent)}\n{logs.jsonl(*received)}"


_CREATE = {"type": "response.create", "model": MODEL, "event_id": "e", "stream_id": "s"}
_SPOKEN = {"id": "r", "status": "completed", "usage": {"input_tokens": 9, "output_tokens": 1}}
_HEARD = "conversation.item.input_audio_transcription.completed"
CONVERSATIONS = _samples(
    (("openai", RESPONSES), _talk(_CREATE, *responses.response_events())),
    (("openai", RESPONSES), _talk(_CREATE, {"type": "error", "status": 400, "stream_id": "s"})),
    (
        ("openai", f"/v1/realtime?model={MODEL}"),
        _talk(
            _CREATE,
            {"type": "session.created", "session": {"input_audio_transcription": {"model": "m"}}},
            {"type": "input_audio_buffer.committed", "item_id": "i"},
            {"type": _HEARD, "item_id": "i", "usage": {"type": "duration", "seconds": 2}},
            {"type": "response.created", "response": {"id": "r"}},
            {"type": "response.done", "response": _SPOKEN},
            {"type": "error", "error": {"event_id": "e", "code": "c"}},
        ),
    ),
    (
        ("openai", "/v1/live/sessions"),
        _talk(
            {},
            {"type": "session.started", "session": {"id": "s", "model": MODEL}},
            *({"type": "response.event", "event": each} for each in responses.response_events()),
            {"type": "session.closed", "usage": {"seconds": 3}},
        ),
    ),
    (
        ("gemini", "/ws/BidiGenerateContent"),
        _talk(
            {"setup": {"model": MODEL}, "clientContent": {"turnComplete": True}},
            {"serverContent": {"modelTurn": {}}},
            {"usageMetadata": {"promptTokenCount": 9, "responseTokenCount": 1}},
        ),
    ),
)

CASE_EXCHANGES = (CASES / "exchanges.jsonl").read_bytes().splitlines(keepends=True)


def _with_open_body(line):
    """So that damage reaches the reply's own fields."""
    exchange = json.loads(line)
    if exchange.get("body", "").startswith("{"):
        exchange["body"] = json.loads(exchange["body"])
    return logs.jsonl(exchange)


FILES = _samples(
    *(("exchange", _with_open_body(line)) for line in CASE_EXCHANGES),
    *(("batch", logs.jsonl(result)) for result in _RESULTS * 3),
    *(
        ("reply", logs.jsonl(each()))
        for each in (responses.chat, responses.message, responses.generated)
    ),
    *[
        ("claude", logs.jsonl(logs.claude_user(), logs.claude_reply(), logs.claude_reply("m2"))),
        ("gemini", logs.jsonl(logs.GEMINI_HEADER, logs.gemini_reply())),
        (
            "codex",
            logs.jsonl(
                *logs.codex_opening(),
                logs.codex_count((10, 2), (10, 2)),
                logs.codex_count(None, (30, 6)),
                logs.codex_record("resp_1", (5, 2)),
            ),
        ),
    ]
    * 6,
)

_SAID = {
    "gen_ai.operation.name": {"stringValue": "chat"},
    "gen_ai.provider.name": {"stringValue": "openai"},
    "gen_ai.request.model": {"stringValue": MODEL},
    "gen_ai.response.id": {"stringValue": "chatcmpl-1"},
    "gen_ai.response.finish_reasons": {"arrayValue": {"values": [{"stringValue": "stop"}]}},
    "gen_ai.response.time_to_first_chunk": {"doubleValue": 0.5},
    "gen_ai.usage.input_tokens": {"intValue": "1000"},
    "gen_ai.usage.output_tokens": {"intValue": 100},
    "gen_ai.usage.cache_read.input_tokens": {"intValue": 10},
    "http.request.resend_count": {"intValue": 1},
    "http.response.status_code": {"intValue": 200},
    "server.address": {"stringValue": "api.openai.com"},
    "server.port": {"intValue": 443},
    "user.id": {"stringValue": "user-0412"},
}
_SPAN = {
    "traceId": "ab" * 16,
    "spanId": "cd" * 8,
    "parentSpanId": "ef" * 8,
    "startTimeUnixNano": "1797768000000000000",
    "endTimeUnixNano": "1797768001000000000",
    "status": {"code": 1},
    "attributes": [{"key": key, "value": value} for key, value in _SAID.items()],
}
_SPANS = [_SPAN, _SPAN | {"spanId": "ef" * 8, "parentSpanId": ""}]
_EXPORT = {"resourceSpans": [{"scopeSpans": [{"scope": {"name": "lib"}, "spans": _SPANS}]}]}
TRACES = _samples(
    (JSON, _EXPORT),
    (PROTOBUF, json_format.ParseDict(_EXPORT, ExportTraceServiceRequest()).SerializeToString()),
)

_PROVIDER_OF = {"anthropic": "anthropic", "openai": "openai", "google": "gemini"}
BILLS = [
    (_PROVIDER_OF.get(path.name.partition("-")[0], "upstage"), path.read_bytes())
    for path in sorted((Path(__file__).parents[1] / "reconcile/files/samples").iterdir())
]


def workbook():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["date", "model", "amount"], ["2026-12-01", "a", 1.5], ["2026-12-02", "b", 2]):
        book.active.append(row)
    book.save(file)
    return file.getvalue()
