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

# Decoded, JSON can take 25 times its size. This is more than the largest reply of embeddings has.
MAX_VALUES = 9_000_000
_MAX_REPAIRED_ESCAPES = 1_000_000


def check_width(data: bytes) -> None:
    """An object or a list weighs as three values. Marks inside text count too, as it is quicker."""
    if len(data) > MAX_VALUES:
        values = 0
        for start in range(0, len(data), MAX_VALUES):
            part = start, start + MAX_VALUES
            values += data.count(b",", *part)
            values += 2 * (data.count(b"{", *part) + data.count(b"[", *part))
            if values > MAX_VALUES:
                raise msgspec.DecodeError("it holds too many values to read")


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    if len(data) > MAX_VALUES:  # Saves the ordinary call a step.
        check_width(data)
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        if sum(map(data.count, (rb"\\", rb"\ud", rb"\uD"))) > _MAX_REPAIRED_ESCAPES:
            raise
        # Text cut in the middle of an emoji is legal JSON that msgspec refuses.
        repaired = _SURROGATES.sub(lambda found: found[1] or rb"\ufffd", data)
        if repaired == data:
            raise
        return decoder.decode(repaired)


def present(raw: msgspec.Raw) -> bytes | None:
    """The JSON text of a field, unless it was null or left out."""
    return None if raw is ABSENT or raw == ABSENT else bytes(raw)
