"""A request's body, read once for its key's checks, its fields, its prefix hashes and its bound."""

from collections.abc import Sequence

from msgspec import Raw, Struct

from tokenbook.wire.decoding import BAD_JSON, EMPTY_OBJECT, REPLACEMENT, LazyObject

# A smaller conversation is quicker to search than to take out.
_MIN_CONVERSATION_BYTES = 3072
# So is one with fewer quotes than one in this many bytes, such as one that is mostly images.
_MAX_BYTES_PER_QUOTE = 256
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
        from tokenbook.wire.plain_turns import TURN_SHAPES, split_turns  # Few programs need it.

        content, views = self.content, self.fields.views
        field = max(TURN_SHAPES, key=lambda name: len(views.get(name, b"")))
        size = len(value := views.get(field, Raw()))
        if size < _MIN_CONVERSATION_BYTES or not _has_many_quotes(content):
            return None
        if (start := _position(value, content)) is None:
            return None
        plain, others = split_turns(field, value)
        if not plain:
            return None
        json = b"%b[%b]%b" % (content[:start], b",".join(others), content[start + size :])
        return Outline(json, plain)


def sample_bytes(text: bytes | memoryview) -> bytes:
    """Return a few thousand bytes at most, evenly spread."""
    return bytes(text[:: len(text) // _SAMPLE_BYTES | 1])


def _has_many_quotes(content: bytes) -> bool:
    sample = sample_bytes(content)
    return sample.count(b'"') * _MAX_BYTES_PER_QUOTE > len(sample)


def _position(value: Raw, content: bytes) -> int | None:
    """Where a field's value begins. None unless that is certain, since no other part may go."""
    view = memoryview(value)
    if REPLACEMENT in bytes(view[: _HEAD_BYTES + len(REPLACEMENT)]):
        return None  # Decoding may have put this in place of what was sent.
    head, end = view[:_HEAD_BYTES], len(content) - len(value) + _HEAD_BYTES
    start = content.find(head, 0, end)
    return start if start >= 0 and content.find(head, start + 1, end) < 0 else None
