"""Validates and combines the tags that callers put on their calls."""

import os
from collections.abc import Mapping

import msgspec

from tokenbook.model.errors import InputError

MAX_TAGS = 64
MAX_TAG_LENGTH = 1024
LIMIT_PREFIX = "tokenbook_limit_"


class Tags(msgspec.Struct, frozen=True, gc=False):
    """A call's tags and job limits.

    It is encoded into the ids of imported records and into bookmarks, so its fields are fixed.
    """

    feature: str | None = None
    user: str | None = None
    session: str | None = None
    others: dict[str, str] = {}
    # Spending limits in nano-dollars, by job id. They travel with the tags, but are not stored.
    limits: dict[str, int] = {}

    def as_dict(self) -> dict[str, str]:
        named = {"feature": self.feature, "user": self.user, "session": self.session}
        limits = {LIMIT_PREFIX + job: str(nanos) for job, nanos in self.limits.items()}
        return {name: value for name, value in named.items() if value} | self.others | limits

    def with_limit(self, nanos: int | None) -> "Tags":
        """Return these tags with the limit of a new job added."""
        return self if nanos is None else self.over(Tags(limits={"": nanos}).renewed())

    def renewed(self) -> "Tags":
        """Return these tags with a new job id for each limit, so that nothing is spent under it."""
        if not self.limits:
            return self
        limits = {os.urandom(8).hex(): nanos for nanos in self.limits.values()}
        return msgspec.structs.replace(self, limits=limits)

    def over(self, defaults: "Tags") -> "Tags":
        """Return these tags, with `defaults` filling in any that are missing."""
        if defaults is UNTAGGED or self is UNTAGGED:
            return self if defaults is UNTAGGED else defaults
        others = self.others or defaults.others
        if self.others and defaults.others:
            others = dict(sorted((defaults.others | others).items()))
        feature, user = self.feature or defaults.feature, self.user or defaults.user
        limits = self.limits | defaults.limits
        return Tags(feature, user, self.session or defaults.session, others, limits)

    def filled_from(self, automatic: "Tags") -> "Tags":
        """Like `over`, but leave out the automatic tags that would pass the limit on tags."""
        tags = self.over(automatic)
        if len(tags.others) + len(tags.limits) <= MAX_TAGS // 2:
            return tags
        own = self.as_dict()
        missing = [item for item in automatic.as_dict().items() if item[0] not in own]
        return self.over(parse_tags(dict(missing[: max(MAX_TAGS - len(own), 0)])))


UNTAGGED = Tags()


def parse_tags(values: Mapping[str, object]) -> Tags:
    """Validate tags. Names become lower case, as in headers, and empty values are dropped."""
    if len(values) > MAX_TAGS:
        raise InputError(f"there are {len(values)} tags, and the limit is {MAX_TAGS}")
    tags, limits = {}, {}
    for name, value in values.items():
        if value is None or value == "":
            continue
        if not isinstance(value, (str, int)):
            raise InputError(f"the tag {name[:40]!r} must be text or a whole number")
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if len(text) > MAX_TAG_LENGTH or len(name) > MAX_TAG_LENGTH:
            raise InputError(f"the tag {name[:40]!r} is longer than {MAX_TAG_LENGTH} characters")
        if name.startswith(LIMIT_PREFIX):
            if not (text.isdecimal() and len(text) < 20 and name.isidentifier()):
                raise InputError(f"tags that begin with {LIMIT_PREFIX} are reserved")
            limits[name.removeprefix(LIMIT_PREFIX)] = int(text)
            continue
        if not text.isascii():  # A lone surrogate cannot be stored.
            text = text.encode(errors="replace").decode()
        # SQLite's JSON functions treat a NUL as the end of a string.
        tags[name.lower()] = text.replace("\0", "\ufffd")
    if not (tags or limits):
        return UNTAGGED
    named = tags.pop("feature", None), tags.pop("user", None), tags.pop("session", None)
    return Tags(*named, dict(sorted(tags.items())) if tags else tags, limits)
