"""OpenAI's APIs for images, transcription, speech and video, which count usage by medium."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.usage import VIDEO_SIZE_KINDS, Usage, UsageBound, UsageItem, whole_seconds
from tokenbook.wire.bounds import AUDIO_SECONDS, UnsentRequest
from tokenbook.wire.counts import (
    MAX_COUNT,
    Count,
    InvalidCounts,
    NoCounts,
    Seconds,
    combine,
    largest_count,
    token_usage,
)
from tokenbook.wire.decoding import ABSENT, LazyObject, decode, raw_or_none
from tokenbook.wire.formats.openai_chat import chat_usage
from tokenbook.wire.framing import NoEvents
from tokenbook.wire.request import RequestFields
from tokenbook.wire.spec import ID, LIKELY, ApiSpec, KeyRoute, MeteredRoute, stored_if_named_by_id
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
    """The usage object of the image, audio and Realtime APIs."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    seconds: Seconds | None = None
    model: str | None = None
    # The image APIs spell these names in the plural, and the audio APIs in the singular.
    input_tokens_details: _ByMedium | None = None
    input_token_details: _ByMedium | None = None
    output_tokens_details: _ByMedium | None = None
    output_token_details: _ByMedium | None = None


MEDIA_COUNTS = msgspec.json.Decoder(MediaCounts, strict=False)
_NONE = _ByMedium()


def media_usage(
    counts: MediaCounts, output_medium: str | None = None, model: str | None = None
) -> Usage:
    """`output_medium` applies to the whole output, unless the counts split it by medium."""
    if counts.seconds is not None and counts.input_tokens is None:
        return Usage((UsageItem("audio", whole_seconds(counts.seconds), 0, model),))
    inputs = counts.input_tokens_details or counts.input_token_details or _NONE
    outputs = counts.output_tokens_details or counts.output_token_details
    cached = inputs.cached_tokens or counts.cached_tokens or 0
    by_medium = inputs.cached_tokens_details or counts.cached_tokens_details
    cached_media = by_medium or _NONE
    cached_audio = cached_media.audio_tokens or 0
    cached_image = cached_media.image_tokens or cached_media.cached_image_tokens or 0
    input_parts = {
        "cache_read": cached - cached_audio - cached_image,
        "cache_read_audio": cached_audio,
        "cache_read_image": cached_image,
        "input_audio": (inputs.audio_tokens or 0) - cached_audio,
        "input_image": (inputs.image_tokens or 0) - cached_image,
    }
    if min(input_parts.values()) < 0:
        raise InvalidCounts("the cached tokens of a medium are more than its tokens")
    output_parts = {f"output_{output_medium}": counts.output_tokens} if output_medium else {}
    if outputs and (outputs.text_tokens or outputs.audio_tokens or outputs.image_tokens):
        output_parts = {"output_audio": outputs.audio_tokens, "output_image": outputs.image_tokens}
    unsplit = cached and not by_medium and (inputs.audio_tokens or inputs.image_tokens)
    return token_usage(
        counts.input_tokens,
        input_parts,
        counts.output_tokens,
        output_parts,
        (outputs or counts).reasoning_tokens,
        total=counts.total_tokens,
        model=model,
        assumption="the cached tokens are assumed to be text" if unsplit else None,
    )


class _Response(msgspec.Struct, gc=False):
    id: Any = None
    type: Any = None
    model: Any = None
    created: Any = None
    created_at: Any = None
    status: Any = None
    seconds: msgspec.Raw = ABSENT
    usage: msgspec.Raw = ABSENT
    svg_usage: msgspec.Raw = ABSENT
    data: msgspec.Raw = ABSENT
    duration: msgspec.Raw = ABSENT
    error: Any = None


class _Length(msgspec.Struct, gc=False):
    characters: Count | None = None
    seconds: Count | None = None
    images: Count | None = None


_RESPONSE = msgspec.json.Decoder(_Response)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_LENGTH = msgspec.json.Decoder(_Length, strict=False)


class TranscriptionReader(UsageReader):
    """Reads a transcription, which reports either tokens or seconds."""

    find_marker = re.compile(rb'"(?:usage|error|[\w.]+\.(?:done|completed))"').search
    _output_medium: str | None = None
    _svg_usage: bytes | None = None

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        content_type = self.context.headers.get("content-type") or "json"
        if "json" not in content_type and "event-stream" not in content_type:
            self.framing = NoEvents  # Audio, plain text or subtitles.
            self.ended = self.complete = True

    def read_whole(self, body: bytes) -> None:
        self._read(decode(_RESPONSE, body))
        self.complete = True

    def read_event(self, data: bytes) -> None:
        if data != b"[DONE]":
            event = decode(_RESPONSE, data)
            self._read(event)
            self.has_output = True
            self.complete = self.complete or str(event.type).endswith((".done", ".completed"))
            self.ended = self.complete or bool(self.error)

    def _read(self, response: _Response) -> None:
        self.model = response.model or self.model
        self.created = response.created or response.created_at
        self.raw_usage = raw_or_none(response.usage) or self.raw_usage
        self._svg_usage = raw_or_none(response.svg_usage) or self._svg_usage
        if response.error:
            self.fail(response.error)
        states_duration = self.context.provider.quirks.least_audio_seconds is not None
        if states_duration and not self.raw_usage and (duration := raw_or_none(response.duration)):
            self.raw_usage = b'{"seconds":%b}' % duration

    def usage(self, raw_usage: bytes) -> Usage:
        if b'"prompt_tokens"' in raw_usage:  # Mistral and OpenRouter report chat's usage object.
            return chat_usage(raw_usage, self.context.provider.quirks)
        counts = MEDIA_COUNTS.decode(raw_usage)
        if counts.seconds is not None and (
            least := self.context.provider.quirks.least_audio_seconds
        ):
            counts = replace(counts, seconds=max(counts.seconds, least))
        usage = media_usage(counts, self._output_medium)
        if self._svg_usage:
            svg = MEDIA_COUNTS.decode(self._svg_usage)
            return combine(usage, media_usage(svg, model=svg.model))
        return usage


class ImagesReader(TranscriptionReader):
    """Reads generated or edited images. Without a usage object, they are billed by their number."""

    _output_medium = "image"
    _assumption: str | None = "each image is assumed to cost the same at any size and quality"

    def _read(self, response: _Response) -> None:
        super()._read(response)
        if not (self.raw_usage or self.context.provider.quirks.bills_images_by_tokens):
            data = raw_or_none(response.data) or b""
            self._count(len(_ITEMS.decode(data)) if data.startswith(b"[") else 0)

    def _count(self, images: int) -> None:
        self.raw_usage = b'{"images":%d}' % images if images else None

    def usage(self, raw_usage: bytes) -> Usage:
        if not raw_usage.startswith(b'{"images":') or b"," in raw_usage:
            return super().usage(raw_usage)
        if not (images := _LENGTH.decode(raw_usage).images):
            raise NoCounts
        return Usage((UsageItem("image_generation", images),), assumption=self._assumption)


class SpeechReader(TranscriptionReader):
    """Reads speech. Events report tokens, while raw audio is billed by the request's text."""

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        if "event-stream" not in (context.headers.get("content-type") or ""):
            self.framing = NoEvents
            self.ended = self.complete = True
            if (characters := self.context.request.characters) is not None:
                self.raw_usage = b'{"characters":%d}' % characters

    def usage(self, raw_usage: bytes) -> Usage:
        if (characters := _LENGTH.decode(raw_usage).characters) is None:
            return super().usage(raw_usage)
        return Usage((UsageItem("characters", characters),))


class VideoReader(UsageReader):
    """Reads a video job, which is billed by the length of the video."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        job = decode(_RESPONSE, body)
        self.response_id, self.model, self.created = job.id, job.model, job.created_at
        self.running = job.status in ("queued", "in_progress")
        self.complete = not self.running
        self.finish_reason = job.status if self.complete else None
        if job.error:
            self.fail(job.error)
        if job.status == "completed" and (seconds := raw_or_none(job.seconds)):
            self.raw_usage = b'{"seconds":%b}' % seconds

    def usage(self, raw_usage: bytes) -> Usage:
        if (seconds := _LENGTH.decode(raw_usage).seconds) is None:
            raise NoCounts
        assumption = "the video's whole length is assumed to be billed, at one rate for every size"
        return Usage((UsageItem("video", seconds),), assumption=assumption)


_TOKENS_PER_IMAGE = 8000
_AUDIO_BYTES_PER_SECOND = 4000
_AUDIO_TOKENS_PER_SECOND = 32
_VIDEO_SECONDS = 20
# The length of a video from Google, if the request gives none.
_VEO_SECONDS = 8

# A model is billed by only one of the measures in these bounds, and has no rate for the rest.


def _image_bounds(request: UnsentRequest) -> list[UsageBound]:
    images = request.count("n", "imageGenerationConfig.numberOfImages") or 1
    output_tokens = images * _TOKENS_PER_IMAGE
    return [
        UsageBound(("image_generation",), images, 0, True),
        UsageBound(("input", "input_image"), _TOKENS_PER_IMAGE, 0, True),
        UsageBound(("output", "output_image"), output_tokens, 0, True),
    ]


def _transcription_bounds(request: UnsentRequest) -> list[UsageBound]:
    seconds = max(len(request.body) // _AUDIO_BYTES_PER_SECOND, AUDIO_SECONDS)
    return [
        UsageBound(("audio",), seconds, 0, True),
        UsageBound(("input_audio",), seconds * _AUDIO_TOKENS_PER_SECOND, 0, True),
        UsageBound(("output",), request.guesses.output_tokens or 8192, 0, True),
    ]


def _speech_bounds(request: UnsentRequest) -> list[UsageBound]:
    characters = request.fields.characters or len(request.body)
    return [
        UsageBound(("characters", "input"), characters),
        UsageBound(("output", "output_audio"), 3 * characters, 0, True),
    ]


def _video_bounds(request: UnsentRequest) -> list[UsageBound]:
    kind, seconds = request.fields.billed or ("video", request.count("seconds") or _VIDEO_SECONDS)
    return [UsageBound((kind, "video"), seconds, 0, True)]


def _read_video_length(request: RequestFields, fields: Mapping[str, Any]) -> RequestFields:
    """Read Google's `parameters`, or xAI's fields. OpenAI's response states the length itself."""
    options = fields.get("parameters")
    options = options if isinstance(options, dict) else fields
    seconds = largest_count(options.get("durationSeconds"), options.get("duration"))
    if not (seconds := seconds or (_VEO_SECONDS if "instances" in fields else None)):
        return request
    videos = largest_count(options.get("sampleCount")) or 1
    kind = f"video_{options.get('resolution')}".lower()
    kind = kind if kind in VIDEO_SIZE_KINDS else "video"
    # Video without sound costs less, and no list has its price.
    kind = "video_silent" if options.get("generateAudio") is False else kind
    return replace(request, billed=(kind, min(seconds * videos, MAX_COUNT)))


def _no_details(request: RequestFields, fields: Mapping[str, Any]) -> RequestFields:
    """Having this function makes a spec read the usual fields from a form as well as from JSON."""
    return request


def _count_characters(request: RequestFields, fields: Mapping[str, Any]) -> RequestFields:
    text = fields.get("input")
    return replace(request, characters=len(text)) if isinstance(text, str) else request


def has_input_and_output(usage: LazyObject) -> bool:
    """A free request to count tokens is answered with the input alone."""
    return usage.has_all("input_tokens", "output_tokens")


def _match_images(response: LazyObject) -> float:
    if not response.has("usage"):
        return LIKELY * response.has_all("data", "created")
    is_unlabeled_list = response.has("data") and not response.has("object")
    return is_unlabeled_list or response.text("type").startswith("image_")


def _is_image_usage(usage: LazyObject) -> bool:
    is_by_medium = usage.inner("input_tokens_details").has("image_tokens", "text_tokens")
    return is_by_medium and has_input_and_output(usage)


def _is_transcription(response: LazyObject) -> bool:
    has_its_usage = response.inner("usage").has("type", "seconds", "prompt_audio_seconds")
    return has_its_usage and response.has("text")


IMAGES = ApiSpec(
    name="images",
    reader=ImagesReader,
    routes=(MeteredRoute("POST", r"/images(/(generations|edits|variations))?"),),
    read_details=_no_details,
    bounds=_image_bounds,
    output=None,
    match_response=_match_images,
    match_usage=_is_image_usage,
    is_separate_work=True,
)
TRANSCRIPTION = ApiSpec(
    name="transcription",
    reader=TranscriptionReader,
    routes=(MeteredRoute("POST", r"/audio/(transcriptions|translations)"),),
    read_details=_no_details,
    bounds=_transcription_bounds,
    output=None,
    match_response=_is_transcription,
    match_usage=lambda usage: usage.text("type") in ("tokens", "duration"),
    is_separate_work=True,
)
SPEECH = ApiSpec(
    name="speech",
    reader=SpeechReader,
    routes=(MeteredRoute("POST", r"/audio/speech"),),
    references={"voice": stored_if_named_by_id},
    read_details=_count_characters,
    bounds=_speech_bounds,
    output=None,
    is_separate_work=True,
)
VIDEOS = ApiSpec(
    name="videos",
    reader=VideoReader,
    routes=(
        MeteredRoute("POST", r"/videos"),
        MeteredRoute("POST", rf"/videos/(edits|extensions|{ID}/remix)", grant="stored"),
        MeteredRoute("GET", rf"/videos/{ID}", creates=False),
    ),
    key_routes=(KeyRoute("GET DELETE", r"/videos(/.+)?", "stored"),),
    references=dict.fromkeys(("video", "inputreference"), stored_if_named_by_id),
    read_details=_read_video_length,
    bounds=_video_bounds,
    output=None,
    match_response=lambda response: response.text("object") == "video",
    is_separate_work=True,
)
