"""HTTP parsing and framing, for both the server and the client."""

import http.client
import json
import socket
import time
import uuid
from contextlib import contextmanager

import pytest

from tests.support import responses
from tests.support.product import eventually

POST = b"POST /openai/v1/files HTTP/1.1\r\nhost: h\r\n"
CHUNKED = POST + b"transfer-encoding: chunked\r\n\r\n"
NEXT = b"GET /openai/next HTTP/1.1\r\nhost: h\r\n\r\n"


class Caller:
    def __init__(self, connection):
        self.socket, self.send = connection, connection.sendall
        self._file = connection.makefile("rb")

    def makefile(self, *_):
        return self

    def __getattr__(self, name):
        return getattr(self._file, name)

    def close(self):
        """http.client closes its file after each response, with the next one in its buffer."""

    def read_response(self, method="POST"):
        reply = http.client.HTTPResponse(self, method=method)
        reply.begin()
        reply.body = reply.read()
        return reply


@contextmanager
def calling(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller = Caller(connection)
        with caller._file:
            yield caller


def echo(visit):
    visit.respond(visit.path.encode() + visit.body)


MALFORMED = {
    "length and chunks": POST + b"content-length: 5\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
    "chunks and length": POST + b"transfer-encoding: chunked\r\ncontent-length: 5\r\n\r\n0\r\n\r\n",
    "two lengths": POST + b"content-length: 0\r\ncontent-length: 1\r\n\r\n",
    "signed length": POST + b"content-length: +0\r\n\r\n",
    "endless length": POST + b"content-length: " + b"9" * 30 + b"\r\n\r\n",
    "other coding": POST + b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "no coding": POST + b"transfer-encoding: identity\r\n\r\n",
    "chunks in 1.0": CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n",
    "bad chunk size": CHUNKED + b"0x1\r\na\r\n0\r\n\r\n",
    "long chunk": CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
    "bare LF in a chunk": CHUNKED + b"1;x\na\r\n0\r\n\r\n",
    "endless extension": CHUNKED + b"1;" + b"x" * 2**21,
    "endless trailer": CHUNKED + b"0\r\nx: " + b"x" * 2**21,
    "space before colon": POST + b"content-length : 0\r\n\r\n",
    "folded header": POST + b"x: a\r\n b\r\n\r\n",
    "bare LF": POST + b"x: a\ny: b\r\n\r\n",
    "bare CR": POST + b"x: a\ry: b\r\n\r\n",
    "NUL": POST + b"x: a\0\r\n\r\n",
    "nameless header": POST + b": a\r\n\r\n",
    "two hosts": POST + b"host: other\r\n\r\n",
    "no host": b"GET /openai/x HTTP/1.1\r\n\r\n",
    "many headers": POST + b"x: a\r\n" * 128 + b"\r\n",
    "long header": POST + b"x: " + b"a" * 2**16 + b"\r\n\r\n",
    "endless header": POST + b"x: " + b"a" * 2**21,
    "long address": NEXT.replace(b"next", b"a" * 2**16),
    "fragment": NEXT.replace(b"next", b"v1/responses#a"),
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "HTTP/0.9": b"GET /openai/x\r\n\r\n",
    "CONNECT": b"CONNECT 127.0.0.1:9 HTTP/1.1\r\nhost: h\r\n\r\n",
    "TLS": b"\x16\x03\x01\x02\x00\x01",
}


@pytest.mark.parametrize("flaw", MALFORMED)
def test_a_malformed_request_is_rejected_with_all_that_follows_it(server, upstream, flaw):
    with calling(server) as caller:
        caller.send(MALFORMED[flaw] + NEXT)
        reply = caller.read_response()
        assert (reply.status, caller.read(), upstream.visits) == (400, b"", [])
        assert "not valid HTTP" in json.loads(reply.body)["error"]["message"]


def test_headers_up_to_the_limits_pass(server, upstream):
    upstream.answer = echo
    with calling(server) as caller:
        caller.send(POST + b"x: " + b"a" * 65_000 + b"\r\n" + b"te: a\r\n" * 126 + b"\r\n")
        assert (caller.read_response().status, len(upstream.visits[0].headers["x"])) == (
            200,
            65_000,
        )


def test_pipelined_requests_are_answered_in_order_up_to_a_malformed_one(server, upstream):
    upstream.answer = lambda visit: time.sleep(0.1 * (visit.body == b"a")) or echo(visit)
    health = NEXT.replace(b"/openai/next", b"/healthz")
    with calling(server) as caller:
        first = POST + b"content-length: 1\r\n\r\na"
        caller.send(first + health * 3000 + CHUNKED + b"1\r\nb\r\n0\r\n\r\n" + NEXT + b"?\r\n")
        bodies = [caller.read_response().body for _ in range(3003)]
        assert caller.read_response().status == 400
    assert bodies == [b"/v1/filesa", *[b'{"status":"ok"}'] * 3000, b"/v1/filesb", b"/next"]


def test_a_request_may_come_a_byte_at_a_time_and_its_trailers_are_dropped(server, upstream):
    upstream.answer = echo
    request = POST + b"x-empty:\r\nx-a:  b c \r\ntransfer-encoding: Chunked\r\n\r\n"
    with calling(server) as caller:
        for byte in request + b"2;x=y\r\nab\r\n1\r\nc\r\n0\r\nx-late: 1\r\n\r\n" + NEXT:
            caller.send(bytes([byte]))
            time.sleep(0.001)
        assert [caller.read_response().body for _ in range(2)] == [b"/v1/filesabc", b"/next"]
    first, second = (dict(seen.headers) for seen in upstream.visits)
    assert first == {"Host": second["Host"], "x-empty": "", "x-a": "b c", "Content-Length": "3"}
    assert second.keys() == {"Host"}


@pytest.mark.parametrize(
    "framed",
    [b"content-length: 2\r\n\r\nab", b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"],
)
def test_an_http2_upgrade_is_ignored_and_its_body_is_read(server, upstream, framed):
    upstream.answer = echo
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    with calling(server) as caller:
        caller.send((POST + offer + framed) * 2 + NEXT)
        assert [caller.read_response().body for _ in range(3)] == [*[b"/v1/filesab"] * 2, b"/next"]
    assert upstream.visits[0].headers.keys() == ["Host", "Content-Length"]


@pytest.mark.parametrize("connection", [b"upgrade", b"keep-alive"])
def test_nothing_follows_a_rejected_websocket_handshake(server, upstream, connection):
    with calling(server) as caller:
        caller.send(NEXT[:-2] + b"upgrade: websocket\r\nconnection: %b\r\n\r\n" % connection + NEXT)
        assert (caller.read_response().status, caller.read(), upstream.visits) == (400, b"", [])


def test_a_caller_in_http_1_0_gets_a_stream_that_ends_by_closing(server, upstream):
    upstream.answer = lambda visit: visit.stream("a" * 500)
    with calling(server) as caller:
        caller.send(b"GET /openai/x HTTP/1.0\r\nconnection: keep-alive\r\n\r\n")
        head, _, body = caller.read().partition(b"\r\n\r\n")
    assert (b"chunked" in head, body) == (False, b"a" * 500)


def test_a_rejection_with_its_body_unread_ends_the_connection(server, upstream):
    with calling(server) as caller:
        head = POST + b"x-tokenbook-a: b\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n"
        caller.send(head % len(NEXT))
        assert caller.peek().startswith(b"HTTP/1.1 400")
        caller.send(NEXT)
        assert (caller.read_response().getheader("connection"), caller.read()) == ("close", b"")
    assert upstream.visits == []


def test_a_request_whose_caller_leaves_mid_body_is_not_sent(server, upstream):
    with calling(server) as caller:
        caller.send(POST + b"content-length: 9\r\n\r\nhalf")
        caller.socket.shutdown(socket.SHUT_WR)
        assert (caller.read(), upstream.visits) == (b"", [])


OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@pytest.mark.parametrize(("method", "sent", "status", "body"), [
    ("GET", b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: a\r\n\r\n" + OK, 200, b"ok"),
    ("GET", b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
    ("GET", b"HTTP/1.1 304 Not Modified\r\ncontent-length: 9\r\n\r\n", 304, b""),
    ("HEAD", b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n", 200, b""),
    ("HEAD", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", 200, b""),
    ("HEAD", OK, 200, b""),
    ("GET", OK.replace(b"\r", b""), 200, b"ok"),
    ("GET", OK + OK.replace(b"ok", b"no"), 200, b"ok"),
    ("GET", OK + b"HTTP/1.1 500 ", 200, b"ok"),
    ("GET", b"HTTP/1.1 299\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: y\r\n\r\n", 299, b""),
    ("GET", b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n", 502, None),
    ("GET", OK.replace(b"\r\n\r\n", b"\r\ntransfer-encoding: chunked\r\n\r\n"), 502, None),
    ("GET", b"HTTP/1.1 200 OK\r\nx: " + b"a" * 2**21, 502, None),
    ("GET", b"garbage", 502, None),
], ids=lambda value: repr(value)[:40])  # fmt: skip
def test_an_odd_response_does_not_disturb_the_next(server, upstream, method, sent, status, body):
    upstream.answer = lambda v: echo(v) if v.path == "/next" else v.wfile.write(sent)
    with calling(server) as caller:
        caller.send(b"%b /openai/odd HTTP/1.1\r\nhost: h\r\n\r\n" % method.encode() + NEXT)
        reply = caller.read_response(method)
        assert (reply.status, None if status == 502 else reply.body) == (status, body)
        assert caller.read_response().body == b"/next"


def test_connection_headers_are_dropped_both_ways(server, upstream):
    extra = [("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "timeout=5")]
    upstream.answer = lambda visit: visit.respond({}, headers=extra)
    sent = {"connection": "x-hop", "x-hop": "1", "proxy-authorization": "Basic a"}
    reply = server.request("/openai/x", None, sent, "GET")
    assert upstream.visits[0].headers.keys() == ["Host", "Accept-Encoding"]
    assert [name for name, _ in reply.getheaders()] == ["content-type", "content-length"]


@pytest.mark.parametrize("farewell", [b"", b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n"])
def test_a_connection_is_reused_until_its_provider_ends_it(server, upstream, farewell):
    visits = []
    upstream.answer = lambda visit: visits.append(visit) or echo(visit)
    for _ in range(2):
        server.request("/openai/a", method="GET")
    assert visits[0] is visits[1]
    if farewell:
        visits[0].wfile.write(farewell)
    else:
        visits[0].connection.shutdown(socket.SHUT_WR)
    eventually(lambda: visits[0].wfile.closed)
    assert server.request("/openai/b", method="GET").body == b"/b"


def test_a_line_break_cannot_reach_a_header_through_translation(server, upstream):
    upstream.answer = lambda visit: visit.respond(responses.message(uuid.uuid4().hex))
    asked = {"messages": [{"role": "user", "content": "a"}], "a\r\nx-planted: 1": 1}
    for model in ("anthropic/m", "gemini/m HTTP/1.1\r\nx-planted: 1\r\nx: "):
        reply = server.request("/v1/chat/completions", asked | {"model": model})
        assert (reply.status != 500, reply.getheader("x-planted")) == (True, None)
    assert not any("x-planted" in seen.headers for seen in upstream.visits)


def test_a_plain_http_provider_is_reached_through_http_proxy(product, provider):
    provider.answer = echo
    product.environment |= {"HTTP_PROXY": provider.url.replace("//", "//a:b@"), "NO_PROXY": ""}
    with product.serving("http://127.0.0.1:9/base") as server:
        assert server.request("/openai/x?y", method="GET").body == b"http://127.0.0.1:9/base/x?y"
    assert provider.visits[0].headers["proxy-authorization"] == "Basic YTpi"


HINT = b"HTTP/1.1 103 Hints\r\n\r\n"


@pytest.mark.parametrize("first", [HINT, HINT + b"HTTP/1.1 2"], ids=["hint", "half a head"])
def test_a_translated_response_may_have_its_head_in_pieces(server, upstream, first):
    body = json.dumps(responses.message(uuid.uuid4().hex)).encode()
    sent = HINT + b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)

    def answer(visit):
        visit.wfile.write(first)
        time.sleep(0.1)
        visit.wfile.write(sent.removeprefix(first))

    upstream.answer = answer
    asked = {
        "model": f"anthropic/{responses.MODEL}",
        "messages": [{"role": "user", "content": "a"}],
    }
    reply = server.request("/v1/chat/completions", asked)
    assert (reply.status, server.row(reply)["cost_usd"]) == (200, "0.003")


@pytest.mark.parametrize("pause", [0, 0.1])
def test_the_body_of_an_interim_response_is_not_passed_on(server, upstream, pause):
    def answer(visit):
        interim = b"HTTP/1.1 199 Odd\r\ncontent-length: %d\r\n\r\n" % len(OK)
        interim += OK.replace(b"ok", b"no")
        for piece in (interim, OK) if pause else (interim + OK,):
            visit.wfile.write(piece)
            time.sleep(pause)

    upstream.answer = answer
    assert server.request("/openai/x", method="GET").body == b"ok"
