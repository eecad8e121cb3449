"""The sums of OpenAI's usage objects that count by medium: images, audio and Realtime."""

import msgspec

from tokenbook.model.usage import Usage, UsageItem
from tokenbook.wire.counts import (
    Count,
    InvalidCounts,
    Seconds,
    check_total,
    token_usage,
    whole_seconds,
)


class _ByMedium(msgspec.Struct, frozen=True, gc=False):
    text_tokens: Count | None = None
    audio_tokens: Count | None = None
    image_tokens: Count | None = None
    cached_image_tokens: Count | None = None
    cached_tokens: Count | None = None
    cached_tokens_details: "_ByMedium | None" = None
    reasoning_tokens: Count | None = None


class MediaCounts(_ByMedium, frozen=True):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    seconds: Seconds | None = None
    model: str | None = None
    # Images spell these in the plural, and audio in the singular.
    input_tokens_details: _ByMedium | None = None
    input_token_details: _ByMedium | None = None
    output_tokens_details: _ByMedium | None = None
    output_token_details: _ByMedium | None = None


MEDIA_COUNTS = msgspec.json.Decoder(MediaCounts, strict=False)
_NONE = _ByMedium()


def media_usage(
    counts: MediaCounts, output_medium: str | None = None, model: str | None = None
) -> Usage:
    """`output_medium` is what the output is if the counts do not split it."""
    if counts.seconds is not None and counts.input_tokens is None:
        return Usage((UsageItem("audio", whole_seconds(counts.seconds), 0, model),))
    given = counts.input_tokens_details or counts.input_token_details or _NONE
    made = counts.output_tokens_details or counts.output_token_details
    cached = given.cached_tokens or counts.cached_tokens or 0
    by_medium = given.cached_tokens_details or counts.cached_tokens_details
    cached_audio = (by_medium or _NONE).audio_tokens or 0
    cached_image = (
        (by_medium or _NONE).image_tokens or (by_medium or _NONE).cached_image_tokens or 0
    )
    input_parts = {
        "cache_read": cached - cached_audio - cached_image,
        "cache_read_audio": cached_audio,
        "cache_read_image": cached_image,
        "input_audio": (given.audio_tokens or 0) - cached_audio,
        "input_image": (given.image_tokens or 0) - cached_image,
    }
    if min(input_parts.values()) < 0:
        raise InvalidCounts("the cached tokens of a medium are more than its tokens")
    output_parts = {f"output_{output_medium}": counts.output_tokens} if output_medium else {}
    if made and (made.text_tokens or made.audio_tokens or made.image_tokens):
        output_parts = {"output_audio": made.audio_tokens, "output_image": made.image_tokens}
    unsplit = cached and not by_medium and (given.audio_tokens or given.image_tokens)
    return token_usage(
        counts.input_tokens,
        input_parts,
        counts.output_tokens,
        output_parts,
        (made or counts).reasoning_tokens,
        model=model,
        unproved=check_total(counts.total_tokens, counts.input_tokens, counts.output_tokens),
        assumption="the cached tokens are taken to be text" if unsplit else None,
    )
