"""Two proxies with home folders of their own, on one ClickHouse and one Valkey."""

import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace

import pytest

from tests.support import responses
from tests.support.budgets import CHAT, FULL_COST, allowances, answer_in_full, budget, capped
from tests.support.clickhouse import ClickHouse
from tests.support.notifiers import Webhook
from tests.support.product import Product, eventually
from tests.support.provider import Provider
from tests.support.valkey import ValkeyServer

pytestmark = pytest.mark.system

LIMIT, PASSWORD = Decimal("0.5"), "planted-counters-password"
CROWD = budget("crowd", LIMIT, "total", where='{ feature = "crowd" }', thresholds="[50]")
# Room for two calls.
EACH = budget("each", "0.025", "total", per='"user"', where='{ feature = "chat" }', thresholds="[]")
QUICK_ALERTS = "import tokenbook.services.background as b; b.ROUND_SECONDS = 1"
COMMAND = [sys.executable, "-c", f"{QUICK_ALERTS}; import tokenbook.cli.app as a; a.main()"]


def product_in(folder, upstream, first_lines, settings):
    (folder / "home").mkdir(parents=True)
    product = Product(folder / "home", COMMAND)
    product.point_at(upstream.url, settings)
    file = product.home / "tokenbook.toml"
    file.write_text(first_lines + file.read_text())
    return product


def serving(product):
    return product.listening("serve", "--port", "0", "--no-dashboard")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        start = stack.enter_context
        valkey = start(ValkeyServer(folder / "valkey", password=PASSWORD))
        engine, upstream, hook = map(start, (ClickHouse(folder / "engine"), Provider(), Webhook()))
        servers = f'store = "{engine.new_url()}"\n{valkey.setting}'
        off = json.dumps(["refusal", "errors", "spike", "unpriced", "silence", "gap", "forecast"])
        settings = f'{CROWD}{EACH}[alerts]\nnotify = ["{hook.url}"]\noff = {off}\n'
        proxies = [
            start(serving(product_in(folder / name, upstream, servers, settings))) for name in "ab"
        ]
        yield SimpleNamespace(
            proxies=proxies, valkey=valkey, engine=engine, upstream=upstream, hook=hook
        )
        assert not any(PASSWORD in proxy.log.read_text() for proxy in proxies)


def send(proxy, feature, user="nobody"):
    return proxy.request(CHAT, capped(), {"x-tokenbook-feature": feature, "x-tokenbook-user": user})


def decided(proxy, feature, user="nobody"):
    """The status after retries, as an SDK makes them."""
    return eventually(lambda: {429: 0, 503: 0}.get(s := send(proxy, feature, user).status, s), 50)


def test_200_concurrent_calls_use_nine_tenths_of_the_limit_and_raise_one_alert(cluster):
    billed = []

    def answer(visit):
        time.sleep(0.2)
        # Some run to their cap and some stop early, which frees room for others.
        tokens = (1000, 300, 50)[len(billed) % 3]
        billed.append(Decimal(10 * 2 + tokens * 10) / 10**6)
        visit.respond(responses.chat(uuid.uuid4().hex, usage=responses.chat_usage(10, tokens)))

    def until_decided(number):
        while (status := send(cluster.proxies[number % 2], "crowd").status) in (429, 503):
            time.sleep(0.5)
        return status

    cluster.upstream.answer = answer
    with ThreadPoolExecutor(200) as pool:
        ends = list(pool.map(until_decided, range(200)))
    assert (ends.count(200), set(ends)) == (len(billed), {200, 402})
    assert 200 in ends[::2] and 200 in ends[1::2]
    assert LIMIT * Decimal("0.9") <= sum(billed) <= LIMIT
    one, other = (proxy.product for proxy in cluster.proxies)
    eventually(lambda: allowances(one, "crowd")[None]["spent"] == sum(billed))

    eventually(lambda: cluster.hook.titles)
    for product in (one, other):
        assert product.run("alerts", "check").stdout == ""
        assert len(json.loads(product.run("alerts", "--format", "json").stdout)["alerts"]) == 1
    assert cluster.hook.titles == ["Budget 'crowd' reached 50%"]


def test_without_valkey_only_limited_calls_are_rejected_and_then_all_is_counted_again(cluster):
    cluster.upstream.answer, (one, other) = answer_in_full, cluster.proxies
    assert decided(one, "chat", "ann") == 200
    with cluster.valkey.stopped():
        for proxy in cluster.proxies:
            refused = send(proxy, "chat", "ann")
            assert (refused.status, send(proxy, "free").status) == (503, 200)
            assert b"`counters` cannot be used" in refused.body
        assert allowances(one.product, "each")["ann"]["spent"] == FULL_COST
    assert [decided(proxy, "chat", "ann") for proxy in (other, other, one)] == [200, 402, 402]


def test_without_clickhouse_budgets_hold_and_then_nothing_counts_twice(cluster):
    cluster.upstream.answer, (one, other) = answer_in_full, cluster.proxies
    assert [decided(proxy, "chat", "eve") for proxy in (one, other)] == [200, 200]
    cluster.engine.stop()
    try:
        eventually(lambda: send(one, "free") and "wait in the journal" in one.log.read_text())
        assert [send(p, "chat", "bob").status for p in (one, other, one)] == [200, 200, 402]
        assert send(other, "chat", "cat").status == 200
    finally:
        cluster.engine.start()
    eventually(lambda: not cluster.valkey.client().exists("tokenbook:holds"), 50)
    assert [decided(one, "chat", user) for user in ("bob", "cat", "cat")] == [402, 200, 402]


JOB = """
import json, sys, requests, tokenbook
tokenbook.track()
with tokenbook.tags(limit_usd=0.025):
    replies = [requests.post(sys.argv[1], data=sys.argv[2]) for _ in range(3)]
print(*(reply.status_code for reply in replies), replies[-1].text)
"""


def run_job(product, upstream):
    upstream.answer = answer_in_full
    return product.python(JOB, f"{upstream.url}/v1/chat/completions", json.dumps(capped())).stdout


def test_a_tracked_jobs_limit_is_kept_in_valkey(cluster):
    product = cluster.proxies[0].product
    assert run_job(product, cluster.upstream).startswith("200 200 402")
    assert not (product.home / "holds.db").exists()
    assert any(f.startswith(b"s:job ") for f in cluster.valkey.client().hkeys("tokenbook:figures"))


def test_a_shared_ledger_with_no_counters_enforces_and_sends_nothing_by_itself(
    clickhouse, provider, tmp_path
):
    store, hook = f'store = "{clickhouse.new_url()}"\n', '[alerts]\nnotify = ["json://127.0.0.1:1"]'
    product = product_in(tmp_path, provider, store, EACH + hook)
    for command in (("serve", "--port", "0"), ("alerts", "check")):
        assert 'or counters = "local"' in product.run(*command, status=1).stderr
    answers = run_job(product, provider)
    assert answers.startswith("503 503 503") and "need `counters` too" in answers


def test_local_counters_sync_with_a_shared_ledger(clickhouse, provider, tmp_path):
    lines = f'store = "{clickhouse.new_url()}"\ncounters = "local"\n'
    product, provider.answer = product_in(tmp_path, provider, lines, EACH), answer_in_full
    reply = responses.chat("imported", usage=responses.chat_usage(10, 1000))
    url, tags = "https://api.openai.com/v1/chat/completions", {"feature": "chat", "user": "ann"}
    exchange = {"method": "POST", "url": url, "status": 200, "body": json.dumps(reply)}
    product.add(exchange | {"tags": tags})
    with serving(product) as proxy:
        assert [send(proxy, "chat", "ann").status for _ in range(2)] == [200, 402]
