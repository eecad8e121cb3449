"""Taking the plain turns out of a large request hides nothing from a key or from a budget."""

import base64
import json
import random

import pytest

from tests.wire.test_prompt_bound import LINK, png
from tokenbook.keys.resource_refs import references_in_json
from tokenbook.model.errors import Rejection
from tokenbook.providers.images import image_rule
from tokenbook.wire.body import RequestBody
from tokenbook.wire.prompt_bound import prompt_bound

CODE = 'print("a \\"quoted\\" 한글", {"file_id": "f"})\n' * 30
ARGUMENTS = {"path": "a.py", "model": "T", "edits": [{"old": CODE, "lines": [1, 2.5, None]}]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": CODE}}
TEXT = {"type": "text", "text": CODE}
PLAIN = {
    "chat": (
        "messages",
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": CODE},
    ),
    "messages": (
        "messages",
        {"role": "assistant", "content": [{"type": "thinking", "thinking": CODE}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [TEXT]}]},
    ),
    "responses": (
        "input",
        {"type": "message", "id": "m", "role": "user", "content": [TEXT | {"type": "input_text"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
        {"type": "function_call", "id": "f", "call_id": "c", "arguments": CODE},
        {"role": "user", "content": CODE},
        {"type": "function_call_output", "call_id": "c", "output": CODE},
    ),
    "gemini": (
        "contents",
        {"role": "model", "parts": [{"text": CODE}, {"functionCall": {"args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": ARGUMENTS}}]},
    ),
    "converse": (
        "messages",
        {"role": "assistant", "content": [{"text": CODE}, {"toolUse": {"input": ARGUMENTS}}]},
        {"role": "user", "content": [{"toolResult": {"content": [{"json": ARGUMENTS}]}}]},
    ),
}
IMAGE = base64.b64encode(png(640, 480)).decode()
# Fields to plant in any object of a conversation.
PLANTED = (
    ("file_id", "file-1"), ("FILE_ID", "file-1"), ("model", "large"), ("models", ["large"]),
    ("type", "item_reference"), ("id", "msg_1"), ("input", {"model": "large"}),
    ("input", [{"id": "msg_1"}]), ("audio", {"id": "audio_1"}), ("fileUri", "gs://bucket/a"),
    ("image_url", {"url": LINK}), ("data", IMAGE), ("images", [IMAGE]), ("requests", [1]),
    ("cache_control", {"ttl": "1h"}), ("cachePoint", {}), ("citations", {"enabled": True}),
    ("tools", [{"type": "web_search"}]), ("content", [{"file_id": "file-1"}]),
    ("text", {"model": "large"}), ("response", {"model": "large"}), ("s3Location", {"uri": "a"}),
    ("encrypted_content", ""), ("type", "text"), ("type", "reasoning"), ("role", ""),
)  # fmt: skip


def request(api, **options):
    field, *turns = PLAIN[api]
    return json.dumps({"model": "small", field: turns * 3, "stream": True}, **options).encode()


def references(content):
    try:
        refs = references_in_json(content)
    except Rejection as rejection:
        return str(rejection)
    return refs.models, refs.grants, refs.names_its_model, refs.lists_requests


def costs(content, outline=None):
    bound = prompt_bound(content, image_rule("gpt-4o"), outline)
    features = bound.features
    recalls = features.pop("reasoning_id", 0) > features.pop("reasoning", 0)
    return features, recalls, bound.file_tokens, bound.guessed_tokens, len(bound.stored)


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False, "indent": 1}])
@pytest.mark.parametrize("api", PLAIN)
def test_an_agents_conversation_need_not_be_searched(api, options):
    content = request(api, **options)
    outline = RequestBody(content).outline
    assert json.loads(outline.json) == {"model": "small", PLAIN[api][0]: [], "stream": True}


def test_only_the_turns_that_are_not_plain_are_left():
    _, *turns = PLAIN["messages"]
    marked = {"role": "user", "content": [TEXT | {"cache_control": {"type": "ephemeral"}}]}
    linked = {"role": "user", "content": [{"type": "image", "source": {"url": LINK}}]}
    content = json.dumps({"messages": [*turns, linked, *turns, marked]}).encode()
    assert json.loads(RequestBody(content).outline.json) == {"messages": [linked, marked]}


def test_plain_turns_count_as_text_beside_a_file():
    turns = [{"role": "user", "content": 'so "a" ' * 100}] * 50
    content = json.dumps({"messages": [*turns, {"images": [IMAGE]}]}).encode()
    outline = RequestBody(content).outline
    bound = prompt_bound(content, image_rule("gpt-4o"), outline)
    # Five letters or spaces are a third of a token each, and an escaped quote is two tokens.
    assert bound.text_tokens == pytest.approx(50 * 100 * (5 / 3 + 4), rel=0.06)
    assert (len(outline.plain), bound.file_tokens) == (50, 85 + 2 * 170)


@pytest.mark.parametrize("api", PLAIN)
def test_a_field_planted_anywhere_is_found_as_in_the_whole_body(api):
    draw, field = random.Random(api), PLAIN[api][0]
    places = len([*objects_in(list(PLAIN[api][1:]))])
    for place in range(places):
        for name, value in PLANTED:
            fields = json.loads(request(api))
            owner = [*objects_in(fields[field])][place + places * draw.randrange(3)]
            owner[name] = value
            content = json.dumps(fields, ensure_ascii=False).encode()
            if draw.random() < 0.2:
                content = content.replace(b'_id":', rb'_\u0069d":')
            outline = RequestBody(content).outline
            assert references(outline.json) == references(content), (name, owner)
            # A word in a tool's arguments is only text, which a search of the bytes cannot tell.
            is_argument = name == "type" and owner.keys() & {"path", "old"}
            if not is_argument:
                assert costs(content, outline) == costs(content), (name, owner)


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("chat", '{"role": "user", "content": [{"file_id": "f"}], "content": ""}'),
        ("chat", '{"role": "user", "content": "", "c\\u006fntent": [{"file_id": "f"}]}'),
        (
            "messages",
            '{"role": "", "content": [{"type": "tool_use", "type": "text", "input": {}}]}',
        ),
        (
            "messages",
            '{"role": "", "content": [{"type": "text", "type": "tool_use", "input": {}}]}',
        ),
        ("responses", '{"type": "message", "role": "user", "id": "m", "type": "item_reference"}'),
        ("responses", '{"type": "reasoning", "encrypted_content": "", "encrypted_content": "x"}'),
        ("gemini", '{"parts": [{"fileData": {"fileUri": "files/a"}}], "parts": []}'),
    ],
)
def test_a_repeated_key_hides_nothing(api, turn):
    content = request(api).replace(b'], "stream"', b', %b], "stream"' % turn.encode())
    assert "twice" in references(RequestBody(content).outline.json)


@pytest.mark.parametrize("name", [" - at `$[99]", "` - at `$[99]`", "a\0", "x" * 1000])
def test_a_key_that_reads_like_an_error_does_not_skip_turns(name):
    _, *turns = PLAIN["chat"]
    sent = [{"role": "user", name: 1}, *turns, {"role": "user", "file_id": "f"}, *turns]
    outline = RequestBody(json.dumps({"messages": sent}).encode()).outline
    assert references_in_json(outline.json).grants == {"files": "file_id"}


@pytest.mark.parametrize("offset", range(220, 232))
def test_a_copy_of_a_repaired_conversation_is_not_taken_for_it(offset):
    turns = json.dumps([{"role": "user", "content": "a" * offset + "\ud83d" + CODE * 4}])
    copy = turns.replace("\\ud83d", "\\ufffd")
    content = f'{{"conversation": {copy}, "messages": {turns}}}'.encode()
    assert references_in_json(RequestBody(content).outline.json).grants == {
        "stored": "conversation"
    }


def test_half_an_emoji_is_readable_and_bytes_that_are_not_utf8_are_not():
    content = request("chat")
    cut, damaged = (content.replace(b"quoted", each) for each in (rb"\ud83d", b"\xff"))
    assert references_in_json(RequestBody(cut).outline.json).models == {"small"}
    assert "UTF-8" in references(RequestBody(damaged).outline.json)


@pytest.mark.parametrize("ending", ["", "\\", '"', '\\"', "\\\\", '", "x": "'])
@pytest.mark.parametrize("more", [{}, {"file_id": "f"}, {"content": [{"file_id": "f"}]}])
def test_text_in_escapes_hides_nothing_however_it_ends(ending, more):
    turn = {"role": "user", "content": "한글 " * 500 + ending}
    content = json.dumps({"messages": [turn, turn | more, turn]}).encode()
    outline = RequestBody(content).outline
    assert json.loads(outline.json) == {"messages": [turn | more] if more else []}
