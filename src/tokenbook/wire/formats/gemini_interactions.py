"""Gemini's Interactions: plain, streamed and polled."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count
from tokenbook.wire.decoding import ABSENT, decode, error_name, normalize_tier, raw_or_none
from tokenbook.wire.formats.gemini_generate import GeminiTokenCounts, ModalityCount, gemini_usage
from tokenbook.wire.usage_reader import UsageReader


class _Interaction(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    agent: Any = None
    created: Any = None
    status: Any = None
    service_tier: Any = None
    usage: msgspec.Raw = ABSENT


class _Event(msgspec.Struct, gc=False):
    event_type: str = ""
    interaction: _Interaction | None = None
    usage: msgspec.Raw = ABSENT
    error: Any = None


class _Share(msgspec.Struct, gc=False):
    modality: str = "text"
    tokens: Count = 0


class _Grounding(msgspec.Struct, gc=False):
    type: str = ""
    count: Count = 0


class _Counts(msgspec.Struct, gc=False):
    total_input_tokens: Count | None = None
    total_cached_tokens: Count | None = None
    total_tool_use_tokens: Count | None = None
    total_output_tokens: Count | None = None
    total_thought_tokens: Count | None = None
    total_tokens: Count | None = None
    input_tokens_by_modality: list[_Share] | None = None
    cached_tokens_by_modality: list[_Share] | None = None
    output_tokens_by_modality: list[_Share] | None = None
    grounding_tool_count: list[_Grounding] | None = None


_INTERACTION = msgspec.json.Decoder(_Interaction)
_EVENT = msgspec.json.Decoder(_Event)
_COUNTS = msgspec.json.Decoder(_Counts, strict=False)
_find_marker = re.compile(rb'"(?:interaction|usage|error)"').search
_TERMINAL_EVENTS = ("interaction.completed", "interaction.complete", "interaction.cancelled")


def _shares(shares: list[_Share] | None) -> list[ModalityCount]:
    return [ModalityCount(share.modality, share.tokens) for share in shares or ()]


class InteractionsReader(UsageReader):
    def matters(self, block: bytes) -> object:
        return not self.has_output or _find_marker(block)

    def read_whole(self, body: bytes) -> None:
        interaction = decode(_INTERACTION, body)
        self._read(interaction)
        self.running = interaction.status in ("queued", "in_progress")
        self.complete = not self.running
        self.finish_reason = interaction.status if self.complete else None

    def read_event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = decode(_EVENT, data)
        if not self.complete:
            # Never added up. It is only a lower bound, for a stream that is cut.
            self.raw_usage = raw_or_none(event.usage) or self.raw_usage
        if event.interaction:
            self._read(event.interaction)
            if event.event_type in _TERMINAL_EVENTS:
                self.ended, self.finish_reason = True, event.interaction.status
                self.complete = event.interaction.usage != ABSENT
        elif event.error:
            self.ended, self.error = True, error_name(event.error)
        elif event.event_type.endswith(".delta"):
            self.has_output = True

    def _read(self, interaction: _Interaction) -> None:
        self.response_id = interaction.id or self.response_id
        self.model = interaction.model or interaction.agent or self.model
        self.created = interaction.created or self.created
        self.tier = normalize_tier(interaction.service_tier) or self.tier
        self.raw_usage = raw_or_none(interaction.usage) or self.raw_usage

    def usage(self, raw_usage: bytes) -> Usage:
        given = _COUNTS.decode(raw_usage)
        counts = GeminiTokenCounts(
            prompt_token_count=given.total_input_tokens,
            cached_content_token_count=given.total_cached_tokens,
            tool_use_prompt_token_count=given.total_tool_use_tokens,
            candidates_token_count=given.total_output_tokens,
            thoughts_token_count=given.total_thought_tokens,
            total_token_count=given.total_tokens,
            prompt_tokens_details=_shares(given.input_tokens_by_modality),
            cache_tokens_details=_shares(given.cached_tokens_by_modality),
            candidates_tokens_details=_shares(given.output_tokens_by_modality),
        )
        uses = {tool.type: tool.count for tool in given.grounding_tool_count or ()}
        return gemini_usage(counts, uses.get("google_search", 0), uses.get("google_maps", 0))
