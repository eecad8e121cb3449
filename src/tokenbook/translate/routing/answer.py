"""A provider's HTTP reply to a translated request, made into OpenAI's. No I/O."""

from collections.abc import Mapping

from tokenbook.translate.exchange import Translation, retry_after
from tokenbook.wire.error_shapes import error_body

DROPPED_HEADER = "x-tokenbook-dropped"
# The provider's headers that mean the same to OpenAI's clients, and their names there.
_KEPT = {
    "retry-after": "retry-after",
    "retry-after-ms": "retry-after-ms",
    "x-should-retry": "x-should-retry",
    "request-id": "x-request-id",
    "x-request-id": "x-request-id",
    "x-tokenbook-call-id": "x-tokenbook-call-id",
}
_CUT = error_body(
    "openai", 502, "upstream_broke", "the provider's reply was cut short, and may have been billed."
)

Headers = dict[str, str]


def _headers(translation: Translation, native: Mapping[str, str], content_type: str) -> Headers:
    headers = {
        ours: native[name]
        for name, ours in _KEPT.items()
        if name in native and native[name].isascii()  # httpx takes no other text.
    }
    headers["content-type"] = content_type
    if translation.dropped:
        headers[DROPPED_HEADER] = ", ".join(translation.dropped)
    return headers


def stream_headers(translation: Translation, native: Mapping[str, str]) -> Headers:
    return _headers(translation, native, "text/event-stream") | {"cache-control": "no-cache"}


def whole_answer(
    translation: Translation, status: int, native: Mapping[str, str], body: bytes | None
) -> tuple[int, Headers, bytes]:
    """`body` is decompressed, or None if it did not arrive whole."""
    headers = _headers(translation, native, "application/json")
    if body is None and status < 300:
        return 502, headers, _CUT
    if status >= 400 and (delay := retry_after(body or b"")):
        headers.setdefault("retry-after", delay)
    status, answer = translation.reply(status, body or b"")
    return status, headers, answer
