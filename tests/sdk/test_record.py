"""`record` with the real SDKs' responses. 1,000 tokens in and 100 out cost $0.003."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import anthropic
import boto3
import openai
import pydantic
import pytest
from google import genai

from tests.metering.test_jobs import EMBEDDING, GEMINI_JOB, INLINE
from tests.support import responses
from tests.support.responses import MODEL, sse
from tokenbook.metering.response_only import Overrides
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.errors import InputError
from tokenbook.model.merge import merge
from tokenbook.sdk.record import build_records
from tokenbook.services.context import load_prices

ASKED = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}]}
CACHED = {"input_tokens": 500, "cache_read_input_tokens": 5000, "output_tokens": 100}


class Answer(pydantic.BaseModel):
    usage: str


@pytest.fixture
def book(home):
    return load_prices(home)


@pytest.fixture
def record(book):
    def one(response, time=None, **overrides):
        (call,) = build_records(book, response, UNTAGGED, Overrides(**overrides), time)
        return call

    return one


def answer(provider, body, **options):
    if isinstance(body, str):
        provider.answer = lambda visit: visit.stream(body)
    else:
        provider.answer = lambda visit: visit.respond(body, **options)


def check(call, provider, api, usd="0.003"):
    assert (call.provider, call.api, call.cost_usd) == (provider, api, Decimal(usd))
    assert (call.source, call.usage_status, call.cost_status) == ("record", "final", "priced")


def test_openai(provider, record):
    client = openai.OpenAI(base_url=provider.url, api_key="k")
    printed = {"provider": "openai", "model": MODEL}
    reply = responses.chat(service_tier="flex")
    reply["choices"][0]["message"]["content"] = '{"usage": "none"}'
    answer(provider, reply, headers=[("x-request-id", "req_1")])
    chat = client.chat.completions.create(**ASKED)
    parsed = client.chat.completions.parse(**ASKED, response_format=Answer)
    for given in (chat, parsed, chat.model_dump(), chat.to_json()):
        check(record(given), "openai", "chat", "0.0015")
    assert (record(chat).request_id, record(chat).raw_usage) == ("req_1", reply["usage"])
    check(record(chat.usage, **printed), "openai", "chat")
    check(record(chat.usage.model_dump(), **printed, batch=True), "openai", "chat", "0.0015")

    answer(provider, sse(responses.chat_events()))
    with client.chat.completions.stream(**ASKED) as stream:
        check(record(stream.get_final_completion()), "openai", "chat")

    search = {"type": "web_search_call", "id": "ws", "action": {"type": "search"}}
    answer(provider, responses.response(output=[search]))
    response = client.responses.parse(model=MODEL, input="hi", text_format=Answer)
    check(record(response), "openai", "responses", "0.013")
    check(record(response.usage, **printed), "openai", "responses")
    answer(provider, sse(responses.response_events(), named=True))
    *_, last = client.responses.create(model=MODEL, input="hi", stream=True)
    check(record(last), "openai", "responses")

    answer(provider, EMBEDDING | {"data": [{"embedding": [0.5]}]})
    embedded = client.embeddings.create(model=MODEL, input="hi")
    check(record(embedded), "openai", "embeddings")
    check(record(embedded.usage, **printed), "openai", "embeddings")

    counts = responses.response_usage(text_tokens=1000)
    answer(provider, {"created": 1797768000, "data": [], "usage": counts})
    image = client.images.generate(prompt="hi")
    for given in (image, image.usage):
        check(record(given, **printed), "openai", "images")

    answer(provider, {"text": "hi", "usage": {"type": "duration", "seconds": 60}})
    heard = client.audio.transcriptions.create(model="whisper-1", file=b"")
    for given in (heard, heard.usage):
        check(record(given, model="whisper-1"), "openai", "transcription", "0.006")


def test_anthropic(provider, record, book):
    client = anthropic.Anthropic(base_url=provider.url, api_key="k")
    asked = ASKED | {"max_tokens": 10}
    answer(provider, responses.message(usage=CACHED))
    message = client.messages.create(**asked)
    for given in (message, message.model_dump(), client.beta.messages.create(**asked)):
        check(record(given), "anthropic", "messages")
    for given in (message.usage, message.usage.model_dump()):
        check(record(given, model=MODEL), "anthropic", "messages")

    closing = {"output_tokens": 100, "server_tool_use": {"web_search_requests": 1}}
    answer(provider, sse(responses.message_events(closing=closing), named=True))
    with client.messages.stream(**asked) as stream:
        next(iter(stream))
        assert record(stream.current_message_snapshot).usage_status == "partial"
        with pytest.raises(InputError, match="pass its final message"):
            record(stream)
        check(record(stream.get_final_message()), "anthropic", "messages", "0.013")

    lines = [{"type": "succeeded", "message": responses.message()}, {"type": "expired"}]
    results = "".join(json.dumps({"custom_id": "a", "result": each}) + "\n" for each in lines)
    job = {"id": "b1", "results_url": f"{provider.url}/results"}
    provider.answer = lambda visit: visit.respond(results if "results" in visit.path else job)
    succeeded, expired = client.messages.batches.results("b1")
    check(record(succeeded), "anthropic", "messages", "0.0015")
    assert build_records(book, expired, UNTAGGED, Overrides()) == []


def test_google(provider, record, book):
    client = genai.Client(api_key="k", http_options={"base_url": provider.url})
    asked = {"model": MODEL, "contents": "hi"}
    media = [{"modality": "AUDIO", "tokenCount": 300}]
    usage = responses.gemini_usage(promptTokensDetails=media)
    body = responses.generated(usage=usage, groundingMetadata={"webSearchQueries": ["a"]})
    answer(provider, body)
    reply = client.models.generate_content(**asked)
    dumps = reply.model_dump(), reply.model_dump(by_alias=True), reply.to_json_dict()
    for given in (reply, *dumps):
        call = record(given)
        assert [(line.kind, line.quantity) for line in call.charges][:4] == [
            ("input", 700),
            ("input_audio", 300),
            ("output", 100),
            ("web_search", 1),
        ]
        check(call, "gemini", "generate_content", "0.013")
    check(record(reply.usage_metadata, model=MODEL), "gemini", "generate_content")

    answer(provider, responses.generated(), headers=[("x-gemini-service-tier", "flex")])
    check(record(client.models.generate_content(**asked)), "gemini", "generate_content", "0.0015")
    answer(
        provider, responses.generated(usage=responses.gemini_usage(trafficType="ON_DEMAND_FLEX"))
    )
    check(record(client.models.generate_content(**asked)), "vertex", "generate_content", "0.0015")

    answer(provider, sse(responses.generated_events()))
    chunks = map(record, client.models.generate_content_stream(**asked))
    (row,) = merge(chunks, book.reprice)
    check(row.call, "gemini", "generate_content")

    counted = {"promptTokenCount": 1500}
    answer(provider, {"embeddings": [{"values": [0.5]}], "usageMetadata": counted})
    check(record(client.models.embed_content(**asked), model=MODEL), "gemini", "embeddings")
    on_vertex = {"embeddings": [{"values": [0.5], "statistics": {"token_count": 1500.0}}]}
    check(
        record(genai.types.EmbedContentResponse(**on_vertex), model=MODEL), "vertex", "embeddings"
    )

    counts = {"total_input_tokens": 1000, "total_output_tokens": 40, "total_thought_tokens": 60}
    answer(provider, {"id": "i1", "model": MODEL, "status": "completed", "usage": counts})
    interaction = client.interactions.create(model=MODEL, input="hi")
    check(record(interaction), "gemini", "interactions")
    check(record(interaction.usage, model=MODEL), "gemini", "interactions")

    answer(provider, {"name": "batches/b1", "metadata": GEMINI_JOB | {"output": INLINE}})
    *results, job = build_records(
        book, client.batches.get(name="batches/b1"), UNTAGGED, Overrides()
    )
    assert [call.cost_usd for call in results] == [Decimal("0.0015")] * 2
    assert (job.response_id, job.usage_status) == ("b1", "settled")


def test_a_response_after_the_sdks_own_function_calls_is_a_lower_bound(provider, record):
    def weather() -> str:
        return "fine"

    turns = [responses.generated(part={"functionCall": {"name": "weather", "args": {}}})]
    provider.answer = lambda visit: visit.respond(
        turns.pop() if turns else responses.generated("g2")
    )
    client = genai.Client(api_key="k", http_options={"base_url": provider.url})
    reply = client.models.generate_content(model=MODEL, contents="hi", config={"tools": [weather]})
    assert (len(provider.visits), record(reply).cost_status) == (2, "partial")


def test_boto3(provider, record):
    client = boto3.Session("id", "secret", region_name="us-east-1").client(
        "bedrock-runtime", endpoint_url=provider.url
    )
    answer(provider, {"stopReason": "end_turn", "usage": responses.CONVERSE_USAGE})
    reply = client.converse(modelId=MODEL)
    events = responses.aws_events(*responses.CONVERSE_EVENTS)
    answer(provider, events, content_type="application/vnd.amazon.eventstream")
    *_, last = client.converse_stream(modelId=MODEL)["stream"]
    for given in (reply, reply["usage"], last):
        check(record(given, model=MODEL), "bedrock", "converse")
    with pytest.raises(InputError, match="pass model="):
        record(reply)

    counts = [
        ("x-amzn-bedrock-input-token-count", 1000),
        ("x-amzn-bedrock-output-token-count", 100),
    ]
    answer(provider, responses.message("msg_bdrk_1"), headers=counts)
    invoked = client.invoke_model(modelId=MODEL, body="{}")
    check(record(invoked, model=MODEL), "bedrock", "invoke_model")
    check(record(json.load(invoked["body"]), model=MODEL), "bedrock", "invoke_model")


@pytest.mark.parametrize(
    ("given", "printed", "words"),
    [
        (responses.chat_usage(), {}, "pass model="),
        (responses.chat_usage(), {"provider": "openai"}, "pass model="),
        (responses.chat_usage(), {"model": MODEL}, "pass provider="),
        ({"input_tokens": 5, "output_tokens": 1}, {"model": MODEL}, "pass provider="),
        (responses.chat("iex-1", "information-extract"), {}, "pass pages="),
        (responses.chat(), {"pages": 0}, "number of pages"),
        (responses.chat(), {"time": datetime(2026, 12, 20)}, "time zone"),  # noqa: DTZ001
        (
            {"input_tokens": 9, "output_tokens": 1, "input_token_details": {"cache_read": 5}},
            {"model": "gpt-4o"},
            "'cache_read' is no provider's own count",
        ),
        ({"input_tokens": 5}, {"model": "claude-haiku-4-5"}, "this dict is not"),
        (None, {}, "this NoneType is not"),
        ("the answer's text", {}, "this str is not"),
        ({"answer": 42}, {}, "this dict is not"),
    ],
)
def test_missing_information_raises_and_is_not_guessed(record, given, printed, words):
    with pytest.raises(InputError, match=words):
        record(given, **printed)


def test_one_response_is_one_row_and_two_equal_usages_are_two(record, book):
    printed = {"provider": "openai", "model": MODEL}
    for given, rows in (
        (responses.chat(), 1),
        (responses.message(), 1),
        (responses.chat_usage(), 2),
    ):
        options = printed if rows == 2 else {}
        assert (
            len(merge([record(given, **options), record(given, **options)], book.reprice)) == rows
        )


def test_an_explicit_time_overrides_the_responses_and_sets_the_price(book):
    reply, tags = responses.chat(model="case-dated", note="half an emoji: \ud83d"), Tags("summary")
    early = datetime(2026, 12, 1, tzinfo=UTC)
    (own,), (dated,) = (build_records(book, reply, tags, Overrides(), t) for t in (None, early))
    assert (own.cost_usd, dated.cost_usd) == (Decimal("0.0015"), Decimal("0.003"))
    assert (dated.time, dated.feature) == (early, "summary")
