"""Billing that spans several requests: batches, caches and asynchronous parsing."""

import itertools
import json
from decimal import Decimal

import pytest

from tests.support import responses
from tests.support.responses import GEMINI_HOST, exchange
from tokenbook.importers.exchanges import ExchangeMeter, parse_exchange
from tokenbook.ledger.query import Query
from tokenbook.services.context import open_context

OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"


def get(url, body, **fields):
    return exchange(url, body, method="GET", request=None, **fields)


def lines(*results):
    return "".join(json.dumps(result) + "\n" for result in results)


def ledger_after(home, exchanges):
    """Stores the exchanges one at a time, in a ledger of their own."""
    (home / "ledger.db").unlink(missing_ok=True)
    with open_context(home) as context:
        for each in exchanges:
            with context.store.writing():
                context.store.add(ExchangeMeter(context.prices).records(parse_exchange(each)))
        assert context.store.faults() == []
        return list(context.store.calls(Query()))


def openai_result(name, body, status=200):
    return {"id": f"batch_req_{name}", "response": {"status_code": status, "body": body}}


EMBEDDING = {"object": "list", "model": responses.MODEL, "usage": {"prompt_tokens": 1500}}
INLINE = {
    "inlinedResponses": {"inlinedResponses": [{"response": responses.generated(n)} for n in "ab"]}
}
GEMINI_JOB = {"name": "batches/b1", "state": "BATCH_STATE_SUCCEEDED"}
# Each is a submission, and then requests that end in two results of $0.003 at standard rates.
BATCHES = {
    "openai": [
        exchange(f"{OPENAI}/batches", {"id": "b1", "status": "validating"}),
        get(
            f"{OPENAI}/batches/b1",
            {
                "id": "b1",
                "status": "completed",
                "output_file_id": "f1",
                "usage": {"input_tokens": 9},
            },
        ),
        get(
            f"{OPENAI}/files/f1/content",
            lines(
                openai_result("a", responses.response(service_tier="default")),
                openai_result("b", EMBEDDING),
                openai_result("c", {"error": {}}, 400),
                {"id": "batch_req_d", "response": None, "error": {}},
            ),
        ),
    ],
    "anthropic": [
        exchange(f"{ANTHROPIC}/messages/batches", {"id": "b1"}),
        get(f"{ANTHROPIC}/messages/batches/b1", {"id": "b1", "processing_status": "ended"}),
        get(
            f"{ANTHROPIC}/messages/batches/b1/results",
            lines(
                *({"result": {"type": "succeeded", "message": responses.message(n)}} for n in "ab"),
                {"result": {"type": "expired"}},
            ),
        ),
    ],
    "gemini-inline": [
        exchange(responses.gemini_url(action="batchGenerateContent"), {"name": "batches/b1"}),
        get(
            f"{GEMINI_HOST}/v1/batches/b1",
            {"metadata": GEMINI_JOB | {"output": INLINE}, "response": INLINE},
        ),
    ],
    "gemini-file": [
        exchange(responses.gemini_url(action="batchGenerateContent"), {"name": "batches/b1"}),
        get(
            f"{GEMINI_HOST}/v1/batches/b1",
            {"metadata": GEMINI_JOB | {"output": {"responsesFile": "files/f1"}}},
        ),
        get(
            f"{GEMINI_HOST}/download/v1/files/f1:download?alt=media",
            lines(*({"key": n, "response": responses.generated(n)} for n in "ab")),
        ),
    ],
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_pending_until_its_results_count_once_at_half_price(home, name):
    steps = BATCHES[name]
    for waiting in (steps[:1], steps[:-1]):
        assert [(c.usage_status, c.cost_usd) for c in ledger_after(home, waiting)] == [
            ("pending", None)
        ]
    again = steps[-1] | {"time": "2026-12-25T00:00:00Z"}
    for order in itertools.permutations([*steps, again]):
        found = [(call.tier, call.cost_usd, call.cost_status) for call in ledger_after(home, order)]
        assert found == [("batch", Decimal("0.0015"), "priced")] * 2


@pytest.mark.parametrize("submission_was_seen", [True, False])
def test_a_download_that_is_cut_leaves_its_job_pending(home, submission_was_seen):
    *steps, download = BATCHES["anthropic"]
    steps = steps if submission_was_seen else []
    first_line = download["body"].index("\n") + 1
    for size, whole_results in [(0, 0), (first_line + 4, 1), (first_line + 100, 1)]:
        cut = [*steps, download | {"body": download["body"][:size]}]
        statuses = sorted(call.usage_status for call in ledger_after(home, cut))
        assert statuses == ["final"] * whole_results + ["pending"]
        assert [call.usage_status for call in ledger_after(home, [*cut, download])] == ["final"] * 2


def test_inline_results_are_dated_by_their_job(home):
    job = GEMINI_JOB | {"output": INLINE, "createTime": "2026-11-30T23:00:00Z"}
    calls = ledger_after(home, [get(f"{GEMINI_HOST}/v1/batches/b1", {"metadata": job}, time=None)])
    assert [f"{call.time:%F}" for call in calls] == ["2026-11-30"] * 2


@pytest.mark.parametrize(("day", "status"), [("5 Jan", "estimated"), ("12 Feb", "priced")])
def test_an_undated_result_is_estimated_just_after_a_change_of_price(home, day, status):
    with (home / "tokenbook.toml").open("a") as file:
        file.write(f'[[prices]]\nprovider = "anthropic"\nmodel = "{responses.MODEL}"\n')
        file.write("from = 2027-01-01\ninput = 4\noutput = 20\ntiers = { batch = 0.5 }\n")
    fetched = {"time": None, "headers": {"date": f"{day} 2027 00:00:00 GMT"}}
    calls = ledger_after(home, [BATCHES["anthropic"][-1] | fetched])
    assert [(c.cost_usd, c.cost_status) for c in calls] == [(Decimal("0.003"), status)] * 2


def test_a_failed_batch_and_an_ordinary_file_leave_no_row(home):
    failed = get(f"{OPENAI}/batches/b1", {"id": "b1", "status": "failed"})
    file = get(
        f"{OPENAI}/files/f2/content", lines({"response": "text"}, {"response": responses.chat()})
    )
    assert ledger_after(home, [BATCHES["openai"][0], failed, file]) == []


def test_a_cache_is_billed_until_its_last_known_end(home):
    url = f"{GEMINI_HOST}/v1/cachedContents"
    cache = {
        "name": "cachedContents/c1",
        "model": "models/gemini-3.5-flash",
        "createTime": responses.TIME,
    }
    cache |= {"expireTime": "2026-12-20T13:00:00Z", "usageMetadata": {"totalTokenCount": 500_000}}
    longer = cache | {"expireTime": "2026-12-20T22:00:00Z"}
    steps = [
        exchange(url, cache),
        exchange(f"{url}/c1", longer, method="PATCH", time="2026-12-20T12:30:00Z"),
        exchange(f"{url}/c1", {}, method="DELETE", time="2026-12-20T15:00:00Z"),
    ]
    # Half a million tokens at $1 a million token-hours, for 1, 10 and then 3 hours.
    for count, usd in [(1, "0.5"), (2, "5"), (3, "1.5")]:
        for order in itertools.permutations(steps[:count]):
            (call,) = ledger_after(home, [*order, *order])
            assert (call.cost_usd, call.cost_status) == (Decimal(usd), "estimated")
    (call,) = ledger_after(home, [steps[0], steps[2] | {"time": None}])
    assert call.cost_usd == Decimal("0.5")


@pytest.mark.parametrize(
    ("mode", "usd", "status"),
    [
        ({}, "0.2", "priced"),
        ({"mode": "enhanced"}, "0.6", "priced"),
        ({"mode": "auto"}, "0.2", "estimated"),
    ],
)
def test_asynchronous_parsing_is_priced_by_the_mode_of_its_submission(home, mode, usd, status):
    url = "https://api.upstage.ai/v1/document-digitization"
    job = {"id": "r1", "total_pages": 20}
    done = get(f"{url}/requests/r1", job | {"status": "completed", "completed_pages": 20})
    steps = [
        exchange(f"{url}/async", {"request_id": "r1"}, request={"model": "document-parse"} | mode),
        get(f"{url}/requests/r1", job | {"status": "started", "completed_pages": 10}),
        done,
        done | {"time": "2026-12-21T00:00:00Z"},
    ]
    assert [call.usage_status for call in ledger_after(home, steps[:2])] == ["pending"]
    for order in itertools.permutations(steps):
        assert [(c.cost_usd, c.cost_status) for c in ledger_after(home, order)] == [
            (Decimal(usd), status)
        ]
