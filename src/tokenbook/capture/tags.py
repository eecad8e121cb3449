"""Tags as callers give them, made fit to store."""

from collections.abc import Mapping

import msgspec

from tokenbook.core.errors import InputError

MAX_TAGS = 64
MAX_TAG_LENGTH = 1024


class Tags(msgspec.Struct, frozen=True, gc=False):
    feature: str | None = None
    user: str | None = None
    session: str | None = None
    others: dict[str, str] = {}

    def as_dict(self) -> dict[str, str]:
        named = {"feature": self.feature, "user": self.user, "session": self.session}
        return {name: value for name, value in named.items() if value} | self.others

    def over(self, defaults: "Tags") -> "Tags":
        if defaults is UNTAGGED or self is UNTAGGED:
            return self if defaults is UNTAGGED else defaults
        others = dict(sorted((defaults.others | self.others).items()))
        feature, user = self.feature or defaults.feature, self.user or defaults.user
        return Tags(feature, user, self.session or defaults.session, others)


UNTAGGED = Tags()


def tags_from(given: Mapping[str, object]) -> Tags:
    """Names are kept in lower case, as headers have no other. An empty value is no tag."""
    if len(given) > MAX_TAGS:
        raise InputError(f"there are {len(given)} tags, and the limit is {MAX_TAGS}")
    tags = {}
    for name, value in given.items():
        if value is None or value == "":
            continue
        if not isinstance(value, (str, int)):
            raise InputError(f"the tag {name[:40]!r} must be text or a whole number")
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if len(text) > MAX_TAG_LENGTH or len(name) > MAX_TAG_LENGTH:
            raise InputError(f"the tag {name[:40]!r} is longer than {MAX_TAG_LENGTH} characters")
        if not text.isascii():  # Half of a surrogate pair cannot be stored.
            text = text.encode(errors="replace").decode()
        # SQLite's JSON functions end a text at a NUL.
        tags[name.lower()] = text.replace("\0", "\ufffd")
    if not tags:
        return UNTAGGED
    named = tags.pop("feature", None), tags.pop("user", None), tags.pop("session", None)
    return Tags(*named, dict(sorted(tags.items())) if tags else tags)
