"""The public translation functions, which take dicts or SDK objects and return dicts."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple, overload

import msgspec

from tokenbook.translate import errors
from tokenbook.translate.anthropic_response import AnthropicReader
from tokenbook.translate.chat import ANY_JSON, Json
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.gemini_response import GeminiReader
from tokenbook.translate.request import read_request, without_nulls
from tokenbook.translate.response import WRONG_SHAPE, ChunkWriter, NativeReader, translate_response
from tokenbook.translate.translation import translate_request
from tokenbook.wire.decoding import BAD_JSON, decode

_UNENCODABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)
# The keys inside these objects are user data, and are never renamed.
_OPAQUE = ("args", "response")
_SNAKE = re.compile(r"_([a-z])")
# Stands for the end of a stream.
_END = object()

_Events = Iterable[Any] | AsyncIterable[Any]
_Chunks = Iterator[Json] | AsyncIterator[Json]


class NativeBody(dict[str, Any]):
    """A request body in the provider's format. `dropped` names the options that were left out."""

    dropped: tuple[str, ...] = ()


class GeminiContents(NamedTuple):
    """The two arguments that carry a conversation in google-genai."""

    contents: list[Any]
    system_instruction: Any


def to_gemini(request: Mapping[str, Any]) -> NativeBody:
    """Return the body for `generateContent`. The model and streaming belong in the URL."""
    return _native_body(request, "gemini")


def to_anthropic(request: Mapping[str, Any]) -> NativeBody:
    """Return the body for `/v1/messages`."""
    return _native_body(request, "anthropic")


def gemini_contents(messages: Iterable[Any], model: str = "gemini") -> GeminiContents:
    """Return the `contents` and `system_instruction` for a google-genai client."""
    body = to_gemini({"model": model, "messages": messages})
    return GeminiContents(body["contents"], body.get("systemInstruction"))


def from_gemini(reply: Any) -> Json:
    """Return a chat completion. Raises FailedReply for an error or an unreadable response."""
    return translate_response(GeminiReader, _gemini_json(reply), "gemini")


def from_anthropic(reply: Any) -> Json:
    """Return a chat completion. Raises FailedReply for an error or an unreadable response."""
    return translate_response(AnthropicReader, _response_json(reply), "claude")


@overload
def from_gemini_stream(chunks: Iterable[Any], include_usage: bool = True) -> Iterator[Json]: ...
@overload
def from_gemini_stream(
    chunks: AsyncIterable[Any], include_usage: bool = True
) -> AsyncIterator[Json]: ...
def from_gemini_stream(chunks: _Events, include_usage: bool = True) -> _Chunks:
    """Yield chat chunks, async if `chunks` is. Raises FailedReply on an error or an early end."""
    writer = ChunkWriter("gemini", include_usage)
    return _translate_stream(chunks, _gemini_json, GeminiReader(writer), writer.frames)


@overload
def from_anthropic_stream(events: Iterable[Any], include_usage: bool = True) -> Iterator[Json]: ...
@overload
def from_anthropic_stream(
    events: AsyncIterable[Any], include_usage: bool = True
) -> AsyncIterator[Json]: ...
def from_anthropic_stream(events: _Events, include_usage: bool = True) -> _Chunks:
    """Yield chat chunks, async if `events` is. Raises FailedReply on an error or an early end."""
    writer = ChunkWriter("claude", include_usage)
    return _translate_stream(events, _response_json, AnthropicReader(writer), writer.frames)


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(by_alias=True, exclude_none=True, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_to_builtin).encode


def _native_body(request: Mapping[str, Any], target: str) -> NativeBody:
    if not isinstance(request, Mapping):
        raise Untranslatable("body", "must be a dict with `model` and `messages`.")
    fields = {name: _encode_field(name, value) for name, value in request.items()}
    chat = read_request(_encode(fields))
    translation = translate_request(chat, target, chat.model.removeprefix(f"{target}/"))
    try:
        body = NativeBody(decode(ANY_JSON, translation.body))
    except BAD_JSON:
        raise Untranslatable("messages", "has tool arguments that Python cannot decode.") from None
    body.dropped = translation.dropped
    return body


def _encode_field(name: str, value: Any) -> msgspec.Raw:
    try:
        return msgspec.Raw(_encode(value))
    except _UNENCODABLE as error:
        why = f": {error}" if isinstance(error, TypeError) else ""
        raise Untranslatable(name, f"cannot be written as JSON{why}. Use plain values.") from None


def _response_json(response: Any) -> bytes:
    try:
        return _encode(response)
    except _UNENCODABLE:
        raise errors.unreadable_response("is neither a dict nor an SDK object") from None


def _gemini_json(response: Any) -> bytes:
    """Encode in camelCase, because google-genai dumps its objects in snake_case by default."""
    try:
        if isinstance(response, dict):
            response = without_nulls(response, _OPAQUE, _camel_case)
    except RecursionError:
        raise errors.unreadable_response("is nested too deeply") from None
    return _response_json(response)


def _camel_case(name: object) -> str:
    return _SNAKE.sub(lambda match: match[1].upper(), str(name))


def _translate_stream(
    events: _Events, as_json: Callable[[Any], bytes], reader: NativeReader, frames: list[bytes]
) -> _Chunks:
    """`frames` is the list that the reader's writer appends to."""

    def read(event: Any) -> list[Json]:
        if event is not _END:
            try:
                reader.read_event(as_json(event))
            except errors.SHAPE_ERRORS:
                raise errors.unreadable_response(WRONG_SHAPE) from None
        elif not reader.write_ending():
            raise errors.incomplete_stream()
        chunks = [ANY_JSON.decode(frame.removeprefix(b"data: ")) for frame in frames]
        frames.clear()
        return chunks

    async def read_async(events: AsyncIterable[Any]) -> AsyncIterator[Json]:
        async for event in events:
            for chunk in read(event):
                yield chunk
        for chunk in read(_END):
            yield chunk

    if isinstance(events, AsyncIterable):
        return read_async(events)
    return (chunk for event in chain(events, [_END]) for chunk in read(event))
