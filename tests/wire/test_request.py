import json
import sys

import pytest

from tokenbook.wire.routes import api_named

LONG = "rule " * 1000
TOOLS, TURNS = [{"name": "find"}], [{"role": "user", "content": "hi"}]
SHAPES = {
    "chat": {"tools": TOOLS, "messages": [LONG, *TURNS]},
    "responses": {"tools": TOOLS, "instructions": LONG, "input": TURNS},
    "messages": {"tools": TOOLS, "system": LONG, "messages": TURNS},
    "generate_content": {"tools": TOOLS, "systemInstruction": LONG, "contents": TURNS},
}


def whole_prompt(request):
    return b"".join(request.prompt_parts())


def read(api, fields):
    return api_named(api).read_request(json.dumps(fields).encode())


def test_a_request_without_its_prompt_does_not_keep_the_body_in_memory():
    body = json.dumps(SHAPES["chat"] | {"model": "m", "service_tier": "flex"}).encode()
    holders = sys.getrefcount(body)
    kept = api_named("chat").read_request(body).without_prompt()
    assert (kept.model, kept.tier, sys.getrefcount(body) - holders) == ("m", "flex", 0)


@pytest.mark.parametrize("api", SHAPES)
def test_the_prompt_is_in_cache_order_whatever_else_is_sent(api):
    shape = SHAPES[api]
    expected = "".join(map(json.dumps, shape.values())).encode()
    others = {"model": "m", "toolConfig": {"functionCallingConfig": {}}, "functions": None}
    asked = read(api, others | dict(reversed(shape.items())) | {"stream": True})
    assert whole_prompt(asked) == whole_prompt(read(api, shape)) == expected
    assert (asked.model, asked.stream) == ("m", True)


def test_bedrocks_choice_of_tool_is_not_part_of_the_prompt():
    config = {"toolChoice": {"any": {}}, "tools": TOOLS}
    asked = read("converse", {"messages": TURNS, "system": LONG, "toolConfig": config})
    assert whole_prompt(asked) == "".join(map(json.dumps, (TOOLS, LONG, TURNS))).encode()


@pytest.mark.parametrize(
    ("api", "name"),
    [
        ("responses", "previous_response_id"),
        ("responses", "conversation"),
        ("generate_content", "cachedContent"),
    ],
)
def test_a_prompt_that_is_partly_stored_at_the_provider_is_not_hashed(api, name):
    assert whole_prompt(read(api, SHAPES[api] | {name: "earlier"})) == b""


@pytest.mark.parametrize("odd", [1, 2**70, 0.5, "x", [1], True, None, {"tools": 3}])
def test_an_odd_value_does_not_hide_the_model_or_the_prompt(odd):
    request = read("converse", {"model": "m", "messages": LONG, "toolConfig": odd})
    assert (request.model, whole_prompt(request)) == ("m", json.dumps(LONG).encode())
