"""A fetch is complete or it fails, and an admin key goes only where it was meant to."""

from datetime import UTC, date, datetime, timedelta
from email.utils import format_datetime
from time import time
from types import SimpleNamespace

import pytest

from tests.support.bill_servers import Billed
from tokenbook.config.loading import parse_settings
from tokenbook.model.errors import TokenbookError
from tokenbook.reconcile.fetch import bills_url
from tokenbook.reconcile.providers.base import NoBillSource

MARCH = [Billed(date(2026, 3, day), "m", "input", 1, "1") for day in range(1, 32)]


@pytest.fixture(autouse=True)
def waits(server, monkeypatch):
    server.openai, server.anthropic, server.page_size = MARCH, MARCH, 10
    asked = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=asked.append, time=time))
    return asked


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_a_wrong_key_is_named_by_its_variable_alone(server, fetch, monkeypatch, name):
    monkeypatch.setenv("OUR_KEY", "wrong-secret")
    with pytest.raises(TokenbookError, match=r"401\. OUR_KEY must hold an admin key") as raised:
        fetch(name, 'admin_key_env = "OUR_KEY"')
    assert "secret" not in str(raised.value)
    assert len(server.visits) == 1


def test_a_key_that_an_error_quotes_is_redacted(server, fetch):
    server.answer = lambda visit: visit.respond(
        {"error": {"message": f"No access for {visit.headers['x-api-key']} here."}}, 400
    )
    with pytest.raises(TokenbookError, match=r"400: No access for \[key\] here\.$"):
        fetch("anthropic")


def test_a_key_that_cannot_be_a_header_is_not_repeated(fetch, monkeypatch):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "secret\nsecret")
    with pytest.raises(TokenbookError, match="OPENAI_ADMIN_KEY has characters") as raised:
        fetch("openai")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("status", [408, 429, 500, 503, 529])
@pytest.mark.parametrize(
    ("retry_after", "expected"), [("7", [7, 7]), ("1.5", [1.5, 1.5]), ("0", []), ("soon", [0.5, 1])]
)
def test_retry_after_is_waited_for(server, fetch, waits, status, retry_after, expected):
    server.fail(status, "costs", page=2, times=2, retry_after=retry_after)
    assert len(fetch("openai")[0].lines) == 31
    assert waits == expected


@pytest.mark.parametrize("status", [400, 413, 501])
def test_a_permanent_failure_is_not_retried(server, fetch, status):
    server.fail(status, retry_after="1")
    with pytest.raises(TokenbookError, match=f"status {status}"):
        fetch("openai")
    assert len(server.visits) == 1


@pytest.mark.parametrize(
    "retry_after",
    ["3600", format_datetime(datetime.now(UTC) + timedelta(1))],
    ids=["seconds", "date"],
)
def test_a_long_retry_after_fails_without_waiting(server, fetch, waits, retry_after):
    server.fail(429, retry_after=retry_after)
    with pytest.raises(TokenbookError, match=r"429.*try again later"):
        fetch("openai")
    assert waits == []


@pytest.mark.parametrize(
    ("name", "path"),
    [("openai", "costs"), ("openai", "embeddings"), ("anthropic", "usage_report/messages")],
)
def test_a_failure_on_page_two_fails_the_fetch(server, fetch, waits, name, path):
    server.fail(500, path, page=2, retry_after=None)
    with pytest.raises(TokenbookError, match=f"not fetched: page 2 of .*{path}.*500"):
        fetch(name)
    assert waits == [0.5, 1, 2]


def test_an_expired_cursor_starts_the_report_again(server, fetch):
    server.fail(410, "analytics/cost", page=2, times=1)
    assert len(fetch("anthropic", 'bills_api = "analytics"')[0].lines) == 31
    server.fail(410, "analytics/cost", page=2)
    with pytest.raises(TokenbookError, match="410"):
        fetch("anthropic", 'bills_api = "analytics"')


def test_a_missing_optional_report_is_noted(server, fetch):
    server.fail(404, "decisions")
    counts = fetch("openai")[1]
    assert (len(counts.lines), "decisions" in counts.notes[0]) == (31, True)


@pytest.mark.parametrize(
    ("name", "absent", "source"),
    [
        ("openai", ["completions"], "OpenAI's costs API"),
        ("anthropic", ["usage_report/messages"], "Anthropic's cost report"),
        ("anthropic", ["cost_report", "analytics/usage"], "Anthropic's cost analytics"),
    ],
)
def test_a_host_with_only_costs_still_gives_a_bill(server, fetch, name, absent, source):
    for path in absent:
        server.fail(404, path)
    (costs,) = fetch(name)
    assert (costs.source, sum(line.cost_nanos for line in costs.lines)) == (source, 31 * 10**9)
    assert "no usage report" in costs.notes[-1]


def test_the_api_that_the_settings_name_has_no_fallback(server, fetch):
    server.fail(404, "cost_report")
    with pytest.raises(TokenbookError, match=r"cost_report.*404"):
        fetch("anthropic", 'bills_api = "legacy"')


def test_a_404_on_page_two_is_a_failure_and_not_a_missing_report(server, fetch):
    server.fail(404, "completions", page=2)
    with pytest.raises(TokenbookError, match=r"page 2.*404"):
        fetch("openai")


def one_day(row, **paging):
    """A page of 1 March, with the times of both providers."""
    times = {"start_time": 1772323200, "end_time": 1772409600}
    times |= {"starting_at": "2026-03-01T00:00:00Z", "ending_at": "2026-03-02T00:00:00Z"}
    return {"data": [times | {"results": [row]}], "has_more": False} | paging


def test_a_day_that_comes_on_two_pages_is_not_counted_twice(server, fetch):
    server.answer = lambda visit: visit.respond(
        one_day({"amount": {"value": 1}}, has_more="page=" not in visit.path, next_page="next")
    )
    with pytest.raises(TokenbookError, match=r"page 2 .* repeats rows"):
        fetch("openai")


@pytest.mark.parametrize(("name", "amount"), [("openai", {"value": 3}), ("anthropic", "300")])
def test_a_row_with_only_an_amount_is_in_dollars_or_their_cents(server, fetch, name, amount):
    server.answer = lambda visit: (
        visit.respond(one_day({"amount": amount}))
        if "cost" in visit.path
        else visit.respond({}, 404)
    )
    assert [line.cost_nanos for line in fetch(name)[0].lines] == [3 * 10**9]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("openai", {"amount": {"value": 1}, "input_tokens": 1, "service_tier": 3}),
        ("anthropic", {"amount": "1", "uncached_input_tokens": 1, "cache_creation": 3}),
    ],
)
def test_a_usage_row_of_the_wrong_shape_is_a_failure_with_a_message(server, fetch, name, row):
    server.answer = lambda visit: visit.respond(one_day(row | {"output_tokens": 1}))
    with pytest.raises(TokenbookError, match="cannot be understood"):
        fetch(name)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("<html>Sign in</html>", "not a report"),
        ({"data": []}, "has_more"),
        ({"data": [], "has_more": True, "next_page": None}, "no new cursor"),
        ({"data": [], "has_more": True, "next_page": "same"}, "no new cursor"),
        (
            {"data": [{"start_time": 0, "end_time": 200_000, "results": []}], "has_more": False},
            "one UTC day",
        ),
    ],
)
def test_a_malformed_report_is_not_an_empty_bill(server, fetch, body, cause):
    server.answer = lambda visit: visit.respond(body)
    with pytest.raises(TokenbookError, match=cause):
        fetch("openai")


def test_a_dropped_connection_is_tried_again_and_then_named(server, fetch):
    server.answer = lambda visit: visit.hang_up()
    with pytest.raises(TokenbookError, match="no complete response"):
        fetch("openai")
    assert len(server.visits) == 4


def test_a_redirect_is_not_followed(server, fetch, provider):
    server.answer = lambda visit: visit.respond({}, 307, [("location", provider.url + visit.path)])
    with pytest.raises(TokenbookError, match="redirect"):
        fetch("anthropic")
    assert provider.visits == []


@pytest.mark.parametrize(
    ("table", "url"),
    [
        ("", None),
        ('base_url = "https://gateway.example"', None),
        ('base_url = "http://127.0.0.1.example"', None),
        ('base_url = "http://127.0.0.1:9000/"', "http://127.0.0.1:9000"),
        ('base_url = "http://[::1]:9000"', "http://[::1]:9000"),
        ('base_url = "http://localhost"\nbills_url = "https://b.example"', "https://b.example"),
    ],
)
def test_an_admin_key_follows_base_url_only_to_loopback(table, url):
    settings = parse_settings(f"[providers.openai]\n{table}")
    assert bills_url(settings, settings.accounts()[0]) == url


@pytest.mark.parametrize(
    ("name", "account", "words"),
    [
        ("openai", None, "OPENAI_ADMIN_KEY.*--file.*OpenAI's console"),
        ("anthropic", None, "ANTHROPIC_ADMIN_KEY.*--file.*Cost page"),
        ("gemini", None, "bigquery_table.*--file.*Reports"),
        ("upstage", None, "--file.*console.upstage.ai"),
        ("openai", "lab", r"\[providers.lab\] set `admin_key_env`, or `projects`"),
    ],
)
def test_with_no_source_the_message_says_what_to_do(
    server, fetch, monkeypatch, name, account, words
):
    if not account:
        monkeypatch.delenv("OPENAI_ADMIN_KEY")
        monkeypatch.setenv("ANTHROPIC_ADMIN_KEY", " ")
    with pytest.raises(NoBillSource, match=words):
        fetch(name, '[providers.lab]\nprovider = "openai"', account=account)
    assert server.visits == []


def test_a_day_that_one_page_has_twice_is_rejected(server, fetch):
    page = one_day({"amount": {"value": 1}})
    server.answer = lambda visit: visit.respond(page | {"data": page["data"] * 2})
    with pytest.raises(TokenbookError, match=r"page 1 .* repeats rows"):
        fetch("openai")
