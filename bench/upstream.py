"""A stand-in for OpenAI's chat endpoint, cheap enough not to starve the proxy under test."""

import asyncio
import json
import random
import sys

import httptools
import uvloop

STREAM_CHUNKS = 200
CHUNK_GAP_SECONDS = 0.005
PROMPT_TOKENS = 500
MODEL = "gpt-5.4-mini-2026-03-17"
USAGE = {
    "prompt_tokens": PROMPT_TOKENS,
    "completion_tokens": STREAM_CHUNKS,
    "total_tokens": PROMPT_TOKENS + STREAM_CHUNKS,
    "prompt_tokens_details": {"cached_tokens": 128, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
}
HEAD = b"HTTP/1.1 200 OK\r\nx-request-id: req_%x\r\nopenai-processing-ms: 1\r\ncontent-type: %s\r\n"


def template(kind, choices, usage):
    reply = {"id": "chatcmpl-%x", "object": kind, "created": 1798848000, "model": MODEL}
    reply |= {"service_tier": "default", "choices": choices, "usage": usage}
    return json.dumps(reply, separators=(",", ":")).encode()


def event(delta, finish_reason=None, usage=None):
    choices = [] if usage else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return b"data: " + template("chat.completion.chunk", choices, usage) + b"\n\n"


MESSAGE = {"role": "assistant", "content": "A sentence of the answer. " * 24}
REPLY = template(
    "chat.completion", [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}], USAGE
)
TEXT_EVENT = event({"content": " word"})
CLOSING_EVENTS = [event({}, finish_reason="stop"), event({}, usage=USAGE)]


def chunked(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Provider(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)
        self.body = []

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        self.body.append(data)

    def on_message_complete(self):
        body, self.body = b"".join(self.body), []
        serial = random.getrandbits(96)  # Unordered ids are the hard case for an index.
        if b'"stream":true' in body:
            head = HEAD % (serial, b"text/event-stream") + b"transfer-encoding: chunked\r\n\r\n"
            self.transport.write(head)
            self.send_chunk(serial, chunked(TEXT_EVENT % serial), STREAM_CHUNKS)
        else:
            reply = REPLY % serial
            head = HEAD % (serial, b"application/json") + b"content-length: %d\r\n\r\n" % len(reply)
            self.transport.write(head + reply)

    def send_chunk(self, serial, chunk, left):
        # Paced like a model, so that a proxy pays for each chunk and cannot batch them.
        if self.transport.is_closing():
            return
        if left:
            self.transport.write(chunk)
            loop = asyncio.get_running_loop()
            loop.call_later(CHUNK_GAP_SECONDS, self.send_chunk, serial, chunk, left - 1)
        else:
            events = [closing % serial for closing in CLOSING_EVENTS] + [b"data: [DONE]\n\n", b""]
            self.transport.write(b"".join(map(chunked, events)))


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Provider, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
