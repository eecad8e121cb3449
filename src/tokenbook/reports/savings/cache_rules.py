"""What each maker's prompt cache asks for. A host that is not here gets no advice on it."""

import re
from functools import lru_cache

import msgspec

from tokenbook.providers.registry import GOOGLE_HOSTS, OPENAI_HOSTS
from tokenbook.reports.savings.recent import MINUTE_MS

SHORTEST_LIFETIME_MS = 5 * MINUTE_MS
_CLAUDE_HOSTS = ("anthropic", "vertex", "bedrock", "azure")
# A model that is not named takes the highest minimum that its maker has.
_CLAUDE_LEAST_TOKENS = {
    512: r"opus-5(-5)?|(sonnet|haiku)-5-5|(fable|mythos)-5(-1)?",
    1024: r"opus-4(-[018])?|sonnet-(4(-[056])?|5)|3-[57]-sonnet",
    2048: r"opus-4-7|mythos-preview|3(-5)?-haiku",
}
_NO_MORE_VERSION = r"(?![-.]\d\b)"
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
        sizes = _CLAUDE_LEAST_TOKENS.items()
        named = (n for n, models in sizes if re.search(f"({models}){_NO_MORE_VERSION}", name))
        return CacheRule(next(named, 4096), 5 * MINUTE_MS, True)
    if provider in OPENAI_HOSTS and _OPENAI_WITH_WRITES.search(name):
        return CacheRule(1024, 30 * MINUTE_MS, True)
    if provider == "openai" or (provider == "azure" and re.match(r"gpt-|o\d", name)):
        return CacheRule(1024, SHORTEST_LIFETIME_MS, False)
    if provider in GOOGLE_HOSTS and re.search(r"gemini-(?!1\.|2\.0)", name):
        return CacheRule(4096, SHORTEST_LIFETIME_MS, False)
    return None
