"""A fake of the providers' chat endpoints, light enough not to starve the proxy under test."""

import asyncio
import random
import sys

import httptools
import uvloop

from bench.responses import ANTHROPIC, GEMINI, OPENAI, RESPONSES, STREAM_CHUNKS, UPSTAGE

HEAD = b"HTTP/1.1 200 OK\r\nx-request-id: req_%s\r\nopenai-processing-ms: 1\r\ncontent-type: %s\r\n"
TEMPLATES = {
    b"/models/": GEMINI, b"/messages": ANTHROPIC, b"/responses": RESPONSES, b"/solar/": UPSTAGE,
    b"": OPENAI,
}  # fmt: skip


def chunked(data):
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""


class Provider(asyncio.Protocol):
    """One connection to the fake provider."""

    def __init__(self, chunk_gap_seconds):
        self.chunk_gap_seconds = chunk_gap_seconds

    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)
        self.url, self.body = b"", []

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url += url

    def on_body(self, data):
        self.body.append(data)

    def on_message_complete(self):
        url, body, self.url, self.body = self.url, b"".join(self.body), b"", []
        template = next(template for sign, template in TEMPLATES.items() if sign in url)
        serial = b"%x" % random.getrandbits(96)  # Unordered ids are the hard case for an index.
        if b":stream" in url or b'"stream":true' in body or b'"stream": true' in body:
            opening, text, closing = (chunked(part.replace(b"%x", serial)) for part in template[1:])
            head = HEAD % (serial, b"text/event-stream") + b"transfer-encoding: chunked\r\n\r\n"
            self.transport.write(head + opening)
            # Two chunks alternate, because LiteLLM ends a stream whose chunks are all the same.
            self.send_chunk((text, text.replace(b"word", b"text")), closing, STREAM_CHUNKS)
        else:
            response = template.whole.replace(b"%x", serial)
            head = HEAD % (serial, b"application/json") + b"content-length: %d\r\n\r\n" % len(
                response
            )
            self.transport.write(head + response)

    def send_chunk(self, chunks, closing, left):
        # Paced like a model, so that a proxy pays for each chunk and cannot batch them.
        if self.transport.is_closing():
            return
        if left:
            self.transport.write(chunks[left % 2])
            loop = asyncio.get_running_loop()
            loop.call_later(self.chunk_gap_seconds, self.send_chunk, chunks, closing, left - 1)
        else:
            self.transport.write(closing + b"0\r\n\r\n")


async def serve(port, chunk_gap_seconds):
    server = await asyncio.get_running_loop().create_server(
        lambda: Provider(chunk_gap_seconds), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2])))
