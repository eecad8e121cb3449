"""Which requests a virtual key may make with the server's provider key."""

import json

import httpx
import pytest

from tokenbook.config.settings import ProviderSettings, Settings
from tokenbook.keys.authorizer import RequestAuthorizer
from tokenbook.keys.key import VirtualKey
from tokenbook.model.errors import Rejection
from tokenbook.wire.body import RequestBody
from tokenbook.wire.spec import WEBSOCKET

ACCOUNTS = {
    account.path_name: account
    for account in Settings(providers={"vertex": ProviderSettings(projects=("ours",))}).accounts()
}
GRANTS = ("files", "stored", "batches", "lookups")
GEMINI = "POST gemini/v1beta/models/small:generateContent"
VERTEX = (
    "POST vertex/v1/projects/{}/locations/global/publishers/google/models/small:generateContent"
)
RESPONSES, CHAT = "POST openai/v1/responses", "POST openai/v1/chat/completions"
MESSAGES = "POST anthropic/v1/messages"
SMALL = {"model": "small"}


def rejection(request, body=b"", form_type=None, is_confined=True, **terms):
    method, address = request.split()
    account, _, path = address.partition("/")
    key = VirtualKey(name="k", hash="", created_ms=0, **terms)
    try:
        permit = RequestAuthorizer(key, ACCOUNTS[account], is_confined)
        permit.check_url(method, f"/{path}")
        if permit.reads_body and method != WEBSOCKET:
            content = json.dumps(body).encode() if type(body) is dict else body
            permit.check_body(RequestBody(content), form_type)
    except Rejection as denied:
        return f"{denied.status} {denied}"
    return None


def gemini_part(part):
    return {"contents": [{"parts": [part]}]}


@pytest.mark.parametrize(
    "request_line",
    [
        CHAT,
        GEMINI,
        f"{MESSAGES}?beta=true",
        VERTEX.format("ours"),
        "POST gemini/v1beta/models/small%3AstreamGenerateContent?alt=sse",
        "POST gemini/v1beta/openai/chat/completions",
        "POST azure/openai/deployments/small/embeddings?api-version=2026-01-01",
        "POST bedrock/model/small/converse-stream",
        "POST groq/openai/v1/audio/speech",
        "POST zai/api/paas/v4/chat/completions",
        "POST upstage/v1/document-digitization",
        "POST ollama/api/chat",
        "POST cohere/v2/rerank",
        "POST cohere/v2/embed",
        "POST deepinfra/v1/openai/chat/completions",
        "POST dashscope/compatible-mode/v1/chat/completions",
        "POST hyperbolic/inference/v1/chat/completions",
        "POST gemini/v1beta/models/small:predictLongRunning",
        f"{WEBSOCKET} openai/v1/realtime?model=small",
    ],
)
def test_inference_needs_no_grant(request_line):
    assert rejection(request_line, SMALL, models=("small",)) is None


def test_a_bedrock_arn_is_one_models_name():
    arn = "arn%3Aaws%3Abedrock%3Aus-east-1%3A1%3Ainference-profile%2Fus.small"
    assert rejection(f"POST bedrock/model/{arn}/invoke", {}, models=("*/us.small",)) is None


@pytest.mark.parametrize(
    "request_line",
    [
        "GET openai/v1/organization/costs",
        "POST openai/v1/organization/admin_api_keys",
        "POST openai/v1/organization/projects/responses",
        "POST openai/v1/fine_tuning/jobs",
        "POST openai/v1/realtime/client_secrets",
        "POST openai/v1/threads/t/runs",
        "DELETE openai/v1/models/ft:ours",
        "GET anthropic/v1/organizations/api_keys",
        "POST gemini/v1beta/tunedModels",
        "POST gemini/v1beta/models/imagen:predict",
        "POST openrouter/api/v1/keys",
        "POST ollama/api/pull",
        "POST openai/v1/files/../organization/invites",
        "POST openai/v1/files/%2e%2e/organization/invites",
        "POST openai/v1/files/%252e%252e/organization/invites",
        "POST openai/v1/files/x%2f..%2f..%2forganization",
        "POST openai/v1/files/..;/organization",
        "POST openai/v1/files/..\\organization",
        "POST openai/v1/organization/invites/../../responses",
        "POST openai/v1/organization/invites%3F/v1/responses",
        "POST openai/v1/organization/invites#/v1/responses",
        "POST bedrock/model/arn%3A%2F..%2F..%2Fadmin/invoke",
        f"{GEMINI}?$httpMethod=DELETE",
        f"{GEMINI}?%24userProject=other",
        f"{GEMINI}?alt=sse;fields=candidates",
        "GET openai/v1/files?_method=DELETE",
        VERTEX.format("theirs"),
        f"{WEBSOCKET} openai/v1/realtime?call_id=rtc_1",
        f"{WEBSOCKET} openai/v1/live/sessions/s1/attach",
    ],
)
def test_no_grant_allows_these_endpoints(request_line):
    assert rejection(request_line, SMALL, grants=GRANTS).startswith("403")


@pytest.mark.parametrize(
    ("grant", "request_line", "body"),
    [
        ("files", "GET openai/v1/files/file-1/content", b""),
        ("files", "POST gemini/upload/v1beta/files", b"any bytes"),
        ("files", "POST openai/v1/files/embeddings", SMALL),
        ("files", "POST gemini/v1beta/models/small:predictLongRunning", {"storageUri": "gs://a"}),
        ("stored", "GET gemini/v1beta/models/small/operations/a1", b""),
        ("files", RESPONSES, {"input": [{"content": [{"file_id": "file-1"}]}]}),
        ("files", RESPONSES, {"tools": [{"vector_store_ids": ["vs_1"]}]}),
        ("files", MESSAGES, {"messages": [{"content": [{"source": {"file_id": "f"}}]}]}),
        ("files", GEMINI, gemini_part({"fileData": {"fileUri": "files/abc"}})),
        ("files", GEMINI, gemini_part({"file_data": {"file_uri": "gs://bucket/a"}})),
        ("files", GEMINI, gemini_part({"fileData": {"fileUri": "https://a.googleapis.com/f"}})),
        ("stored", "GET openai/v1/responses/resp_1/input_items?limit=5", b""),
        ("stored", "GET openai/v1/chat/completions", b""),
        ("stored", "POST gemini/v1beta/cachedContents", SMALL),
        ("stored", RESPONSES, {"previous_response_id": "resp_1"}),
        ("stored", RESPONSES, b'{"previous_response_\\u0069d": "resp_1"}'),
        ("stored", RESPONSES, {"conversation": {"id": "conv_1"}}),
        ("stored", RESPONSES, {"prompt": {"id": "pmpt_1"}}),
        ("stored", RESPONSES, {"input": [{"id": "msg_1"}]}),
        ("stored", RESPONSES, {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}),
        ("stored", MESSAGES, {"container": "container_1"}),
        ("stored", GEMINI, {"cachedContent": "cachedContents/1"}),
        ("stored", GEMINI, {"cached_content": "cachedContents/1"}),
        ("batches", f"{MESSAGES}/batches", {"requests": [{"params": SMALL}]}),
        ("batches", "GET anthropic/v1/messages/batches/b/results", b""),
        ("stored", "POST openai/v1/batches", {"input_file_id": "file-1"}),
        ("lookups", "GET openai/v1/models", b""),
        ("lookups", f"{MESSAGES}/count_tokens", SMALL),
    ],
)
def test_each_grant_is_needed_and_enough(grant, request_line, body):
    others = tuple(name for name in GRANTS if name != grant)
    assert f"--grant {grant}" in rejection(request_line, body, grants=others)
    assert rejection(request_line, body, grants=GRANTS) is None


@pytest.mark.parametrize(
    "more",
    [
        {"previous_response_id": None, "metadata": {"model": "large", "file_id": "f"}},
        {"type": "response.create", "response": {"conversation": "none"}},
        {"tools": [{"input_schema": {"properties": {"file_id": {"type": "string"}}}}]},
        {"messages": [{"content": [{"type": "tool_use", "input": {"model": "T", "file_id": 1}}]}]},
        gemini_part({"functionResponse": {"response": {"url": "s3://a", "model": "T"}}}),
        gemini_part({"fileData": {"fileUri": "https://video.example.com/watch?v=1"}}),
        {"input": [{"type": "message", "id": "msg_1", "content": "previous_response_id"}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "x"}]},
        {"messages": [{"content": [{"image_url": {"url": "data:image/png;base64,AA"}}]}]},
    ],
)
def test_the_callers_own_data_is_not_a_reference(more):
    assert rejection(RESPONSES, SMALL | more, models=("small",)) is None


@pytest.mark.parametrize("is_confined", [True, False])
@pytest.mark.parametrize(
    ("request_line", "body"),
    [
        (CHAT, {"model": "large"}),
        (CHAT, {}),
        (CHAT, {"model": ["small"]}),
        (CHAT, {"model": "small", "MODEL": "large"}),
        (CHAT, b'{"model": "large", "model": "small"}'),
        (CHAT, b'{"mod\\u0065l": "large", "model": "small"}'),
        (CHAT, json.dumps({"model": "large"}).encode("utf-16")),
        (CHAT, b"[" * 100_000),
        (f"{CHAT}?model=small", {}),
        ("POST openrouter/api/v1/chat/completions", SMALL | {"models": ["large"]}),
        (RESPONSES, SMALL | {"tools": [{"type": "image_generation", "model": "large"}]}),
        ("POST gemini/v1beta/models/large:generateContent", SMALL),
        ("POST gemini/v1beta/tunedModels/small:generateContent", {}),
        ("POST azure/openai/deployments/large/chat/completions", SMALL),
        ("POST gemini/v1beta/models/small:batchEmbedContents", {"requests": [{"model": "large"}]}),
        (f"{MESSAGES}/batches", {"requests": [{"params": SMALL}, {"params": {"model": "large"}}]}),
        ("POST openai/v1/batches", SMALL | {"input_file_id": "file-1"}),
        (f"{WEBSOCKET} openai/v1/realtime?model=small&model=large", b""),
        (f"{WEBSOCKET} openai/v1/realtime", b""),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_model_outside_the_key_is_rejected_however_it_is_named(request_line, body, is_confined):
    assert rejection(request_line, body, None, is_confined, models=("small*",), grants=GRANTS)


LONG = json.dumps({"role": "user", "content": "word " * 2000})


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('{"model": "small", "messages": [LONG]}', None),
        ('{"messages": [LONG], "model": "large"}', "403"),
        ('{"model": "large", "messages": [LONG], "model": "small"}', "400"),
        ('{"model": "small", "messages": [{"file_id": "f"}], "messages": [LONG]}', "400"),
        ('{"model": "small", "messages": [LONG, {"content": [{"file_id": "f"}]}]}', "403"),
        (
            '{"model": "small", "input": [{"content": [{"file_id": 1}], "content": ""}, LONG]}',
            "400",
        ),
        ('{"model": "small", "input": [LONG, {"id": "msg_1"}]}', "403"),
        ('{"model": "small", "input": [LONG, {"type": "item_reference"}]}', "403"),
        ('{"model": "small", "messages": [LONG, {"content": [{"input": {"file_id": 1}}]}]}', "403"),
        ('{"model": "small", "messages": [LONG], "conversation": [LONG]}', "403"),
        ('{"model": "small", "conversation": [LONG], "messages": [LONG]}', "403"),
    ],
)
def test_a_long_conversation_hides_nothing(body, said):
    found = rejection(CHAT, body.replace("LONG", LONG).encode(), models=("small",))
    assert (found and found[:3]) == said


def test_a_form_is_checked_field_by_field():
    def form(**fields):
        sent = httpx.Request("POST", "http://h", data=fields, files={"file": ("회의.wav", b"RIFF")})
        return "POST openai/v1/audio/transcriptions", sent.read(), sent.headers["content-type"]

    assert rejection(*form(model="small", prompt=""), models=("small",)) is None
    assert "'large'" in rejection(*form(model=["small", "large"]), models=("small",))
    assert "--grant files" in rejection(*form(**{"images[0][file_id]": "file-1"}))
    line, body, content_type = form(model="small")
    assert rejection(line, body, f"{content_type}; boundary=other").startswith("400")


def test_a_caller_on_its_own_provider_key_is_checked_only_for_accounts_and_models():
    assert rejection("GET openai/v1/organization/costs", is_confined=False) is None
    stored = SMALL | {"previous_response_id": "r"}
    assert rejection(RESPONSES, stored, is_confined=False, models=("small",)) is None
    assert "may not use openai" in rejection(CHAT, SMALL, is_confined=False, providers=("gemini",))


def test_a_pattern_may_name_a_model_as_google_does():
    assert rejection(GEMINI, {}, models=("models/sm*",)) is None
    assert rejection(GEMINI, {}, models=("models/la*",))
