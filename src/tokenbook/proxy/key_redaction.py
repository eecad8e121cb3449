"""Keeps a lent key out of the provider's errors, which can quote it whole or in part."""

import re

from multidict import CIMultiDict

from tokenbook.proxy.http.client import Listener, ReplyHead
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


class KeyRedactingListener:
    """Reads an error whole, and passes it on as if it had come without the key."""

    def __init__(self, listener: Listener, key: str) -> None:
        self._listener, self._key, self.fail = listener, key, listener.fail
        self._error: ReplyHead | None = None
        self._body = bytearray()

    def reply_began(self, head: ReplyHead) -> None:
        if head.status >= 300:
            self._error = head
        else:
            self._listener.reply_began(head)

    def reply_continued(self, data: bytes) -> None:
        if self._error is None:
            self._listener.reply_continued(data)
        elif len(self._body) + len(data) < MAX_ERROR_BYTES:
            self._body += data
        else:
            self.reply_ended(data, is_broken=False)

    def reply_ended(self, data: bytes, is_broken: bool) -> None:
        if error := self._error:
            headers, data = error_without_key(error.headers, bytes(self._body) + data, self._key)
            reason = without_key(error.reason.encode(), self._key).decode()
            self._listener.reply_began(ReplyHead(error.status, reason, headers, True))
            is_broken = False
        self._listener.reply_ended(data, is_broken)
