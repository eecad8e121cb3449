"""The little that is read from a request, and the one change that is ever made to one."""

import base64
import hashlib
import io
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

import msgspec
from msgspec.structs import replace

from tokenbook.model.errors import InputError
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.decoding import BAD_JSON, decode, normalize_tier, short_name

MAX_DECOMPRESSED_BYTES = 128 * 2**20
KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key", "authorization")


class RequestFields(msgspec.Struct, frozen=True, gc=False):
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
        return None if asked == "standard_only" else normalize_tier(asked)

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


UNREAD = RequestFields()
_SENT_FIELDS = [name for name in RequestFields.__struct_encode_fields__ if " " not in name]
_REQUEST = msgspec.json.Decoder(RequestFields)


def decompressed(body: bytes, content_encoding: str | None) -> bytes:
    """The request's own bytes; none if they cannot be had."""
    try:
        decompressor = decompressor_for(content_encoding, MAX_DECOMPRESSED_BYTES)
        return decompressor.feed(body) if decompressor else body
    except Undecodable:
        return b""


def read_request(body: bytes) -> RequestFields:
    try:
        return decode(_REQUEST, body)
    except BAD_JSON:
        return UNREAD


def request_from_dict(fields: Mapping[str, Any]) -> RequestFields:
    return RequestFields(*map(fields.get, _SENT_FIELDS))


def with_usage_requested(body: bytes, request: RequestFields) -> bytes | None:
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


# The APIs whose request is read whole; for the rest, a few top-level fields are enough.
DETAILED_APIS = frozenset(
    {"documents", "extraction", "images", "speech", "transcription", "videos"}
)

_FIELDS = msgspec.json.Decoder(dict[str, Any])
_SHORT_FORM_FIELD = re.compile(
    rb'\r\ncontent-disposition: *form-data; *name="?(\w+)"?\r\n'
    rb"(?:[^\r\n]+\r\n)*\r\n(.{0,200}?)\r\n--",
    re.IGNORECASE,
)
_ONE_PAGE_FILES = (b"\x89PNG", b"\xff\xd8\xff", b"BM", b"RIFF")


def parse_page_count(given: object) -> int:
    """The number of pages as a caller gives it."""
    if not re.fullmatch("[1-9][0-9]{0,5}", str(given).strip()):
        raise InputError("the number of pages must be a whole number from 1 to 999999")
    return int(str(given))


def read_detailed_request(api: str, body: bytes) -> RequestFields:
    if body.startswith(b"--"):
        return detailed_request(api, _form_fields(body))
    try:
        return detailed_request(api, decode(_FIELDS, body))
    except BAD_JSON:
        return RequestFields()


def detailed_request(api: str, fields: Mapping[str, Any]) -> RequestFields:
    request = request_from_dict(fields)
    if api == "speech" and isinstance(text := fields.get("input"), str):
        return replace(request, characters=len(text))
    if api in ("documents", "extraction"):
        mode = fields.get("mode") if fields.get("mode") in ("enhanced", "auto") else "standard"
        if fields.get("document_annotation_format") or fields.get("bbox_annotation_format"):
            mode = "annotated"  # Mistral
        pages = _pages(fields.get("messages")) if api == "extraction" else None
        return replace(request, mode=mode, pages=pages)
    return request


def _form_fields(body: bytes) -> dict[str, Any]:
    """The short text fields of a multipart form. Its files are skipped without being copied."""
    boundary = body[: body.find(b"\r\n", 0, 200)]
    fields: dict[str, Any] = {}
    at = 0 if len(boundary) < 200 else -1
    while at >= 0:
        at += len(boundary)
        if field := _SHORT_FORM_FIELD.match(body, at):
            fields[field[1].decode()] = field[2].decode(errors="replace")
        at = body.find(boundary, at)
    return form_as_json_fields(fields)


def form_as_json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A form's text fields, as the same request would have them in JSON."""
    return fields | {"stream": str(fields.get("stream")).lower() == "true"}


def _pages(messages: Any) -> int | None:
    """The pages of the files in a chat-shaped request, if every one can be counted."""
    try:
        parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        files = [base64.b64decode(url.partition(";base64,")[2]) for url in urls]
    except (TypeError, LookupError, AttributeError, ValueError):
        return None
    counts = [_pages_of_file(file) for file in files]
    return sum(filter(None, counts)) if counts and all(counts) else None


def _pages_of_file(file: bytes) -> int | None:
    if file.startswith(_ONE_PAGE_FILES):
        return 1
    if file.startswith(b"%PDF"):
        import pypdf

        logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It would quote the document.
        with suppress(Exception):  # A damaged PDF can raise anything.
            return len(pypdf.PdfReader(io.BytesIO(file)).pages)
    return None
