"""Estimates the most that a request can use, before it is sent and without a tokenizer.

A format spec's `bounds` function is given an `UnsentRequest`, and most build on `token_bounds`.
"""

import os
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.config.sections import HoldSettings
from tokenbook.model.periods import now_ms
from tokenbook.model.usage import STORED, ModelLimits, OutputBound, StoredInput, UsageBound
from tokenbook.providers.images import image_rule
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import bare_model_name
from tokenbook.wire.body import RequestBody
from tokenbook.wire.counts import MAX_COUNT, largest_count
from tokenbook.wire.decoding import EMPTY_OBJECT, LazyObject, short_name
from tokenbook.wire.output_cap import OutputSettings, with_fields
from tokenbook.wire.prompt_bound import PromptBound, fingerprint, prompt_bound
from tokenbook.wire.request import PromptLayout, RequestFields, RequestWithPrompt
from tokenbook.wire.request_options import field_value, request_options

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


def unknown_limits(model: str | None) -> ModelLimits:
    return ModelLimits(bare_model_name(model or ""))


def _form_counts(form: bytes) -> LazyObject:
    counts = {name.decode(): count.decode() for name, count in _FORM_COUNT.findall(form)}
    return LazyObject(msgspec.json.encode(counts))


class UnsentRequest(msgspec.Struct, dict=True):
    """A request that is about to be sent, whose prompt is measured on demand."""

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

    def __post_init__(self) -> None:
        fields, body, settings = self.fields, self.body, self.settings
        self._read = fields.body if isinstance(fields, RequestWithPrompt) else RequestBody(body)
        is_form = body.startswith(b"--")
        self._json = _form_counts(body) if is_form else self._read.fields
        by_default = fields.stream is None and settings is not None and settings.streams_by_default
        self.options = request_options(
            self._json,
            settings,
            self.provider,
            self.model_name,
            self.limits_of,
            self.path,
            fields.stream is True or by_default or self.path_streams,
            not (self.is_signed or is_form or self._json is EMPTY_OBJECT),
        )

    def field(self, path: str) -> Any:
        return field_value(self._json, self.settings, path)

    def count(self, *paths: str) -> int | None:
        """Return the largest positive count in these fields."""
        return largest_count(*map(self.field, paths))

    @cached_property
    def prompt(self) -> PromptBound:
        read = self._read
        return prompt_bound(read.content, image_rule(self.options.model.name), read.outline)

    @cached_property
    def stored(self) -> StoredInput | None:
        """Identifies the input whose size the request does not show."""
        layout = self.layout or _NO_LAYOUT
        has_ids = not self._json.views.keys().isdisjoint(layout.earlier + layout.stored_ids)
        if self.body and not (has_ids or self.prompt.stored):
            return None
        earlier = short_name(next(filter(None, map(self.field, layout.earlier)), None))
        named = [(path, value) for path in layout.stored_ids if (value := self._stored_id(path))]
        others = [identity for identity, _ in self.prompt.stored] + [*map(_encode_id, named)]
        if not self.body:  # It could not be read, so no other call says anything about it.
            return StoredInput(os.urandom(10).hex(), is_named=True)
        if not (earlier or others):
            return None
        model = self.options.model.name.encode(errors="replace")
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
    def output(self) -> OutputBound | None:
        output, window = self.options.output, self.options.model.context_tokens
        if not (output and self.settings):
            return None
        if self.settings.prompts and isinstance(prompts := self.field(self.settings.prompts), list):
            # Either several prompts, or the token ids of one.
            count = sum(not isinstance(prompt, int) for prompt in prompts) or 1
            output = replace(output, answers=min(output.answers * count, MAX_COUNT))
        # Many hosts reject a cap that does not fit in the context window beside the prompt.
        if window and output.highest_cap and not output.cap:
            room = window - self.prompt.text_tokens
            if room < output.highest_cap:
                can_be_capped = output.can_be_capped and room > output.thinking_budget
                return replace(output, can_be_capped=can_be_capped, highest_cap=max(room, 1))
        return output

    def with_output_cap(self, tokens: int, body: bytes | None = None) -> bytes | None:
        """Return the body with a cap of at most `tokens`, or None if that cannot be done.

        `body` is the one to change, if the request has been amended since it was read.
        """
        output = self.output
        if not (output and output.can_be_capped and tokens > output.thinking_budget):
            return None
        return with_fields(
            body or self.body, self.options.cap_fields, min(tokens, output.highest_cap or tokens)
        )


def token_bounds(request: UnsentRequest, is_spoken: bool = False) -> list[UsageBound]:
    """Return the bounds of a call that is billed by the token."""
    bounds = _input_bounds(request, is_spoken)
    context = bounds[0].context_tokens
    output, settings = request.output, request.settings
    if not (output and settings):
        return bounds
    media = request.options.media or settings.default_media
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
    return "search" in request.prompt.features or request.options.model.name.endswith(":online")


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
    stored = _most_stored_tokens(request) if request.stored and not is_spoken else 0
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
    assert request.stored is not None
    window = request.options.model.context_tokens or _UNKNOWN_CONTEXT_TOKENS
    sizes = [most for _, most in request.prompt.stored] + [None] * request.stored.is_named
    known, unknown = sum(filter(None, sizes)), sizes.count(None)
    if (chosen := request.guesses.unseen_input_tokens) is not None:
        return known + chosen * unknown
    # Some models bill an image as many more tokens than it takes up in the window.
    return max(known, window) if unknown else known


def _encode_id(value: object) -> bytes:
    return ascii(value).encode()
