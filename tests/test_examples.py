"""Each example runs as it stands, with its SDK pointed at a provider on loopback."""

import socket
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import pytest
import requests

from tests.support import responses

pytestmark = pytest.mark.system

EXAMPLES = Path(__file__).parents[1] / "examples"
# 1,000 tokens in and 100 out, at list prices.
GPT, CLAUDE, GEMINI = Decimal("0.004"), Decimal("0.0045"), Decimal("0.00014")


@pytest.fixture
def example(product, provider, tmp_path):
    def answer(visit):
        reply_id = uuid.uuid4().hex
        if "messages" in visit.path:
            visit.respond(responses.message(reply_id, visit.json()["model"]))
        elif "generateContent" in visit.path:
            visit.respond(responses.generated(reply_id, "gemini-2.5-flash-lite"))
        else:
            responses.answer_chats(visit)

    def run(name):
        command = [sys.executable, EXAMPLES / name]
        return subprocess.check_output(command, env=product.environment, cwd=tmp_path, text=True)

    provider.answer = answer
    product.environment |= dict.fromkeys(
        ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "k"
    )
    product.environment |= dict.fromkeys(
        ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), provider.url
    )
    product.environment["OPENAI_BASE_URL"] = f"{provider.url}/v1"
    return run


def recorded(product):
    return [(call.source, call.feature, call.cost_usd) for call in product.rows()]


def test_track(product, example):
    printed = example("track.py")
    assert printed.startswith("$0.0085 in 2 calls\n")
    assert "claude-sonnet-4-6" in printed
    assert recorded(product) == [("track", "second-opinion", cost) for cost in (GPT, CLAUDE)]


def test_record(product, example):
    assert example("record.py") == "gemini-2.5-flash-lite 0.00014 priced\n"
    assert recorded(product) == [("record", "greeting", GEMINI)]


def test_import_responses(product, example, tmp_path):
    example("import_responses.py")
    product.run("import", tmp_path / "responses.jsonl")
    assert recorded(product) == [("import", None, GPT)] * 2


def test_spans(product, provider, example):
    with product.serving(provider.url) as server:
        product.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = server.url
        example("spans.py")
    assert recorded(product) == [("otel", None, GPT)]


def test_web_app(product, example):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        handle, port = listener.fileno(), listener.getsockname()[1]
        command = [sys.executable, "-m", "uvicorn", "--fd", str(handle), "web_app:app"]
        server = subprocess.Popen(command, env=product.environment, cwd=EXAMPLES, pass_fds=[handle])
    try:
        reply = requests.get(f"http://127.0.0.1:{port}/ask?question=a", headers={"x-user": "u-17"})
    finally:
        server.terminate()
        server.wait()
    assert reply.text == "".join(responses.WORDS)
    assert [(c.user, c.feature, c.cost_usd) for c in product.rows()] == [("u-17", "answers", GPT)]


@pytest.mark.skipif(
    not (EXAMPLES / "node/node_modules").is_dir(), reason="`make test` found no npm to install with"
)
def test_a_node_client_under_run(product, example):
    done = product.run("run", "--feature", "node", "--", "node", EXAMPLES / "node/ask.mjs")
    assert (done.stdout, "$0.0040" in done.stderr) == ("".join(responses.WORDS), True)
    assert recorded(product) == [("proxy", "node", GPT)]


def test_translate(product, example):
    assert example("translate.py").count("".join(responses.WORDS)) == 2
    assert recorded(product) == [("track", "comparison", cost) for cost in (GEMINI, CLAUDE)]
