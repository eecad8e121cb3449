"""The one way that JSON from the wire is decoded."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

# What decoding can raise for bad input; RecursionError is how deep nesting is refused.
BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
ABSENT = msgspec.Raw(b"null")
MAX_NAME_LENGTH = 200

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        # Text cut in the middle of an emoji is legal JSON that msgspec refuses. Only prompts
        # and answers hold such text, and we read neither.
        repaired, repairs = _SURROGATE.subn(rb"\\u00", data)
        if not repairs:
            raise
        return decoder.decode(repaired)


def present(raw: msgspec.Raw) -> bytes | None:
    """The JSON text of a field, unless it was null or left out."""
    return None if raw == ABSENT else bytes(raw)


def short_name(value: object) -> str | None:
    """A name or an id from the wire, fit to be stored; None for an empty one."""
    return value[:MAX_NAME_LENGTH] if value and isinstance(value, str) else None
