"""Other trackers' exports, a user's own log, and Bedrock's batch results.

The model costs $2 a million for input, $0.20 for cache reads, $2.50 or $4 for writes, and $10 for
output. So 1,000 in and 100 out cost $0.003, and with 600 of the input cached, $0.00192.
"""

import base64
import csv
import gzip
import json
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest

from tests.support.agent_logs import jsonl, write
from tests.support.clickhouse import use_store
from tests.support.responses import CHAT_URL, MODEL, chat, exchange, message
from tokenbook.importers.options import ImportOptions
from tokenbook.ledger.query import Query
from tokenbook.model.errors import InputError
from tokenbook.services.context import open_context
from tokenbook.services.imports import ImportRequest, import_files, list_imports, undo_import

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
TIME, LOCAL = "2026-10-05T12:00:00Z", "2026-10-05 12:00:00"
PLAIN, CACHED = 3_000_000, 1_920_000
OPENAI_ID, CLAUDE_ID = "chatcmpl-B9x4Kq7Zt2Lm8Vw3Rn6Yd1", "msg_01Xa9Qw3Er7Ty5Ui2Op8As"
INVENTED_ID = "chatcmpl-7f3a9c1e-5b2d-4e8f-9a6c-0d1e2f3a4b5c"


class Ledger:
    """Imports in this process, which is faster than a command."""

    def __init__(self, home):
        self.home, self.folder, self.messages = home, home.parent, []
        self.notify, self.advance = self.messages.append, lambda done, total: None

    def read(self, content, name="log", **options):
        file = content if isinstance(content, Path) else self.folder / name
        if file is not content:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_context(self.home) as context:
            return import_files(context, ImportRequest([file], ImportOptions(**options)), self)

    def fields(self, *names):
        with open_context(self.home) as context:
            calls = context.store.calls(Query())
            return [tuple(getattr(call, name) for name in names) for call in calls]

    def undo(self, position):
        with open_context(self.home) as context:
            undo_import(context, list_imports(context)[position].id, apply=True)


@pytest.fixture
def ledger(home):
    return Ledger(home)


def as_csv(*rows, delimiter=","):
    lines = []
    writer = csv.writer(type("Lines", (), {"write": lines.append}), delimiter=delimiter)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(json.dumps(v) if isinstance(v, (dict, list)) else v for v in row.values())
    return "".join(lines)


def litellm(usage=None, **more):
    usage = {"prompt_tokens_details": {"cached_tokens": 600}} if usage is None else usage
    row = {"request_id": OPENAI_ID, "call_type": "acompletion", "spend": 0.00192, "model": MODEL}
    row |= {"prompt_tokens": 1000, "completion_tokens": 100, "custom_llm_provider": "openai"}
    row |= {"startTime": LOCAL, "endTime": f"{LOCAL}.8", "cache_hit": "None", "status": "success"}
    row |= {"end_user": "ann", "request_tags": '["feature:chat", "User-Agent: curl"]'}
    return row | {"metadata": json.dumps({"usage_object": usage})} | more


def langfuse(usage=None, **more):
    usage = usage or {"input": 400, "input_cached_tokens": 600, "output": 60}
    row = {"id": "o1", "traceId": "t1", "type": "GENERATION", "startTime": TIME, "model": MODEL}
    row |= {"usageDetails": {"output_reasoning": 40} | usage, "totalCost": 0.00192}
    return row | {"userId": "ann", "traceName": "chat"} | more


def helicone(**more):
    row = {"request_id": "r1", "request_created_at": LOCAL, "response_status": 200}
    row |= {"request_model": MODEL, "provider": "OPENAI", "cost": 0.00192, "prompt_tokens": 400}
    row |= {"prompt_cache_read_tokens": 600, "completion_tokens": 60, "reasoning_tokens": 40}
    row |= {"total_tokens": 500, "cache_reference_id": "00000000-0000-0000-0000-000000000000"}
    return row | {"request_user_id": "ann", "request_properties": {"Feature": "chat"}} | more


def spanlens(**more):
    row = {"id": "s1", "project_id": "p", "provider": "openai", "model": MODEL, "trace_id": None}
    row |= {"prompt_tokens": 1000, "completion_tokens": 100, "cost_usd": 0.00192}
    return row | {"status_code": 200, "created_at": TIME} | more


def own(**more):
    row = {"timestamp": TIME, "provider": "openai", "model": MODEL, "input_tokens": 1000}
    row |= {"cached_tokens": 600, "output_tokens": 100, "cost": 0.00192, "user": "ann"}
    return row | {"tags": {"feature": "chat"}} | more


CONTAINERS = {
    "lines": jsonl,
    "csv": as_csv,
    "tabs in gzip": lambda row: gzip.compress(as_csv(row, delimiter="\t").encode()),
    "array": lambda row: json.dumps([row], indent=1).removesuffix("]") + ",]",
    "pages": lambda row: jsonl({"data": [], "page": 1}, {"total": 1, "data": [row], "page": 2}),
}


@pytest.mark.parametrize("row", [litellm(), langfuse(), helicone(), own()])
def test_each_format_is_one_and_the_same_call_in_every_container(ledger, row):
    for number, (name, container) in enumerate(CONTAINERS.items()):
        outcome = ledger.read(container(row), name)
        assert (outcome.added, outcome.updated, ledger.messages) == (number == 0, 0, [])
        (totals,) = outcome.comparisons
        assert (totals.stated_usd, totals.differences) == (Decimal("0.00192"), [])
    names = "input_tokens", "cache_read_tokens", "output_tokens", "cost_nanos", "user", "feature"
    assert ledger.fields(*names, "time_ms") == [
        (1000, 600, 100, CACHED, "ann", "chat", 1791201600000)
    ]


LONG_WRITES = {"cache_creation_token_details": {"ephemeral_1h_input_tokens": 100}}
WRITES = {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}
COSTS = {
    # 100 fresh, 600 read, 200 written for five minutes and 100 for an hour.
    "writes": (litellm(WRITES | {"prompt_tokens_details": LONG_WRITES}), 2_220_000, "priced"),
    "zero means unpriced": (litellm(spend=0), CACHED, "priced"),
    "no price anywhere": (litellm(model="new", spend=0), None, "unknown"),
    "only their price": (litellm(model="new", spend=0.5), 500_000_000, "estimated"),
    "no cache split": (litellm({}, prompt_tokens=5000), CACHED, "estimated"),
    "no counts": (litellm({}, prompt_tokens=0, completion_tokens=0, spend=0), None, "unknown"),
    "impossible": (
        litellm({"completion_tokens_details": {"audio_tokens": 500}}, spend=0),
        None,
        "unknown",
    ),
    "parts inside": (
        langfuse({"input": 1000, "prompt_details.cache_read": 600, "output": 100, "total": 1100}),
        CACHED,
        "priced",
    ),
    "unknown usage key": (langfuse({"input": 9, "output": 9, "pages": 3}), CACHED, "estimated"),
    "billionths": (helicone(request_model="new", cost=1_920_000), CACHED, "estimated"),
    "rejected": (
        helicone(
            response_status=429,
            prompt_tokens=0,
            completion_tokens=0,
            prompt_cache_read_tokens=0,
            cost=0,
        ),
        0,
        "priced",
    ),
    "cannot be repriced": (spanlens(), CACHED, "estimated"),
    "empty cost": (spanlens(cost_usd=None), PLAIN, "estimated"),
    "cache apart": (
        own(cached_tokens=None, input_tokens=900, cache_read_input_tokens=600),
        2_920_000,
        "priced",
    ),
    "total shows it apart": (own(total_tokens=1700), 3_120_000, "priced"),
}


@pytest.mark.parametrize(("row", "nanos", "status"), COSTS.values(), ids=COSTS)
def test_cost(ledger, row, nanos, status):
    assert ledger.read(jsonl(row)).added == 1
    assert ledger.fields("cost_nanos", "cost_status") == [(nanos, status)]


def test_the_difference_from_the_trackers_total_is_explained(product, tmp_path):
    rows = [
        litellm(request_id="a", spend=0),
        litellm(request_id="b", spend=0.003),
        litellm(request_id="b", spend=0.003),
        litellm(request_id="c", spend=0.00096),
        litellm(request_id="a_cache_hit1791201600.1", spend=0.001),
    ]
    done = product.run("import", "--format", "json", write(tmp_path / "log", *rows))
    (totals,) = json.loads(done.stdout)["comparisons"]
    assert (totals["stated_usd"], totals["cost_usd"]) == ("0.00796", "0.00576")
    assert [(each["usd"], each["reason"]) for each in totals["differences"]] == [
        ("-0.003", "repeated rows"),
        ("0.00192", "it has no cost for them"),
        ("-0.00108", "it charges cached tokens as ordinary input"),
        ("-0.001", "answered from its own cache"),
        ("0.00096", f"it has other rates, a discount or a margin for {MODEL}"),
    ]


def encoded_id(response_id):
    inner = f"litellm:custom_llm_provider:openai;model_id:1;response_id:{response_id}"
    return f"resp_{base64.b64encode(inner.encode()).decode()}"


@pytest.mark.parametrize("is_first", [True, False])
def test_a_call_that_several_tools_saw_is_one_row(ledger, new_store_url, is_first):
    use_store(ledger.home, new_store_url())
    later = "2026-10-05T12:20:00Z"
    seen = jsonl(
        exchange(CHAT_URL, chat(OPENAI_ID), time=TIME),
        exchange("https://api.anthropic.com/v1/messages", message(CLAUDE_ID), time=later),
    )
    claude = {"custom_llm_provider": "anthropic", "startTime": later}
    logs = [
        jsonl(
            litellm({}, request_id=encoded_id(OPENAI_ID)),
            litellm({}, request_id=INVENTED_ID, **claude),
        ),
        jsonl(langfuse({"input": 1000, "output": 60}, startTime="2026-10-05T12:00:01Z")),
    ]
    for number, content in enumerate([seen, *logs] if is_first else [*logs, seen]):
        ledger.read(content, f"file{number}")
    assert ledger.fields("response_id", "retold") == [(OPENAI_ID, False), (CLAUDE_ID, False)]
    ledger.undo(0 if is_first else 2)
    assert ledger.fields("cost_nanos", "retold") == [(PLAIN, True)] * 2
    ledger.undo(0)
    assert ledger.fields("client") == [("app/langfuse",)]


def test_equal_rows_of_an_own_log_are_separate_calls_and_their_tags_can_be_corrected(ledger):
    assert ledger.read(as_csv(own(), own())).added == 2
    assert ledger.read(jsonl(own(feature="search"), own()), "fixed").updated == 1
    ledger.undo(1)
    ledger.read(jsonl(own(user="bob"), own()))
    assert sorted(ledger.fields("user")) == [("ann",), ("bob",)]


@pytest.mark.parametrize("wrap", [lambda body: body, lambda body: {"response": body}])
@pytest.mark.parametrize("body", [{"model": MODEL, "usage": chat()["usage"]}, chat(OPENAI_ID)])
def test_a_logged_response_keeps_its_time_and_tags_and_is_corrected_once(ledger, body, wrap):
    for user in ("ann", "bob"):
        ledger.read(jsonl(wrap(body) | {"timestamp": TIME, "tags": {"user": user, "team": "a"}}))
        expected = 1791201600000, user, {"team": "a"}, PLAIN
        assert ledger.fields("time_ms", "user", "tags", "cost_nanos") == [expected]


OPENAI_DETAILS = {"prompt_tokens_details": {"cached_tokens": 600}}
COUNTS = {"input_tokens": 1000, "output_tokens": 100}
LANGCHAIN = COUNTS | {"input_token_details": {"cache_read": 600}}
OWN_ROWS = {
    "details beside the counts": (COUNTS | OPENAI_DETAILS, CACHED),
    "LangChain's usage": ({"usage": LANGCHAIN}, CACHED),
    "LangChain's own title": ({"usage_metadata": LANGCHAIN}, CACHED),
    "short names": ({"usage": {"input": 1000, "output": 100, "cached": 600}}, CACHED),
    "flattened": (
        {
            "usage.prompt_tokens": 1000,
            "usage.completion_tokens": 100,
            "usage.prompt_tokens_details.cached_tokens": 600,
            "usage.prompt_tokens_details.audio_tokens": 0,
        },
        CACHED,
    ),
    "Gemini's thinking is apart": (
        {"prompt_token_count": 1000, "candidates_token_count": 60, "thoughts_token_count": 40},
        PLAIN,
    ),
    "uncached input": (COUNTS | {"uncached_input_tokens": 400, "cached_tokens": 600}, CACHED),
    "a URL and a status": (COUNTS | {"url": CHAT_URL, "status": 200}, PLAIN),
    "a stop reason": (COUNTS | {"stop_reason": "end_turn"}, PLAIN),
    "a duration called time": (COUNTS | {"time": 1.25}, PLAIN),
    "a customer's tier": (COUNTS | {"tier": "pro", "batch": 1, "calls": 1}, PLAIN),
    "spaces around names": (COUNTS | {"provider": " OpenAI ", "model": f"{MODEL} "}, PLAIN),
}


@pytest.mark.parametrize(("fields", "nanos"), OWN_ROWS.values(), ids=OWN_ROWS)
def test_an_own_log_is_read_alike_as_json_and_as_a_table(ledger, fields, nanos):
    row = {"timestamp": TIME, "provider": "openai", "model": MODEL} | fields
    assert (ledger.read(jsonl(row)).added, ledger.read(as_csv(row), "csv").duplicate) == (1, 1)
    assert ledger.fields("time_ms", "cost_nanos", "cost_status") == [
        (1791201600000, nanos, "priced")
    ]


@pytest.mark.parametrize("container", [jsonl, as_csv])
@pytest.mark.parametrize(
    "times",
    [
        {"date": "2026-10-05", "time": "21:00:00"},
        {"date": "2026-10-05", "time": TIME},
        {"date": "2026-10-05 21:00:00", "time": 1.25},
        {"timestamp": "2026-10-05 21:00:00 KST"},
    ],
)
def test_times_in_an_own_log(ledger, container, times):
    ledger.read(container(times | COUNTS | {"model": MODEL}), zone="Asia/Seoul")
    assert ledger.fields("time_ms") == [(1791201600000,)]


def test_a_batch_and_an_unknown_count_in_an_own_log(ledger):
    ledger.read(jsonl(own(is_batch=1), own(usage={"cache_hits": 5}, cost=None, user="bob")))
    assert set(ledger.fields("user", "tier", "cost_status")) == {
        ("ann", "batch", "priced"),
        ("bob", None, "estimated"),
    }


def test_claudes_input_is_an_estimate_until_the_log_says_whether_it_includes_the_cache(ledger):
    rows = [
        own(provider="anthropic", cost=None, input_tokens=400, cached_tokens=n) for n in (600, 100)
    ]
    file = write(ledger.folder / "log", *rows)
    assert ledger.read(file).unclear_cache == 1
    # The first row shows that the cache is apart. The second is 400 fresh, 100 read and 100 out.
    assert set(ledger.fields("cost_nanos", "cost_status")) == {
        (CACHED, "priced"),
        (1_820_000, "estimated"),
    }
    for field, nanos in (("input_tokens", 1_620_000), ("uncached_input_tokens", 1_820_000)):
        ledger.read(file, columns=(f"{field}=input_tokens",))
        assert set(ledger.fields("cost_nanos", "cost_status")) == {
            (CACHED, "priced"),
            (nanos, "priced"),
        }


def test_a_named_provider_takes_the_place_of_an_assumed_one_and_stays(ledger):
    text = jsonl(own(provider=None, model="gpt-4o"))
    for options, expected in (
        ({}, ("openai", "estimated")),
        ({"provider": "openai"}, ("openai", "priced")),
        ({}, ("openai", "priced")),
    ):
        ledger.read(text, **options)
        assert ledger.fields("provider", "cost_status") == [expected]


@pytest.mark.parametrize(
    ("name", "provider"),
    [("together_ai", "together"), ("vertex_ai_beta", "vertex"), ("Azure OpenAI", "azure")],
)
def test_other_names_of_a_provider(ledger, name, provider):
    ledger.read(jsonl(litellm(custom_llm_provider=name, api_base="")))
    assert ledger.fields("provider") == [(provider,)]


def test_a_small_cost_from_helicones_database_is_in_billionths(ledger):
    (totals,) = ledger.read(jsonl(helicone(cost=40))).comparisons
    assert totals.stated_usd == Decimal("40e-9")


@pytest.mark.parametrize("gateway_time", ["12:00:00", "12:00:47"])
@pytest.mark.parametrize("app_time", ["12:00:00", "12:00:47"])
def test_a_time_with_no_seconds_matches_its_whole_minute(ledger, gateway_time, app_time):
    ledger.read(jsonl(litellm(startTime=f"2026-10-05 {gateway_time}", endTime=None)))
    assert ledger.read(jsonl(own(timestamp=f"2026-10-05T{app_time}Z")), "own").added == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_time_with_no_seconds_matches_on_both_sides_of_a_periods_end(
    ledger, new_store_url, order
):
    """A matching period ends at 37:23 in each hour. The log of either tool may lack seconds."""
    use_store(ledger.home, new_store_url())
    clocks = [("01:37", "01:37:10"), ("02:37", "02:37:47"), ("03:37:10", "03:37")]
    clocks += [("04:37:47", "04:37"), ("05:37", "05:37")]
    gateway = [
        litellm(request_id=f"{OPENAI_ID}{n}", startTime=f"2026-10-05 {clock}", endTime=None)
        for n, (clock, _) in enumerate(clocks)
    ]
    app = [langfuse(id=clock, startTime=f"2026-10-05 {clock}") for _, clock in clocks]
    for name, rows in (("gateway", gateway), ("app", app))[::order]:
        ledger.read(as_csv(*rows), name)
    assert ledger.fields("cost_nanos") == [(CACHED,)] * len(clocks)


@pytest.mark.parametrize("order", [1, -1])
def test_a_trackers_copy_without_seconds_keeps_the_exact_time(ledger, order):
    for clock in ("12:00:47", "12:00")[::order]:
        ledger.read(as_csv(litellm(startTime=f"2026-10-05 {clock}", endTime=None)), clock[3:])
    assert ledger.fields("time_ms") == [(1791201647000,)]


def test_every_sheet_that_is_a_log_is_read_and_the_others_are_named(ledger):
    october, november = own(), own(timestamp="2026-11-05T12:00:00Z")
    sheets = {
        "Summary": [{"model": MODEL, "input_tokens": 3000, "output_tokens": 300}],
        "Oct": [october, october],
        "Notes": [{"who": "ann", "what": "checked"}],
        "Nov": [november, own(timestamp="never")],
        "Filtered": [october],
    }
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for cells in (rows[0], *map(dict.values, rows)):
            sheet.append(list(map(str, cells)))
    book.save(path := ledger.folder / "log.xlsx")
    assert ledger.read(path).added == len(ledger.fields("id")) == 3
    rejected, *left_out = ledger.messages
    assert "line 3: in the sheet 'Nov'" in rejected
    assert [message.split("'")[1] for message in left_out] == ["Notes", "Summary"]


def test_a_spreadsheet_with_its_own_titles_and_zone(ledger):
    text = (
        "Usage in October\n\nDate;Time;Engine;In;Output tokens;Dept\n"
        f"25.10.2026;21:00:00;{MODEL};1.000;100;Sales\n"
        f"05.10.2026;21:00:00;{MODEL};many;100;Sales\nTotal;;;1.000;200;\n"
    )
    columns = "model=Engine", "input_tokens=In", "tag:team=Dept"
    assert ledger.read(text, columns=columns, zone="Asia/Seoul").rejected == 1
    assert "line 5: In: 'many' is not a count" in ledger.messages[0]
    assert ledger.fields("time_ms", "tags", "cost_nanos") == [
        (1792929600000, {"team": "Sales"}, PLAIN)
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (as_csv(own(timestamp="05/10/2026")), "more than one day"),
        (as_csv(own(cache_hit_tokens=5)), "'cache_hit_tokens' is not known"),
        (as_csv({"when": TIME, "model": MODEL, "input_tokens": 1}), "--column 'time=when'"),
        (as_csv(own(cost="€3")), "not in US dollars"),
        (jsonl(own(currency="KRW")), "not in US dollars"),
        (as_csv(own(cached=512)), "'cached' is not known"),
        (as_csv(own(requests=500)), "sum of 500 calls"),
        ('[{"startTime": "2026-10-05", "spend": 3.5, "models": {}}]', "summarize=false"),
        (as_csv(own(num_model_requests=7)), "sums, not calls"),
        (as_csv(own(recorded_at=TIME, usage_status="final")), "tokenbook's CSV"),
        (jsonl(litellm(prompt_tokens=-1)), "`prompt_tokens` is not a count"),
        (jsonl(litellm(startTime=None)), "no time"),
        ("name,size\na,1\n", "--column"),
    ],
)
def test_what_would_be_misread_is_rejected(ledger, content, cause):
    assert (ledger.read(content).rejected, ledger.fields("id")) == (1, [])
    assert cause in ledger.messages[0]


def test_an_unknown_field_is_named(ledger):
    with pytest.raises(InputError, match="input_tokens"):
        ledger.read("", columns=("input_token=In",))


def test_an_array_that_is_cut_off_keeps_its_whole_rows(ledger):
    rows = [litellm(request_id=f"r{n}", messages="x" * 100_000) for n in range(9)]
    outcome = ledger.read(json.dumps(rows)[:-50])
    assert (outcome.added, outcome.rejected) == (8, 1)


def test_openrouters_own_charge_is_the_cost_and_joins_the_response(ledger):
    own_id = "gen-1791201600-aB3dE5fG7hJ9kL2mN4pQ"
    row = {"generation_id": own_id, "created_at": LOCAL, "cost_total": "0.001234"}
    row |= {"tokens_prompt": 1000, "tokens_completion": 100, "model_permaslug": "a/b-20260101"}
    ledger.read(as_csv(row))
    assert ledger.fields("provider", "cost_nanos", "cost_status") == [
        ("openrouter", 1_234_000, "priced")
    ]
    assert ledger.read(jsonl(chat(own_id)), "response").added == 0


@pytest.mark.parametrize("order", [1, -1])
def test_openrouters_charge_outranks_another_logs_cost_and_gains_its_tags(ledger, order):
    own_id = "gen-1791201600-aB3dE5fG7hJ9kL2mN4pQ"
    row = {"generation_id": own_id, "created_at": LOCAL, "cost_total": "0.001234"}
    row |= {"tokens_prompt": 999, "tokens_completion": 100, "model_permaslug": "a/b"}
    other = litellm(request_id=own_id, custom_llm_provider="openrouter", model="a/b", spend=0.02)
    other |= {"startTime": "2026-10-05 12:00:01"}
    for name, content in [("csv", as_csv(row)), ("jsonl", jsonl(other))][::order]:
        ledger.read(content, name)
    assert ledger.fields("cost_nanos", "cost_status", "user") == [(1_234_000, "priced", "ann")]


def test_bedrocks_batch_results_are_priced_at_the_batch_rate(ledger):
    converse = {"stopReason": "end_turn", "usage": {"inputTokens": 1000, "outputTokens": 100}}
    folder = ledger.folder / "job"
    write(folder / "manifest.json.out", {"totalRecordCount": 4, "inputTokenCount": 3000})
    results = [{"modelOutput": body} for body in (message(CLAUDE_ID), converse, converse)]
    results.append({"error": {"errorCode": 400, "errorMessage": "bad request"}})
    lines = (each | {"recordId": f"r{n}", "modelInput": {}} for n, each in enumerate(results))
    write(folder / "input.jsonl.out", *lines)
    assert (ledger.read(folder).added, ledger.fields("cost_nanos")) == (1, [(1_500_000,)])
    assert "--model" in ledger.messages[0]
    assert ledger.read(folder, model=MODEL).rejected == 0
    assert ledger.fields("provider", "tier", "cost_nanos") == [("bedrock", "batch", 1_500_000)] * 3


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="../shared/samples is absent")
@pytest.mark.parametrize(
    ("name", "stated", "calls"),
    [
        ("openrouter-activity-csv/activity-2026-08-24.csv", "0.083449", 12),
        ("openrouter-activity-csv/activity-2026-09-15.csv", "0.030513", 8),
        # One of its 14 generations only repeats the one inside it.
        ("langfuse-observations/observations.jsonl", "0.012772049997", 13),
        ("litellm-spend-logs/mock-call.json", "0.000225", 1),
    ],
)
def test_a_real_export_gives_its_stated_total(ledger, name, stated, calls):
    outcome = ledger.read(SAMPLES / name)
    assert (outcome.comparisons[0].stated_usd, outcome.added) == (Decimal(stated), calls)
