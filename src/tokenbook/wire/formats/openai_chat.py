"""OpenAI's Chat Completions, legacy Completions and embeddings, and the hosts that copy them."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.decoding import ABSENT, decode, error_name, normalize_tier, raw_or_none
from tokenbook.wire.formats.chat_counts import chat_usage, embedding_usage
from tokenbook.wire.usage_reader import UsageReader


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None
    delta: dict[str, Any] | None = None
    text: Any = None

    def has_output(self) -> bool:
        delta = self.delta or {}
        return bool(self.text) or any(value for name, value in delta.items() if name != "role")


class _Groq(msgspec.Struct, gc=False):
    usage: msgspec.Raw = ABSENT


class _Reply(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    created: Any = None
    service_tier: Any = None
    choices: list[_Choice] | None = None
    usage: msgspec.Raw = ABSENT
    x_groq: _Groq | None = None
    cost: msgspec.Raw = ABSENT
    error: Any = None

    def raw_usage(self) -> bytes | None:
        return raw_or_none(self.usage) or (raw_or_none(self.x_groq.usage) if self.x_groq else None)


_REPLY = msgspec.json.Decoder(_Reply)
_find_marker = re.compile(rb'"(?:usage|finish_reason|error)"\s*:\s*[^n\s]').search


class ChatReader(UsageReader):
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
        if chunk.raw_usage():
            self._usage_is_closing = bool(self.finish_reason or self.error)
            self.usage_only = not chunk.choices and not chunk.error
            self.complete = self.usage_only and self._usage_is_closing
        self.ended = self.ended or bool(chunk.error)

    def read_end(self, cut: bool) -> None:
        self.complete = self.complete or (self._usage_is_closing and not cut)

    def _read(self, reply: _Reply) -> None:
        self.response_id = reply.id or self.response_id
        self.model = reply.model or self.model
        self.created = self.created or reply.created
        self.tier = normalize_tier(reply.service_tier) or self.tier
        self.raw_usage = reply.raw_usage() or self.raw_usage
        if reply.cost is not ABSENT:
            self.raw_cost = raw_or_none(reply.cost) or self.raw_cost
        for choice in reply.choices or ():
            self.finish_reason = self.finish_reason or choice.finish_reason
        if reply.error:
            self.error = error_name(reply.error)

    def usage(self, raw_usage: bytes) -> Usage:
        return chat_usage(raw_usage, self.context.provider)


class EmbeddingsReader(ChatReader):
    def usage(self, raw_usage: bytes) -> Usage:
        return embedding_usage(raw_usage)
