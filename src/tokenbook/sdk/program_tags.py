"""In a program, a tag can be any object with a text of its own, such as a UUID."""

from collections.abc import Mapping
from enum import Enum

from tokenbook.metering.tags import MAX_TAG_LENGTH, Tags, parse_tags
from tokenbook.model.errors import InputError
from tokenbook.sdk.diagnostics import warn_once

LIMIT = "limit_usd"


def tags_of_program(given: Mapping[str, object]) -> Tags:
    """With `limit_usd` among them, they are those of a new job."""
    named = {name: as_tag_text(name, value) for name, value in given.items() if name != LIMIT}
    return parse_tags(named).with_limit(limit_in(given))


def limit_in(given: Mapping[str, object]) -> int | None:
    if (limit := given.get(LIMIT)) is None:
        return None
    from tokenbook.config.sections import parse_limit_nanos

    return parse_limit_nanos(str(limit))


def as_tag_text(name: str, value: object) -> str | None:
    if isinstance(value, Enum):
        value = value.value
    if value is None:
        return None
    if type(value).__str__ is object.__str__ and not isinstance(value, (int, float)):
        raise InputError(f"the tag {name[:40]!r} is a {type(value).__name__}; give it as text")
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if len(text) > MAX_TAG_LENGTH:  # It may be an end user's, who must not break the program.
        warn_once(f"the tag {name[:40]!r} is cut to {MAX_TAG_LENGTH} characters.")
    return text.lower() if isinstance(value, bool) else text[:MAX_TAG_LENGTH]
