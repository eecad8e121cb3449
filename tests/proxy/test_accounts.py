"""Named accounts, new hosts, and prices that change under a running server."""

import json
import shutil
import sys
import uuid
from contextlib import closing

import boto3
import openai
import pytest
from botocore.config import Config

from tests.support import responses
from tests.support.product import eventually
from tests.support.provider import Provider
from tests.support.responses import MODEL, exchange

pytestmark = pytest.mark.system

CHAT = "/v1/chat/completions"


def test_accounts_and_a_new_host(product, provider):
    provider.answer = lambda visit: visit.respond(responses.chat("same"))
    with Provider() as own:
        own.answer = provider.answer
        settings = '[providers.research]\nprovider = "openai"\n'
        settings += f'[providers.lab]\nbase_url = "{own.url}/api"'
        with product.serving(provider.url, settings=settings) as server:
            for name in ("openai", "research", "lab"):
                server.request(f"/{name}{CHAT}", {})
    assert [seen.path for seen in provider.visits + own.visits] == [CHAT, CHAT, f"/api{CHAT}"]
    product.add(exchange(f"{own.url}/api{CHAT}", responses.chat("same")))
    rows = [(call["provider"], call["account"], call["cost_usd"]) for call in product.calls()]
    assert rows == [
        ("openai", "default", "0.003"),
        ("openai", "research", "0.003"),
        ("lab", "default", "0.003"),
    ]


def test_a_new_hosts_small_ids_do_not_merge_its_calls(product, provider):
    provider.answer = lambda visit: visit.respond(responses.chat("chatcmpl-417"))
    settings = f'[providers.lab]\nbase_url = "{provider.url}"'
    with product.serving(provider.url, settings=settings) as server:
        for _ in range(2):
            server.request(f"/lab{CHAT}", {})
    assert [call["cost_usd"] for call in product.calls()] == ["0.003"] * 2


def test_mistral_is_not_asked_for_usage(server, upstream):
    upstream.answer = lambda visit: visit.stream(
        responses.sse(responses.chat_events(uuid.uuid4().hex))
    )
    assert server.row(server.request(f"/mistral{CHAT}", {"stream": True}))["cost_usd"] == "0.003"
    assert json.loads(upstream.visits[0].body) == {"stream": True}


def test_an_azure_deployment_is_priced_as_its_model(product, provider):
    provider.answer = lambda visit: visit.respond(responses.response(model="prod"))
    settings = '[providers.east]\nprovider = "azure"\nregion = "global"\n'
    settings += 'deployments = { prod = "gpt-5.4" }'
    with product.serving(provider.url, settings=settings) as server:
        client = openai.AzureOpenAI(
            azure_endpoint=f"{server.url}/east", api_key="k", api_version="1"
        )
        client.responses.create(model="prod", input="a")
    (call,) = product.calls()
    assert (call["provider"], call["cost_usd"], call["cost_status"]) == ("azure", "0.004", "priced")


def test_boto3_with_a_bearer_key_which_it_sends_only_over_tls(product, provider, tls, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    stream, kind = (
        responses.aws_events(*responses.CONVERSE_EVENTS),
        "application/vnd.amazon.eventstream",
    )
    provider.answer = lambda visit: visit.stream(stream, 11, content_type=kind)
    options, authority = tls
    with product.serving(provider.url, *options) as server:
        client = boto3.Session("unused", "unused", region_name="us-east-1").client(
            "bedrock-runtime",
            endpoint_url=f"{server.url}/bedrock",
            verify=authority,
            config=Config(signature_version="bearer"),
        )
        with closing(client):
            events = client.converse_stream(modelId=MODEL, messages=[])["stream"]
            assert [next(iter(event)) for event in events][-1] == "metadata"
    assert provider.visits[0].headers["authorization"] == "Bearer bedrock-key"
    assert [(call["provider"], call["cost_usd"]) for call in product.calls()] == [
        ("bedrock", "0.003")
    ]


def test_batch_results_downloaded_twice_through_the_sdk(server, upstream):
    body = "".join(
        json.dumps(
            {
                "id": f"q{n}",
                "response": {"status_code": 200, "body": responses.chat(f"batched-{n}")},
            }
        )
        + "\n"
        for n in range(300)
    )
    upstream.answer = lambda visit: visit.stream(
        body, 5000, content_type="application/octet-stream"
    )
    tags = {"x-tokenbook-feature": "batch"}
    with openai.OpenAI(
        base_url=f"{server.url}/openai/v1", api_key="k", default_headers=tags
    ) as client:
        assert [client.files.content("f1").text for _ in range(2)] == [body, body]
    total = server.product.report("--where", "feature=batch", "--until", "2026-12-20")["total"]
    assert (total["calls"], total["cost_usd"]) == (300, "0.45")


def test_an_upload_gives_its_model_and_a_header_its_pages(server, upstream):
    upstream.answer = lambda visit: visit.respond(
        {"text": "a", "usage": {"type": "duration", "seconds": 60}}
    )
    with openai.OpenAI(base_url=f"{server.url}/openai/v1", api_key="k") as client:
        reply = client.audio.transcriptions.with_raw_response.create(
            model="whisper-1", file=b"\0" * 9999
        )
    assert server.product.show(reply.headers["x-tokenbook-call-id"])["cost_usd"] == "0.006"
    upstream.answer = lambda visit: visit.respond(responses.chat("iex-9", "information-extract"))
    path = "/upstage/v1/information-extraction"
    assert server.row(server.request(path, {}, {"x-tokenbook-pages": "2"}))["cost_usd"] == "0.08"
    assert "x-tokenbook-pages" not in upstream.visits[-1].headers
    assert server.request(path, {}, {"x-tokenbook-pages": "two"}).status == 400


def test_fetching_an_old_response_records_it_on_its_own_day(server, upstream):
    old = responses.response("resp_old", model="case-dated", created_at=1796083200)
    upstream.answer = lambda visit: visit.respond(old)
    row = server.row(server.request("/openai/v1/responses/resp_old", method="GET"))
    assert (row["time"], row["cost_usd"]) == ("2026-12-01T00:00:00Z", "0.003")


def test_a_running_server_reloads_prices_and_survives_a_broken_edit(product, provider):
    provider.answer = lambda visit: visit.respond(responses.chat(uuid.uuid4().hex, "new-model"))
    settings = product.home / "tokenbook.toml"
    with product.serving(provider.url) as server:

        def cost():
            return server.row(server.request(f"/openai{CHAT}", {}))["cost_usd"]

        assert cost() is None
        settings.write_text(settings.read_text() + '[aliases]\nnew-model = "case-dear"')
        eventually(lambda: cost() == "0.015")
        good = settings.read_text()
        settings.write_text("not toml")
        eventually(lambda: "not valid TOML" in server.log.read_text())
        reply = server.request(f"/openai{CHAT}", {})
        settings.write_text(good)
        assert server.row(reply)["cost_usd"] == "0.015"


@pytest.mark.skipif(sys.platform == "win32", reason="open files cannot be deleted")
def test_calls_are_kept_after_the_home_folder_is_emptied(product, provider):
    provider.answer = lambda visit: visit.respond(responses.chat(model="gpt-5.4"))
    with product.serving(provider.url) as server:
        shutil.rmtree(product.home, ignore_errors=True)
        eventually(lambda: list(product.home.glob("journal/*.jsonl")))
        server.request(f"/openai{CHAT}", {})
        server.process.terminate()
        server.process.wait(30)
    assert [call["cost_usd"] for call in product.calls()] == ["0.004"]
