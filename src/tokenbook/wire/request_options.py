"""What a request's options say about its output. Most programs send the same ones in each call."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from tokenbook.model.usage import ModelLimits, OutputBound
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import reasons_by_default
from tokenbook.wire.counts import largest_count
from tokenbook.wire.decoding import LazyObject, dig, short_name
from tokenbook.wire.output_cap import OutputSettings
from tokenbook.wire.request import read_request

_NO_REASONING = ("none", "disabled", 0)
_COMMON_OPTIONS = ("models", "fallbacks", "inference_geo", "background")
# Longer options, such as those with a schema, are not remembered.
_MAX_KEPT_BYTES = 2048


def field_value(fields: LazyObject, settings: OutputSettings | None, path: str) -> Any:
    """Return a field's value, which may be of any type, or None. A dot leads into an object."""
    name, _, inner = path.partition(".")
    if name not in fields.views:
        return None
    value = fields.value(name)
    value = dig(value, *inner.split(".")) if inner else value
    return settings.with_names(path, value) if settings else value


class RequestOptions:
    """It is given only the options, so nothing here can depend on the prompt."""

    def __init__(
        self,
        json: bytes,
        settings: OutputSettings | None,
        provider: Provider,
        model_name: str | None,
        limits_of: Callable[[str | None], ModelLimits],
        path: str,
        streams: bool,
        can_change: bool,
    ) -> None:
        self._json, self._settings = LazyObject(json), settings
        self._fallbacks = read_request(json).fallback_models
        self.model = limits_of(model_name)
        self.region = short_name(self._json.value("inference_geo"))
        self.runs_in_background = bool(self._json.value("background"))
        # The media that the request names for its output, in lower case.
        self.media = ""
        # The fields to write a cap to. Empty if none can be written.
        self.cap_fields: list[str] = []
        # For one prompt, which takes up none of the context window.
        self.output: OutputBound | None = None
        if settings:
            self.media = " ".join(map(str, filter(None, self._values(*settings.media)))).lower()
            if can_change and not any(cap for _, cap in self._fallbacks):
                self.cap_fields = self._choose_cap_fields(settings, provider, path)
            self.output = self._output(settings, provider, limits_of, streams)

    def _values(self, *paths: str) -> list[Any]:
        values = (field_value(self._json, self._settings, path) for path in paths)
        return [value for value in values if value is not None]

    def _count(self, *paths: str) -> int | None:
        return largest_count(*self._values(*paths))

    def _choose_cap_fields(
        self, settings: OutputSettings, provider: Provider, url_path: str
    ) -> list[str]:
        if present := [path for path in settings.caps if self._values(path)]:
            return present
        if settings.choose_cap:
            return list(filter(None, [settings.choose_cap(provider, self.model, url_path)]))
        nested = [path for path in settings.caps if self._json.has(path.rpartition(".")[0])]
        return [*nested, *settings.caps][:1]

    def _output(
        self,
        settings: OutputSettings,
        provider: Provider,
        limits_of: Callable[[str | None], ModelLimits],
        streams: bool,
    ) -> OutputBound:
        model, fallbacks = self.model, self._fallbacks
        cap = self._count(*settings.caps)
        if not cap and settings.allows_zero and self._values(settings.caps[0]) == [0]:
            return OutputBound(1, model.max_output_tokens)
        others = [limits_of(name) for name, _ in fallbacks]
        longests = [each.max_output_tokens or 0 for each in (model, *others)]
        # Whichever model serves the call has to accept the cap.
        highest = cap or min(longests) or None
        thinking = self._count(*settings.thinking) or 0
        if asked := self._values(*settings.effort, *settings.thinking):
            reasons = any(value not in _NO_REASONING for value in asked)
        else:
            reasons = reasons_by_default(model.name)
        answers = self._count(*settings.answers) or 1
        if reasons and provider.quirks.reasons_beyond_cap:
            return OutputBound(None, None, thinking, True, answers, streams)
        return OutputBound(
            cap and max([cap, *(own or 0 for _, own in fallbacks)]),
            max(longests) if all(longests) else None,
            thinking,
            reasons,
            answers,
            streams,
            bool(self.cap_fields) and (highest is None or highest > thinking),
            highest,
        )


_kept_options = lru_cache(maxsize=1024)(RequestOptions)


@cache
def _option_names(settings: OutputSettings | None) -> frozenset[str]:
    paths: tuple[str, ...] = _COMMON_OPTIONS
    if settings:
        paths += settings.caps + settings.answers + settings.thinking + settings.effort
        paths += settings.media
    return frozenset(path.partition(".")[0] for path in paths)


def request_options(
    fields: LazyObject, settings: OutputSettings | None, *context: Any
) -> RequestOptions:
    """`context` is the rest of what `RequestOptions` takes."""
    json = fields.only(_option_names(settings))
    build = _kept_options if len(json) <= _MAX_KEPT_BYTES else RequestOptions
    return build(json, settings, *context)
