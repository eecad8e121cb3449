"""Images, transcription, speech and video."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage, UsageItem
from tokenbook.wire.counts import Count, NoCounts, combine
from tokenbook.wire.decoding import ABSENT, decode, present
from tokenbook.wire.format import Format, ResponseContext
from tokenbook.wire.formats.chat_counts import chat_usage
from tokenbook.wire.formats.media_counts import MEDIA_COUNTS, media_usage
from tokenbook.wire.framing import NoEvents
from tokenbook.wire.names import error_name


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


class Transcription(Format):
    _output_medium: str | None = None
    _svg_usage: bytes | None = None

    def __init__(self, scene: ResponseContext) -> None:
        super().__init__(scene)
        content_type = self.scene.headers.get("content-type") or "json"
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
        self.raw_usage = present(reply.usage) or self.raw_usage
        self._svg_usage = present(reply.svg_usage) or self._svg_usage
        if reply.error:
            self.error = error_name(reply.error)

    def usage(self, raw_usage: bytes) -> Usage:
        if b'"prompt_tokens"' in raw_usage:  # Mistral and OpenRouter answer in chat's shape.
            return chat_usage(raw_usage, self.scene.provider)
        usage = media_usage(MEDIA_COUNTS.decode(raw_usage), self._output_medium)
        if self._svg_usage:
            svg = MEDIA_COUNTS.decode(self._svg_usage)
            return combine(usage, media_usage(svg, model=svg.model))
        return usage


class Images(Transcription):
    _output_medium = "image"


class Speech(Transcription):
    """A stream of events reports tokens. Raw audio reports nothing, and is billed by its text."""

    def __init__(self, scene: ResponseContext) -> None:
        super().__init__(scene)
        if "event-stream" not in (scene.headers.get("content-type") or ""):
            self.framing = NoEvents
            self.ended = self.complete = True
            if (characters := self.scene.request.characters) is not None:
                self.raw_usage = b'{"characters":%d}' % characters

    def usage(self, raw_usage: bytes) -> Usage:
        if (characters := _LENGTH.decode(raw_usage).characters) is None:
            return super().usage(raw_usage)
        return Usage((UsageItem("characters", characters),))


class Video(Format):
    """A job, billed by the length of what it makes."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        job = decode(_REPLY, body)
        self.response_id, self.model, self.created = job.id, job.model, job.created_at
        self.running = job.status in ("queued", "in_progress")
        self.complete = not self.running
        self.finish_reason = job.status if self.complete else None
        self.error = error_name(job.error) if job.error else None
        if job.status == "completed" and (seconds := present(job.seconds)):
            self.raw_usage = b'{"seconds":%b}' % seconds

    def usage(self, raw_usage: bytes) -> Usage:
        if (seconds := _LENGTH.decode(raw_usage).seconds) is None:
            raise NoCounts
        assumption = "the video's whole length is taken to be billed, at one rate for every size"
        return Usage((UsageItem("video", seconds),), assumption=assumption)
