"""Reads the few fields of a request that metering needs, and makes the one change it may need."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import parse_qs

import msgspec
from msgspec.json import Decoder
from msgspec.structs import astuple, replace

from tokenbook.model.errors import InputError
from tokenbook.wire.body import RequestBody
from tokenbook.wire.compression import Undecodable, decompressor_for
from tokenbook.wire.counts import MAX_COUNT
from tokenbook.wire.decoding import (
    ABSENT,
    BAD_JSON,
    decode,
    dig,
    normalize_tier,
    short_name,
)

MAX_DECOMPRESSED_BYTES = 128 * 2**20
_SHORT_FORM_FIELD = re.compile(
    rb'\r\ncontent-disposition: *form-data; *name="?(\w+)"?\r\n'
    rb"(?:[^\r\n]+\r\n)*\r\n(.{0,200}?)\r\n--",
    re.IGNORECASE,
)
# A field whose JSON is no longer than `null` adds nothing to a prompt.
_EMPTY_JSON_BYTES = 4


class RequestFields(msgspec.Struct, frozen=True, gc=False):
    """The fields of a request that affect its price or name its user, as any API calls them.

    Each takes any type, because rejecting a wrong one is up to the provider.
    """

    model: Any = None
    stream: Any = None
    stream_options: Any = None
    service_tier: Any = None
    background_options: Any = None
    speed: Any = None
    camel_case_tier: Any = msgspec.field(default=None, name="serviceTier")
    models: Any = None
    fallbacks: Any = None
    # These may name the end user. See `ApiSpec.user_fields`.
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None
    request_metadata: Any = msgspec.field(default=None, name="requestMetadata")
    labels: Any = None
    # A spec's `read_details` works these out. Their JSON names are ones that no API uses.
    characters: int | None = msgspec.field(default=None, name="tokenbook characters")
    pages: int | None = msgspec.field(default=None, name="tokenbook pages")
    mode: str | None = msgspec.field(default=None, name="tokenbook mode")
    # A kind of charge and its quantity.
    billed: tuple[str, int] | None = msgspec.field(default=None, name="tokenbook billed")

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "RequestFields":
        return RequestFields(*map(fields.get, _SENT_FIELDS))

    @property
    def model_name(self) -> str | None:
        return short_name(self.model)

    @property
    def fallback_models(self) -> list[tuple[str, int | None]]:
        """The other models that may serve the call, each with its own output cap if it has one."""
        if not (self.models or self.fallbacks):
            return []
        lists = [each for each in (self.models, self.fallbacks) if isinstance(each, list)]
        found = []
        for entry in chain(*lists):
            name = short_name(dig(entry, "model") or entry)
            cap = dig(entry, "max_tokens")
            if name:
                found.append((name, min(cap, MAX_COUNT) if type(cap) is int and cap > 0 else None))
        return [*dict.fromkeys(found)]

    @property
    def tier(self) -> str | None:
        tier = "fast" if self.speed == "fast" else self.service_tier or self.camel_case_tier
        # This is how a request to Anthropic declines the priority tier.
        return None if tier == "standard_only" else normalize_tier(tier)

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

    def body_with_usage_requested(self, body: bytes) -> bytes | None:
        """Return the body with `include_usage` on, or None if that would change any other value."""
        if not self._may_have_field("stream_options", body):
            after = memoryview(body)[body.find(b"{") + 1 :]
            return b'{"stream_options":{"include_usage":true},' + after
        # Unlike msgspec, the standard library preserves a lone surrogate, such as half an emoji.
        try:
            fields = json.loads(body)
            fields["stream_options"] = {**(self.stream_options or {}), "include_usage": True}
            return json.dumps(fields, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return None

    def _may_have_field(self, name: str, body: bytes) -> bool:
        return f'"{name}"'.encode() in body


UNREAD = RequestFields()
_SENT_FIELDS = [name for name in RequestFields.__struct_encode_fields__ if " " not in name]
_IS_SENT = frozenset(_SENT_FIELDS)
_FIELD_COUNT = len(RequestFields.__struct_fields__)
_REQUEST = Decoder(RequestFields)
_ALL_FIELDS = Decoder(dict[str, Any])


class PromptLayout(msgspec.Struct, frozen=True, kw_only=True):
    """The top-level fields of a request that hold each part of its prompt."""

    tools: tuple[str, ...] = ("tools",)
    # An object that may hold the tools instead. Its other fields are not part of the prompt.
    tools_inside: str | None = None
    system: tuple[str, ...] = ("system",)
    messages: tuple[str, ...] = ("messages",)
    # The fields that refer to a part of the prompt that the provider has stored.
    stored: tuple[str, ...] = ()
    # Those of them that name an earlier response or a cache, and those that name a cache.
    earlier: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    # The fields with the id of other stored input. If it is in `stored`, each call adds to it.
    stored_ids: tuple[str, ...] = ()

    def read_request(self, body: RequestBody) -> RequestFields:
        fields = read_request(body.fields.only(_IS_SENT))
        return RequestWithPrompt(*astuple(fields), layout=self, body=body)


class RequestWithPrompt(RequestFields, frozen=True, gc=False, kw_only=True):
    """A request whose prompt is long enough to be cached, with the body that was read for it."""

    layout: PromptLayout
    body: RequestBody

    def without_prompt(self) -> RequestFields:
        """Return a copy to keep while the response streams, so that the body can be freed."""
        return RequestFields(*astuple(self)[:_FIELD_COUNT])

    def _may_have_field(self, name: str, body: bytes) -> bool:
        return self.body.fields.lists(name)

    def prompt_parts(self) -> list[msgspec.Raw]:
        """Return the prompt in the order it is cached, or nothing if the provider holds a part."""
        layout, fields = self.layout, self.body.fields
        if any(map(fields.value, layout.stored)):
            return []
        names = (*layout.tools, *layout.system, *layout.messages)
        parts = [fields.views.get(name, ABSENT) for name in names]
        if layout.tools_inside:
            with suppress(*BAD_JSON):
                parts.insert(0, fields.inner(layout.tools_inside).views.get(names[0], ABSENT))
        return [part for part in parts if len(part) > _EMPTY_JSON_BYTES]


def read_request(body: bytes) -> RequestFields:
    try:
        return decode(_REQUEST, body)
    except BAD_JSON:
        return UNREAD


def read_form_or_json(body: bytes) -> dict[str, Any]:
    """Return every field of a JSON body, or the short text fields of a multipart form."""
    if body.startswith(b"--"):
        return form_as_json_fields(_form_fields(body))
    try:
        return decode(_ALL_FIELDS, body)
    except BAD_JSON:
        return {}


def _form_fields(body: bytes) -> dict[str, Any]:
    """The form's files are skipped without being copied."""
    boundary = body[: body.find(b"\r\n", 0, 200)]
    fields: dict[str, Any] = {}
    at = 0 if len(boundary) < 200 else -1
    while at >= 0:
        at += len(boundary)
        if field := _SHORT_FORM_FIELD.match(body, at):
            fields[field[1].decode()] = field[2].decode(errors="replace")
        at = body.find(boundary, at)
    return fields


def form_as_json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert a form's text fields to the types that they would have in a JSON request."""
    return fields | {"stream": str(fields.get("stream")).lower() == "true"}


def parse_page_count(value: object) -> int:
    """Parse a number of pages that the user has given."""
    if not re.fullmatch("[1-9][0-9]{0,5}", str(value).strip()):
        raise InputError("the number of pages must be a whole number from 1 to 999999")
    return int(str(value))


def read_recorded_request(
    sent: object, pages: object, from_dict: Callable[[dict[str, Any]], RequestFields]
) -> RequestFields:
    if isinstance(sent, str):
        sent = read_form_or_json(sent.encode(errors="replace"))
    request = from_dict(sent) if isinstance(sent, dict) else UNREAD
    return request if pages is None else replace(request, pages=parse_page_count(pages))


def decompressed(body: bytes, content_encoding: str | None) -> bytes:
    """Return a request body without its compression, or no bytes if that cannot be removed."""
    try:
        decompressor = decompressor_for(content_encoding, MAX_DECOMPRESSED_BYTES)
        return decompressor.feed(body) if decompressor else body
    except Undecodable:
        return b""


def key_fingerprint(credential: str | None, query: str) -> str | None:
    """Return a short hash that tells keys apart but does not help anyone to recover one."""
    if not credential and "key=" in query:
        credential = parse_qs(query).get("key", [""])[0]
    key = credential.rpartition(" ")[2] if credential else None
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12] if key else None
