"""Decodes JSON from the wire within limits, and normalizes the names that are read from it."""

import re
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from tokenbook.model.usage import STANDARD_TIER

T = TypeVar("T")

# What decoding can raise for bad input. Too deep a nesting raises RecursionError.
BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
ABSENT = msgspec.Raw(b"null")
# Decoded JSON can take 25 times its size. The largest embeddings response has fewer values.
MAX_VALUES = 9_000_000
MAX_NAME_LENGTH = 200
# Takes the place of a lone surrogate, and is as long.
REPLACEMENT = rb"\ufffd"

# Group 1 is an escaped backslash or a whole surrogate pair. Any other match is a lone surrogate.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)
_MAX_REPAIRED_ESCAPES = 1_000_000
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
ANY_VALUE = msgspec.json.Decoder(Any)
_TIERS = {
    "auto": None,
    "unspecified": None,
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "provisioned_throughput": "provisioned",
}


def check_value_count(data: bytes) -> None:
    """Raise DecodeError if the JSON would take too much memory once decoded.

    An object or a list counts as three values. For speed, punctuation inside strings counts too.
    """
    if len(data) > MAX_VALUES:
        values = 0
        for start in range(0, len(data), MAX_VALUES):
            part = start, start + MAX_VALUES
            values += data.count(b",", *part)
            values += 2 * (data.count(b"{", *part) + data.count(b"[", *part))
            if values > MAX_VALUES:
                raise msgspec.DecodeError("it holds too many values to read")


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    """Decode untrusted JSON. Raises one of BAD_JSON."""
    if len(data) > MAX_VALUES:  # This saves an ordinary call a function call.
        check_value_count(data)
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        if (repaired := without_lone_surrogates(data)) == data:
            raise
        return decoder.decode(repaired)


def without_lone_surrogates(data: bytes) -> bytes:
    """Text that was cut in the middle of an emoji is legal JSON, but fast decoders reject it."""
    if sum(map(data.count, (rb"\\", rb"\ud", rb"\uD"))) > _MAX_REPAIRED_ESCAPES:
        return data
    return _SURROGATES.sub(lambda match: match[1] or REPLACEMENT, data)


def raw_or_none(raw: msgspec.Raw) -> bytes | None:
    """Return the JSON text of a field, or None if it was null or left out."""
    return None if raw is ABSENT or raw == ABSENT else bytes(raw)


def dig(value: Any, *keys: str) -> Any:
    """Follow keys through nested objects. Return None where one is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class LazyObject:
    """A JSON object whose field names are known, and whose values are decoded only on demand."""

    __slots__ = ("_inner", "json", "views")

    def __init__(self, json: bytes) -> None:
        """Raises one of BAD_JSON for anything but an object."""
        self.json = json
        # The JSON of each field, which is not copied.
        self.views = decode(_RAW_FIELDS, json)
        self._inner: dict[str, LazyObject] = {}

    def has(self, *names: str) -> bool:
        """Return whether any of these fields is present and not null."""
        fields = self.views
        for name in names:  # noqa: SIM110
            if name in fields and fields[name] != ABSENT:
                return True
        return False

    def has_all(self, *names: str) -> bool:
        return names[0] in self.views and all(map(self.has, names))  # Most fail at the first.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.views)

    def lists(self, name: str) -> bool:
        """Return whether the field is present, even if it is null."""
        return name in self.views

    def only(self, names: frozenset[str]) -> bytes:
        """Return the JSON of an object with just these of the fields."""
        if names.isdisjoint(views := self.views):
            return b"{}"
        return msgspec.json.encode({name: views[name] for name in views if name in names})

    def raw(self, name: str) -> bytes:
        return bytes(self.views.get(name, ABSENT))

    def value(self, name: str) -> Any:
        """Return the decoded field, or None if it is missing or cannot be decoded."""
        try:
            return decode(ANY_VALUE, bytes(self.views[name])) if name in self.views else None
        except BAD_JSON:
            return None

    def text(self, name: str) -> str:
        """Return the field if it is a string, or else an empty one."""
        if name not in self.views:
            return ""
        value = self.raw(name)
        return str(decode(ANY_VALUE, value)) if value.startswith(b'"') else ""

    def inner(self, name: str) -> "LazyObject":
        """Return the field if it is an object, or else an empty one."""
        if name not in self.views:
            return EMPTY_OBJECT
        if name not in self._inner:
            value = self.raw(name)
            self._inner[name] = LazyObject(value) if value.startswith(b"{") else EMPTY_OBJECT
        return self._inner[name]


EMPTY_OBJECT = LazyObject(b"{}")


def as_list(value: Any) -> list[Any]:
    """For a field that may hold one item in place of a list."""
    return value if isinstance(value, list) else [value] if value else []


def short_name(value: object) -> str | None:
    """Return a name or an id cut to a length that can be stored, or None if it is not a string."""
    return value[:MAX_NAME_LENGTH] if value and isinstance(value, str) else None


def normalize_tier(spelling: object) -> str | None:
    """Return one name for a service tier, however the provider spells it."""
    if not spelling or not isinstance(spelling, str):
        return None
    return _normalize_tier(spelling[:MAX_NAME_LENGTH])


@lru_cache(maxsize=256)
def _normalize_tier(spelling: str) -> str | None:
    name = spelling.lower()
    for prefix in ("service_tier_", "traffic_type_", "on_demand_"):
        name = name.removeprefix(prefix)
    return _TIERS.get(name, name)


def error_name(error: Any) -> str:
    """Return the kind of an error. Its message is never used: it can quote a key or a prompt."""
    for field in ("status", "code", "type"):
        name = error.get(field) if isinstance(error, dict) else None
        if isinstance(name, str) and name.isidentifier() and len(name) <= 40:
            return name
    return "error"
