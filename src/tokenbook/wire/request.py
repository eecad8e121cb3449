"""The little that is read from a request, and the one change that is ever made to one."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs

import msgspec

from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.names import short_name, tier_named

MAX_DECOMPRESSED_BYTES = 128 * 2**20
KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key", "authorization")


class Request(msgspec.Struct, frozen=True, gc=False):
    """Every field takes any type: a wrong one is the provider's to refuse."""

    model: Any = None
    stream: Any = None
    stream_options: Any = None
    service_tier: Any = None
    background_options: Any = None
    speed: Any = None
    gemini_tier: Any = msgspec.field(default=None, name="serviceTier")
    # Worked out by us, so named as no provider's field is.
    characters: int | None = msgspec.field(default=None, name="tokenbook characters")
    pages: int | None = msgspec.field(default=None, name="tokenbook pages")
    mode: str | None = msgspec.field(default=None, name="tokenbook mode")

    @property
    def model_name(self) -> str | None:
        return short_name(self.model)

    @property
    def tier(self) -> str | None:
        asked = "fast" if self.speed == "fast" else self.service_tier or self.gemini_tier
        # Anthropic's way to decline its priority tier.
        return None if asked == "standard_only" else tier_named(asked)

    @property
    def completion_window(self) -> str | None:
        options = self.background_options
        if not options:
            return None
        window = options.get("completion_window") if isinstance(options, dict) else None
        return None if window == "soonest" else short_name(window)

    @property
    def streams_without_usage(self) -> bool:
        if self.stream is not True:
            return False
        options = self.stream_options
        return options is None or (isinstance(options, dict) and not options.get("include_usage"))


UNREAD = Request()
_SENT_FIELDS = [name for name in Request.__struct_encode_fields__ if " " not in name]
_REQUEST = msgspec.json.Decoder(Request)


def decompressed(body: bytes, content_encoding: str | None) -> bytes:
    """The request's own bytes; none if they cannot be had."""
    try:
        decompressor = decompressor_for(content_encoding, MAX_DECOMPRESSED_BYTES)
        return decompressor.feed(body) if decompressor else body
    except Undecodable:
        return b""


def read_request(body: bytes) -> Request:
    try:
        return decode(_REQUEST, body)
    except BAD_JSON:
        return UNREAD


def request_from(fields: Mapping[str, Any]) -> Request:
    return Request(*map(fields.get, _SENT_FIELDS))


def with_usage_requested(body: bytes, request: Request) -> bytes | None:
    """The body with `include_usage` on and every other value as it was, if that can be done."""
    if b'"stream_options"' not in body:
        return body.replace(b"{", b'{"stream_options":{"include_usage":true},', 1)
    # The standard library's JSON, since it keeps half an emoji as it was.
    try:
        fields = json.loads(body)
        fields["stream_options"] = {**(request.stream_options or {}), "include_usage": True}
        return json.dumps(fields, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None


def key_fingerprint(credential: str | None, query: str) -> str | None:
    """Enough to tell keys apart, and no help in finding one."""
    if not credential and "key=" in query:
        credential = parse_qs(query).get("key", [""])[0]
    key = credential.rpartition(" ")[2] if credential else None
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12] if key else None
