"""Reads the tags that a request carries for somebody else: a provider, or another tracker.

Every source of calls reads them through `with_request_tags`, beneath the caller's own tags. The
request was not written for tokenbook, so a value that cannot be a tag is cut or skipped, and is
never an error.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice

from tokenbook.metering.coding_agents import agent_tags, session_in_user
from tokenbook.metering.tags import (
    LIMIT_PREFIX,
    MAX_TAG_LENGTH,
    MAX_TAGS,
    UNTAGGED,
    Tags,
    parse_tags,
)

# Tag names and their values. Of two with the same name, the later one wins.
Found = tuple[tuple[str, str], ...]

HELICONE_PREFIX = "helicone-"
_HELICONE_PROPERTY = "helicone-property-"
_HELICONE_TAGS = {
    "helicone-user-id": "user",
    "helicone-session-id": "session",
    "helicone-session-name": "session_name",
    "helicone-session-path": "session_path",
    "helicone-prompt-id": "prompt_id",
}


def with_request_tags(
    tags: Tags,
    headers: Mapping[str, str],
    user: str | None,
    body: bytes = b"",
    is_local: bool = False,
) -> Tags:
    """Add what `tags` does not set. `user` is the one in the body: see `ApiSpec.user_of`.

    `headers` must be as the caller sent them, and searchable by lower-case names. `body` and
    `is_local` are for `agent_tags`.
    """
    session = session_in_user(user)
    found: Found = (("user", user),) if user and not session else ()
    if has_helicone_headers(headers):
        found += _helicone_tags(headers)
    for name, value in reversed(found):
        tags = tags.filled_from(_parse(name[:MAX_TAG_LENGTH], value[:MAX_TAG_LENGTH]))
    of_agent = agent_tags(headers, session, body, is_local)
    return tags.filled_from(of_agent) if of_agent else tags


def has_helicone_headers(headers: Mapping[str, str]) -> bool:
    return HELICONE_PREFIX in "".join(headers).lower()


def _helicone_tags(headers: Mapping[str, str]) -> Found:
    names = (name for name in map(str.lower, headers) if name.startswith(_HELICONE_PROPERTY))
    properties = ((name.removeprefix(_HELICONE_PROPERTY), headers[name]) for name in names)
    named = ((tag, headers[name]) for name, tag in _HELICONE_TAGS.items() if name in headers)
    return *islice(properties, MAX_TAGS), *named


@lru_cache(maxsize=1024)
def _parse(name: str, value: str) -> Tags:
    is_tag = name and not name.startswith(LIMIT_PREFIX)
    return parse_tags({name: value.strip()}) if is_tag else UNTAGGED
