"""A request's body, read once for its key's checks, its fields, its prefix hashes and its bound."""

import string
from collections.abc import Sequence

from msgspec import Raw, Struct

from tokenbook.wire.decoding import BAD_JSON, EMPTY_OBJECT, REPLACEMENT, LazyObject

# A smaller conversation is quicker to search than to take out.
_MIN_CONVERSATION_BYTES = 3072
# So is one that is mostly files, with fewer other bytes than one in this many.
_FILE_BYTES_PER_OTHER = 64
_BASE64 = (string.ascii_letters + string.digits + "+/-_").encode()
# No key that matters is this long, even if it is written in escapes.
_LONG_TEXT_BYTES = 256
_SAMPLE_BYTES = 2048
_HEAD_BYTES = 256


class Outline(Struct, frozen=True, gc=False):
    """A body in two parts: the JSON that has to be searched, and the plain turns taken from it."""

    json: bytes
    plain: Sequence[Raw] = ()


class RequestBody:
    """Each part is worked out when it is first needed."""

    _fields: LazyObject | None = None
    _outline: Outline | None = None

    def __init__(self, content: bytes) -> None:
        """`content` is uncompressed, and may be anything."""
        self.content = content

    @property
    def fields(self) -> LazyObject:
        """EMPTY_OBJECT if the body is not a JSON object."""
        if self._fields is None:
            try:
                self._fields = LazyObject(self.content)
            except BAD_JSON:
                self._fields = EMPTY_OBJECT
        return self._fields

    @property
    def outline(self) -> Outline:
        if self._outline is None:
            is_large = len(self.content) > _MIN_CONVERSATION_BYTES
            self._outline = (is_large and self._without_plain_turns()) or Outline(self.content)
        return self._outline

    def _without_plain_turns(self) -> Outline | None:
        """Every other byte stays as it was sent, so a repeated field still shows."""
        # Most tracked programs never need these.
        from tokenbook.wire.plain_turns import TURN_SHAPES, is_plain, split_turns

        content, views = self.content, self.fields.views
        field = max(TURN_SHAPES, key=lambda name: len(views.get(name, b"")))
        size = len(value := views.get(field, Raw()))
        if size < _MIN_CONVERSATION_BYTES or (start := _position(value, content)) is None:
            return None
        sample = sample_bytes(content)
        if len(sample.translate(None, _BASE64)) * _FILE_BYTES_PER_OTHER < len(sample):
            return None
        plain: Sequence[Raw]
        others: Sequence[Raw]
        if _is_mostly_escapes(sample, content) and is_plain(field, _without_long_texts(value)):
            plain, others = [value], []
        else:
            plain, others = split_turns(field, value)
        if not plain:
            return None
        json = b"%b[%b]%b" % (content[:start], b",".join(others), content[start + size :])
        return Outline(json, plain)


def sample_bytes(text: bytes | memoryview) -> bytes:
    """Return a few thousand bytes at most, evenly spread."""
    return bytes(text[:: len(text) // _SAMPLE_BYTES | 1])


def _is_mostly_escapes(sample: bytes, content: bytes) -> bool:
    """As where Python's `json` has written Korean. Decoding that takes ten times as long."""
    # Splitting at a quote costs about as much as decoding five escapes.
    escapes = sample.count(b"\\") - 5 * sample.count(b'"')
    return escapes * 20 > len(sample) and content.isascii()


def _without_long_texts(json: Raw) -> bytes:
    """Put a letter for each long run between quotes. Outside a string, that is not valid JSON."""
    runs = bytes(json).split(b'"')
    for index, run in enumerate(runs):
        if len(run) > _LONG_TEXT_BYTES:  # The backslashes at its end may escape the next quote.
            runs[index] = b"x" + run[len(run.rstrip(b"\\")) :]
    return b'"'.join(runs)


def _position(value: Raw, content: bytes) -> int | None:
    """Where a field's value begins. None unless that is certain, since no other part may go."""
    view = memoryview(value)
    if REPLACEMENT in bytes(view[: _HEAD_BYTES + len(REPLACEMENT)]):
        return None  # Decoding may have put this in place of what was sent.
    head, end = view[:_HEAD_BYTES], len(content) - len(value) + _HEAD_BYTES
    start = content.find(head, 0, end)
    return start if start >= 0 and content.find(head, start + 1, end) < 0 else None
