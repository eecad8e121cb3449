"""Says where an API's requests limit their output, and rewrites that limit in a body."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tokenbook.model.usage import ModelLimits
from tokenbook.providers.profile import Provider
from tokenbook.wire.decoding import ABSENT, BAD_JSON

_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class OutputSettings(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """The request fields that decide the size of the output. A dot leads into an object."""

    # The most tokens in each answer. A request that has none is given the first, or the first
    # whose enclosing object it has.
    caps: tuple[str, ...]
    # The number of answers to each prompt, and a field that may list several prompts.
    answers: tuple[str, ...] = ()
    prompts: str = ""
    # The tokens that the model may think for, which the cap must exceed.
    thinking: tuple[str, ...] = ()
    # Other fields that turn reasoning on or off.
    effort: tuple[str, ...] = (
        "reasoning_effort", "reasoning.effort", "reasoning.enabled", "thinking.type", "think",
        "additionalModelRequestFields.thinking.type",
    )  # fmt: skip
    # The media that the output may have besides text, and those to assume if none are given.
    media: tuple[str, ...] = ()
    default_media: str = ""
    # Chooses the field to add instead, given the provider, the model and the URL's path. None
    # means that adding one is not safe, as where the default is small and a cap would raise it.
    choose_cap: Callable[[Provider, ModelLimits, str], str | None] | None = None
    # Whether a cap of 0 asks for no output. Elsewhere it is rejected, or means no cap.
    allows_zero: bool = False
    streams_by_default: bool = False
    # For each field whose values may be sent as numbers, the function that names one.
    enums: dict[str, Callable[[object], str | None]] = {}

    def with_names(self, path: str, value: Any) -> Any:
        """Return a field's value with names in place of an enum's numbers."""
        if name := self.enums.get(path):
            return list(map(name, value)) if isinstance(value, list) else name(value)
        return value


def never_added(*_: object) -> None:
    """A `choose_cap` for an API whose cap may be lowered but not added."""


# The names that most APIs use.
COMMON_OUTPUT = OutputSettings(
    caps=("max_tokens", "max_completion_tokens"),
    answers=("n", "best_of"),
    thinking=("reasoning.max_tokens", "thinking.budget_tokens", "thinking_budget"),
    media=("modalities",),
    choose_cap=never_added,
)


def with_fields(body: bytes, paths: Iterable[str], value: int) -> bytes | None:
    """Set fields of a JSON object and keep every other value. None if the body is not one."""
    try:
        for path in paths:
            body = _with_field(body, path, value)
    except (*BAD_JSON, ValueError, TypeError):
        return None
    return body


def _with_field(body: bytes, path: str, value: int) -> bytes:
    name, _, rest = path.partition(".")
    fields = _raw_fields(body)
    inner = fields.get(name, ABSENT)
    parent = b"{}" if inner == ABSENT else bytes(inner)
    fields[name] = msgspec.Raw(_with_field(parent, rest, value) if rest else b"%d" % value)
    return msgspec.json.encode(fields)


def _raw_fields(body: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _RAW_FIELDS.decode(body)
    except msgspec.DecodeError:
        # Unlike msgspec, the standard library preserves a lone surrogate, such as half an emoji.
        fields: Any = json.loads(body)
        if not isinstance(fields, dict):
            raise
        return {name: msgspec.Raw(json.dumps(v, allow_nan=False)) for name, v in fields.items()}
