"""The one way that JSON from the wire is decoded."""

import re
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from tokenbook.model.usage import STANDARD_TIER

MAX_NAME_LENGTH = 200

_TIERS = {
    "auto": None,
    "unspecified": None,
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "provisioned_throughput": "provisioned",
}


def short_name(value: object) -> str | None:
    """A name or an id from the wire; None for an empty one."""
    return value[:MAX_NAME_LENGTH] if value and isinstance(value, str) else None


def normalize_tier(spelling: object) -> str | None:
    """One name for a tier, whichever way the provider spells it."""
    if not spelling or not isinstance(spelling, str):
        return None
    return _tier_spelled(spelling[:MAX_NAME_LENGTH])


@lru_cache(maxsize=256)
def _tier_spelled(spelling: str) -> str | None:
    name = spelling.lower()
    for prefix in ("service_tier_", "traffic_type_", "on_demand_"):
        name = name.removeprefix(prefix)
    return _TIERS.get(name, name)


def error_name(error: Any) -> str:
    """The kind of an error. Never its message, which can quote a key or a prompt."""
    for field in ("status", "code", "type"):
        name = error.get(field) if isinstance(error, dict) else None
        if isinstance(name, str) and name.isidentifier() and len(name) <= 40:
            return name
    return "error"


T = TypeVar("T")

# What decoding can raise for bad input; RecursionError is how deep nesting is refused.
BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
ABSENT = msgspec.Raw(b"null")

# An escaped backslash or a whole pair, which stay, or else half a pair.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)

# Decoded, JSON can take 25 times its size. This is more than the largest reply of embeddings has.
MAX_VALUES = 9_000_000
_MAX_REPAIRED_ESCAPES = 1_000_000


def check_value_count(data: bytes) -> None:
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
        check_value_count(data)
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


def raw_or_none(raw: msgspec.Raw) -> bytes | None:
    """The JSON text of a field, unless it was null or left out."""
    return None if raw is ABSENT or raw == ABSENT else bytes(raw)


_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TEXT = msgspec.json.Decoder(str)


class LazyObject:
    __slots__ = ("_fields", "_inner", "json")

    def __init__(self, json: bytes) -> None:
        """Raises one of BAD_JSON for anything but an object."""
        self.json = json
        self._fields = decode(_FIELDS, json)
        self._inner: dict[str, LazyObject] = {}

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

    def inner(self, name: str) -> "LazyObject":
        """Empty unless the field is an object."""
        if name not in self._fields:
            return EMPTY_OBJECT
        if name not in self._inner:
            value = self.raw(name)
            self._inner[name] = LazyObject(value) if value.startswith(b"{") else EMPTY_OBJECT
        return self._inner[name]


EMPTY_OBJECT = LazyObject(b"{}")
