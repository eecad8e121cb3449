"""Gemini's generateContent: one document, SSE or a JSON array."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.decoding import ABSENT, decode, present
from tokenbook.wire.format import Format, ResponseContext
from tokenbook.wire.formats.gemini_counts import COUNTS, gemini_usage
from tokenbook.wire.names import error_name, tier_named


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


class GenerateContent(Format):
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
        if metadata := present(reply.usage_metadata):
            tier = _TIER.decode(metadata)
            self.tier = tier_named(tier.service_tier) or tier_named(tier.traffic_type) or self.tier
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
        return gemini_usage(COUNTS.decode(raw_usage), len(self._queries - {""}), self._used_maps)
