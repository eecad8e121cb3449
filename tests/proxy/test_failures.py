"""Callers that leave, providers that break, and requests that are rejected."""

import http.client
import json
import queue
import socket
import threading
import time
from contextlib import closing

import anthropic
import openai
import pytest
from google import genai

from tests.support import responses
from tests.support.budgets import CHAT, budget, capped
from tests.support.product import eventually
from tests.support.responses import MODEL, sse

pytestmark = pytest.mark.system

MESSAGES = "/anthropic/v1/messages"
STREAM = {"model": MODEL, "stream": True}


def tagged(feature):
    return {"x-tokenbook-feature": feature}


def leave(connection, reply=None):
    if reply:
        reply.close()
    connection.close()


def test_a_caller_that_leaves_a_stream_closes_the_upstream(server, upstream):
    closed = queue.Queue()

    def answer(visit):
        visit.begin_stream()
        visit.chunk(sse(responses.message_events("left")[:3]))
        closed.put(visit.is_hung_up_on(within=20))

    upstream.answer = answer
    connection = server.send(MESSAGES, STREAM, tagged("left"))
    reply = connection.getresponse()
    reply.read(10)
    leave(connection, reply)
    assert closed.get(timeout=30)
    row = server.settled_row("left")
    assert (row["usage_status"], row["error"], row["cost_usd"]) == (
        "partial",
        "caller_left",
        "0.00201",
    )


def test_a_caller_that_leaves_before_the_headers_closes_the_upstream(server, upstream):
    closed = queue.Queue()
    upstream.answer = lambda visit: closed.put(visit.is_hung_up_on(within=20))
    connection = server.send(MESSAGES, STREAM, tagged("early"))
    eventually(lambda: upstream.visits)
    leave(connection)
    assert closed.get(timeout=30)
    assert server.settled_row("early")["usage_status"] == "missing"


def answer_after_the_caller_leaves(server, upstream, request, feature):
    left = threading.Event()

    def answer(visit):
        left.wait(20)
        time.sleep(0.2)
        if request.get("stream"):
            visit.stream(sse(responses.message_events(feature)))
        else:
            visit.respond(responses.message(feature))

    upstream.answer = answer
    connection = server.send(MESSAGES, request, tagged(feature))
    eventually(lambda: upstream.visits)
    leave(connection)
    left.set()
    return server.settled_row(feature)


def test_a_plain_call_is_read_to_its_end_without_its_caller(server, upstream):
    row = answer_after_the_caller_leaves(server, upstream, {"model": MODEL}, "plain")
    assert (row["usage_status"], row["cost_usd"]) == ("final", "0.003")


def test_a_setting_reads_an_abandoned_stream_to_its_end(product, provider):
    with product.serving(provider.url, settings='[proxy]\nabandoned_streams = "finish"') as server:
        row = answer_after_the_caller_leaves(server, provider, STREAM, "finish")
    assert (row["usage_status"], row["cost_usd"]) == ("final", "0.003")


def test_a_broken_stream_does_not_look_finished(server, upstream):
    sent = sse(responses.message_events("broken")[:3]).encode()

    def answer(visit):
        visit.begin_stream()
        visit.chunk(sent)
        visit.hang_up()

    upstream.answer = answer
    with pytest.raises(http.client.IncompleteRead) as raised:
        server.request(MESSAGES, STREAM, tagged("broken"))
    assert raised.value.partial == sent
    row = server.settled_row("broken")
    assert (row["usage_status"], row["error"]) == ("partial", "upstream_broke")


@pytest.mark.parametrize("padding", [0, 50, 62, 70, 90])
def test_what_came_before_a_break_reaches_a_slow_caller(server, upstream, padding):
    events = responses.message_events(f"slow-{padding}")
    sent = sse([*events[:3], *[{"type": "ping", "text": "x" * 65_000}] * padding, *events[3:]])

    def answer(visit):
        visit.begin_stream()
        visit.chunk(sent)
        visit.hang_up()

    upstream.answer = answer
    with closing(server.send(MESSAGES, STREAM)) as connection:
        reply = connection.getresponse()
        time.sleep(0.2)
        with pytest.raises(http.client.IncompleteRead) as raised:
            reply.read()
    assert (raised.value.partial.decode() == sent, server.row(reply)["cost_usd"]) == (True, "0.003")


def test_a_stream_that_turns_to_garbage_is_aborted(server, upstream):
    def answer(visit):
        visit.begin_stream()
        visit.chunk(sse(responses.message_events("garbage")[:3]))
        time.sleep(0.1)
        visit.wfile.write(b"not a chunk size\r\n")
        visit.is_hung_up_on(within=20)

    upstream.answer = answer
    with pytest.raises(http.client.IncompleteRead):
        server.request(MESSAGES, STREAM, tagged("garbage"))
    assert server.settled_row("garbage")["usage_status"] == "partial"


@pytest.mark.parametrize("events", [3, None])
def test_a_stream_that_ends_by_closing_is_whole_only_with_its_terminal_event(
    server, upstream, events
):
    sent = sse(responses.message_events(f"closing-{events}")[:events]).encode()

    def answer(visit):
        visit.head(200, [("connection", "close")])
        visit.wfile.write(sent)
        visit.hang_up()

    upstream.answer = answer
    if events is None:
        assert server.request(MESSAGES, STREAM).body == sent
    else:
        with pytest.raises(http.client.IncompleteRead):
            server.request(MESSAGES, STREAM)


def test_a_plain_response_cut_short_does_not_look_finished(server, upstream):
    def answer(visit):
        visit.head(200, [("content-length", 500)])
        visit.wfile.write(b'{"id": "msg')
        visit.hang_up()

    upstream.answer = answer
    with pytest.raises(http.client.IncompleteRead):
        server.request(MESSAGES, {"model": MODEL}, tagged("short"))
    assert server.settled_row("short")["usage_status"] == "missing"


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
def test_a_request_that_may_have_been_received_is_never_sent_again(server, upstream, method):
    upstream.answer = lambda visit: visit.respond({})
    server.request("/anthropic/v1/models", method="GET")  # Leaves a connection to reuse.
    upstream.answer = lambda visit: visit.hang_up()
    reply = server.request(MESSAGES, {"model": MODEL}, method=method)
    assert (reply.status, len(upstream.visits)) == (502, 2)
    if method == "POST":
        assert (server.row(reply)["usage_status"], server.row(reply)["cost_usd"]) == (
            "missing",
            None,
        )


def test_an_unreachable_provider_gives_each_sdk_its_own_error(product):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with product.serving(f"http://127.0.0.1:{unused.getsockname()[1]}") as server:
            options = {"api_key": "k", "max_retries": 0}
            with pytest.raises(openai.InternalServerError) as raised:
                openai.OpenAI(base_url=f"{server.url}/openai/v1", **options).responses.create(
                    model="m"
                )
            assert raised.value.code == "upstream_unreachable"
            client = anthropic.Anthropic(base_url=f"{server.url}/anthropic", **options)
            with pytest.raises(anthropic.InternalServerError) as raised:
                client.messages.create(model="m", messages=[], max_tokens=1)
            assert raised.value.body["error"]["type"] == "api_error"
            client = genai.Client(api_key="k", http_options={"base_url": f"{server.url}/gemini"})
            with pytest.raises(genai.errors.ServerError) as raised:
                client.models.generate_content(model="m", contents="a")
            assert (raised.value.code, raised.value.status) == (502, "UNAVAILABLE")
    assert [(row["usage_status"], row["cost_usd"]) for row in product.calls()] == [
        ("none", "0")
    ] * 3


def test_a_slow_reader_slows_the_upstream(server, upstream):
    event = sse([{"type": "ping", "padding": "x" * 65_000}]).encode()
    events, sent = 1500, []

    def answer(visit):
        visit.begin_stream()
        for _ in range(events):
            visit.chunk(event)
            sent.append(1)
        visit.chunk(b"")

    upstream.answer = answer
    with closing(server.send(MESSAGES, STREAM)) as connection:
        reply = connection.getresponse()
        stalled_at = None
        while stalled_at != len(sent):
            stalled_at = len(sent)
            time.sleep(0.5)
        assert stalled_at < events / 3  # No more than the systems' socket buffers hold.
        assert len(reply.read()) == events * len(event)


def test_a_request_that_is_declared_too_large_is_rejected_before_it_arrives(server, upstream):
    with closing(server.send(MESSAGES, b"", {"content-length": str(10**12)})) as connection:
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)["error"]["type"]) == (413, "request_too_large")
    assert upstream.visits == []


@pytest.mark.parametrize("chunked", [False, True])
def test_a_caller_that_sends_too_much_can_still_read_the_rejection(server, upstream, chunked):
    body = b"x" * 20 * 2**20
    reply = server.request(MESSAGES, iter([body]) if chunked else body)
    assert (reply.status, b"max_request_mb" in reply.body, upstream.visits) == (413, True, [])


def test_rejected_requests_do_not_stay_in_memory(product, provider):
    asked = json.dumps(capped(10**6, padding="x" * 2**22)).encode()
    with product.serving(provider.url, settings=budget()) as server:
        (worker,) = server.workers()
        sizes = []
        for _ in range(50):
            assert server.request(CHAT, asked).status == 402
            sizes.append(worker.memory_info().rss)
    assert sizes[-1] - sizes[4] < 10 * len(asked)
