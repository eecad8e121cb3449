"""Keeps a lent key out of the provider's errors, which can quote it whole or in part."""

import asyncio
import re
from contextlib import suppress

import aiohttp
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import RawResponseMessage
from multidict import CIMultiDict, CIMultiDictProxy

from tokenbook.capture.proxy import upstream
from tokenbook.wire.request import decompressed

MAX_ERROR_BYTES = 2**20
_PIECE = 8
_WORD = re.compile(rb"[\w*+/=-]+(?:\.+[\w*+/=-]+)*")
_MASKED = re.compile(rb"[\w-](\*{2,}|\.{3})[\w-]|^\*{3,}[\w-]{2,8}$")


def without_key(text: bytes, key: str) -> bytes:
    secret = key.encode()
    pieces = {secret[at : at + _PIECE] for at in range(max(len(secret) - _PIECE, 0) + 1)}
    has_piece = re.compile(b"|".join(map(re.escape, pieces))).search

    def kept(found: re.Match[bytes]) -> bytes:
        word = found[0]
        is_masked = _MASKED.search(word) and word.endswith(secret[-2:])
        return b"[key]" if is_masked or has_piece(word) else word

    return _WORD.sub(kept, text.replace(secret, b"[key]"))


def error_without_key(
    headers: CIMultiDict[str], body: bytes, key: str
) -> tuple[CIMultiDict[str], bytes]:
    body = decompressed(body, ",".join(headers.getall("content-encoding", ())) or None)
    body = without_key(body[:MAX_ERROR_BYTES], key)
    kept = CIMultiDict(
        (name, without_key(value.encode(errors="replace"), key).decode())
        for name, value in headers.items()
        if name.lower() not in ("content-encoding", "transfer-encoding")
    )
    kept["Content-Length"] = str(len(body))
    return kept, body


async def reply_without_key(
    head: RawResponseMessage, content: aiohttp.StreamReader, key: str
) -> tuple[RawResponseMessage, aiohttp.StreamReader]:
    """Reads an error whole, and gives it back as if it had come without the key."""
    body = b""
    with suppress(*upstream.FAILURES):
        while len(body) < MAX_ERROR_BYTES and (chunk := await content.readany()):
            body += chunk
    headers, body = error_without_key(head.headers.copy(), body, key)
    loop = asyncio.get_running_loop()
    clean = aiohttp.StreamReader(_NoConnection(loop), len(body) + 1, loop=loop)
    clean.feed_data(body)
    clean.feed_eof()
    status = head.version, head.code, head.reason
    return RawResponseMessage(
        *status, CIMultiDictProxy(headers), (), False, None, False, False
    ), clean


class _NoConnection(BaseProtocol):
    def resume_reading(self, resume_parser: bool = True) -> None:
        """There is nothing more to read."""
