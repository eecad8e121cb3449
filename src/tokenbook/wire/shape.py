"""The outline of a JSON object: which fields it has, with their values decoded only on demand."""

import msgspec

from tokenbook.wire.decoding import ABSENT, decode

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TEXT = msgspec.json.Decoder(str)


class Shape:
    __slots__ = ("_fields", "_inner", "json")

    def __init__(self, json: bytes) -> None:
        """Raises one of BAD_JSON for anything but an object."""
        self.json = json
        self._fields = decode(_FIELDS, json)
        self._inner: dict[str, Shape] = {}

    def has(self, *names: str) -> bool:
        """Whether any of these fields is there, and not null."""
        fields = self._fields
        for name in names:  # noqa: SIM110
            if name in fields and fields[name] != ABSENT:
                return True
        return False

    def lists(self, name: str) -> bool:
        """Whether the field is there, even if null."""
        return name in self._fields

    def raw(self, name: str) -> bytes:
        return bytes(self._fields.get(name, ABSENT))

    def text(self, name: str) -> str:
        """Empty unless the field is text."""
        value = self.raw(name)
        return decode(_TEXT, value) if value.startswith(b'"') else ""

    def inner(self, name: str) -> "Shape":
        """Empty unless the field is an object."""
        if name not in self._fields:
            return EMPTY
        if name not in self._inner:
            value = self.raw(name)
            self._inner[name] = Shape(value) if value.startswith(b"{") else EMPTY
        return self._inner[name]


EMPTY = Shape(b"{}")
