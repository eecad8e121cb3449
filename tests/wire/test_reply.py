"""What holds for every stream, however its bytes arrive."""

import gzip
import json
import random
import tracemalloc
import zlib
from urllib.parse import urlsplit

import brotli
import pytest

from tests.support import replies
from tests.support.corpus import needs_corpus, recordings
from tests.support.replies import sse
from tokenbook.wire import framing, reply
from tokenbook.wire.formats.anthropic_messages import Messages
from tokenbook.wire.formats.gemini_generate import GenerateContent
from tokenbook.wire.formats.openai_chat import Chat
from tokenbook.wire.formats.openai_responses import Responses
from tokenbook.wire.reply import ReplyReader
from tokenbook.wire.routes import endpoint_for

try:
    from compression import zstd
except ImportError:
    from backports import zstd

# The format, a reply of 1,000 tokens in and 100 out, and the last thing that it must have sent.
REPLIES = {
    "chat": (Chat, sse(replies.chat_events()), '"total_tokens"'),
    "chat-crlf": (Chat, ": hello\r\n\r\n" + sse(replies.chat_events(), newline="\r\n"), "total_t"),
    "chat-cr": (Chat, sse(replies.chat_events(), newline="\r"), '"total_tokens"'),
    "chat-json": (Chat, "\n " + json.dumps(replies.chat(), indent=1), '"total_tokens"'),
    "responses": (Responses, sse(replies.response_events(), named=True), '"total_tokens"'),
    "messages": (Messages, sse(replies.message_events(), named=True), '"message_stop"'),
    "gemini": (GenerateContent, sse(replies.generated_events(), newline="\r\n"), '"STOP"'),
    "gemini-array": (GenerateContent, json.dumps(replies.generated_events(), indent=1), '"STOP"'),
}
every_reply = pytest.mark.parametrize(
    ("wire_format", "text", "last_word"), REPLIES.values(), ids=REPLIES
)


def read(wire_format, chunks, cut=False, encoding=None):
    reader = ReplyReader(wire_format(), encoding)
    for chunk in chunks:
        assert reader.feed(chunk) == chunk
    assert reader.close(cut) == b""
    return reader.reading()


def pieces(data, dice, longest=200):
    at = 0
    while at < len(data):
        size = dice.randint(1, longest)
        yield data[at : at + size]
        at += size


def counts(reading):
    return reading.usage_status, reading.usage.input_tokens, reading.usage.output_tokens


@every_reply
def test_the_same_wherever_the_bytes_are_cut(wire_format, text, last_word):
    body = text.encode()
    whole = read(wire_format, [body])
    assert counts(whole) == ("final", 1000, 100)
    assert read(wire_format, [bytes([byte]) for byte in body]) == whole
    for at in range(len(body) + 1):
        assert read(wire_format, [body[:at], body[at:]]) == whole, at


@every_reply
@pytest.mark.parametrize("cut", [True, False])
def test_a_truncated_reply_is_never_final_without_its_last_word(wire_format, text, last_word, cut):
    body, dice = text.encode(), random.Random(1)
    needed = body.rindex(last_word.encode())
    for at in range(len(body)):
        reading = read(wire_format, [body[:at]], cut)
        assert reading == read(wire_format, pieces(body[:at], dice), cut), at
        if reading.usage_status == "final":
            assert at > needed
            assert counts(reading) == ("final", 1000, 100)


@every_reply
def test_corruption_raises_nothing_and_reads_the_same_in_pieces(
    wire_format, text, last_word, caplog
):
    dice = random.Random(2)
    for _ in range(400):
        body = bytearray(text.encode())
        at = dice.randrange(len(body))
        body[at : at + dice.randint(0, 20)] = dice.choice([b"", b"\xff", b'"', b"}", b"[", b"\n\n"])
        reading = read(wire_format, pieces(bytes(body), dice))
        assert reading == read(wire_format, [bytes(body)]), bytes(body)
    assert not caplog.records


@every_reply
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("br", brotli.compress),
        ("zstd", zstd.compress),
    ],
)
def test_compressed_replies(wire_format, text, last_word, encoding, compress):
    chunks = pieces(compress(text.encode()), random.Random(3), 20)
    assert counts(read(wire_format, chunks, encoding=encoding)) == ("final", 1000, 100)


@pytest.mark.parametrize("encoding", ["gzip", "made-up"])
def test_an_undecodable_reply_passes_and_is_marked(encoding):
    reading = read(Chat, [b"not compressed", b"at all"], encoding=encoding)
    assert reading.usage_status == "missing"
    assert "compress" in reading.note


@pytest.mark.parametrize("start", [b"data: ", b'[{"text": "', b'{"text": "'])
def test_a_reply_past_the_limits_passes_and_is_marked(start, monkeypatch):
    monkeypatch.setattr(framing, "MAX_EVENT_BYTES", 1000)
    monkeypatch.setattr(reply, "MAX_BODY_BYTES", 1000)
    reading = read(Chat, [start, *[b"x" * 600] * 3])
    assert (reading.usage_status, "too large" in reading.note) == ("missing", True)


def test_deep_nesting_is_marked():
    assert read(Chat, [b'{"a":' + b"[" * 200_000]).usage_status == "missing"


@pytest.mark.parametrize("name", ["chat-crlf", "chat"])
def test_withholding_removes_the_usage_chunk_and_nothing_else(name):
    body = REPLIES[name][1].encode()
    newline = "\r\n" if "crlf" in name else "\n"
    expected = body.replace(sse(replies.chat_events()[-2:-1], newline=newline).encode(), b"")
    assert len(expected) < len(body)
    for at in range(len(body) + 1):
        reader = ReplyReader(Chat(), withhold_usage=True)
        assert reader.feed(body[:at]) + reader.feed(body[at:]) + reader.close(False) == expected
        assert counts(reader.reading()) == ("final", 1000, 100)


@pytest.mark.parametrize(
    ("wire_format", "events"),
    [
        (Chat, replies.chat_events()),
        (Responses, replies.response_events()),
        (Messages, replies.message_events()),
        (GenerateContent, replies.generated_events()),
    ],
)
def test_a_long_stream_is_neither_kept_nor_decoded(wire_format, events):
    reader = ReplyReader(wire_format())
    reader.feed(sse(events[:3]).encode())
    text_event = sse(events[2:3]).encode()
    tracemalloc.start()
    for _ in range(20_000):
        reader.feed(text_event[:50])
        reader.feed(text_event[50:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    reader.feed(sse(events[3:]).encode())
    assert peak < 20 * len(text_event)
    assert reader.events_read < 10
    assert counts(reader.reading()) == ("final", 1000, 100)


@needs_corpus
@pytest.mark.parametrize(
    "name", ["openai-chat", "openai-responses", "anthropic-messages", "gemini-generate"]
)
def test_recordings_read_the_same_in_pieces(name):
    dice = random.Random(4)
    for recording in recordings(name):
        wire_format = endpoint_for(recording["method"], urlsplit(recording["url"]).path).format
        body = recording["body"].encode()
        assert read(wire_format, pieces(body, dice)) == read(wire_format, [body]), recording["id"]
