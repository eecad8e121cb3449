"""A closed-loop HTTP load: each connection sends its next request when the last is answered."""

import asyncio
import json
import random
import shutil
import subprocess
import tempfile
import time
from itertools import repeat
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import uvloop

# Each is replaced by text of the same length.
USER, PROMPT_ID = "@user@", "@prompt-id@"


def chat_request(url, model, size, stream, user=None, key="sk-bench", opening=""):
    """Return the bytes of a chat request whose conversation is about `size` bytes of JSON.

    It has the shape of the API that the URL names.
    """
    turn = 'A line of the "conversation", long enough to matter.\n' * 17
    roles = ["user", "assistant"] * (size // 2000) + ["user"]
    turns = [{"role": role, "content": turn} for role in roles[1:]]
    turns[0]["content"] = opening + turn
    if "/models/" in url:
        contents = [
            {"role": "model" if n % 2 else "user", "parts": [{"text": each["content"]}]}
            for n, each in enumerate(turns)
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
        f"authorization: Bearer {key}\r\ncontent-type: application/json\r\nuser-agent: bench\r\n"
        f"x-tokenbook-feature: bench\r\n{tag}content-length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content


def varied_requests(template, users):
    """Yield the request with a random user and prompt in place of `USER` and `PROMPT_ID`."""
    head, _, rest = template.partition(USER.encode())
    middle, _, tail = rest.partition(PROMPT_ID.encode())
    while True:
        user, prompt = random.randrange(users), random.randrange(10**9)
        yield b"%bu%05d%b%011d%b" % (head, user, middle, prompt, tail)


def run_wrk(url, template, users, connections, seconds):
    """Like `run_load` with `varied_requests`, but lighter. It returns the median as each latency.

    It leaves the last call on each connection unanswered, so it is not for streams.
    """
    if not shutil.which("wrk"):
        raise SystemExit("This benchmark needs wrk. On Debian: apt-get install wrk")
    with tempfile.NamedTemporaryFile() as file:
        file.write(template)
        file.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{max(round(seconds), 1)}", "--timeout=30"]
        command += ["-s", Path(__file__).with_name("wrk.lua"), url, "--", file.name, str(users)]
        calls, failed, median = map(int, subprocess.check_output(command).split()[-3:])
    if failed:
        raise RuntimeError(f"{failed} calls to {url} failed.")
    return [median / 1e6] * calls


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
