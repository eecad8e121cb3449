import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import tokenbook
from tests.support.product import CASES
from tests.support.responses import CHAT_URL, RESPONSES_URL, chat, exchange, response

EMBEDDING = exchange("https://api.openai.com/v1/embeddings", {"usage": {"prompt_tokens": 500}})


def test_importing_again_adds_nothing_even_at_new_prices(product):
    first = product.run("import", CASES / "exchanges.jsonl").stdout
    before = product.calls()
    (product.home / "tokenbook.toml").unlink()
    again = product.run("import", CASES / "exchanges.jsonl").stdout
    assert first == "37 added, 0 updated, 3 duplicate, 0 rejected.\n"
    assert again == "0 added, 0 updated, 40 duplicate, 0 rejected.\n"
    assert product.calls() == before


def test_equal_lines_with_no_id_are_separate_calls_once(product, tmp_path):
    product.add(EMBEDDING, EMBEDDING)
    resaved = "\ufeff" + (json.dumps(EMBEDDING, sort_keys=True) + "\r\n\r\n") * 3
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/again.jsonl.gz").write_bytes(gzip.compress(resaved.encode()))
    assert product.run("import", tmp_path / "logs").stdout.startswith("1 added, 0 updated, 2 dup")
    assert product.report()["total"]["cost_usd"] == "0.003"


def test_a_bad_line_is_reported_and_the_rest_go_in(product, tmp_path):
    lines = [
        exchange(CHAT_URL, chat("a")),
        {"status": 200},
        exchange(CHAT_URL, chat("b"), time="2026-12-20 12:00"),
        exchange(CHAT_URL, chat("c"), time="01/02/2027"),
        exchange("/v1/chat/completions", chat("d")),
        exchange(CHAT_URL, chat("e"), tags={"team": ["a"]}),
        exchange(CHAT_URL, chat("f"), time=None, headers={"date": f"1 Jan {10**20} 00:00 GMT"}),
    ]
    file = tmp_path / "some.jsonl"
    text = "".join(json.dumps(line) + "\n" for line in lines)
    file.write_bytes(text.encode() + b'{"url": "\xff"}\n' + b"[" * 100_000 + b'\n{"url": "cut')
    done = product.run("import", file, tmp_path / "absent.jsonl", status=1)
    causes = {2: "`url`", 3: "time zone", 4: "01/02/2027", 5: "no host", 6: "team", 8: "UTF-8"}
    causes |= {9: "object", 10: "whole JSON"}
    *messages, last = done.stderr.splitlines()
    for message, (number, cause) in zip(messages, causes.items(), strict=True):
        assert message.startswith(f"{file}, line {number}: ")
        assert cause in message
    assert "absent.jsonl cannot be read" in last
    assert sorted(call["response_id"] for call in product.calls()) == ["a", "f"]


def test_half_an_emoji_breaks_nothing_else_in_its_line(product):
    product.add(
        exchange(CHAT_URL, chat(note="😢"), request={"input": "\ud83d"}, tags={"user": "🚀"})
    )
    assert [(call["user"], call["cost_usd"]) for call in product.calls()] == [("🚀", "0.003")]


def test_a_misspelt_method_is_not_mistaken_for_a_free_request(home):
    with pytest.raises(tokenbook.TokenbookError, match="`method`"):
        tokenbook.meter(exchange(CHAT_URL, chat(), method="POST."))


def test_a_json_array_is_rejected_once_with_the_fix(product):
    done = product.run("import", "-", input=json.dumps([EMBEDDING], indent=1), status=1)
    assert (done.stderr.count("\n"), "one exchange on each line" in done.stderr) == (1, True)


def test_a_response_with_no_body_is_rejected(home):
    with pytest.raises(tokenbook.TokenbookError, match="`body`"):
        tokenbook.meter({"url": CHAT_URL, "status": 200, "response": "{}"})


def test_a_poll_on_a_cheaper_day_is_priced_at_the_day_of_its_request(product):
    done = response(model="case-dated")
    product.add(
        exchange(f"{RESPONSES_URL}/resp_1", done, method="GET", time="2026-12-15T00:01:00Z")
    )
    queued = done | {"status": "queued", "usage": None}
    product.add(exchange(RESPONSES_URL, queued, time="2026-12-14T23:59:00Z", tags={"user": "u"}))
    (call,) = product.calls()
    assert (call["time"], call["user"], call["cost_usd"]) == ("2026-12-14T23:59:00Z", "u", "0.003")


def test_several_processes_import_at_once(product):
    def add(start):
        product.add(*(exchange(CHAT_URL, chat(f"r{n}")) for n in range(start, start + 1000)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(0, 2000, 500)))
    total = product.report()["total"]
    assert (total["calls"], total["cost_usd"]) == (2500, "7.5")


@pytest.mark.parametrize(
    ("fields", "time"),
    [
        ({"time": "2026-12-01T09:00:00+09:00"}, "2026-12-01 00:00"),
        ({"time": 1796083200}, "2026-12-01 00:00"),
        ({"time": None, "headers": {"Date": "Wed, 02 Dec 2026 10:00:00 GMT"}}, "2026-12-02 10:00"),
        ({"time": None}, "2026-12-20 12:00"),
    ],
)
def test_the_time_of_an_exchange(home, fields, time):
    (call,) = tokenbook.meter(exchange(CHAT_URL, chat(), **fields))
    assert (f"{call.time:%Y-%m-%d %H:%M}", call.cost_status) == (time, "priced")


def test_with_no_time_the_cost_is_an_estimate(home):
    (call,) = tokenbook.meter(exchange(CHAT_URL, chat(created=None), time=None))
    assert (call.cost_usd, call.cost_status) == (Decimal("0.003"), "estimated")


def test_meter_takes_text_and_base64_and_stores_nothing(home):
    body = gzip.compress(json.dumps(chat()).encode())
    packed = exchange(CHAT_URL, body, headers={"content-encoding": "gzip"})
    (call,) = tokenbook.meter(json.dumps(packed))
    assert (call.account, call.cost_usd) == ("default", Decimal("0.003"))
    assert [charge.cost_usd for charge in call.charges] == [Decimal("0.002"), Decimal("0.001")]
    assert [path.name for path in home.iterdir()] == ["tokenbook.toml"]
    with pytest.raises(tokenbook.TokenbookError, match="url"):
        tokenbook.meter({})
