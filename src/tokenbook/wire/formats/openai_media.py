"""Images, transcription, speech and video."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage, UsageItem
from tokenbook.wire.counts import (
    Count,
    InvalidCounts,
    NoCounts,
    Seconds,
    check_total,
    combine,
    token_usage,
    whole_seconds,
)
from tokenbook.wire.decoding import ABSENT, decode, error_name, raw_or_none
from tokenbook.wire.formats.chat_counts import chat_usage
from tokenbook.wire.framing import NoEvents
from tokenbook.wire.usage_reader import ResponseContext, UsageReader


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


class _Reply(msgspec.Struct, gc=False):
    id: Any = None
    type: Any = None
    model: Any = None
    created: Any = None
    created_at: Any = None
    status: Any = None
    seconds: msgspec.Raw = ABSENT
    usage: msgspec.Raw = ABSENT
    svg_usage: msgspec.Raw = ABSENT
    error: Any = None


class _Length(msgspec.Struct, gc=False):
    characters: Count | None = None
    seconds: Count | None = None


_REPLY = msgspec.json.Decoder(_Reply)
_LENGTH = msgspec.json.Decoder(_Length, strict=False)
_find_marker = re.compile(rb'"(?:usage|error|[\w.]+\.(?:done|completed))"').search


class TranscriptionReader(UsageReader):
    _output_medium: str | None = None
    _svg_usage: bytes | None = None

    def __init__(self, scene: ResponseContext) -> None:
        super().__init__(scene)
        content_type = self.context.headers.get("content-type") or "json"
        if "json" not in content_type and "event-stream" not in content_type:
            self.framing = NoEvents  # Audio, plain text or subtitles.
            self.ended = self.complete = True

    def matters(self, block: bytes) -> object:
        return not self.has_output or _find_marker(block)

    def read_whole(self, body: bytes) -> None:
        self._read(decode(_REPLY, body))
        self.complete = True

    def read_event(self, data: bytes) -> None:
        if data != b"[DONE]":
            event = decode(_REPLY, data)
            self._read(event)
            self.has_output = True
            self.complete = self.complete or str(event.type).endswith((".done", ".completed"))
            self.ended = self.complete or bool(self.error)

    def _read(self, reply: _Reply) -> None:
        self.model = reply.model or self.model
        self.created = reply.created or reply.created_at
        self.raw_usage = raw_or_none(reply.usage) or self.raw_usage
        self._svg_usage = raw_or_none(reply.svg_usage) or self._svg_usage
        if reply.error:
            self.error = error_name(reply.error)

    def usage(self, raw_usage: bytes) -> Usage:
        if b'"prompt_tokens"' in raw_usage:  # Mistral and OpenRouter answer in chat's shape.
            return chat_usage(raw_usage, self.context.provider)
        usage = media_usage(MEDIA_COUNTS.decode(raw_usage), self._output_medium)
        if self._svg_usage:
            svg = MEDIA_COUNTS.decode(self._svg_usage)
            return combine(usage, media_usage(svg, model=svg.model))
        return usage


class ImagesReader(TranscriptionReader):
    _output_medium = "image"


class SpeechReader(TranscriptionReader):
    """A stream of events reports tokens. Raw audio reports nothing, and is billed by its text."""

    def __init__(self, scene: ResponseContext) -> None:
        super().__init__(scene)
        if "event-stream" not in (scene.headers.get("content-type") or ""):
            self.framing = NoEvents
            self.ended = self.complete = True
            if (characters := self.context.request.characters) is not None:
                self.raw_usage = b'{"characters":%d}' % characters

    def usage(self, raw_usage: bytes) -> Usage:
        if (characters := _LENGTH.decode(raw_usage).characters) is None:
            return super().usage(raw_usage)
        return Usage((UsageItem("characters", characters),))


class VideoReader(UsageReader):
    """A job, billed by the length of what it makes."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        job = decode(_REPLY, body)
        self.response_id, self.model, self.created = job.id, job.model, job.created_at
        self.running = job.status in ("queued", "in_progress")
        self.complete = not self.running
        self.finish_reason = job.status if self.complete else None
        self.error = error_name(job.error) if job.error else None
        if job.status == "completed" and (seconds := raw_or_none(job.seconds)):
            self.raw_usage = b'{"seconds":%b}' % seconds

    def usage(self, raw_usage: bytes) -> Usage:
        if (seconds := _LENGTH.decode(raw_usage).seconds) is None:
            raise NoCounts
        assumption = "the video's whole length is taken to be billed, at one rate for every size"
        return Usage((UsageItem("video", seconds),), assumption=assumption)
