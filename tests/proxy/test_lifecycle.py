"""Starting, stopping and being killed."""

import http.client
import itertools
import json
import socket
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import psutil
import pytest

from tests.support import responses
from tests.support.budgets import budget, capped
from tests.support.product import eventually, has_ended
from tests.support.responses import MODEL, sse

pytestmark = pytest.mark.system

CHAT = "/openai/v1/chat/completions"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or workers")


def answer_by_name(visit):
    name = visit.json()["user"]
    if visit.json().get("stream"):
        visit.begin_stream()
        for event in responses.chat_events(name):
            visit.chunk(sse([event]))
            time.sleep(0.002)
        visit.chunk(b"")
    else:
        visit.respond(responses.chat(name))


def call_as(server, name, stream=False):
    request = {"model": MODEL, "user": name, "stream": stream}
    return server.send(CHAT, request, {"x-tokenbook-user": name})


def is_refused(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) != 0


@posix_only
def test_kill_9_under_load_loses_no_call(product, provider):
    provider.answer = answer_by_name
    names, whole = itertools.count(), set()

    def keep_calling(server):
        with suppress(OSError, http.client.HTTPException):
            while True:
                number = next(names)
                with closing(call_as(server, str(number), stream=number % 2 == 0)) as connection:
                    # Like an SDK, stop at the terminal event.
                    lines = connection.getresponse()
                    if any(line.endswith((b"data: [DONE]\n", b"1100}}")) for line in lines):
                        whole.add(str(number))

    for goal in (200, 500, 900):
        with (
            product.serving(provider.url, "--workers", "2") as server,
            ThreadPoolExecutor(16) as pool,
        ):
            callers = [pool.submit(keep_calling, server) for _ in range(16)]
            eventually(lambda goal=goal: len(whole) > goal)
            server.kill()
            for caller in callers:
                caller.result()
    calls = product.calls()
    status = {call["user"]: call["usage_status"] for call in calls}
    assert len(status) == len(calls)
    assert {json.loads(seen.body)["user"] for seen in provider.visits if seen.body} <= status.keys()
    assert {status[name] for name in whole} == {"final"}
    assert set(status.values()) == {"final", "missing"}


@posix_only
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_calls_finish_when_the_main_process_ends(product, provider, ending):
    release = threading.Event()
    provider.answer = lambda visit: release.wait(30) and answer_by_name(visit)
    with product.serving(provider.url) as server:
        (worker,) = server.workers()
        idle = http.client.HTTPConnection("127.0.0.1", server.port)
        idle.connect()
        waiting, gone = call_as(server, "waiting", stream=True), call_as(server, "gone")
        eventually(lambda: len(provider.visits) == 2)
        gone.close()
        getattr(server.process, ending)()
        eventually(lambda: is_refused(server.port))
        release.set()
        assert waiting.getresponse().read().endswith(b"[DONE]\n\n")
        eventually(lambda: has_ended(worker))
        assert server.process.wait(30) == (0 if ending == "terminate" else -9)
    assert [call["usage_status"] for call in product.calls()] == ["final", "final"]


@posix_only
def test_a_second_signal_stops_at_once(product, provider):
    provider.answer = lambda visit: visit.is_hung_up_on(within=60)
    with product.serving(provider.url) as server, closing(call_as(server, "stuck")):
        eventually(lambda: provider.visits)
        server.process.terminate()
        eventually(lambda: "Interrupt again" in server.log.read_text())
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert [call["usage_status"] for call in product.calls()] == ["missing"]


def test_a_dead_worker_is_replaced_also_if_it_was_still_starting(product, provider):
    provider.answer = answer_by_name
    with product.serving(provider.url) as server:
        for _ in range(3):
            (worker,) = eventually(server.workers)
            worker.kill()
            eventually(partial(has_ended, worker))
        with closing(call_as(server, "after")) as connection:
            assert connection.getresponse().status == 200


def test_calls_flow_while_the_database_is_locked(product, provider):
    provider.answer = answer_by_name
    with product.serving(provider.url) as server:
        with closing(sqlite3.connect(product.home / "ledger.db", timeout=30)) as other:
            other.execute("BEGIN IMMEDIATE")
            for name in "abc":
                with closing(call_as(server, name)) as connection:
                    assert connection.getresponse().status == 200
                time.sleep(0.3)
        assert product.report()["total"]["cost_usd"] == "0.009"


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_nothing_is_sent_while_the_journal_cannot_be_written(product, provider):
    release = threading.Event()
    provider.answer = lambda visit: release.wait(30) and answer_by_name(visit)
    with product.serving(provider.url) as server:
        (worker,) = server.workers()
        in_flight = call_as(server, "in-flight")
        eventually(lambda: provider.visits)
        # Room for part of a line, as on a disk that is filling up.
        worker.rlimit(psutil.RLIMIT_FSIZE, (50, psutil.RLIM_INFINITY))
        for _ in range(3):
            refused = call_as(server, "refused").getresponse()
            assert (refused.status, b"journal" in refused.read()) == (503, True)
        assert server.request("/healthz", method="GET").status == 503
        release.set()
        assert in_flight.getresponse().status == 200
        worker.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        eventually(lambda: server.request("/healthz", method="GET").status == 200)
        assert call_as(server, "later").getresponse().status == 200
    assert len(provider.visits) == 2
    found = [(call["user"], call["usage_status"]) for call in product.calls()]
    assert found == [("in-flight", "final"), ("later", "final")]


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
@pytest.mark.parametrize(("sent", "first"), [
    ((CHAT, capped(10**6)), 503), (("/openai/v1/responses/resp_1", None, None, "GET"), 200),
], ids=["over budget", "poll"])  # fmt: skip
def test_rows_do_not_pile_up_behind_a_full_disk(product, provider, sent, first):
    provider.answer = lambda visit: visit.respond(responses.response("resp_1"))
    with product.serving(provider.url, settings=budget(limit="0.001")) as server:
        assert server.request(CHAT, capped(10**6)).status == 402
        server.workers()[0].rlimit(psutil.RLIMIT_FSIZE, (50, psutil.RLIM_INFINITY))
        assert [server.request(*sent).status for _ in range(20)] == [first, *[503] * 19]


def test_a_port_in_use_is_not_shared(product, provider):
    with product.serving(provider.url) as server:
        assert "--port" in product.run("serve", "--port", server.port, status=1, timeout=60).stderr


def test_a_host_that_is_no_address_is_rejected(product):
    assert "--host" in product.run("serve", "--host", "::zz", status=1, timeout=60).stderr


def test_a_missing_certificate_is_one_message_however_many_workers(product, tmp_path):
    options = "--port", 0, "--no-dashboard", "--workers", 2, "--tls-cert", tmp_path / "cert.pem"
    (message,) = product.run("serve", *options, status=1).stderr.splitlines()
    assert "cert.pem cannot be used: No such file" in message
