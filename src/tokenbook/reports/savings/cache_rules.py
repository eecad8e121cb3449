"""What each maker's prompt cache asks for. A host that is not here gets no advice on it."""

import re
from functools import lru_cache

import msgspec

from tokenbook.core.providers import GOOGLE_HOSTS, OPENAI_HOSTS
from tokenbook.reports.savings.recent import MINUTE_MS

SHORTEST_LIFETIME_MS = 5 * MINUTE_MS
_CLAUDE_HOSTS = ("anthropic", "vertex", "bedrock", "azure")
# A model that is not named takes the highest minimum that its maker has.
_CLAUDE_FROM_1024 = re.compile(r"(opus-(4-[018]|5)|sonnet-(4-[056]|5)|(fable|mythos)-5)(?!-\d\b)")
_CLAUDE_FROM_2048 = re.compile(r"opus-4-7|3(-5)?-haiku")
_OPENAI_WITH_WRITES = re.compile(r"gpt-(5\.[6-9]|[6-9])")


class CacheRule(msgspec.Struct, frozen=True):
    least_tokens: int
    # Each read starts it again.
    lifetime_ms: int
    has_write_fee: bool


@lru_cache(maxsize=1024)
def cache_rule(provider: str, model: str | None) -> CacheRule | None:
    name = (model or "").lower()
    if provider == "anthropic" or (provider in _CLAUDE_HOSTS and "claude" in name):
        least = 2048 if _CLAUDE_FROM_2048.search(name) else 4096
        return CacheRule(1024 if _CLAUDE_FROM_1024.search(name) else least, 5 * MINUTE_MS, True)
    if provider in OPENAI_HOSTS and _OPENAI_WITH_WRITES.search(name):
        return CacheRule(1024, 30 * MINUTE_MS, True)
    if provider == "openai" or (provider == "azure" and re.match(r"gpt-|o\d", name)):
        return CacheRule(1024, SHORTEST_LIFETIME_MS, False)
    if provider in GOOGLE_HOSTS and re.search(r"gemini-(?!1\.|2\.0)", name):
        return CacheRule(4096, SHORTEST_LIFETIME_MS, False)
    return None
