"""The official SDKs get the same objects through the proxy as without it, and the right rows."""

import json
import uuid
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

from tests.support import responses
from tests.support.corpus import needs_corpus, recordings
from tests.support.responses import MODEL
from tests.support.sdks import APIS, PROMPT, ask_chat, every_mode, openai_client, received

pytestmark = pytest.mark.system


@every_mode
@pytest.mark.parametrize("api", APIS)
def test_same_objects_and_the_right_row(server, upstream, api, is_async, stream):
    provider, make_client, ask, answer = APIS[api]
    reply_id = uuid.uuid4().hex
    upstream.answer = lambda visit: (visit.stream if stream else visit.respond)(
        answer(visit, reply_id, stream), headers=[("x-request-id", "req-1")]
    )
    tags = {"x-tokenbook-feature": reply_id}
    direct = received(make_client, ask, upstream.url, {}, is_async, stream)
    proxied = received(make_client, ask, f"{server.url}/{provider}", tags, is_async, stream)
    assert proxied == direct != []
    assert upstream.visits[0].path == upstream.visits[1].path
    (row,) = server.product.calls("--where", f"feature={reply_id}")
    assert (row["provider"], row["model"], row["response_id"]) == (provider, MODEL, reply_id)
    assert (row["input_tokens"], row["output_tokens"], row["cost_usd"]) == (1000, 100, "0.003")
    assert (row["usage_status"], row["cost_status"], row["error"]) == ("final", "priced", None)
    assert (row["request_id"], row["first_token_ms"] is not None) == ("req-1", stream)


@needs_corpus
@every_mode
@pytest.mark.parametrize("api", sorted(APIS.keys() - {"upstage-chat"}))
def test_recordings_replayed(server, upstream, api, is_async, stream):
    provider, make_client, ask, _ = APIS[api]
    if api == "openai-chat" and stream:

        def ask(client, stream):
            options = {"stream": True, "stream_options": {"include_usage": True}}
            return client.chat.completions.create(model=MODEL, messages=PROMPT, **options)

    fitting = [
        recording
        for recording in recordings(api)
        if recording["expect"]
        and recording["method"] == "POST"
        and "REDACTED" not in recording["body"]  # Such ids repeat, and would merge.
        and not urlsplit(recording["url"]).path.endswith(("/v1/completions", "/compact"))
        and ("event-stream" in recording["headers"]["content-type"]) == stream
        and not recording["body"].startswith("[")
    ]
    chosen = fitting[is_async :: len(fitting) // 6 * 2]
    feature = uuid.uuid4().hex
    for recording in chosen:
        body = recording["body"]
        upstream.answer = lambda visit, body=body: (
            visit.stream(body, 700) if stream else visit.respond(body)
        )
        tags = {"x-tokenbook-feature": feature, "x-tokenbook-user": recording["id"]}
        direct = received(make_client, ask, upstream.url, {}, is_async, stream)
        assert (
            received(make_client, ask, f"{server.url}/{provider}", tags, is_async, stream) == direct
        )
    rows = {row["user"]: row for row in server.product.calls("--where", f"feature={feature}")}
    assert len(rows) == len(chosen) >= 3
    for recording in chosen:
        assert recording["expect"].items() <= rows[recording["id"]].items()


def test_each_retry_is_a_row(server, upstream):
    def fail_once(visit):
        if len(upstream.visits) == 1:
            visit.respond({"error": {"type": "slow_down"}}, 429, [("retry-after-ms", "1")])
        else:
            visit.respond(responses.chat("retried"))

    upstream.answer = fail_once
    with openai_client(f"{server.url}/openai", {"x-tokenbook-feature": "retry"}, False) as client:
        ask_chat(client, stream=False)
    rows = server.product.calls("--where", "feature=retry")
    assert sorted((row["attempt"], row["status"], row["cost_usd"]) for row in rows) == [
        (1, 429, "0"),
        (2, 200, "0.003"),
    ]


def test_a_background_response_is_billed_once_on_its_own_terms(server, upstream):
    queued = responses.response("resp_bg", status="queued", usage=None)
    answers = iter([queued, queued, responses.response("resp_bg"), responses.response("resp_bg")])
    upstream.answer = lambda visit: visit.respond(next(answers))
    options = {"background_options": {"completion_window": "8h"}}
    with openai_client(f"{server.url}/openai", {}, False) as client:
        tags = {"x-tokenbook-feature": "background"}
        client.responses.create(
            model=MODEL, input="a", background=True, extra_body=options, extra_headers=tags
        )
        assert server.product.show("resp_bg")["usage_status"] == "pending"
        polls = [client.responses.with_raw_response.retrieve("resp_bg") for _ in range(3)]
    row = server.product.show(polls[-1].headers["x-tokenbook-call-id"])
    assert row == server.product.show("resp_bg")
    assert (row["feature"], Decimal(row["cost_usd"])) == ("background", Decimal("0.003") * 6 / 10)


def test_embeddings(server, upstream):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
    usage = {"prompt_tokens": 500, "total_tokens": 500}
    upstream.answer = lambda visit: visit.respond({"data": data, "model": MODEL, "usage": usage})
    with openai_client(f"{server.url}/upstage", {"x-tokenbook-feature": "embed"}, False) as client:
        vectors = [client.embeddings.create(model=MODEL, input="a").data[0].embedding for _ in "ab"]
    assert vectors == [[0.5], [0.5]]
    assert json.loads(upstream.visits[0].body)["input"] == "a"
    assert [row["cost_usd"] for row in server.product.calls("--where", "feature=embed")] == [
        "0.001"
    ] * 2
