"""What some endpoints are billed by and only their request tells: characters, pages, a mode."""

import base64
import io
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.errors import InputError
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.request import Request, request_from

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


def page_count(given: object) -> int:
    """The number of pages as a caller gives it."""
    if not re.fullmatch("[1-9][0-9]{0,5}", str(given).strip()):
        raise InputError("the number of pages must be a whole number from 1 to 999999")
    return int(str(given))


def read_detailed_request(api: str, body: bytes) -> Request:
    if body.startswith(b"--"):
        return detailed_request(api, _form_fields(body))
    try:
        return detailed_request(api, decode(_FIELDS, body))
    except BAD_JSON:
        return Request()


def detailed_request(api: str, fields: Mapping[str, Any]) -> Request:
    request = request_from(fields)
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
    return typed_form(fields)


def typed_form(fields: dict[str, Any]) -> dict[str, Any]:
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
