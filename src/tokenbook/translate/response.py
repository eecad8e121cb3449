"""Writes a provider's response in OpenAI's format, as one completion or as a stream.

A `NativeReader` parses the provider's format and passes each piece to a `ChatWriter`. A failed or
truncated response always becomes an error, never a shorter answer.
"""

import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.translate import errors
from tokenbook.translate.chat import Json
from tokenbook.translate.errors import SHAPE_ERRORS, FailedReply, unreadable_response
from tokenbook.wire.compression import Undecodable
from tokenbook.wire.counts import InvalidCounts, NoCounts
from tokenbook.wire.framing import ServerSentEvents

WRONG_SHAPE = "is not in the format that its API documents"
_MAX_STRAY_BYTES = 65_536
_UNFINISHED_END = b',"finish_reason":null}]}\n\n'
_encode = msgspec.json.Encoder().encode


def random_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def chat_usage(usage: Usage) -> Json | None:
    """Return None unless both totals are known, as OpenAI's format cannot express unknown."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    counts: Json = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
    }
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return counts


class ChatWriter(ABC):
    """Receives a response piece by piece. `choice` is the index of the choice being written."""

    OBJECT_TYPE: str

    def __init__(self, model: str) -> None:
        self._model = model
        self.head: Json = {}

    def begin(self, response_id: str | None, model: str | None) -> None:
        self.head = {
            "id": response_id or random_id("chatcmpl-"),
            "object": self.OBJECT_TYPE,
            "created": int(time.time()),
            "model": model or self._model,
        }

    @abstractmethod
    def add_text(self, choice: int, field: str, text: str) -> None:
        """Add to `content`, `reasoning_content` or `refusal`."""

    @abstractmethod
    def append(self, choice: int, field: str, item: Json) -> int:
        """Append to a list field of the message, and return the item's index."""

    @abstractmethod
    def add_arguments(self, choice: int, call: int, text: str) -> None: ...

    @abstractmethod
    def end(self, reasons: dict[int, str], usage: Json | None) -> None: ...

    def add_tool_call(self, choice: int, call_id: str, name: str, arguments: str) -> int:
        if not name or not isinstance(name, str):
            raise TypeError("a call has no name")
        function = {"name": name, "arguments": arguments}
        item = {"id": call_id, "type": "function", "function": function}
        return self.append(choice, "tool_calls", item)

    def add_native_part(self, choice: int, part: Json) -> None:
        """Pass on a part that has no equivalent in OpenAI's format."""
        self.append(choice, "native_parts", {"part": part})


class CompletionWriter(ChatWriter):
    """Builds one `chat.completion` object in `head`."""

    OBJECT_TYPE = "chat.completion"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        empty = {"role": "assistant", "content": None, "refusal": None}
        self._messages: defaultdict[int, Json] = defaultdict(empty.copy)

    def add_text(self, choice: int, field: str, text: str) -> None:
        message = self._messages[choice]
        message[field] = (message.get(field) or "") + text

    def append(self, choice: int, field: str, item: Json) -> int:
        items = self._messages[choice].setdefault(field, [])
        items.append(item)
        return len(items) - 1

    def add_arguments(self, choice: int, call: int, text: str) -> None:
        self._messages[choice]["tool_calls"][call]["function"]["arguments"] += text

    def end(self, reasons: dict[int, str], usage: Json | None) -> None:
        for choice in reasons:
            # As at OpenAI, content is null only in a message with tool calls.
            if "tool_calls" not in self._messages[choice]:
                self.add_text(choice, "content", "")
        self.head["choices"] = [
            {"index": at, "message": self._messages[at], "finish_reason": reason, "logprobs": None}
            for at, reason in sorted(reasons.items())
        ]
        self.head["usage"] = usage


class ChunkWriter(ChatWriter):
    """Appends server-sent events to `frames`, which the caller drains."""

    OBJECT_TYPE = "chat.completion.chunk"

    def __init__(self, model: str, include_usage: bool) -> None:
        super().__init__(model)
        self.frames: list[bytes] = []
        self._include_usage = include_usage
        self._opening = b""
        # For each started choice, the bytes of its event that precede the delta.
        self._starts: list[bytes] = []
        self._lengths: dict[tuple[int, str], int] = {}

    def begin(self, response_id: str | None, model: str | None) -> None:
        super().begin(response_id, model)
        self._opening = b"data: " + _encode(self.head)[:-1]
        self._begin_choices(0)

    def _begin_choices(self, last: int) -> None:
        # The SDK's accumulator needs the choices to appear in order.
        for choice in range(len(self._starts), last + 1):
            usage = b',"usage":null' if self._include_usage else b""
            start = b'%b%b,"choices":[{"index":%d,"delta":' % (self._opening, usage, choice)
            self._starts.append(start)
            self._delta(choice, {"role": "assistant"})

    def _delta(self, choice: int, delta: Json, end: bytes = _UNFINISHED_END) -> None:
        if choice >= len(self._starts):
            self._begin_choices(choice)
        self.frames.append(self._starts[choice] + _encode(delta) + end)

    def add_text(self, choice: int, field: str, text: str) -> None:
        if type(text) is not str:
            raise TypeError("text is not a string")
        self._delta(choice, {field: text})

    def append(self, choice: int, field: str, item: Json) -> int:
        index = self._lengths.get((choice, field), 0)
        self._lengths[choice, field] = index + 1
        self._delta(choice, {field: [{"index": index, **item}]})
        return index

    def add_arguments(self, choice: int, call: int, text: str) -> None:
        self._delta(choice, {"tool_calls": [{"index": call, "function": {"arguments": text}}]})

    def end(self, reasons: dict[int, str], usage: Json | None) -> None:
        for choice, reason in sorted(reasons.items()):
            delta = {} if (choice, "tool_calls") in self._lengths else {"content": ""}
            self._delta(choice, delta, b',"finish_reason":%b}]}\n\n' % _encode(reason))
        if usage and self._include_usage:
            self.frames.append(b'%b,"choices":[],"usage":%b}\n\n' % (self._opening, _encode(usage)))


class NativeReader(ABC):
    """Reads a provider's response into a writer. Raises FailedReply if it is an error."""

    # Whether the provider's terminal event has arrived. Gemini has none.
    ended = False

    def __init__(self, writer: ChatWriter) -> None:
        self.writer = writer

    @abstractmethod
    def read_whole(self, body: bytes) -> None: ...

    @abstractmethod
    def read_event(self, data: bytes) -> None: ...

    @abstractmethod
    def finish_reasons(self) -> dict[int, str] | None:
        """Return each choice's finish reason, or None if any choice is unfinished."""

    @abstractmethod
    def usage(self) -> Json | None:
        """Return usage in OpenAI's format. May raise the errors of `wire.counts`."""

    def write_ending(self) -> bool:
        """Write the finish reasons and usage. Returns False if the response is incomplete."""
        reasons = self.finish_reasons()
        if reasons is None:
            return False
        try:
            usage = self.usage()
        except (InvalidCounts, NoCounts, *SHAPE_ERRORS):
            usage = None  # The answer is still valid; metering reports the bad usage.
        self.writer.end(reasons, usage)
        return True


def translate_response(reader_type: type[NativeReader], body: bytes, model: str) -> Json:
    writer = CompletionWriter(model)
    reader = reader_type(writer)
    try:
        reader.read_whole(body)
        is_complete = reader.write_ending()
    except SHAPE_ERRORS:
        raise errors.find_error(body) or unreadable_response(WRONG_SHAPE) from None
    if not is_complete:
        raise unreadable_response("has no finished answer")
    return writer.head


class StreamTranslator:
    """Converts a provider's event stream to OpenAI's, which ends in `[DONE]` or an error."""

    def __init__(self, reader_type: type[NativeReader], model: str, include_usage: bool) -> None:
        writer = ChunkWriter(model, include_usage)
        self._frames = writer.frames
        self._reader = reader_type(writer)
        self._framing = ServerSentEvents()
        # Lines outside any event. Gemini sometimes sends an error this way.
        self._stray = b""
        self._is_over = False

    def feed(self, chunk: bytes) -> bytes:
        """Take the next bytes, split anywhere, and return the bytes to send to the client."""
        if self._is_over:
            return b""
        try:
            self._read(self._framing.feed(chunk))
        except Undecodable:
            self._fail(unreadable_response("has an event that is too large"))
        return self._take()

    def close(self, cut: bool) -> bytes:
        """End the stream and return its last bytes. `cut` is whether the connection broke."""
        if not self._is_over and not cut:
            self._read(self._framing.rest() + b"\n\n", errors.incomplete_stream())
        if not self._is_over and cut:
            self._fail(errors.find_error(self._stray) or errors.incomplete_stream())
        elif not self._is_over:
            self._finish()
        return self._take()

    def _read(self, block: bytes, shape_error: FailedReply | None = None) -> None:
        reader = self._reader
        data: list[bytes] = []
        try:
            # One pass over the lines, since this runs for every chunk.
            for line in block.splitlines():
                if line[:5] == b"data:":
                    data.append(line[5:])
                elif line:
                    if not line.startswith((b"event:", b":", b"id:", b"retry:")):
                        self._stray += line[: _MAX_STRAY_BYTES - len(self._stray)]
                    elif line == b"event: ping":
                        # During hidden thinking, only pings keep the client from timing out.
                        self._frames.append(b": ping\n\n")
                elif data:
                    if payload := b"\n".join(data).strip():
                        reader.read_event(payload)
                    data = []
                    if reader.ended:
                        self._finish()
                        return
        except FailedReply as failure:
            self._fail(failure)
        except SHAPE_ERRORS:
            self._fail(shape_error or unreadable_response(WRONG_SHAPE))

    def _finish(self) -> None:
        if self._stray:
            error = errors.find_error(self._stray)
            self._fail(error or unreadable_response("is not a stream of events"))
        elif self._reader.write_ending():
            self._frames.append(b"data: [DONE]\n\n")
            self._is_over = True
        else:
            self._fail(errors.incomplete_stream())

    def _fail(self, failure: FailedReply) -> None:
        self._frames.append(b"data: %b\n\n" % errors.error_json(failure))
        self._is_over = True

    def _take(self) -> bytes:
        taken = b"".join(self._frames)
        self._frames.clear()
        return taken
