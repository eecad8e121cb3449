"""The one way that JSON from the wire is decoded."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

# What decoding can raise for bad input; RecursionError is how deep nesting is refused.
BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
ABSENT = msgspec.Raw(b"null")

# An escaped backslash or a whole pair, which stay, or else half a pair.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        # Text cut in the middle of an emoji is legal JSON that msgspec refuses.
        repaired = _SURROGATES.sub(lambda found: found[1] or rb"\ufffd", data)
        if repaired == data:
            raise
        return decoder.decode(repaired)


def present(raw: msgspec.Raw) -> bytes | None:
    """The JSON text of a field, unless it was null or left out."""
    return None if raw is ABSENT or raw == ABSENT else bytes(raw)
