"""Gemini's sums, where thoughts and tool prompts are outside the main counts."""

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count, InvalidCounts, NoCounts, check_total, token_usage


class Share(msgspec.Struct, rename="camel", gc=False):
    modality: str = "TEXT"
    token_count: Count = 0


class Counts(msgspec.Struct, rename="camel", gc=False):
    prompt_token_count: Count | None = None
    cached_content_token_count: Count | None = None
    tool_use_prompt_token_count: Count | None = None
    candidates_token_count: Count | None = None
    thoughts_token_count: Count | None = None
    total_token_count: Count | None = None
    prompt_tokens_details: list[Share] | None = None
    cache_tokens_details: list[Share] | None = None
    candidates_tokens_details: list[Share] | None = None


COUNTS = msgspec.json.Decoder(Counts, strict=False)
_CACHED_TEXT = "as many of the cached tokens as can be are taken to be text"
_MEDIA = {"AUDIO": "audio", "IMAGE": "image", "VIDEO": "video"}


def _media(shares: list[Share] | None) -> dict[str, int]:
    """Tokens by medium. The lists need not add up to their totals; the rest is text."""
    tokens: dict[str, int] = {}
    for share in shares or ():
        if medium := _MEDIA.get(share.modality.upper()):
            tokens[medium] = tokens.get(medium, 0) + share.token_count
    return tokens


def _prompt_parts(counts: Counts) -> dict[str, int]:
    prompt, cached = counts.prompt_token_count or 0, counts.cached_content_token_count or 0
    cached_media = _media(counts.cache_tokens_details)
    cached_text = cached - sum(cached_media.values())
    if cached > prompt or cached_text < 0:
        raise InvalidCounts(f"the cache counts cannot be part of {prompt} prompt tokens")
    parts = {"cache_read": cached_text}
    for medium, tokens in cached_media.items():
        parts[f"cache_read_{medium}"] = tokens
    # The prompt's list includes what was cached, whether or not the cache has a list of its own.
    uncached = prompt - cached
    media = _media(counts.prompt_tokens_details)
    if sum(media.values()) > prompt + (counts.tool_use_prompt_token_count or 0):
        raise InvalidCounts(f"the counts by medium cannot be part of {prompt} prompt tokens")
    for medium, tokens in media.items():
        fresh = max(tokens - cached_media.get(medium, 0), 0)
        parts[f"input_{medium}"] = fresh = min(fresh, uncached) if cached else fresh
        uncached -= fresh
    return parts


def gemini_usage(counts: Counts, searches: int = 0, maps: int = 0) -> Usage:
    if counts.prompt_token_count is None:
        raise NoCounts
    tool_prompt = counts.tool_use_prompt_token_count or 0
    input_tokens = counts.prompt_token_count + tool_prompt
    # A count of zero is left out, so only the total can prove that an absent one is zero.
    output_tokens = (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0)
    unproved = check_total(counts.total_token_count, input_tokens, output_tokens)
    unstated = counts.thoughts_token_count is None or counts.candidates_token_count is None
    if unstated and not counts.total_token_count:
        unproved = "with no total, the counts that are left out are not proved to be zero"
    cache_is_unsplit = counts.cached_content_token_count and not counts.cache_tokens_details
    output_media = _media(counts.candidates_tokens_details)
    return token_usage(
        input_tokens,
        _prompt_parts(counts) | {"input_search" if searches else "input_tool": tool_prompt},
        output_tokens,
        {f"output_{medium}": tokens for medium, tokens in output_media.items()},
        counts.thoughts_token_count,
        # Some models are billed by the query and some by the prompt; the price book knows.
        fees={"web_search": searches, "grounded_prompt": min(searches, 1), "maps_search": maps},
        unproved=unproved,
        assumption=_CACHED_TEXT
        if cache_is_unsplit and _media(counts.prompt_tokens_details)
        else None,
    )
