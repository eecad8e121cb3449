"""The providers, on loopback. They misbehave as the script says, and log what they did."""

import asyncio
import gzip
import random
import re
import socket
import struct
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httptools

from faults.replies import reply_pieces
from faults.script import Call, call_for

PAUSE_SECONDS = 0.01
HANG_SECONDS = 1


@dataclass
class Visit:
    """An entry of the upstream's log: one request that arrived."""

    call: Call
    sent_counts: bool = False

    @property
    def may_be_billed(self):
        return self.call.fate != "refuse"


@asynccontextmanager
async def upstream(seed, log):
    """Yields its URL."""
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
        visit = Visit(call_for(self._seed, int(re.search(rb"This is call (\d+)", body)[1])))
        self._log.append(visit)
        self._answering = asyncio.ensure_future(self._answer(visit, b"include_usage" in body))

    async def _answer(self, visit, with_usage):
        call, fate = visit.call, visit.call.fate
        draw = random.Random(call.number)
        garbage = draw.randbytes(draw.randint(1, 600))
        pieces = reply_pieces(call, with_usage)
        opening, rest = b"".join(pieces[: len(pieces) // 2]), b"".join(pieces[len(pieces) // 2 :])
        kind = b"text/event-stream" if call.streams else b"application/json"
        if fate in ("refuse", "time out"):
            status = draw.choice((400, 429, 500, 529) if fate == "refuse" else (408, 502, 504))
            self._send_whole(status, b"application/json", b'{"error":{"type":"overloaded"}}')
        elif fate in ("hang", "reset"):
            await self._break(fate)
        elif fate == "garbage for HTTP":
            self._send(garbage)
            self._transport.close()
        elif fate in ("garbage for a body", "garbage for gzip"):
            self._send_whole(200, kind, garbage, in_gzip=fate.endswith("gzip"))
        elif fate == "answer in gzip":
            visit.sent_counts = self._send_whole(200, kind, gzip.compress(opening + rest, 1), True)
        elif fate == "answer" and not (call.streams or call.caller_leaves):
            visit.sent_counts = self._send_whole(200, kind, opening + rest)
        else:
            self._send(_head(200, kind, b"transfer-encoding: chunked") + _chunk(opening))
            await asyncio.sleep(PAUSE_SECONDS)
            if fate == "garbage midway":
                self._send(_chunk(garbage) + _chunk(b""))
            elif fate == "answer":
                cut = draw.randrange(1, len(rest))
                visit.sent_counts = self._send(_chunk(rest[:cut]) + _chunk(rest[cut:]))
                # A caller may leave, or a worker die, between the last event and the end.
                await asyncio.sleep(PAUSE_SECONDS)
                self._send(_chunk(b""))
            else:
                await self._break(fate)

    async def _break(self, fate):
        if fate.startswith("hang"):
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
