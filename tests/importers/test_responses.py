"""Bare responses and raw batch results. The card prices 1,000 in and 100 out at $0.003."""

import json
from collections import Counter
from decimal import Decimal

import pytest

from tests.metering.test_jobs import BATCHES, EMBEDDING, openai_result
from tests.support import responses
from tests.support.corpus import FILES, needs_corpus, recordings
from tests.support.responses import MODEL, chat, chat_usage, generated, message, response
from tokenbook.importers.exchanges import ExchangeMeter, parse_exchange
from tokenbook.importers.responses import ResponseImporter, is_response
from tokenbook.ledger.query import Query
from tokenbook.metering.response_only import Overrides
from tokenbook.model.errors import InputError
from tokenbook.services.context import open_context

CONVERSED = {"output": {}, "stopReason": "end_turn", "usage": responses.CONVERSE_USAGE}
PLAIN = {"input_tokens": 1000, "output_tokens": 100}
# 1,000 in, 40 out and 60 of reasoning that only the total includes.
REASONING_OUTSIDE = chat_usage(1000, 40, completion_tokens_details={"reasoning_tokens": 60}) | {
    "total_tokens": 1100
}
DUMPED_BY_GENAI = {
    "sdk_http_response": None,
    "candidates": [{"finish_reason": "STOP", "grounding_metadata": None}],
    "create_time": None,
    "model_version": MODEL,
    "usage_metadata": {
        "prompt_token_count": 1000,
        "candidates_token_count": 40,
        "thoughts_token_count": 60,
        "cached_content_token_count": None,
        "total_token_count": 1100,
        "traffic_type": None,
    },
}
INTERACTION = {
    "id": "i1",
    "object": "interaction",
    "model": MODEL,
    "status": "completed",
    "usage": {"total_input_tokens": 1000, "total_output_tokens": 100, "total_tokens": 1100},
}


@pytest.fixture
def context(home):
    with open_context(home) as opened:
        yield opened


def read(context, line, **options):
    encoded = json.dumps(line).encode()
    assert is_response(encoded)
    return ResponseImporter(context.prices, Overrides(**options)).records(encoded)


def store(context, records):
    with context.store.writing():
        context.store.add(records)
    return list(context.store.calls(Query()))


def import_file(context, name, lines, **options):
    meter, occurrences = ResponseImporter(context.prices, Overrides(**options)), Counter()
    store(context, [each for line in lines for each in meter.records(line.encode(), occurrences)])
    return store(context, meter.settled_jobs(context.store, name))


def see_traffic(context, exchanges):
    meter = ExchangeMeter(context.prices)
    return store(context, [r for each in exchanges for r in meter.records(parse_exchange(each))])


@pytest.mark.parametrize(
    ("reply", "options", "provider", "api", "usd"),
    [
        (chat(), {}, "openai", "chat", "0.003"),
        (chat("c1"), {}, "openai", "chat", "0.003"),
        (chat("c1", usage=chat_usage(1000.0)), {}, "openai", "chat", "0.003"),
        (response() | {"id": "r1"}, {}, "openai", "responses", "0.003"),
        ({"model": MODEL, "usage": chat_usage()}, {}, "openai", "chat", "0.003"),
        ({"model": MODEL, "output": [], "usage": PLAIN}, {}, "openai", "responses", "0.003"),
        ({"id": "msg_1", "model": MODEL, "usage": PLAIN}, {}, "anthropic", "messages", "0.003"),
        (EMBEDDING | {"object": None, "data": []}, {}, "openai", "embeddings", "0.003"),
        ({"custom_id": "a", "response": {"body": chat()}}, {}, "openai", "chat", "0.0015"),
        (chat(), {"batch": True}, "openai", "chat", "0.0015"),
        (chat(prompt_filter_results=[]), {}, "azure", "chat", "0.003"),
        (chat(usage=REASONING_OUTSIDE), {"provider": "xai"}, "xai", "chat", "0.003"),
        (chat("a", usage=REASONING_OUTSIDE), {"provider": "gemini"}, "gemini", "chat", "0.003"),
        (chat(usage=chat_usage(cost=0.25, is_byok=False)), {}, "openrouter", "chat", "0.25"),
        (chat(usage=chat_usage(cost_in_usd_ticks=10**9)), {}, "xai", "chat", "0.1"),
        (chat("7f3a", "solar-mini4"), {}, "upstage", "chat", "0.00014"),
        (chat("iex-1", "information-extract"), {"pages": 3}, "upstage", "extraction", "0.12"),
        ({"model": "document-parse", "usage": {"pages": 2}}, {}, "upstage", "documents", "0.02"),
        ({"modelVersion": "ocr-250904", "numBilledPages": 2}, {}, "upstage", "documents", "0.003"),
        (responses.chat_events()[-2], {}, "openai", "chat", "0.003"),
        (response(), {}, "openai", "responses", "0.003"),
        (responses.response_events()[-1], {}, "openai", "responses", "0.003"),
        (openai_result("a", chat(), "200"), {}, "openai", "chat", "0.0015"),
        (EMBEDDING, {}, "openai", "embeddings", "0.003"),
        (message(), {}, "anthropic", "messages", "0.003"),
        (message("msg_vrtx_1"), {}, "vertex", "messages", "0.003"),
        (message("msg_bdrk_1", "x"), {"model": MODEL}, "bedrock", "invoke_model", "0.003"),
        (generated(), {}, "gemini", "generate_content", "0.003"),
        (DUMPED_BY_GENAI, {}, "gemini", "generate_content", "0.003"),
        (INTERACTION, {}, "gemini", "interactions", "0.003"),
        (CONVERSED, {"model": MODEL}, "bedrock", "converse", "0.003"),
    ],
)
def test_a_response_is_priced_by_its_shape_and_provider(
    context, reply, options, provider, api, usd
):
    (call,) = read(context, reply, **options)
    assert (call.provider, call.api, call.usage_status) == (provider, api, "final")
    assert call.cost_usd == Decimal(usd)


@pytest.mark.parametrize(
    ("reply", "options", "words"),
    [
        (chat("7f3a", "grok-4"), {}, "pass --provider"),
        (chat(model="gemini-2.5-flash"), {}, "pass --provider"),
        (chat(model="gpt-oss-120b"), {}, "pass --provider"),
        (chat(model="gpt-4o", time_info={}), {}, "pass --provider"),
        (message("7f3a", "deepseek-chat"), {}, "pass --provider"),
        (chat("c1", usage=REASONING_OUTSIDE), {}, "pass --provider"),
        ({"model": MODEL, "usage": PLAIN}, {}, "pass --provider"),
        ({"model": "gpt-4o", "usage": PLAIN | {"cache_read_tokens": 9}}, {}, "no provider's own"),
        (CONVERSED, {}, "pass --model"),
        (message("msg_bdrk_1"), {}, "pass --model"),
        ({"created": 1797768000, "data": []}, {}, "pass --model"),
        (chat("iex-1", "information-extract"), {}, "pass --pages"),
        (chat(), {"provider": "opneai"}, "Did you mean 'openai'"),
        (chat(model="gpt-4o"), {"provider": "mistral"}, "from openai, not from mistral"),
        (generated(), {"provider": "openai"}, "from gemini, not from openai"),
        ({"id": "batch_1", "object": "batch"}, {}, "without its results"),
        ({"custom_id": "a", "response": chat()}, {}, "not a line of any provider's batch"),
        (openai_result("a", None), {}, "not a response of any API"),
        (generated(None, finish=None), {}, "piece of a stream"),
    ],
)
def test_the_error_names_the_option_that_is_needed(context, reply, options, words):
    with pytest.raises(InputError, match=words):
        read(context, reply, **options)


@pytest.mark.parametrize(
    "line",
    [
        responses.exchange(responses.CHAT_URL, chat(), key="a", response={}),
        {"tokenbook": 1, "key": "abc", "error": "timeout"},
        {"type": "assistant", "message": message()},
        {"type": "message", "role": "user", "content": []},
        {"prompt": "hello", "response": generated()},
        {"content": "", "usage_metadata": {"input_tokens": 5, "output_tokens": 1}},
        {"type": "result", "model": MODEL, "usage": PLAIN},
        {"key": "k1", "status": "ok", "tokens_used": 1100},
        [chat()],
    ],
)
def test_other_lines_are_not_taken_for_responses(line):
    assert not is_response(json.dumps(line).encode())


def test_a_price_for_any_provider_does_not_give_openai_another_makers_model(home):
    with (home / "tokenbook.toml").open("a") as settings:
        settings.write('\n[[prices]]\nprovider = "*"\nmodel = "grok-4"\ninput = 1\noutput = 1\n')
    with open_context(home) as context, pytest.raises(InputError, match="pass --provider"):
        read(context, chat("c1", "grok-4"))


def test_a_response_is_dated_by_its_timestamp_or_else_estimated(context):
    (dated,), (undated,) = read(context, chat()), read(context, message())
    assert (f"{dated.time:%FT%TZ}", dated.cost_status) == (responses.TIME, "priced")
    assert undated.cost_status == "estimated"


def test_an_unknown_region_makes_an_estimate_if_it_could_change_the_price(context):
    def on_vertex(model):
        usage = responses.gemini_usage(trafficType="ON_DEMAND")
        (call,) = read(
            context, generated(model=model, usage=usage) | {"createTime": responses.TIME}
        )
        return call.provider, call.cost_status

    assert on_vertex("gemini-3.5-flash") == ("vertex", "estimated")
    assert on_vertex("gemini-2.5-flash") == ("vertex", "priced")


def test_the_pieces_of_a_stream_are_one_call(context):
    (call,) = import_file(context, "a", map(json.dumps, responses.generated_events()))
    assert (call.usage_status, call.cost_usd) == ("final", Decimal("0.003"))


def test_a_second_import_adds_nothing_and_equal_lines_without_an_id_are_two_calls(context):
    lines = [chat(), chat(), EMBEDDING, EMBEDDING, {"error": {"message": "slow down"}}]
    assert len(import_file(context, "a", map(json.dumps, lines))) == 3
    assert len(import_file(context, "b", (json.dumps(e, sort_keys=True) for e in lines))) == 3


def test_importing_again_as_a_batch_corrects_the_price(context):
    import_file(context, "a", [json.dumps(chat())])
    (call,) = import_file(context, "a", [json.dumps(chat())], batch=True)
    assert call.cost_usd == Decimal("0.0015")


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("is_raw_first", [True, False])
def test_raw_results_are_half_price_and_one_row_with_their_download(context, name, is_raw_first):
    if not is_raw_first:
        see_traffic(context, BATCHES[name])
    calls = import_file(context, "results.jsonl", BATCHES[name][-1]["body"].splitlines())
    assert [(call.tier, call.cost_usd) for call in calls] == [("batch", Decimal("0.0015"))] * 2
    assert [call.cost_usd for call in see_traffic(context, BATCHES[name])] == [
        Decimal("0.0015")
    ] * 2


@pytest.mark.parametrize(
    ("steps", "file_name", "pending"),
    [
        (1, "b1_output.jsonl", 0),
        (2, "b1_output.jsonl", 0),
        (2, "f1.jsonl", 0),
        (2, "b12_output.jsonl", 1),
        (1, "batches.jsonl", 1),
    ],
)
def test_a_file_named_after_its_job_settles_it(context, steps, file_name, pending):
    see_traffic(context, BATCHES["openai"][:steps])
    calls = import_file(context, file_name, [json.dumps(openai_result("a", chat()))])
    assert Counter(call.usage_status for call in calls) == Counter(final=1, pending=pending)


def test_a_file_of_failures_or_of_another_provider_settles_nothing(context):
    see_traffic(context, BATCHES["anthropic"][:1])
    on_vertex = '{"status":"Bad request","processed_time":"2026-12-20","response":{}}'
    import_file(
        context, "b1_error.jsonl", ['{"custom_id":"a","result":{"type":"errored"}}', on_vertex]
    )
    calls = import_file(context, "b1.jsonl", [json.dumps(openai_result("a", chat()))])
    assert sorted(call.usage_status for call in calls) == ["final", "pending"]


@needs_corpus
def test_real_responses_are_read_as_their_exchanges_are(context):
    exchanges, meter, recognised = (
        ExchangeMeter(context.prices),
        ResponseImporter(context.prices, Overrides()),
        0,
    )
    for recording in (each for name in FILES for each in recordings(name)):
        body = (recording.get("body") or "").encode()
        if recording["expect"] and is_response(body):
            try:
                bare = meter.records(body)[0]
            except InputError as error:
                assert "; pass --" in str(error)
                continue
            whole = exchanges.records(parse_exchange(recording))[0]
            # A few of these hosts' responses are the maker's own, field for field.
            assert bare.provider == whole.provider or whole.provider in ("azure", "bedrock")
            assert (bare.input_tokens, bare.output_tokens) == (
                whole.input_tokens,
                whole.output_tokens,
            )
            recognised += 1
    assert recognised > 2500
