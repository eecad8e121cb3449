"""A fake provider on loopback. It misbehaves as the scenario says, and logs each request."""

import asyncio
import gzip
import random
import re
import socket
import struct
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httptools

from faults.responses import response_pieces
from faults.scenario import ScriptedCall, scripted_call

PAUSE_SECONDS = 0.01
HANG_SECONDS = 1


@dataclass
class ReceivedRequest:
    """An entry of the upstream's log: one request that arrived."""

    call: ScriptedCall
    sent_counts: bool = False

    @property
    def may_be_billed(self):
        return self.call.behaviour != "reject"


@asynccontextmanager
async def upstream(seed, log):
    """Start the fake provider, and yield its URL."""
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(seed, log), "127.0.0.1", 0, backlog=1024)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


class _Connection(asyncio.Protocol):
    def __init__(self, seed, log):
        self._seed, self._log, self._body = seed, log, b""
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        body, self._body = self._body, b""
        received = ReceivedRequest(
            scripted_call(self._seed, int(re.search(rb"This is call (\d+)", body)[1]))
        )
        self._log.append(received)
        self._answering = asyncio.ensure_future(self._answer(received, b"include_usage" in body))

    async def _answer(self, received, with_usage):
        call, behaviour = received.call, received.call.behaviour
        rng = random.Random(call.number)
        garbage = rng.randbytes(rng.randint(1, 600))
        pieces = response_pieces(call, with_usage)
        opening, rest = b"".join(pieces[: len(pieces) // 2]), b"".join(pieces[len(pieces) // 2 :])
        kind = b"text/event-stream" if call.streams else b"application/json"
        if behaviour in ("reject", "time out"):
            status = rng.choice((400, 429, 500, 529) if behaviour == "reject" else (408, 502, 504))
            self._send_whole(status, b"application/json", b'{"error":{"type":"overloaded"}}')
        elif behaviour in ("hang", "reset"):
            await self._break(behaviour)
        elif behaviour == "garbage for HTTP":
            self._send(garbage)
            self._transport.close()
        elif behaviour in ("garbage for a body", "garbage for gzip"):
            self._send_whole(200, kind, garbage, in_gzip=behaviour.endswith("gzip"))
        elif behaviour == "answer in gzip":
            received.sent_counts = self._send_whole(
                200, kind, gzip.compress(opening + rest, 1), True
            )
        elif behaviour == "answer" and not (call.streams or call.caller_leaves):
            received.sent_counts = self._send_whole(200, kind, opening + rest)
        else:
            self._send(_head(200, kind, b"transfer-encoding: chunked") + _chunk(opening))
            await asyncio.sleep(PAUSE_SECONDS)
            if behaviour == "garbage midway":
                self._send(_chunk(garbage) + _chunk(b""))
            elif behaviour == "answer":
                cut = rng.randrange(1, len(rest))
                received.sent_counts = self._send(_chunk(rest[:cut]) + _chunk(rest[cut:]))
                # A caller may leave, or a worker die, between the last event and the end.
                await asyncio.sleep(PAUSE_SECONDS)
                self._send(_chunk(b""))
            else:
                await self._break(behaviour)

    async def _break(self, behaviour):
        if behaviour.startswith("hang"):
            await asyncio.sleep(HANG_SECONDS)
        if not self._transport.is_closing():
            no_linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(*no_linger)
            self._transport.abort()

    def _send_whole(self, status, kind, body, in_gzip=False):
        more = [b"content-length: %d" % len(body), *[b"content-encoding: gzip"] * in_gzip]
        return self._send(_head(status, kind, *more) + body)

    def _send(self, data):
        is_open = not self._transport.is_closing()
        if is_open:
            self._transport.write(data)
        return is_open


def _head(status, kind, *more):
    return b"\r\n".join([b"HTTP/1.1 %d Fault" % status, b"content-type: " + kind, *more, b"\r\n"])


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)
