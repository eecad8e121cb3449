"""Prefix hashes and transcripts, through the proxy, track() and import."""

import gzip
import json
import re
import shutil
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import anthropic
import boto3
import httpx
import openai
import pytest
from google import genai
from msgspec.structs import replace

import tokenbook
from tests.support import responses, strict_providers
from tests.support.product import Product, eventually
from tests.support.provider import Provider
from tests.support.responses import MODEL, WORDS, answer_chats, sse
from tests.support.sdks import APIS, received
from tokenbook.ledger.bodies import BodyStore
from tokenbook.model.prefixes import prefix_hashes
from tokenbook.model.transcript import Turn
from tokenbook.services.calls import read_transcript
from tokenbook.services.context import open_context

RULES = "Answer in 한국어, and never mention the heliotrope. " * 200
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": RULES}]}
CHAT_PATH = "/openai/v1/chat/completions"
STORING = "[bodies]\nstore = true\n"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("prompts") / "home"
    home.mkdir()
    with Provider() as upstream, Product(home).serving(upstream.url, settings=STORING) as server:
        yield server, upstream


@pytest.fixture
def server(running, monkeypatch):
    server, server.provider = running
    monkeypatch.setenv("TOKENBOOK_HOME", str(server.product.home))
    server.feature = uuid.uuid4().hex
    server.tagged = {"x-tokenbook-feature": server.feature}
    return server


def rows_of(server):
    return [call for call in server.product.rows() if call.feature == server.feature]


def transcript_of(product, call):
    with open_context(product.home) as context:
        return read_transcript(context, call)


def stored(server):
    (call,) = rows_of(server)
    return eventually(lambda: transcript_of(server.product, call))


def all_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def recent_exchange(reply_id="chatcmpl-1", request=CHAT, **more):
    now = datetime.now(UTC).isoformat()
    return responses.exchange(
        responses.CHAT_URL, responses.chat(reply_id), request=request, time=now, **more
    )


def ask_chat(url, question, **more):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": question}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="sk-secret") as client:
        client.chat.completions.create(model=MODEL, messages=messages, **more)


def ask_responses(url, question, **more):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="sk-secret") as client:
        client.responses.create(model=MODEL, input=question, instructions=RULES, **more)


def ask_messages(url, question, **more):
    asked = {"messages": [{"role": "user", "content": question}], "system": RULES}
    with anthropic.Anthropic(base_url=url, api_key="sk-secret") as client:
        client.messages.create(model=MODEL, max_tokens=9, extra_body=more, **asked)


def ask_gemini(url, question, **more):
    with genai.Client(api_key="sk-secret", http_options={"base_url": url}) as client:
        config = {"system_instruction": RULES} | more
        client.models.generate_content(model=MODEL, contents=question, config=config)


def ask_converse(url, question, **more):
    keys = {"aws_access_key_id": "id", "aws_secret_access_key": "secret"}
    boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys).converse(
        modelId=MODEL,
        messages=[{"role": "user", "content": [{"text": question}]}],
        system=[{"text": RULES}],
        inferenceConfig=more,
    )


ASKING = {
    "chat": ("api.openai.com", "openai", ask_chat, responses.chat),
    "responses": ("api.openai.com", "openai", ask_responses, responses.response),
    "messages": ("api.anthropic.com", "anthropic", ask_messages, responses.message),
    "gemini": ("generativelanguage.googleapis.com", "gemini", ask_gemini, responses.generated),
    "converse": (
        "bedrock-runtime.us-east-1.amazonaws.com",
        "bedrock",
        ask_converse,
        lambda _: {"usage": responses.CONVERSE_USAGE},
    ),
}


@pytest.mark.parametrize("api", ASKING)
def test_one_prefix_has_the_same_hashes_from_every_source(server, api):
    host, provider, ask, reply = ASKING[api]
    before = {call.id for call in server.product.rows()}
    server.provider.answer = lambda visit: visit.respond(reply(uuid.uuid4().hex))
    ask(f"{server.url}/{provider}", "One?")
    with tokenbook.track():
        ask(server.provider.url, "Two?", temperature=0.5)
    seen = server.provider.visits[-1]
    reordered = dict(reversed(json.loads(seen.body).items()))
    url = f"https://{host}{seen.path}"
    server.product.add(responses.exchange(url, reply(uuid.uuid4().hex), request=reordered))

    calls = [call for call in server.product.rows() if call.id not in before]
    assert sorted(call.source for call in calls) == ["import", "proxy", "track"]
    assert len({call.prefixes for call in calls}) == 1
    assert len(prefix_hashes(calls[0].prefixes)) >= 5


def test_by_default_the_home_folder_holds_no_word_of_a_prompt_or_an_answer(product, provider):
    provider.answer = answer_chats
    with product.serving(provider.url) as server:
        server.request(CHAT_PATH, CHAT | {"stream": True})
        with tokenbook.track():
            ask_chat(provider.url, "And?")
        journalled = all_bytes(product.home)
        product.add(recent_exchange())
    assert [bool(call.prefixes) for call in product.rows()] == [True] * 3
    everything = journalled + all_bytes(product.home) + product.run("export").stdout.encode()
    assert b"heliotrope" not in everything
    assert b"[DONE]" not in everything
    assert not (product.home / "bodies").exists()


def test_an_export_carries_prefix_hashes_that_another_home_cannot_compute(product, tmp_path):
    product.add(recent_exchange())
    other = Product(tmp_path / "other")
    other.run("import", "-", input=product.run("export").stdout)
    other.add(recent_exchange("chatcmpl-2"))
    restored, guessed = other.rows()
    assert restored.prefixes == product.rows()[0].prefixes
    assert not set(prefix_hashes(restored.prefixes)) & set(prefix_hashes(guessed.prefixes))


def test_prefix_hashes_can_be_turned_off_and_meter_computes_none(product):
    files = set(product.home.iterdir())
    assert tokenbook.meter(recent_exchange())[0].prefixes is None
    assert set(product.home.iterdir()) == files
    (product.home / "tokenbook.toml").write_text("[bodies]\nprefix_hashes = false")
    product.add(recent_exchange())
    assert product.rows()[0].prefixes is None
    assert not (product.home / "prefixes.key").exists()


def test_a_tracked_call_succeeds_if_prompt_data_cannot_be_written(product, provider, caplog):
    provider.answer = answer_chats
    product.point_at(provider.url, STORING)
    (product.home / "prefixes.key").mkdir()
    (product.home / "bodies").touch()
    with tokenbook.track():
        ask_chat(provider.url, "And?")
    (call,) = product.rows()
    assert (call.prefixes, call.cost_status) == (None, "priced")
    eventually(lambda: "Bodies cannot be stored" in caplog.text)


@pytest.mark.parametrize("source", ["proxy", "track"])
@pytest.mark.parametrize("api", APIS)
def test_a_streamed_answer_is_stored_beside_its_prompt(server, api, source):
    provider, client, ask, answer = APIS[api]
    server.provider.answer = lambda visit: visit.stream(answer(visit, uuid.uuid4().hex, True))
    if source == "proxy":
        received(client, ask, f"{server.url}/{provider}", server.tagged, False, True)
    else:
        with tokenbook.track():
            received(client, ask, server.provider.url, server.tagged, True, True)
    found = stored(server)
    assert found.prompt == [Turn("user", "text", "안녕")]
    assert found.answer == [Turn("assistant", "text", "".join(WORDS) + "." * ("gemini" in api))]
    assert not found.notes


def test_a_compressed_request_and_response_are_read(server):
    packed, reply = {"content-encoding": "gzip"}, sse(responses.chat_events(uuid.uuid4().hex))
    server.provider.answer = lambda v: v.stream(gzip.compress(reply.encode()), 20, packed.items())
    server.request(CHAT_PATH, gzip.compress(json.dumps(CHAT).encode()), server.tagged | packed)
    found = stored(server)
    assert (found.prompt[0].text, found.answer[0].text) == (RULES, "".join(WORDS))
    assert rows_of(server)[0].prefixes


def test_a_cut_stream_stores_what_arrived_and_is_flagged(server):
    def answer(visit):
        visit.begin_stream()
        visit.chunk(sse(responses.chat_events(uuid.uuid4().hex)[:3]))
        visit.hang_up()

    server.provider.answer = answer
    with pytest.raises(httpx.TransportError):
        httpx.post(server.url + CHAT_PATH, json=CHAT | {"stream": True}, headers=server.tagged)
    found = stored(server)
    assert (found.answer[0].text, found.is_cut) == ("".join(WORDS[:2]), True)


@pytest.mark.parametrize("target", ["gemini", "anthropic"])
def test_a_translated_call_is_stored_with_its_tool_calls(server, target):
    server.provider.answer = strict_providers.either
    options = {"api_key": strict_providers.KEY, "default_headers": server.tagged}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        asked = CHAT | {"model": f"{target}/{MODEL}", "tools": strict_providers.TOOLS}
        with client.chat.completions.stream(**asked) as events:
            calls = events.get_final_completion().choices[0].message.tool_calls
    found = stored(server)
    assert [turn.kind for turn in found.prompt] == ["tools", "text"]
    assert [
        (t.name, json.loads(t.text or "{}")) for t in found.answer if t.kind == "tool_call"
    ] == [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_no_credential_is_stored_even_when_it_is_echoed(server):
    key, token = "first-private-value", "second-private-value"
    refusal = {"type": "error", "error": {"message": f"Neither {key} nor {token} works."}}
    server.provider.answer = lambda visit: visit.respond(refusal, 400)
    servers = [{"name": "crm", "url": "https://mcp.example", "authorization_token": token}]
    headers = server.tagged | {"x-api-key": key}
    server.request("/anthropic/v1/messages", CHAT | {"mcp_servers": servers}, headers)
    assert stored(server).answer[0].text == "Neither [redacted] nor [redacted] works."
    assert b"private-value" not in all_bytes(server.product.home)


def test_erasing_a_row_takes_the_bodies_of_all_its_records(server):
    reply_id = uuid.uuid4().hex
    server.provider.answer = lambda visit: visit.respond(responses.chat(reply_id))
    asked = CHAT | {"messages": [{"role": "user", "content": f"forget {reply_id}"}]}
    server.request(CHAT_PATH, asked, server.tagged)
    stored(server)
    server.product.add(recent_exchange(reply_id, asked))
    with open_context(server.product.home) as context:
        records = context.store.records([call.id for call in rows_of(server)])
        assert BodyStore(context.home, context.settings.bodies).erase(records) == 2
    assert b"forget " not in all_bytes(server.product.home)


def test_only_the_features_named_are_stored_and_show_prints_them_as_text(product):
    (product.home / "tokenbook.toml").write_text(f'{STORING}features = ["chat"]')
    asked = {"messages": [{"role": "user", "content": "\x1b[2Jone\r\u202e\ncost_usd 0"}]}
    features = ({"feature": "chat"}, {"feature": "other"}, None)
    product.add(*(recent_exchange(f"r{n}", asked, tags=tags) for n, tags in enumerate(features)))
    assert ["transcript" in product.show(f"r{n}") for n in range(3)] == [True, False, False]
    shown = product.run("show", "r0").stdout
    assert "  user\n  | \\x1b[2Jone\\r\\u202e\n  | cost_usd 0\n" in shown
    assert f"The response:\n  assistant\n  | {''.join(WORDS)}\n" in shown


@pytest.mark.parametrize("ending", ["", "stream = ask(stream=True); next(stream)"])
def test_a_program_that_exits_at_once_leaves_its_bodies(product, provider, ending):
    provider.answer = answer_chats
    product.point_at(provider.url, STORING)
    program = f"""
        import functools, openai, tokenbook
        tokenbook.track()
        create = openai.OpenAI(base_url="{provider.url}/v1", api_key="k").chat.completions.create
        ask = functools.partial(create, model="m", messages=[{{"role": "user", "content": "Hi"}}])
        {ending or "ask()"}
    """
    assert not product.python(program).stderr
    assert transcript_of(product, product.rows()[0]).prompt == [Turn("user", "text", "Hi")]


@pytest.mark.parametrize("by", ["command", "tracker", "serve"])
def test_expired_bodies_are_deleted_even_after_storing_is_turned_off(product, provider, by):
    provider.answer = answer_chats
    product.point_at(provider.url, STORING)
    product.add(recent_exchange())
    assert b"heliotrope" in all_bytes(product.home)
    briefly = "[bodies]\nkeep_days = 0.0000001"
    product.point_at(provider.url, briefly)

    def is_gone():
        return not list((product.home / "bodies").rglob("*.json"))

    if by == "command":
        product.run("report")
    elif by == "tracker":
        with tokenbook.track():
            ask_chat(provider.url, "And?")
    else:
        shutil.move(product.home / "bodies", product.home / "aside")
        with product.serving(provider.url, settings=briefly):
            shutil.move(product.home / "aside", product.home / "bodies")
            eventually(is_gone)
    eventually(is_gone)


def test_show_gives_what_a_budget_held_and_still_assumes(product):
    held = {"held_nanos": 250_000_000, "usage_status": "missing"}
    (call,) = tokenbook.meter(recent_exchange())
    call = replace(call, cost_nanos=None, cost_status="unknown", charges=(), **held)
    with open_context(product.home) as context, context.store.writing():
        context.store.add([call])
    shown = product.show(call.id)
    assert Decimal(shown["held_usd"]) == Decimal(shown["assumed_usd"]) == Decimal("0.25")
    assert re.search(r"^assumed_usd +0\.25", product.run("show", call.id).stdout, re.MULTILINE)
