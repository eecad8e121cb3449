"""OpenAI's Chat Completions, legacy Completions and embeddings, and the hosts that copy them."""

import re
from typing import Any

import msgspec

from tokenbook.core.usage import Usage
from tokenbook.wire.counts import Count, check_total, token_usage
from tokenbook.wire.decoding import ABSENT, decode, present
from tokenbook.wire.format import Format, error_name, tier_named


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None
    delta: dict[str, Any] | None = None
    text: Any = None

    def has_output(self) -> bool:
        delta = self.delta or {}
        return bool(self.text) or any(value for name, value in delta.items() if name != "role")


class _Reply(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    created: Any = None
    service_tier: Any = None
    choices: list[_Choice] | None = None
    usage: msgspec.Raw = ABSENT
    error: Any = None


class _Details(msgspec.Struct, frozen=True, gc=False):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    audio_tokens: Count | None = None
    image_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Counts(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


_REPLY = msgspec.json.Decoder(_Reply)
_find_marker = re.compile(rb'"(?:usage|finish_reason|error)"\s*:\s*[^n\s]').search
_COUNTS = msgspec.json.Decoder(_Counts, strict=False)
_NO_DETAILS = _Details()


class Chat(Format):
    # Usage has come with or after the end of the answer, so it is not a running count.
    _usage_is_closing = False

    def matters(self, block: bytes) -> object:
        # After the answer's end, every event is read: [DONE] has no marker.
        return not self.has_output or self.finish_reason or self.raw_usage or _find_marker(block)

    def read_whole(self, body: bytes) -> None:
        self._read(decode(_REPLY, body))
        self.complete = True

    def read_event(self, data: bytes) -> None:
        self.usage_only = False
        if data == b"[DONE]":
            self.ended = True
            self.complete = self._usage_is_closing or not self.error
            return
        chunk = decode(_REPLY, data)
        self._read(chunk)
        if chunk.choices and not self.has_output:
            self.has_output = any(choice.has_output() for choice in chunk.choices)
        if chunk.usage != ABSENT:
            self._usage_is_closing = bool(self.finish_reason or self.error)
            self.usage_only = not chunk.choices and not chunk.error
            self.complete = self.usage_only and self._usage_is_closing
        self.ended = self.ended or bool(chunk.error)

    def read_end(self) -> None:
        self.complete = self.complete or self._usage_is_closing

    def _read(self, reply: _Reply) -> None:
        self.response_id = reply.id or self.response_id
        self.model = reply.model or self.model
        self.created = self.created or reply.created
        self.tier = tier_named(reply.service_tier) or self.tier
        self.raw_usage = present(reply.usage) or self.raw_usage
        for choice in reply.choices or ():
            self.finish_reason = self.finish_reason or choice.finish_reason
        if reply.error:
            self.error = error_name(reply.error)

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _COUNTS.decode(raw_usage)
        prompt = counts.prompt_tokens_details or _NO_DETAILS
        completion = counts.completion_tokens_details or _NO_DETAILS
        input_tokens, output_tokens = self._totals(counts)
        overlap_unknown = prompt.cached_tokens and prompt.audio_tokens
        # Cached audio is counted both as cached and as audio; take the least that it can be.
        uncached = max((input_tokens or 0) - (prompt.cached_tokens or 0), 0)
        audio = min(prompt.audio_tokens or 0, uncached) if overlap_unknown else prompt.audio_tokens
        return token_usage(
            input_tokens,
            {
                "cache_read": prompt.cached_tokens,
                "cache_write": prompt.cache_write_tokens,
                "input_audio": audio,
            },
            output_tokens,
            {"output_audio": completion.audio_tokens, "output_image": completion.image_tokens},
            completion.reasoning_tokens,
            unproved=check_total(counts.total_tokens, input_tokens, output_tokens),
            assumption="the cached tokens are taken to be text" if overlap_unknown else None,
        )

    def _totals(self, counts: _Counts) -> tuple[int | None, int | None]:
        prompt, completion = counts.prompt_tokens, counts.completion_tokens
        if completion is None and prompt is not None and prompt == counts.total_tokens:
            return prompt, 0
        return prompt, completion


class GoogleChat(Chat):
    """Google's copy of the format, where thinking shows only in the total."""

    def _totals(self, counts: _Counts) -> tuple[int | None, int | None]:
        if counts.prompt_tokens is None or counts.total_tokens is None:
            return super()._totals(counts)
        beyond_prompt = counts.total_tokens - counts.prompt_tokens
        return counts.prompt_tokens, max(counts.completion_tokens or 0, beyond_prompt)

    def usage(self, raw_usage: bytes) -> Usage:
        usage = super().usage(raw_usage)
        if _COUNTS.decode(raw_usage).total_tokens is None:
            return msgspec.structs.replace(usage, unproved="with no total, thinking is not counted")
        return usage


class Embeddings(Chat):
    def _totals(self, counts: _Counts) -> tuple[int | None, int | None]:
        prompt = counts.total_tokens if counts.prompt_tokens is None else counts.prompt_tokens
        return prompt, None if prompt is None else 0
