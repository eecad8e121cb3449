"""The sums of OpenAI's chat usage object, and how other hosts' copies of it differ."""

import msgspec
from msgspec.structs import replace

from tokenbook.model.usage import Usage, UsageItem
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.wire.counts import Count, Seconds, check_total, token_usage, whole_seconds

# Their reasoning count is exact. Other hosts estimate it, at times above the whole output.
_EXACT_REASONING = ("openai", "azure", "upstage")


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
    # Other hosts' names for the details above.
    num_cached_tokens: Count | None = None
    prompt_cache_hit_tokens: Count | None = None
    cached_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    prompt_audio_seconds: Seconds | None = None


_COUNTS = msgspec.json.Decoder(_Counts, strict=False)
_NO_DETAILS = _Details()


def usable_reasoning(reasoning: int | None, output: int | None, provider: str) -> int | None:
    """An estimate that cannot be true is unknown. It does not touch the bill."""
    is_impossible = reasoning and output is not None and reasoning > output
    return None if is_impossible and provider not in _EXACT_REASONING else reasoning


def chat_usage(raw_usage: bytes, provider: str) -> Usage:
    counts = _COUNTS.decode(raw_usage)
    prompt = counts.prompt_tokens_details or _NO_DETAILS
    completion = counts.completion_tokens_details or _NO_DETAILS
    reasoning = completion.reasoning_tokens
    reasoning = counts.reasoning_tokens if reasoning is None else reasoning
    input_tokens, output_tokens, assumption = _totals(counts, prompt, reasoning, provider)
    unproved = check_total(counts.total_tokens, input_tokens, output_tokens)
    if provider in GOOGLE_HOSTS and not counts.total_tokens:
        unproved = "with no total, thinking is not counted"

    cached = (
        prompt.cached_tokens
        or counts.num_cached_tokens
        or counts.prompt_cache_hit_tokens
        or counts.cached_tokens
        or counts.cache_read_input_tokens
    )
    audio = prompt.audio_tokens
    if cached and audio and provider != "mistral":
        # Cached audio is counted both as cached and as audio, and no field says how much.
        audio = min(audio, max((input_tokens or 0) - cached, 0))
        assumption = "as many of the cached tokens as can be are taken to be text"
    usage = token_usage(
        input_tokens,
        {
            "cache_read": cached,
            "cache_write": prompt.cache_write_tokens or counts.cache_creation_input_tokens,
            "input_audio": audio,
        },
        output_tokens,
        {"output_audio": completion.audio_tokens, "output_image": completion.image_tokens},
        usable_reasoning(reasoning, output_tokens, provider),
        unproved=unproved,
        assumption=assumption,
    )
    if counts.prompt_audio_seconds and provider == "mistral":  # It bills audio by time.
        by_time = UsageItem("audio", whole_seconds(counts.prompt_audio_seconds))
        return replace(usage, items=(*(i for i in usage.items if i.kind != "input_audio"), by_time))
    return usage


def _totals(
    counts: _Counts, details: _Details, reasoning: int | None, provider: str
) -> tuple[int | None, int | None, str | None]:
    """The whole input and the whole output, and what had to be assumed."""
    prompt, completion, total = counts.prompt_tokens, counts.completion_tokens, counts.total_tokens
    if prompt is None:
        return None, completion, None
    if provider in GOOGLE_HOSTS and total:
        # Thinking is outside `completion_tokens`, and shows only in the total.
        return prompt, max(completion or 0, total - prompt), None
    if completion is None:
        return prompt, 0 if prompt == total else None, None
    outside = total - prompt - completion if total else None
    if outside == 0:
        return prompt, completion, None
    if provider == "xai":
        return prompt, completion + (reasoning or 0), None
    if provider == "mistral":
        return prompt + (details.audio_tokens or 0), completion, None
    if outside and outside == reasoning and provider != "openai":
        return (
            prompt,
            completion + outside,
            "by the total, reasoning is billed on top of the output",
        )
    return prompt, completion, None


def embedding_usage(raw_usage: bytes) -> Usage:
    counts = _COUNTS.decode(raw_usage)
    tokens = counts.prompt_tokens or counts.total_tokens
    tokens = counts.prompt_tokens if tokens is None else tokens
    output = None if tokens is None else 0
    return token_usage(
        tokens, {}, output, {}, None, unproved=check_total(counts.total_tokens, tokens)
    )
