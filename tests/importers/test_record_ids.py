"""Imported records keep the ids that released versions gave them.

If an id changes, importing a file again after an upgrade counts its calls twice.
"""

import json
from types import SimpleNamespace

import pytest

from tokenbook.importers.files import FileImporter
from tokenbook.importers.options import ImportOptions
from tokenbook.importers.spans import SpanMeter, SpanProblems
from tokenbook.ledger.query import Query
from tokenbook.services.context import load_prices, open_context
from tokenbook.wire.otlp import Span

TIME = "2026-12-20T12:00:00Z"
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
CHAT = {"id": "chatcmpl-1", "object": "chat.completion", "model": "gpt-5.4", "usage": USAGE}
EMBEDDING = {"object": "list", "model": "text-embedding-3-small", "usage": {"prompt_tokens": 9}}
EXCHANGE = {"url": "https://api.openai.com/v1/chat/completions", "status": 200, "body": CHAT}
BATCH_RESULT = {
    "id": "batch_req_1",
    "custom_id": "a",
    "response": {"status_code": 200, "body": CHAT},
}
CLAUDE_CODE = {
    "type": "assistant",
    "sessionId": "s1",
    "timestamp": TIME,
    "message": {"id": "msg_1", "model": "claude-sonnet-4-5", "usage": {"output_tokens": 5}},
}
LINES = {
    "exchange": [EXCHANGE],
    "dated and tagged exchange": [EXCHANGE | {"time": TIME, "tags": {"user": "u", "team": "t"}}],
    "repeated exchange with no id": [EXCHANGE | {"body": CHAT | {"id": ""}}] * 2,
    "response": [CHAT | {"created": 1_797_768_000}],
    "repeated response with no id": [EMBEDDING] * 2,
    "batch result": [BATCH_RESULT],
    "agent log": [CLAUDE_CODE],
}
RELEASED_IDS = {
    "exchange": ["aabb4ac2ab5eea40c2fac9a4"],
    "dated and tagged exchange": ["1a29352b2007e616b8088206"],
    "repeated exchange with no id": ["30ea983d11e4c109c0d75a0e", "519b83d7a83fb8890cdb4288"],
    "response": ["1a29352b2001a5443f83105c"],
    "repeated response with no id": ["6c10e0a8f54f03c276de60c9", "86b97fee934d394e5cc4a73d"],
    "batch result": ["0630b3f102efc6f8c2c4a93b"],
    "agent log": ["0a63ea05ddfa6e593cb45862"],
}


@pytest.mark.parametrize("kind", LINES)
def test_an_imported_line_keeps_its_released_id(home, tmp_path, kind):
    path = tmp_path / "lines.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in LINES[kind]))
    listener = SimpleNamespace(notify=pytest.fail, advance=lambda *_: None)
    with open_context(home) as context:
        importer = FileImporter(home, context.store, context.prices, ImportOptions(), listener)
        importer.import_paths([path])
        assert sorted(call.id for call in context.store.calls(Query())) == RELEASED_IDS[kind]


def test_a_span_keeps_its_released_id(home):
    book, attributes = load_prices(home), {"gen_ai.operation.name": "chat"}
    span = Span("t", "a", "", 1_797_768_000 * 10**9, 0, False, "lib", attributes, {})
    (call,) = SpanMeter(book.settings).records(book, [span], lambda *_: False, SpanProblems())
    assert call.id == "1a29352b20053d9ccf32f59b"
