"""Gemini's generateContent: one document, SSE or a JSON array."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count, InvalidCounts, NoCounts, check_total, token_usage
from tokenbook.wire.decoding import ABSENT, decode, error_name, normalize_tier, raw_or_none
from tokenbook.wire.usage_reader import ResponseContext, UsageReader


class ModalityCount(msgspec.Struct, rename="camel", gc=False):
    modality: str = "TEXT"
    token_count: Count = 0


class GeminiTokenCounts(msgspec.Struct, rename="camel", gc=False):
    prompt_token_count: Count | None = None
    cached_content_token_count: Count | None = None
    tool_use_prompt_token_count: Count | None = None
    candidates_token_count: Count | None = None
    thoughts_token_count: Count | None = None
    total_token_count: Count | None = None
    prompt_tokens_details: list[ModalityCount] | None = None
    cache_tokens_details: list[ModalityCount] | None = None
    candidates_tokens_details: list[ModalityCount] | None = None


GEMINI_COUNTS = msgspec.json.Decoder(GeminiTokenCounts, strict=False)
_CACHED_TEXT = "as many of the cached tokens as can be are taken to be text"
_MEDIA = {"AUDIO": "audio", "IMAGE": "image", "VIDEO": "video"}


def _media(shares: list[ModalityCount] | None) -> dict[str, int]:
    """Tokens by medium. The lists need not add up to their totals; the rest is text."""
    tokens: dict[str, int] = {}
    for share in shares or ():
        if medium := _MEDIA.get(share.modality.upper()):
            tokens[medium] = tokens.get(medium, 0) + share.token_count
    return tokens


def _prompt_parts(counts: GeminiTokenCounts) -> dict[str, int]:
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


def gemini_usage(counts: GeminiTokenCounts, searches: int = 0, maps: int = 0) -> Usage:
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


class _Part(msgspec.Struct, rename="camel", gc=False):
    executable_code: msgspec.Raw = ABSENT


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part] | None = None


class _Source(msgspec.Struct, gc=False):
    maps: msgspec.Raw = ABSENT


class _Grounding(msgspec.Struct, rename="camel", gc=False):
    web_search_queries: list[str] | None = None
    image_search_queries: list[str] | None = None
    grounding_chunks: list[_Source] | None = None


class _Candidate(msgspec.Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None
    grounding_metadata: _Grounding | None = None

    def is_finished(self) -> bool:
        # Gemini says STOP after code that it is about to run, and then goes on.
        parts = self.content.parts if self.content else None
        awaits_code = parts and self.finish_reason == "STOP" and parts[-1].executable_code != ABSENT
        return bool(self.finish_reason) and not awaits_code


class _Feedback(msgspec.Struct, rename="camel", gc=False):
    block_reason: str | None = None


class _Reply(msgspec.Struct, rename="camel", gc=False):
    response_id: Any = None
    model_version: str | None = None
    create_time: Any = None
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: msgspec.Raw = ABSENT
    error: Any = None


class _Tier(msgspec.Struct, rename="camel", gc=False):
    service_tier: Any = None
    traffic_type: Any = None


_REPLY = msgspec.json.Decoder(_Reply)
_TIER = msgspec.json.Decoder(_Tier)
_find_marker = re.compile(rb'"(?:finishReason|groundingMetadata|blockReason|error)"').search


class GenerateContentReader(UsageReader):
    running_counts = b'"promptTokenCount"'

    _used_maps = False

    def __init__(self, scene: ResponseContext) -> None:
        super().__init__(scene)
        self._queries: set[str] = set()

    def matters(self, block: bytes) -> object:
        # There is no terminal event, so whatever follows an ending may undo it.
        return not self.has_output or self.ended or _find_marker(block)

    def read_whole(self, body: bytes) -> None:
        self.read_event(body)
        self.complete = True

    def read_event(self, data: bytes) -> None:
        reply = decode(_REPLY, data)
        self.response_id = reply.response_id or self.response_id
        self.created = reply.create_time or self.created
        self.model = reply.model_version or self.model
        if reply.candidates:
            self._read_candidates(reply.candidates)
        elif reply.prompt_feedback and reply.prompt_feedback.block_reason:
            self.finish_reason = reply.prompt_feedback.block_reason
            self.ended = True
        if metadata := raw_or_none(reply.usage_metadata):
            tier = _TIER.decode(metadata)
            self.tier = (
                normalize_tier(tier.service_tier) or normalize_tier(tier.traffic_type) or self.tier
            )
            has_counts = b'TokenCount"' in metadata
            if has_counts or self.raw_usage is None:
                self.raw_usage = metadata
            if has_counts:
                self.complete = self.ended and not self.error
        if reply.error:
            self.error = error_name(reply.error)
            self.ended = True

    def _read_candidates(self, candidates: list[_Candidate]) -> None:
        self.has_output = True
        self.complete = False
        self.ended = all(candidate.is_finished() for candidate in candidates)
        self.finish_reason = candidates[0].finish_reason
        for candidate in candidates:
            if grounding := candidate.grounding_metadata:
                self._queries.update(grounding.web_search_queries or ())
                self._queries.update(grounding.image_search_queries or ())
                self._used_maps |= any(s.maps != ABSENT for s in grounding.grounding_chunks or ())

    def usage(self, raw_usage: bytes) -> Usage:
        return gemini_usage(
            GEMINI_COUNTS.decode(raw_usage), len(self._queries - {""}), self._used_maps
        )
