"""A made-up provider with its own wire format, added to a copy of the source as the guide says."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import tokenbook
from tests.support.budgets import budget
from tests.support.product import Product, eventually
from tokenbook.model.prefixes import PREFIX_LENGTHS

pytestmark = pytest.mark.system

EXAMPLE = Path(__file__).parents[2] / "examples" / "new_provider"
PATH = "/acme/v1/answers"
REQUEST = {
    "model": "roadrunner-1",
    "briefing": "Be brief.",
    "dialogue": [{"role": "user", "content": "Hello"}],
    "max_length": 100,
}
PRICE = """
[[prices]]
provider = "acme"
model = "roadrunner-1"
input = 2
cache_read = 0.5
output = 10
"""
# 600 fresh tokens at $2, 400 cached at $0.50 and 100 output at $10 per million.
COST = Decimal("0.0024")


def answer(answer_id="ans_1", fresh=600, reused=400):
    meter = {"fresh": fresh, "reused": reused, "written": 100}
    fields = {"answer_id": answer_id, "model": "roadrunner-1", "answer": "Meep.", "ending": "done"}
    return {"kind": "acme.answer", "meter": meter} | fields


def register(registry, module, entry, before):
    """Add an import to a registry, and an entry to its list."""
    text = registry.read_text()
    assert text.count(before) == 1
    text = text.replace("\nfrom tokenbook.", f"\n{module}\nfrom tokenbook.", 1)
    registry.write_text(text.replace(before, f"    {entry},\n{before}"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    package = shutil.copytree(Path(tokenbook.__file__).parent, root / "tokenbook")
    shutil.copy(EXAMPLE / "acme.py", package / "providers")
    shutil.copy(EXAMPLE / "acme_answers.py", package / "wire" / "formats")
    register(
        package / "providers" / "registry.py",
        "from tokenbook.providers import acme",
        "acme.ACME",
        before="    *compatible.PROFILES,\n",
    )
    register(
        package / "wire" / "formats" / "registry.py",
        "from tokenbook.wire.formats import acme_answers",
        "acme_answers.ANSWERS",
        before="    openai_realtime.LIVE,\n",
    )
    yield root
    shutil.rmtree(root)


@pytest.fixture
def product(home, source):
    product = Product(home)
    product.environment |= {"PYTHONPATH": str(source), "ACME_API_KEY": "acme_provider_key"}
    (home / "tokenbook.toml").write_text(PRICE)
    return product


@pytest.fixture
def serve(product, provider):
    provider.answer = lambda visit: visit.respond(
        answer(f"ans_{len(provider.visits)}"), headers=[("x-acme-request", "req_1")]
    )

    def serve(settings=""):
        account = f'[providers.acme]\nbase_url = "{provider.url}"\nkey_env = "ACME_API_KEY"\n'
        return product.serving(provider.url, settings=account + PRICE + settings)

    return serve


def test_the_proxy_meters_and_prices_its_calls_and_stores_their_transcripts(serve):
    with serve("[bodies]\nstore = true\n") as server:
        response = server.request(PATH, REQUEST, {"x-acme-key": "acme_own_key"})
        assert json.loads(response.body) == answer()
        call = server.row(response)
        call_id = response.getheader("x-tokenbook-call-id")
        shown = eventually(
            lambda: "Meep." in (text := server.product.run("show", call_id).stdout) and text
        )
    assert (call["provider"], call["api"], call["model"]) == ("acme", "answers", "roadrunner-1")
    assert (call["response_id"], call["request_id"]) == ("ans_1", "req_1")
    tokens = call["input_tokens"], call["cache_read_tokens"], call["output_tokens"]
    assert tokens == (1000, 400, 100)
    assert (Decimal(call["cost_usd"]), call["cost_status"]) == (COST, "priced")
    assert "Be brief." in shown
    assert "Hello" in shown


def test_a_blocking_budget_holds_for_its_output_limit_and_rejects_in_its_shape(serve, provider):
    with serve(budget(limit="0.01")) as server:
        # 2,000 output tokens would cost $0.02.
        too_long = server.request(PATH, REQUEST | {"max_length": 2000})
        assert not provider.visits
        # Each call holds about $0.0016 and costs $0.0024, so $0.0004 is left after the fourth.
        statuses = [server.request(PATH, REQUEST).status for _ in range(5)]
    assert too_long.status == 402
    assert json.loads(too_long.body)["fault"]["code"] == "budget_exceeded"
    assert statuses == [200, 200, 200, 200, 402]
    assert len(provider.visits) == 4


def test_a_virtual_key_reaches_only_what_the_spec_allows(product, serve, provider):
    key = product.run("keys", "create", "app", "--model", "roadrunner-1").stdout.strip()
    headers = {"x-acme-key": key}
    with serve() as server:
        allowed = server.request(PATH, REQUEST, headers)
        assert server.row(allowed)["key"] == "app"
        rejected = [
            server.request(PATH, REQUEST | {"model": "roadrunner-2"}, headers),
            server.request(PATH, REQUEST | {"follows_answer": "ans_0"}, headers),
            server.request(f"{PATH}/ans_0", None, headers, "GET"),
            server.request("/acme/v1/admin/answers", REQUEST, headers),
        ]
    assert allowed.status == 200
    assert [response.status for response in rejected] == [403] * 4
    assert [visit.headers["x-acme-key"] for visit in provider.visits] == ["acme_provider_key"]


def exchange(request, response, **more):
    url = "https://api.acme.example/v1/answers"
    return {"url": url, "status": 200, "request": request, "body": response} | more


def test_an_exchange_and_a_bare_response_are_imported(product):
    product.add(exchange(REQUEST, answer("ans_1")), answer("ans_2"))
    calls = {
        call["response_id"]: (call["provider"], call["api"], Decimal(call["cost_usd"]))
        for call in product.calls()
    }
    assert calls == dict.fromkeys(("ans_1", "ans_2"), ("acme", "answers", COST))


def test_savings_finds_its_repeated_prefix(product):
    # With its quotes, the briefing is exactly as long as one of the hashed prefixes.
    request = {"model": "roadrunner-1", "briefing": "b" * (PREFIX_LENGTHS[10] - 2)}
    start = datetime.now(UTC) - timedelta(hours=3)
    times = [(start + timedelta(minutes=n)).isoformat() for n in range(5)]
    product.add(*(exchange(request, answer(f"ans_{t}", 8000, 0), time=t) for t in times))
    (finding,) = json.loads(product.run("savings", "--format", "json").stdout)["findings"]
    # Every call but the first could read 8,000 tokens at $0.50 instead of $2 per million.
    assert (finding["lever"], Decimal(finding["saved_usd"])) == ("prefixes", Decimal("0.048"))
    assert "reuse_briefing" in json.dumps(finding)
