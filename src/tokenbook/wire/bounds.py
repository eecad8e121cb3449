"""Estimates the most that a request can use, before it is sent and without a tokenizer.

A format spec's `bounds` function is given an `UnsentRequest`, and most build on `token_bounds`.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from tokenbook.config.sections import HoldSettings
from tokenbook.model.periods import now_ms
from tokenbook.model.usage import STORED, ModelLimits, OutputBound, StoredInput, UsageBound
from tokenbook.providers.images import image_rule
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import bare_model_name, reasons_by_default
from tokenbook.wire.body import RequestBody
from tokenbook.wire.counts import MAX_COUNT
from tokenbook.wire.decoding import EMPTY_OBJECT, LazyObject, dig, short_name
from tokenbook.wire.output_cap import OutputSettings, with_fields
from tokenbook.wire.prompt_bound import PromptBound, fingerprint, prompt_bound
from tokenbook.wire.request import PromptLayout, RequestFields, RequestWithPrompt

# The guess for audio whose length a request does not show.
AUDIO_SECONDS = 600
# The guess for an answer that neither the request nor the model's listing limits.
UNKNOWN_OUTPUT_TOKENS = 32_768
_SEARCHES = 5
_MIN_CACHED_TOKENS = 1024
_FORM_COUNT = re.compile(rb'name="(n|seconds)"\r\n\r\n(\d+)')

# The guess for what hosted tools fetch, and for earlier reasoning or turns that are not sent again.
UNSEEN_INPUT_TOKENS = 32_000
# The context window of a model whose own is not known.
_UNKNOWN_CONTEXT_TOKENS = 1_000_000
# Providers add instructions of their own for tools, and for features such as citations.
_TOOL_PREAMBLE_TOKENS, _FEATURE_PREAMBLE_TOKENS = 1000, 1500
_NO_LAYOUT = PromptLayout()
_NO_REASONING = ("none", "disabled", 0)


def unknown_limits(model: str | None) -> ModelLimits:
    return ModelLimits(bare_model_name(model or ""))


@lru_cache(maxsize=256)
def _top_level_names(paths: tuple[str, ...]) -> frozenset[str]:
    return frozenset(path.partition(".")[0] for path in paths)


class UnsentRequest(msgspec.Struct, dict=True):
    """A request that is about to be sent, whose top-level fields are decoded on demand."""

    provider: Provider
    fields: RequestFields
    # Uncompressed.
    body: bytes
    guesses: HoldSettings
    # None for an API whose output no cap applies to.
    settings: OutputSettings | None = None
    model_name: str | None = None
    limits_of: Callable[[str | None], ModelLimits] = unknown_limits
    path: str = ""
    path_streams: bool = False
    # Any change to the body would make the provider reject it.
    is_signed: bool = False
    layout: PromptLayout | None = None

    @cached_property
    def model(self) -> ModelLimits:
        return self.limits_of(self.model_name)

    @cached_property
    def _read(self) -> RequestBody:
        fields = self.fields
        return fields.body if isinstance(fields, RequestWithPrompt) else RequestBody(self.body)

    @cached_property
    def _json(self) -> LazyObject:
        if not self.body.startswith(b"--"):
            return self._read.fields
        counts = {name.decode(): count.decode() for name, count in _FORM_COUNT.findall(self.body)}
        return LazyObject(msgspec.json.encode(counts))

    def field(self, path: str) -> Any:
        """Return a field's value, which may be of any type, or None. A dot leads into an object."""
        name, _, inner = path.partition(".")
        if name not in self._json.views:
            return None
        value = self._json.value(name)
        value = dig(value, *inner.split(".")) if inner else value
        return self.settings.with_names(path, value) if self.settings else value

    def values(self, paths: tuple[str, ...]) -> list[Any]:
        """Return the values of those of the fields that are set. Most requests set none."""
        if _top_level_names(paths).isdisjoint(self._json.views):
            return []
        return [value for value in map(self.field, paths) if value is not None]

    def count(self, *paths: str) -> int | None:
        """Return the largest positive count in these fields."""
        return largest_count(*values) if (values := self.values(paths)) else None

    @cached_property
    def prompt(self) -> PromptBound:
        json, plain = self._read.outline
        return prompt_bound(json, image_rule(self.model.name), plain)

    @cached_property
    def stored(self) -> StoredInput | None:
        """Identifies the input whose size the request does not show."""
        layout = self.layout or _NO_LAYOUT
        if self.body and not (
            self.prompt.stored or self.values(layout.earlier + layout.stored_ids)
        ):
            return None
        earlier = short_name(next(filter(None, self.values(layout.earlier)), None))
        named = [(path, value) for path in layout.stored_ids if (value := self._stored_id(path))]
        others = [identity for identity, _ in self.prompt.stored] + [*map(_encode_id, named)]
        if not self.body:  # It could not be read, so no other call says anything about it.
            return StoredInput(os.urandom(10).hex(), is_named=True)
        if not (earlier or others):
            return None
        model = self.model.name.encode(errors="replace")
        # A prompt can be edited, and a conversation added to, unless a version is named.
        is_changeable = self.prompt.has_links or any(
            path not in layout.caches and not self.field(f"{path}.version") for path, _ in named
        )
        return StoredInput(
            fingerprint([model, *others, _encode_id(earlier)]),
            # A cache's name may begin with its project.
            earlier and "/".join(earlier.split("/")[-2:]),
            fingerprint([model, *others, _encode_id(None)]) if others else None,
            any(path in layout.stored for path, _ in named),
            bool(earlier or named),
            now_ms() if is_changeable else None,
        )

    def _stored_id(self, path: str) -> object:
        value = self.field(path)
        if isinstance(value, dict):
            return value.get("id") and (value["id"], value.get("version"))
        return value

    @cached_property
    def asks_for_reasoning(self) -> bool | None:
        """None if the request leaves it to the model."""
        asked = self.values(self.settings.effort + self.settings.thinking if self.settings else ())
        return any(value not in _NO_REASONING for value in asked) if asked else None

    @cached_property
    def asked_media(self) -> str:
        """The media that the request names for its output, in lower case."""
        asked = self.values(self.settings.media if self.settings else ())
        return " ".join(map(str, filter(None, asked))).lower() if asked else ""

    @property
    def has_fallback_caps(self) -> bool:
        return any(cap for _, cap in self.fields.fallback_models)

    @cached_property
    def _cap_fields(self) -> list[str]:
        """The fields to write a cap to. Empty if none can be written."""
        settings = self.settings
        is_fixed = self.is_signed or self.has_fallback_caps
        if not settings or is_fixed or self.body.startswith(b"--") or self._json is EMPTY_OBJECT:
            return []
        present = [path for path in settings.caps if self.field(path) is not None]
        if present:
            return present
        if settings.choose_cap:
            return list(filter(None, [settings.choose_cap(self.provider, self.model, self.path)]))
        nested = [path for path in settings.caps if self._json.has(path.rpartition(".")[0])]
        return [*nested, *settings.caps][:1]

    @cached_property
    def output(self) -> OutputBound | None:
        settings, model = self.settings, self.model
        if settings is None:
            return None
        cap = self.count(*settings.caps)
        if not cap and settings.allows_zero and self.field(settings.caps[0]) == 0:
            return OutputBound(1, model.max_output_tokens)
        answers, prompts = self.count(*settings.answers) or 1, self.field(settings.prompts)
        if isinstance(prompts, list):  # Either several prompts, or the token ids of one.
            answers *= sum(not isinstance(prompt, int) for prompt in prompts) or 1
        others = [self.limits_of(name) for name, _ in self.fields.fallback_models]
        longests = [each.max_output_tokens or 0 for each in (model, *others)]
        # Whichever model serves the call has to accept the cap.
        highest = cap or min(longests) or None
        if highest and not cap and model.context_tokens:
            # Many hosts reject a cap that does not fit in the context window beside the prompt.
            highest = min(highest, model.context_tokens - self.prompt.text_tokens)
        thinking = self.count(*settings.thinking) or 0
        reasons = self.asks_for_reasoning
        reasons = reasons_by_default(model.name) if reasons is None else reasons
        stream = self.fields.stream
        streams = stream is True or (stream is None and settings.streams_by_default)
        answers, streams = min(answers, MAX_COUNT), streams or self.path_streams
        if reasons and self.provider.quirks.reasons_beyond_cap:
            return OutputBound(None, None, thinking, True, answers, streams)
        return OutputBound(
            cap and max([cap, *(own or 0 for _, own in self.fields.fallback_models)]),
            max(longests) if all(longests) else None,
            thinking,
            reasons,
            answers,
            streams,
            bool(self._cap_fields) and (highest is None or highest > thinking),
            highest and max(highest, 1),
        )

    def with_output_cap(self, tokens: int, body: bytes | None = None) -> bytes | None:
        """Return the body with a cap of at most `tokens`, or None if that cannot be done.

        `body` is the one to change, if the request has been amended since it was read.
        """
        output = self.output
        if not (output and output.can_be_capped and tokens > output.thinking_budget):
            return None
        return with_fields(
            body or self.body, self._cap_fields, min(tokens, output.highest_cap or tokens)
        )


def largest_count(*values: Any) -> int | None:
    """Some providers accept a count as text or as a fraction, so those are read too."""
    largest = 0
    for value in values:
        if value is not None:
            with suppress(TypeError, ValueError, OverflowError):
                largest = max(largest, int(float(value)))
    return min(largest, MAX_COUNT) or None


def token_bounds(request: UnsentRequest, is_spoken: bool = False) -> list[UsageBound]:
    """Return the bounds of a call that is billed by the token."""
    bounds = _input_bounds(request, is_spoken)
    context = bounds[0].context_tokens
    output, settings = request.output, request.settings
    if not (output and settings):
        return bounds
    media = request.asked_media or settings.default_media
    outputs: tuple[str, ...] = ("output",)
    if is_spoken or "audio" in media:
        outputs += ("output_audio",)
    if "image" in media:
        outputs += ("output_image",)
    each = output.cap or request.guesses.output_tokens or output.longest or UNKNOWN_OUTPUT_TOKENS
    tokens = each * output.answers
    bounds.append(UsageBound(outputs, tokens, context, not output.cap, not is_spoken))
    if _searches(request):
        kinds = ("web_search", "web_search_preview", "grounded_prompt")
        bounds.append(UsageBound(kinds, _SEARCHES, context, True))
    return bounds


def _searches(request: UnsentRequest) -> bool:
    return "search" in request.prompt.features or request.model.name.endswith(":online")


def _input_bounds(request: UnsentRequest, is_spoken: bool) -> list[UsageBound]:
    """The input that the request shows, what it may lead to, and what it refers to."""
    prompt, quirks, chosen = request.prompt, request.provider.quirks, request.guesses
    features = prompt.features
    shown = 0 if is_spoken else prompt.tokens + _TOOL_PREAMBLE_TOKENS * ("tools" in features)
    fetches = _searches(request) or "server_tool" in features
    # A spoken turn is billed for the whole conversation, which its message does not show.
    recalls = is_spoken or features.get("reasoning_id", 0) > features.get("reasoning", 0)
    unseen = chosen.unseen_input_tokens
    guessed = (UNSEEN_INPUT_TOKENS if unseen is None else unseen) * (fetches + recalls)
    guessed += quirks.preamble_tokens + _FEATURE_PREAMBLE_TOKENS * ("instructions" in features)
    guessed += prompt.guessed_tokens
    stored = 0 if is_spoken else _most_stored_tokens(request)
    context = shown + guessed + stored
    kinds: tuple[str, ...] = ("input",)
    if "cache" in features or (quirks.writes_cache_unasked and context >= _MIN_CACHED_TOKENS):
        kinds += ("cache_write", "cache_write_1h") if "long_cache" in features else ("cache_write",)
    if is_spoken or "audio" in features:
        kinds += ("input_audio",)
    # A spoken session may be billed by time alone, so it does not need rates for tokens.
    bounds = [
        UsageBound(kinds, shown, context, False, not is_spoken),
        UsageBound(kinds, guessed, context, True),
    ]
    if request.stored and not is_spoken:
        caches = request.layout.caches if request.layout else ()
        is_cached = not request.stored.others_key and any(map(request.field, caches))
        kinds = ("cache_read", "cache_read_audio") if is_cached else kinds
        bounds.append(UsageBound((*kinds, STORED), stored, context, True))
    return bounds


def _most_stored_tokens(request: UnsentRequest) -> int:
    if request.stored is None:
        return 0
    window = request.model.context_tokens or _UNKNOWN_CONTEXT_TOKENS
    sizes = [most for _, most in request.prompt.stored] + [None] * request.stored.is_named
    known, unknown = sum(filter(None, sizes)), sizes.count(None)
    if (chosen := request.guesses.unseen_input_tokens) is not None:
        return known + chosen * unknown
    # Some models bill an image as many more tokens than it takes up in the window.
    return max(known, window) if unknown else known


def _encode_id(value: object) -> bytes:
    return ascii(value).encode()
