"""Reads the usage attributes of an OpenTelemetry GenAI span. Each library spells them differently.

A span is not an API that requests are sent to, so this module has a reader but no spec.
"""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from tokenbook.model.usage import Usage, UsageItem, whole_seconds
from tokenbook.wire.counts import Count, InvalidCounts, Seconds, token_usage
from tokenbook.wire.usage_reader import ResponseContext, UsageReader


def _usage(*names: str) -> tuple[str, ...]:
    return tuple(f"gen_ai.usage.{name}" for name in names)


# The spellings of each count, newest first.
# fmt: off
_SPELLINGS = {
    "input": _usage("input_tokens", "prompt_tokens"),
    "output": _usage("output_tokens", "completion_tokens"),
    "total": (*_usage("total_tokens"), "llm.usage.total_tokens"),
    "reads": _usage("cache_read.input_tokens", "cache_read_input_tokens", "input_tokens.cached",
                    "cached_tokens", "details.cache_read_tokens"),
    "writes": _usage("cache_write.input_tokens", "cache_creation.input_tokens",
                     "cache_creation_input_tokens", "cache_write_input_tokens",
                     "details.cache_write_tokens"),
    "short_writes": ("anthropic.usage.cache_creation.ephemeral_5m_input_tokens",),
    "long_writes": ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
                    *_usage("details.ephemeral_1h_input_tokens")),
    "reasoning": (*_usage("reasoning.output_tokens", "reasoning_tokens", "output_tokens.reasoning",
                          "details.reasoning_tokens", "details.thoughts_tokens"),
                  "llm.usage.reasoning_tokens"),
    "input_audio": _usage("details.input_audio_tokens"),
    "cached_audio": _usage("details.cache_audio_read_tokens"),
    "output_audio": _usage("details.output_audio_tokens"),
    "seconds": _usage("details.audio_seconds"),
    "searches": _usage("details.web_search_requests"),
}
# fmt: on
USAGE_ATTRIBUTES = frozenset(name for names in _SPELLINGS.values() for name in names)
# These libraries are known to include the cache in the input, and reasoning in the output.
_INCLUSIVE_LIBRARIES = ("com.anthropic.sdk.python", "pydantic-ai")
_MAX_DIGITS = 20


class _Counts(msgspec.Struct, gc=False):
    input: Count | None = None
    output: Count | None = None
    total: Count | None = None
    reads: Count = 0
    writes: Count = 0
    short_writes: Count | None = None
    long_writes: Count | None = None
    reasoning: Count | None = None
    input_audio: Count = 0
    cached_audio: Count = 0
    output_audio: Count = 0
    seconds: Seconds | None = None
    searches: Count = 0


def usage_json(attributes: Mapping[str, object]) -> bytes | None:
    """Return the usage attributes as JSON. A string too long to be a count is cut short."""
    usage_attributes = {
        name: value[:_MAX_DIGITS] if isinstance(value, str) else value
        for name, value in attributes.items()
        if name in USAGE_ATTRIBUTES and value is not None
    }
    return msgspec.json.encode(usage_attributes) if usage_attributes else None


class SpanUsageReader(UsageReader):
    """Reads the JSON that `usage_json` returns."""

    streams = False
    no_usage_note = "the span has no usage"

    def __init__(self, context: ResponseContext, api: str = "chat", library: str = "") -> None:
        super().__init__(context)
        self.is_embedding, self._makes_images = api == "embeddings", api == "images"
        self._library = library
        self.complete = True

    def read_whole(self, body: bytes) -> None:
        self.raw_usage = body

    def usage(self, raw_usage: bytes) -> Usage:
        usage_attributes = msgspec.json.decode(raw_usage)
        spelled = {
            count: usage_attributes[name]
            for count, names in _SPELLINGS.items()
            for name in reversed(names)
            if name in usage_attributes
        }
        counts = msgspec.convert(spelled, _Counts, strict=False)
        if counts.seconds is not None and not counts.input:
            return Usage((UsageItem("audio", whole_seconds(counts.seconds)),))
        assumptions: list[str] = []
        input_tokens = self._input(counts, assumptions)
        output_tokens = self._output(counts, assumptions)
        audio, images = {"output_audio": counts.output_audio}, {"output_image": output_tokens}
        adds_up = counts.total == (counts.input or 0) + (counts.output or 0)
        usage = token_usage(
            input_tokens,
            _input_parts(counts, assumptions),
            output_tokens,
            images if self._makes_images else audio,
            counts.reasoning,
            total=None if adds_up else counts.total,
            fees={"web_search": counts.searches},
        )
        if self.error:
            usage = replace(usage, lower_bound_reason="the span ended in an error")
        return replace(usage, assumption="; ".join(assumptions) or None)

    def _input(self, counts: _Counts, assumptions: list[str]) -> int | None:
        cached = counts.reads + counts.writes
        always_includes_cache = self.context.provider.quirks.span_input_includes_cache
        if counts.input is None or not cached or always_includes_cache:
            return counts.input
        if counts.input < cached or counts.total == counts.input + cached + (counts.output or 0):
            return counts.input + cached
        if self._library not in _INCLUSIVE_LIBRARIES:
            assumptions.append("the span's input count is assumed to include the cache")
        return counts.input

    def _output(self, counts: _Counts, assumptions: list[str]) -> int | None:
        if counts.output is None:
            # Pydantic AI leaves out a count of zero.
            is_zero = self._library == "pydantic-ai" and self.finish_reason
            return 0 if counts.input is not None and (is_zero or self.is_embedding) else None
        is_apart = self.context.provider.quirks.chat_reasoning in ("left_out", "only_in_total")
        if not is_apart or self._library in _INCLUSIVE_LIBRARIES:
            return counts.output
        # This provider's own responses leave reasoning out of the output, and a span may copy that.
        reasoning = counts.reasoning or 0
        if counts.total and counts.input is not None:
            is_outside = counts.total == counts.input + counts.output + reasoning
            return counts.output + reasoning * is_outside
        if reasoning > counts.output:
            return counts.output + reasoning
        if not self.is_embedding:
            assumptions.append("the span's output count is assumed to include reasoning")
        return counts.output


def _input_parts(counts: _Counts, assumptions: list[str]) -> dict[str, int]:
    long_writes = counts.long_writes or 0
    if counts.writes > long_writes + (counts.short_writes or 0):
        assumptions.append("cache writes of unstated lifetime are assumed to be short-lived")
    parts = {
        "cache_read": counts.reads - counts.cached_audio,
        "cache_read_audio": counts.cached_audio,
        "cache_write": counts.writes - long_writes,
        "cache_write_1h": long_writes,
        "input_audio": counts.input_audio - counts.cached_audio,
    }
    if min(parts.values()) < 0:
        raise InvalidCounts("a part of the cached tokens is more than the whole")
    return parts
