"""One response, imported in two forms or under two sets of options, is one row."""

import pytest

from tests.metering.test_jobs import openai_result
from tests.support.agent_logs import claude_reply, write
from tests.support.responses import CHAT_URL, MODEL, chat, exchange, message


def only_call(product, *names):
    (call,) = product.calls()
    return tuple(call[name] for name in names)


def test_a_response_only_copy_keeps_the_requests_time_and_tags(product):
    later = "2026-12-20T12:00:05Z"
    product.add(chat(), exchange(CHAT_URL, chat(), time=later, tags={"feature": "search"}))
    assert only_call(product, "time", "feature") == (later, "search")


def test_an_agent_that_was_pointed_at_another_host_is_counted_once(product, tmp_path):
    reply = message("7f3a9c1e-5b2d-4e8f-9a6c-0d1e2f3a4b5c")
    product.add(exchange("https://api.deepseek.com/anthropic/v1/messages", reply))
    product.run("import", "--billed", write(tmp_path / "log", claude_reply(reply["id"])))
    assert only_call(product, "provider", "cost_usd") == ("deepseek", "0.003")


def test_a_response_out_of_its_batch_wrapper_keeps_the_batch_price(product):
    product.add(chat(), openai_result("a", chat()))
    assert only_call(product, "tier", "cost_usd") == ("batch", "0.0015")


@pytest.mark.parametrize(
    ("line", "wrong", "right", "expected"),
    [
        (chat(), "", "--provider azure", ("azure", "0.003")),
        (openai_result("a", chat()), "", "--provider azure", ("azure", "0.0015")),
        (chat(model=None), "--model case-dear", f"--model {MODEL}", ("openai", "0.003")),
        (chat(), "--batch", "--provider openai", ("openai", "0.003")),
        (chat("iex-1", "information-extract"), "--pages 3", "--pages 1", ("upstage", "0.04")),
    ],
)
def test_other_options_correct_an_import(product, tmp_path, line, wrong, right, expected):
    file = write(tmp_path / "replies.jsonl", line)
    product.run("import", file, *wrong.split())
    assert product.run("import", file, *right.split()).stdout.startswith("0 added, 1 updated")
    assert only_call(product, "provider", "cost_usd") == expected


def test_importing_again_with_no_options_keeps_the_correction(product, tmp_path):
    file = write(tmp_path / "replies.jsonl", chat())
    for options in ([], ["--provider", "azure"], []):
        product.run("import", file, *options)
    assert only_call(product, "provider") == ("azure",)
