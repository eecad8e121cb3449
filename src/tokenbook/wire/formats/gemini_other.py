"""Gemini's embeddings, its explicit caches, and the turns of its Live socket."""

from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.periods import parse_call_time_ms
from tokenbook.model.usage import Usage, UsageItem
from tokenbook.wire.counts import Count, NoCounts
from tokenbook.wire.decoding import ABSENT, decode, raw_or_none
from tokenbook.wire.formats.gemini_generate import GeminiTokenCounts, ModalityCount, gemini_usage
from tokenbook.wire.usage_reader import ENDS_NOW, UsageReader


class _Statistics(msgspec.Struct, gc=False):
    token_count: Count | None = None


class _Embedding(msgspec.Struct, gc=False):
    statistics: _Statistics | None = None


class _Prediction(msgspec.Struct, gc=False):
    embeddings: _Embedding | None = None


class _Reply(msgspec.Struct, rename="camel", gc=False):
    name: Any = None
    model: Any = None
    create_time: Any = None
    expire_time: Any = None
    predictions: list[_Prediction] | None = None
    usage_metadata: msgspec.Raw = ABSENT


class _Counts(GeminiTokenCounts, rename="camel"):
    prompt_token_details: list[ModalityCount] | None = None
    response_token_count: Count | None = None
    response_tokens_details: list[ModalityCount] | None = None


_REPLY = msgspec.json.Decoder(_Reply, strict=False)
_COUNTS = msgspec.json.Decoder(_Counts, strict=False)


class GeminiEmbeddingsReader(UsageReader):
    streams = False

    def read_whole(self, body: bytes) -> None:
        reply = decode(_REPLY, body)
        self.raw_usage = raw_or_none(reply.usage_metadata)
        # Vertex's :predict counts each text apart.
        statistics = [p.embeddings and p.embeddings.statistics for p in reply.predictions or ()]
        tokens = [each.token_count if each else None for each in statistics]
        if tokens and None not in tokens:
            self.raw_usage = b'{"promptTokenCount":%d}' % sum(filter(None, tokens))
        self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        given = _COUNTS.decode(raw_usage)
        counts = GeminiTokenCounts(
            prompt_token_count=given.prompt_token_count,
            total_token_count=given.total_token_count or given.prompt_token_count,
            prompt_tokens_details=given.prompt_tokens_details or given.prompt_token_details,
        )
        return gemini_usage(counts)


class CacheCreationReader(UsageReader):
    """Storage is tokens times hours. No reply states it, so it is taken from the cache's life."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        cache = decode(_REPLY, body)
        self.response_id, self.model = _cache_id(cache.name), cache.model
        self.created, self.expires_ms = cache.create_time, parse_call_time_ms(cache.expire_time)
        self.raw_usage = raw_or_none(cache.usage_metadata)
        self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        tokens = _COUNTS.decode(raw_usage).total_token_count
        created_ms = parse_call_time_ms(self.created)
        if tokens is None or created_ms is None or self.expires_ms is None:
            raise NoCounts
        seconds = max(self.expires_ms // 1000 - created_ms // 1000, 0)
        storage = UsageItem("storage", tokens * seconds, tokens)
        assumption = "the cache is taken to be kept until its last known expiry or its deletion"
        if self.context.provider == "vertex":  # It bills the creation as input too.
            items = UsageItem("input", tokens, tokens), storage
            return Usage(items, tokens, 0, 0, 0, assumption=assumption)
        return Usage((storage,), assumption=assumption)


class CacheChangeReader(UsageReader):
    """An update gives a cache a new end. A deletion, whose reply is empty, ends it now."""

    streams = False
    no_usage_note = "the creation of this cache was not seen"

    def read_whole(self, body: bytes) -> None:
        cache = decode(_REPLY, body)
        self.response_id, self.model = _cache_id(self.context.path), cache.model
        self.expires_ms = parse_call_time_ms(cache.expire_time) if cache.name else ENDS_NOW
        self.complete = True


def _cache_id(name: object) -> str | None:
    # Vertex names the project by its number in replies, and by its id in requests.
    return f"cachedContents/{name.rpartition('/')[2]}" if isinstance(name, str) else None


class LiveTurnReader(UsageReader):
    def matters(self, block: bytes) -> object:
        return not self.has_output or b'"usageMetadata"' in block

    def read_whole(self, body: bytes) -> None:
        self.has_output = True
        self.raw_usage = raw_or_none(decode(_REPLY, body).usage_metadata)
        self.ended = self.complete = self.raw_usage is not None

    def usage(self, raw_usage: bytes) -> Usage:
        given = _COUNTS.decode(raw_usage)
        counts = replace(
            given,
            candidates_token_count=given.response_token_count or given.candidates_token_count,
            candidates_tokens_details=given.response_tokens_details
            or given.candidates_tokens_details,
        )
        without_thoughts = (counts.prompt_token_count or 0) + (counts.candidates_token_count or 0)
        if counts.total_token_count == without_thoughts + (counts.tool_use_prompt_token_count or 0):
            # Here the total can leave out the thoughts.
            counts.total_token_count += counts.thoughts_token_count or 0
        assumption = "each turn of a Live session is taken to be billed in full"
        return replace(gemini_usage(counts), assumption=assumption)
