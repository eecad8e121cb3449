"""Removes the server's provider key from error responses, which can quote all or part of it."""

import re

from multidict import CIMultiDict

from tokenbook.proxy.http.client import ResponseHead, ResponseListener
from tokenbook.wire.request import decompressed

MAX_ERROR_BYTES = 2**20
_FRAGMENT_LENGTH = 8
_WORD = re.compile(rb"[\w*+/=-]+(?:\.+[\w*+/=-]+)*")
_MASKED = re.compile(rb"[\w-](\*{2,}|\.{3})[\w-]|^\*{3,}[\w-]{2,8}$")


def redact_key(text: bytes, key: str) -> bytes:
    """Replace every word that contains a fragment of the key, or a masked form of it."""
    secret = key.encode()
    starts = range(max(len(secret) - _FRAGMENT_LENGTH, 0) + 1)
    fragments = {secret[start : start + _FRAGMENT_LENGTH] for start in starts}
    has_fragment = re.compile(b"|".join(map(re.escape, fragments))).search

    def redact(match: re.Match[bytes]) -> bytes:
        word = match[0]
        is_masked = _MASKED.search(word) and word.endswith(secret[-2:])
        return b"[key]" if is_masked or has_fragment(word) else word

    return _WORD.sub(redact, text.replace(secret, b"[key]"))


def redact_error_response(
    headers: CIMultiDict[str], body: bytes, key: str
) -> tuple[CIMultiDict[str], bytes]:
    body = decompressed(body, ",".join(headers.getall("content-encoding", ())) or None)
    body = redact_key(body[:MAX_ERROR_BYTES], key)
    kept = CIMultiDict(
        (name, redact_key(value.encode(errors="replace"), key).decode())
        for name, value in headers.items()
        if name.lower() not in ("content-encoding", "transfer-encoding")
    )
    kept["Content-Length"] = str(len(body))
    return kept, body


class KeyRedactingListener:
    """Buffers an error response and passes it on redacted."""

    def __init__(self, listener: ResponseListener, key: str) -> None:
        self._listener, self._key, self.fail = listener, key, listener.fail
        self._body = bytearray()

    def response_started(self, head: ResponseHead) -> None:
        self._head = head

    def response_data(self, data: bytes) -> None:
        if len(self._body) + len(data) < MAX_ERROR_BYTES:
            self._body += data
        else:
            self.response_ended(data, is_broken=False)

    def response_ended(self, data: bytes, is_broken: bool) -> None:
        head = self._head
        headers, data = redact_error_response(head.headers, bytes(self._body) + data, self._key)
        reason = redact_key(head.reason.encode(), self._key).decode()
        self._listener.response_started(ResponseHead(head.status, reason, headers, True))
        self._listener.response_ended(data, False)
