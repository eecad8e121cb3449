"""Input that is too large, deep, wide or compressed, on every way in. `-s` prints the costs."""

import gzip
import io
import json
import re
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest

from tests.fuzz.samples import workbook
from tests.support import responses
from tests.support.product import Product
from tests.support.provider import Provider
from tokenbook.keys.store import create_key

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc"),
]

MB = 2**20
MEMORY_CAP_MB = 800
CHAT = "/openai/v1/chat/completions"
GZIP = {"content-encoding": "gzip"}
DEEP = b"[" * 200_000 + b"]" * 200_000
ASKED = {"model": responses.MODEL, "messages": [{"role": "user", "content": "Hi"}]}


@cache
def _packed(unit):
    return gzip.compress(unit * (MB // len(unit)))


def bomb(start, unit, megabytes, end=b""):
    """In gzip, about a thousandth of its size."""
    return gzip.compress(start) + _packed(unit) * megabytes + gzip.compress(end)


def check_peak(status):
    peak_mb = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024
    print(f" {peak_mb} MB", end="")
    assert peak_mb < MEMORY_CAP_MB


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    product = Product(tmp_path_factory.mktemp("excess") / "home")
    _, secret = create_key(product.home, "reporter", use="ledger")
    with Provider() as upstream, product.serving(upstream.url) as server:
        server.upstream, server.secret = upstream, secret
        yield server


@pytest.fixture
def server(running):
    """Its worker must stay under the cap, and live."""
    (worker,) = running.workers()
    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
    before = sum(worker.cpu_times()[:2])
    running.upstream.visits.clear()
    yield running
    print(f" {sum(worker.cpu_times()[:2]) - before:.1f} s of CPU,", end="")
    check_peak(Path(f"/proc/{worker.pid}/status").read_text())
    assert running.request("/healthz", method="GET").status == 200


def row_of(server, reply):
    (row,) = (r for r in server.product.rows() if r.id == reply.getheader("x-tokenbook-call-id"))
    return row


def each(**cases):
    return pytest.mark.parametrize("make", cases.values(), ids=cases)


every_request = each(
    compressed=lambda: bomb(b'{"model":"', b"a", 2000, b'"}'),
    deep=lambda: gzip.compress(b'{"model":"gemini/m","messages":%b,"resourceSpans":[]}' % DEEP),
    wide=lambda: bomb(b'{"model":"gemini/m","stream":true,"stream_options":[', b"{},", 30, b"0]}"),
    escapes=lambda: bomb(b'{"model":"\\ud83d', b"\\\\", 30),
    frames=lambda: gzip.compress(b"") * 1_000_000,
)


@every_request
def test_a_request_passes_unread_and_its_row_is_marked(server, make):
    server.upstream.answer = lambda visit: visit.respond({})
    body = make()
    reply = server.request(CHAT, body, GZIP)
    assert [visit.body for visit in server.upstream.visits] == [body]
    row = row_of(server, reply)
    assert (reply.status, row.usage_status, row.cost_nanos) == (200, "missing", None)


@every_request
def test_the_translating_endpoint_refuses_it(server, make):
    reply = server.request("/v1/chat/completions", make(), GZIP)
    assert (reply.status, server.upstream.visits) == (400, [])


@pytest.mark.parametrize("path", [CHAT, "/v1/chat/completions", "/v1/traces", "/v1/ledger"])
def test_a_body_declared_too_large_is_rejected_before_it_arrives(server, path):
    headers = {"content-length": str(601 * MB), "content-type": "application/json"}
    key = {"x-tokenbook-key": server.secret} if path == "/v1/ledger" else {}
    assert server.request(path, b"", headers | key).status == 413


every_reply = each(
    compressed=lambda: bomb(b'{"id":"', b"a", 2000, b'"}'),
    one_event=lambda: bomb(b"data: ", b"a", 70),
    deep=lambda: gzip.compress(b'{"id":%b}' % DEEP),
    wide=lambda: bomb(b'{"id":[', b"{},", 30, b"0]}"),
    events=lambda: bomb(b"", b'data:"usage":{\n\n', 30),
    lines=lambda: bomb(b"", b"ab\n", 30, b'data:"usage":{\n\n'),
    objects=lambda: bomb(b"[", b"{},", 30),
)


@every_reply
def test_a_response_passes_unchanged_and_its_row_is_marked(server, make):
    body = make()
    server.upstream.answer = lambda visit: visit.respond(body, headers=GZIP.items())
    reply = server.request(CHAT, ASKED)
    row = row_of(server, reply)
    assert (reply.body == body, row.usage_status, row.cost_nanos) == (True, "missing", None)


@each(
    compressed=lambda: (False, bomb(b'{"id":"', b"a", 2000)),
    deep=lambda: (True, gzip.compress(b'data: {"type":"message_start","message":%b}\n\n' % DEEP)),
    events=lambda: (True, bomb(b"", b"\n", 30)),
)
def test_a_response_that_is_to_be_translated_becomes_an_error(server, make):
    stream, body = make()
    server.upstream.answer = lambda visit: visit.respond(body, headers=GZIP.items())
    asked = ASKED | {"model": f"anthropic/{responses.MODEL}", "stream": stream}
    reply = server.request("/v1/chat/completions", asked)
    assert "message" in json.loads(reply.body.removeprefix(b"data: "))["error"]
    assert row_of(server, reply).usage_status == "missing"


def _protobuf_spans():
    """Fifteen million empty spans, inside the two messages that hold them."""

    def head(tag, size):
        return bytes([tag, *(size >> shift & 127 | 128 for shift in (0, 7, 14)), size >> 21])

    return bomb(head(0x0A, 30 * MB + 5) + head(0x12, 30 * MB), b"\x12\x00", 30)


_SPANS = b'{"resourceSpans":[{"scopeSpans":[{"spans":['


@each(
    compressed=lambda: ("json", bomb(b"", b" ", 2000)),
    deep=lambda: ("json", gzip.compress(b'{"other":%b}' % DEEP)),
    wide=lambda: ("json", bomb(_SPANS, b"{},", 30, b"{}]}]}]}")),
    many=lambda: ("json", bomb(_SPANS, b"{},", 1, b"{}]}]}]}")),
    protobuf=lambda: ("x-protobuf", _protobuf_spans()),
)
def test_traces_are_rejected(server, make):
    form, body = make()
    reply = server.request("/v1/traces", body, GZIP | {"content-type": f"application/{form}"})
    assert reply.status in (400, 413)


@each(
    compressed=lambda: bomb(b"", b" ", 2000),
    deep=lambda: b'{"session":"s","records":[%b]}' % DEEP,
    wide=lambda: b'{"session":"s","records":[%b0]}' % (b"0," * 4_000_000),
)
def test_a_teams_report_is_rejected(server, make):
    body = make()
    headers = {"x-tokenbook-key": server.secret} | (GZIP if body[:1] != b"{" else {})
    assert server.request("/v1/ledger", body, headers).status == 400


_MEASURED = """
import atexit, runpy, time
atexit.register(lambda: print(time.process_time(), open("/proc/self/status").read()))
runpy.run_module("tokenbook", run_name="__main__")
"""


def refusal(home, *arguments, status=1):
    done = Product(home, [sys.executable, "-c", _MEASURED]).run(*arguments, status=status)
    print(f" {float(re.search(r'([0-9.]+) Name:', done.stdout)[1]):.1f} s of CPU,", end="")
    check_peak(done.stdout)
    return done.stderr


_EXCHANGE = b'{"url":"https://api.openai.com/v1/responses","status":200,"body":'


@each(
    compressed=lambda: (bomb(b'{"url":"', b"a", 2000), "longer than 256 MB"),
    deep=lambda: (_EXCHANGE + DEEP + b"}\n", "line 1"),
    wide=lambda: (bomb(_EXCHANGE + b"[", b"{},", 30, b"0]}\n"), "too many values"),
    export=lambda: (bomb(b'{"tokenbook":1,"a":[', b"{},", 30, b"0]}\n"), "too many values"),
    log=lambda: (bomb(b'{"type":"gemini","id":[', b"{},", 30, b"0]}\n"), "too many values"),
)
def test_an_import_is_rejected(home, make):
    content, cause = make()
    (path := home.parent / "calls.jsonl").write_bytes(content)
    assert cause in refusal(home, "import", path)


def _sheet(rows):
    file, name = io.BytesIO(), "xl/worksheets/sheet1.xml"
    with (
        zipfile.ZipFile(io.BytesIO(workbook())) as old,
        zipfile.ZipFile(file, "w", 8, True, 1) as new,
    ):
        for part in old.namelist():
            content = old.read(part)
            if part == name:
                content = content.replace(b"</sheetData>", rows + b"</sheetData>")
            new.writestr(part, content)
    return file.getvalue()


@each(
    large=lambda: (b"date,amount\n" + b" " * 51 * MB, "more than 50 MB"),
    compressed=lambda: (_sheet(b" " * 51 * MB), "more than 50 MB"),
    deep=lambda: (b'{"cost":%b}' % DEEP, "nested too deeply"),
    deep_sheet=lambda: (_sheet(b"<a>" * 6_000_000), "too many"),
    wide_sheet=lambda: (_sheet(b"<row>%b</row>" % (b"<c/>" * 10_000_000)), "too many"),
    wide=lambda: (b"date,amount\n" + b"ab," * 16 * MB, "too many"),
    wide_json=lambda: (b"[" + b"{}," * 16 * MB + b"{}]", "too many"),
)
def test_a_bill_file_is_rejected(home, make):
    content, cause = make()
    (path := home.parent / "bill.csv").write_bytes(content)
    assert cause in refusal(home, "reconcile", "gemini", "--no-fetch", "--file", path)


@each(
    large=lambda: b"a = [" + b"[]," * 20 * MB + b"]",
    deep=lambda: b"a = " + DEEP,
    dotted=lambda: b"a." * 30_000 + b"a = 1",
    number=lambda: b"a = " + b"9" * 5000,
)
def test_settings_are_rejected(home, make):
    (home / "tokenbook.toml").write_bytes(make())
    assert "tokenbook.toml" in refusal(home, "report")
