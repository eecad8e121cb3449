"""Describes what a call used, or may use, in the same terms for every provider."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

UsageStatus = Literal["final", "partial", "pending", "missing", "invalid", "none", "settled"]
CostStatus = Literal["priced", "estimated", "partial", "unknown"]

STANDARD_TIER = "standard"
# The status of a batch job whose results are rows of their own. It is never shown or counted.
SETTLED: Final = "settled"

# Among the kinds of a `UsageBound`, marks input whose size the request does not show.
STORED = "stored"

# Seconds of generated video, by its resolution. With no rate of its own, each is priced as `video`.
VIDEO_SIZE_KINDS = ("video_480p", "video_720p", "video_1080p", "video_4k")

_TOKEN_KINDS = ("input", "cache_", "output")
# The other kinds that are not priced per item: the quantity that a rate is for, and its label.
_UNITS = {
    "audio": (3600, "per hour"),
    "paused_audio": (3600, "per hour"),
    **dict.fromkeys(("video", "video_silent", *VIDEO_SIZE_KINDS), (1, "per second")),
    "characters": (1_000_000, "per 1M"),
    "storage": (3600 * 1_000_000, "per 1M token-hours"),
}


def is_token_kind(kind: str) -> bool:
    """Tiers and regions multiply token rates, but not fees."""
    return kind.startswith(_TOKEN_KINDS)


@lru_cache(maxsize=256)
def unit_of(kind: str) -> tuple[int, str]:
    return (1_000_000, "per 1M") if is_token_kind(kind) else _UNITS.get(kind, (1, "each"))


def whole_seconds(seconds: float) -> int:
    """A second that has begun is billed in full."""
    return math.ceil(seconds)


class UsageItem(msgspec.Struct, frozen=True, gc=False):
    """A billable quantity. The items of one call never overlap, so each is priced once."""

    kind: str
    quantity: int
    # The size of the prompt that this belongs to, which decides long-context rates. For
    # storage, whose quantity is in token-seconds, it is the tokens stored.
    context_tokens: int = 0
    # Set only if this part ran on a different model from the call's.
    model: str | None = None


class Usage(msgspec.Struct, frozen=True, gc=False):
    """A call's token totals for display, and its items for pricing. An unknown count is None."""

    items: tuple[UsageItem, ...] = ()
    input_tokens: int | None = None  # Includes cache reads and writes.
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None  # Includes reasoning.
    reasoning_tokens: int | None = None
    # Why the counts are only a lower bound.
    lower_bound_reason: str | None = None
    # What had to be assumed to split them into items.
    assumption: str | None = None


class UsageBound(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The most that a call is likely to use of one thing, judging by its request."""

    # It will be billed as one of these kinds. The most expensive is assumed.
    kinds: tuple[str, ...]
    quantity: int
    # The size of the prompt, which decides long-context rates.
    context_tokens: int = 0
    # True if the request sets no limit, so that the quantity is an estimate.
    is_guess: bool = False
    # True if the call cannot be priced without a rate for it.
    is_essential: bool = False
    # Set if another model than the call's is billed for it, as in a batch.
    model: str | None = None

    @property
    def is_output(self) -> bool:
        return self.kinds[:1] == ("output",)

    @property
    def is_stored(self) -> bool:
        return STORED in self.kinds


class StoredInput(msgspec.Struct, frozen=True, gc=False):
    """Identifies the input whose size a request does not show, so that earlier calls can tell."""

    # A hash of all of it, which the call's row keeps.
    key: str
    # The id of the response or the cache that the request continues, and a hash of the rest.
    earlier_id: str | None = None
    others_key: str | None = None
    # Each call's output is added to it, as in a conversation.
    grows: bool = False
    # Some of it is named by a field of the request, and so is not a file.
    is_named: bool = False
    # Set if it can change behind the same references, to when the call was asked for. Only a call
    # that ended after that shows the most that it can be.
    changeable_at_ms: int | None = None


class ModelLimits(msgspec.Struct, frozen=True, gc=False):
    """What is known of a model's sizes. None means unknown."""

    # The model's own name, behind any alias, deployment or gateway prefix.
    name: str = ""
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    reasons: bool = False


class OutputBound(msgspec.Struct, frozen=True, gc=False):
    """What limits the output of a request. The counts are tokens in each answer."""

    # The request's own cap, and the most that the model can write. None means none, or unknown.
    cap: int | None = None
    longest: int | None = None
    # A cap must be above this.
    thinking_budget: int = 0
    # Whether tokens may be billed that a stream does not show as it goes.
    reasons_unseen: bool = False
    answers: int = 1
    streams: bool = False
    # Whether the body's cap can be set or lowered, and the highest that the provider is known to
    # accept with this prompt.
    can_be_capped: bool = False
    highest_cap: int | None = None


class RequestBounds(msgspec.Struct, frozen=True, gc=False):
    """A request's bounds, tier and region. With no bounds, its cost cannot be estimated."""

    bounds: Sequence[UsageBound]
    tier: str | None = None
    region: str | None = None
    # None if the call has no output that a cap applies to.
    output: OutputBound | None = None
    # The other models that may serve the call, each with the bounds that apply if it does.
    fallbacks: Mapping[str, Sequence[UsageBound]] = {}
    stored: StoredInput | None = None
    # What the stored input counts as if the call ends without usage.
    likely_stored_tokens: int | None = None

    @property
    def stored_tokens(self) -> int:
        return sum(bound.quantity for bound in self.bounds if bound.is_stored)

    @property
    def shown_tokens(self) -> int:
        """The most input that the call can have besides what is stored."""
        inputs = (b for b in self.bounds if b.kinds[:1] == ("input",) and not b.is_stored)
        return sum(bound.quantity for bound in inputs)

    def models(self, requested: str | None) -> list[str | None]:
        """Every model that the call may be billed for. None stands for one that is not named."""
        named = requested, *self.fallbacks, *(bound.model for bound in self.bounds)
        return [*dict.fromkeys(filter(None, named))] or [None]

    def with_text_output(self) -> "RequestBounds":
        return self._changed(
            lambda bounds: [replace(b, kinds=("output",)) if b.is_output else b for b in bounds]
        )

    def with_stored_tokens(self, least: int, most: int) -> "RequestBounds":
        """The bounds if the stored input is known to have between these many tokens."""

        def narrowed(bounds: Sequence[UsageBound]) -> Iterator[UsageBound]:
            before = next((bound.quantity for bound in bounds if bound.is_stored), most)
            for bound in bounds:
                context = max(bound.context_tokens - before + most, 0)
                if bound.is_stored:
                    # Long-context rates that only a guess leads to must not cause a rejection.
                    known = context if most < before else max(context - most + least, 0)
                    yield replace(bound, quantity=least, context_tokens=known, is_guess=False)
                quantity = most - least if bound.is_stored else bound.quantity
                yield replace(bound, quantity=quantity, context_tokens=context)

        changed = self._changed(lambda bounds: [*narrowed(bounds)])
        return replace(changed, stored=None, likely_stored_tokens=least)

    def _changed(
        self, change: Callable[[Sequence[UsageBound]], Sequence[UsageBound]]
    ) -> "RequestBounds":
        fallbacks = {model: change(bounds) for model, bounds in self.fallbacks.items()}
        return replace(self, bounds=change(self.bounds), fallbacks=fallbacks)
