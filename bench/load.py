"""A closed-loop HTTP load: each connection sends its next request when the last is answered."""

import asyncio
import json
import time
from itertools import repeat
from urllib.parse import urlsplit

import httptools
import uvloop


def chat_request(url, model, size, stream, user=None):
    """Return the bytes of a chat request whose conversation is about `size` bytes of JSON.

    It has the shape of the API that the URL names.
    """
    turn = 'A line of the "conversation", long enough to matter.\n' * 17
    roles = ["user", "assistant"] * (size // 2000) + ["user"]
    turns = [{"role": role, "content": turn} for role in roles[1:]]
    if "/models/" in url:
        contents = [
            {"role": "model" if n % 2 else "user", "parts": [{"text": turn}]}
            for n in range(len(turns))
        ]
        body = {"contents": contents}
    else:
        body = {"input" if url.endswith("/responses") else "messages": turns, "model": model}
    if stream:
        body["stream"] = True
    content = json.dumps(body, separators=(",", ":")).encode()
    target, tag = urlsplit(url), f"x-tokenbook-user: {user}\r\n" if user else ""
    head = (
        f"POST {target.path} HTTP/1.1\r\nhost: {target.netloc}\r\naccept: application/json\r\n"
        "authorization: Bearer sk-bench\r\ncontent-type: application/json\r\nuser-agent: bench\r\n"
        f"x-tokenbook-feature: bench\r\n{tag}content-length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content


class Caller(asyncio.Protocol):
    """One connection, which sends requests until the deadline."""

    has_failed = False

    def __init__(self, requests, deadline, latencies):
        self.requests, self.deadline, self.latencies = requests, deadline, latencies
        self.done = asyncio.get_running_loop().create_future()
        self.parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self.transport = transport
        self.send()

    def send(self):
        self.sent_at = time.perf_counter()
        self.transport.write(next(self.requests))

    def data_received(self, data):
        self.last_data = data
        self.parser.feed_data(data)

    def on_body(self, data):
        self.has_failed = self.has_failed or b'{"error"' in data

    def on_message_complete(self):
        now = time.perf_counter()
        self.latencies.append(now - self.sent_at)
        if self.has_failed or self.parser.get_status_code() != 200:
            self.done.set_exception(RuntimeError(f"The call failed: {self.last_data[:500]!r}"))
        elif now < self.deadline:
            self.send()
        else:
            self.done.set_result(None)

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(RuntimeError("The server closed a connection."))


def run_load(url, request, connections, seconds):
    """Keep `connections` busy for `seconds`, and return the latency of every call.

    `request` is its bytes, or an iterator of them.
    """
    latencies, requests = [], repeat(request) if isinstance(request, bytes) else request

    async def connection(index):
        # Stagger the starts, or every stream's chunks would arrive in the same instant.
        await asyncio.sleep(index * 0.0013)
        deadline = time.perf_counter() + seconds
        transport, caller = await asyncio.get_running_loop().create_connection(
            lambda: Caller(requests, deadline, latencies), "127.0.0.1", urlsplit(url).port
        )
        try:
            await caller.done
        finally:
            transport.close()

    async def connect_all():
        await asyncio.gather(*map(connection, range(connections)))

    uvloop.run(connect_all())
    return latencies
