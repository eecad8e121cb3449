"""The most that a request is likely to use, for each kind of API."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.config.sections import HoldSettings
from tokenbook.model.periods import now_ms, parse_call_time_ms
from tokenbook.model.usage import RequestBounds, UsageBound
from tokenbook.providers.registry import OPENAI_HOSTS
from tokenbook.wire.decoding import BAD_JSON, decode, short_name
from tokenbook.wire.prompt_size import prompt_size
from tokenbook.wire.request import RequestFields

_SEARCHES = 5
_TOKENS_AN_IMAGE_MADE = 8000
_PAGES = 100
_AUDIO_SECONDS = 600
_AUDIO_BYTES_A_SECOND = 4000
_AUDIO_TOKENS_A_SECOND = 32
_VIDEO_SECONDS = 20
_CACHE_SECONDS = 3600
_SHORTEST_CACHED_TOKENS = 1024
_LARGEST_COUNT = 10**9
_FORM_COUNT = re.compile(rb'name="(n|seconds)"\r\n\r\n(\d+)')


class _Limits(msgspec.Struct, gc=False):
    """Every field takes any type: a wrong one is the provider's to refuse."""

    model: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    max_gen_len: Any = None
    n: Any = None
    best_of: Any = None
    generation_config: Any = None
    gemini_config: Any = msgspec.field(default=None, name="generationConfig")
    bedrock_config: Any = msgspec.field(default=None, name="inferenceConfig")
    modalities: Any = None
    inference_geo: Any = None
    seconds: Any = None
    ttl: Any = None
    expire_time: Any = msgspec.field(default=None, name="expireTime")
    prompt: Any = None
    training_file: Any = None
    training_files: Any = None


class _BatchEntry(msgspec.Struct, gc=False):
    params: msgspec.Raw


class _Batch(msgspec.Struct, gc=False):
    requests: list[_BatchEntry]


_LIMITS, _BATCH = msgspec.json.Decoder(_Limits), msgspec.json.Decoder(_Batch)


def request_ceiling(
    provider: str, api: str, asked: RequestFields, body: bytes, guesses: HoldSettings
) -> RequestBounds:
    """`body` is uncompressed."""
    if api == "batch":
        return RequestBounds(list(_batch_bounds(provider, body, guesses)), "batch")
    limits = _limits_in(body)
    if api == "unknown" and (limits.training_file or limits.training_files):
        return RequestBounds(())
    if api in ("images", "speech", "transcription", "videos", "documents", "extraction"):
        return RequestBounds(_media_bounds(api, asked, limits, body, guesses), asked.tier)
    bounds = _token_bounds(provider, api, limits, body, guesses)
    return RequestBounds(bounds, asked.tier, short_name(limits.inference_geo))


def _limits_in(body: bytes) -> _Limits:
    if body.startswith(b"--"):
        return _Limits(**{name.decode(): count for name, count in _FORM_COUNT.findall(body)})
    try:
        return decode(_LIMITS, body)
    except BAD_JSON:
        return _Limits()


def _greatest(*given: Any) -> int | None:
    """Some providers read a count from text or a fraction too."""
    greatest = 0
    for value in given:
        if value is not None:
            with suppress(TypeError, ValueError, OverflowError):
                greatest = max(greatest, int(float(value)))
    return min(greatest, _LARGEST_COUNT) or None


def _output_limits(api: str, limits: _Limits) -> tuple[int | None, int, str]:
    """The cap of each answer, their number, and the media asked for, by the API's own names."""
    is_converse = api == "converse" or (api == "invoke_model" and limits.bedrock_config)
    if is_converse or api in ("generate_content", "interactions"):
        config = limits.gemini_config or limits.generation_config or limits.bedrock_config
        read = (config if isinstance(config, dict) else {}).get
        cap = _greatest(read("maxOutputTokens"), read("max_output_tokens"), read("maxTokens"))
        answers = _greatest(read("candidateCount"), read("candidate_count"))
        # Gemini's image models draw unasked, and its others have one rate for all output.
        media = read("responseModalities") or read("response_modalities") or "image"
        return cap, answers or 1, str(media)
    if api in ("responses", "decisions"):
        return _greatest(limits.max_output_tokens), 1, ""
    llamas_cap = limits.max_gen_len if api == "invoke_model" else None
    cap = _greatest(limits.max_tokens, limits.max_completion_tokens, llamas_cap)
    answers = _greatest(limits.n, limits.best_of) or 1
    if api == "completions" and isinstance(limits.prompt, list):  # Of prompts, or of one's tokens.
        answers *= sum(not isinstance(prompt, int) for prompt in limits.prompt) or 1
    return cap, min(answers, _LARGEST_COUNT), str(limits.modalities or "")


def _token_bounds(
    provider: str, api: str, limits: _Limits, body: bytes, guesses: HoldSettings
) -> list[UsageBound]:
    is_spoken = api in ("realtime", "live")
    # A turn is billed for the whole conversation, of which its message shows nothing.
    size = prompt_size(b"" if is_spoken else body, guesses)
    signs, context = size.signs, size.tokens + size.unseen_tokens
    inputs: tuple[str, ...] = ("input",)
    if "cache" in signs or (provider in OPENAI_HOSTS and context >= _SHORTEST_CACHED_TOKENS):
        inputs += ("cache_write", "cache_write_1h") if "long_cache" in signs else ("cache_write",)
    if is_spoken or "audio" in signs:
        inputs += ("input_audio",)
    # A live session may be billed by time alone.
    bounds = [
        UsageBound(inputs, size.tokens, context, False, not is_spoken),
        UsageBound(inputs, size.unseen_tokens, context, True),
    ]
    if api == "embeddings":
        return bounds
    if api == "cache":
        left_ms = (parse_call_time_ms(limits.expire_time) or 0) - now_ms()
        seconds = _greatest(str(limits.ttl).removesuffix("s"), left_ms // 1000) or _CACHE_SECONDS
        kept = (UsageBound(("storage",), b.quantity * seconds, context, b.is_guess) for b in bounds)
        return [*bounds, *kept]
    cap, answers, media = _output_limits(api, limits)
    outputs: tuple[str, ...] = ("output",)
    if is_spoken or "audio" in media.lower():
        outputs += ("output_audio",)
    if "image" in media.lower():
        outputs += ("output_image",)
    tokens = (cap or guesses.output_tokens) * answers
    bounds.append(UsageBound(outputs, tokens, context, not cap, not is_spoken))
    if "search" in signs:
        kinds = ("web_search", "web_search_preview", "grounded_prompt")
        bounds.append(UsageBound(kinds, _SEARCHES, context, True))
    if api == "live":
        bounds.append(UsageBound(("audio",), _AUDIO_SECONDS, 0, True))
    return bounds


def _media_bounds(
    api: str, asked: RequestFields, limits: _Limits, body: bytes, guesses: HoldSettings
) -> list[UsageBound]:
    """Such a model is billed by one measure or another, and has no rate for the rest."""
    if api in ("documents", "extraction"):
        kinds = (
            ("page",) if asked.mode == "standard" else ("page", "page_enhanced", "page_annotated")
        )
        return [UsageBound(kinds, asked.pages or _PAGES, 0, not asked.pages)]
    if api == "videos":
        return [UsageBound(("video",), _greatest(limits.seconds) or _VIDEO_SECONDS, 0, True)]
    if api == "images":
        made = (_greatest(limits.n) or 1) * _TOKENS_AN_IMAGE_MADE
        return [
            UsageBound(("input", "input_image"), _TOKENS_AN_IMAGE_MADE, 0, True),
            UsageBound(("output", "output_image"), made, 0, True),
        ]
    if api == "speech":
        characters = asked.characters or len(body)
        return [
            UsageBound(("characters", "input"), characters),
            UsageBound(("output", "output_audio"), 3 * characters, 0, True),
        ]
    seconds = max(len(body) // _AUDIO_BYTES_A_SECOND, _AUDIO_SECONDS)
    return [
        UsageBound(("audio",), seconds, 0, True),
        UsageBound(("input_audio",), seconds * _AUDIO_TOKENS_A_SECOND, 0, True),
        UsageBound(("output",), guesses.output_tokens, 0, True),
    ]


def _batch_bounds(provider: str, body: bytes, guesses: HoldSettings) -> Iterator[UsageBound]:
    """Only Anthropic's batches always carry their requests."""
    try:
        entries = decode(_BATCH, body).requests
    except BAD_JSON:
        return
    for entry in entries:
        request = bytes(entry.params)
        limits = _limits_in(request)
        for bound in _token_bounds(provider, "messages", limits, request, guesses):
            yield replace(bound, model=short_name(limits.model))
