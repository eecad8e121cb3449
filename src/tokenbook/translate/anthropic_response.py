"""Reads Anthropic's response, whole or event by event, into a `ChatWriter`."""

from typing import Any

import msgspec

from tokenbook.providers.anthropic import ANTHROPIC
from tokenbook.translate import call_ids
from tokenbook.translate.anthropic_request import THINKING
from tokenbook.translate.chat import ANY_JSON, Json
from tokenbook.translate.errors import provider_error, unreadable_response
from tokenbook.translate.response import ChatWriter, NativeReader, chat_usage
from tokenbook.wire.decoding import ABSENT, decode, raw_or_none
from tokenbook.wire.formats.anthropic_messages import MessagesReader
from tokenbook.wire.usage_reader import ResponseContext

_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_CONTEXT = ResponseContext(ANTHROPIC)


class _Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    usage: msgspec.Raw = ABSENT
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Json = {}
    content_block: Json | None = None
    message: _Message | None = None
    error: Any = None


class _Block(msgspec.Struct, gc=False):
    """A content block that has started and not yet stopped."""

    fields: Json
    # For a tool call, its index among the message's tool calls.
    call_index: int = 0
    # The deltas received so far, by field.
    pieces: dict[str, list[str]] = {}
    length: int = 0


_MESSAGE = msgspec.json.Decoder(_Message)
_EVENT = msgspec.json.Decoder(_Event)


class AnthropicReader(NativeReader):
    """Reads a response of the Messages API."""

    def __init__(self, writer: ChatWriter) -> None:
        super().__init__(writer)
        self._usage_reader = MessagesReader(_CONTEXT)
        self._counts: bytes | None = None
        self._open: dict[int, _Block] = {}
        # The blocks since the last tool call. They are stored in the id of the next one.
        self._preceding: call_ids.PrecedingBlocks = []
        self._has_thought = self._has_called = False
        self._reason: str | None = None

    def read_whole(self, body: bytes) -> None:
        message = decode(_MESSAGE, body)
        self._read_message(message)
        self._read_ending(message.stop_reason, message.stop_details)
        self._counts = raw_or_none(message.usage)
        self.ended = True

    def read_event(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        kind = event.type
        if kind == "content_block_delta":
            block, delta = self._open[event.index], event.delta
            if text := delta.get("text"):
                block.length += len(text)
                self.writer.add_text(0, "content", text)
            else:
                self._read_delta(block, delta)
        elif kind == "error" or event.error:
            raise provider_error(event.error)
        elif kind == "message_start" and event.message:
            if self.writer.head:
                raise unreadable_response("starts twice")
            self._usage_reader.read_event(data)
            self._read_message(event.message)
            self._reason = event.message.stop_reason
        elif kind in ("content_block_start", "message_delta") and not self.writer.head:
            raise unreadable_response("has no start")
        elif kind == "content_block_start" and event.content_block:
            self._open[event.index] = self._start(event.content_block)
        elif kind == "content_block_stop":
            self._stop(self._open.pop(event.index))
        elif kind == "message_delta":
            self._usage_reader.read_event(data)
            self._read_ending(event.delta.get("stop_reason"), event.delta.get("stop_details"))
        elif kind == "message_stop":
            while self._open:
                self._stop(self._open.pop(min(self._open)))
            self._usage_reader.read_event(data)
            self._counts = self._usage_reader.raw_usage if self._usage_reader.complete else None
            self.ended = True

    def _read_message(self, message: _Message) -> None:
        if message.error:
            raise provider_error(message.error)
        self.writer.begin(message.id, message.model)
        for fields in message.content or ():
            self._stop(self._start(fields))

    def _read_ending(self, reason: str | None, details: Json | None) -> None:
        self._reason = reason or self._reason
        if details and details.get("explanation"):
            self.writer.add_text(0, "refusal", details["explanation"])

    def _start(self, fields: Json) -> _Block:
        block, kind = _Block(fields), fields["type"]
        if kind == "text":
            if text := fields.get("text"):
                block.length = len(text)
                self.writer.add_text(0, "content", text)
            if fields.get("citations"):
                self.writer.add_native_part(0, {"citations": fields["citations"]})
        elif kind == "tool_use":
            call_id = call_ids.portable_id(fields["id"])
            if self._has_thought and self._preceding:
                call_id = call_ids.with_blocks(call_id, self._preceding)
            self._preceding, self._has_called = [], True
            block.call_index = self.writer.add_tool_call(0, call_id, fields["name"], "")
        elif kind == "thinking" and fields.get("thinking"):
            self.writer.add_text(0, "reasoning_content", fields["thinking"])
        return block

    def _read_delta(self, block: _Block, delta: Json) -> None:
        kind = delta["type"]
        if kind == "input_json_delta" and block.fields["type"] == "tool_use":
            if piece := delta["partial_json"]:
                block.length += len(piece)
                self.writer.add_arguments(0, block.call_index, piece)
        elif kind == "citations_delta":
            self.writer.add_native_part(0, {"citations": [delta["citation"]]})
        elif block.fields["type"] in ("text", "tool_use"):
            if kind != "text_delta":
                self.writer.add_native_part(0, delta)
        else:
            if delta.get("thinking"):
                self.writer.add_text(0, "reasoning_content", delta["thinking"])
            for name, piece in delta.items():
                if name != "type" and isinstance(piece, str):
                    block.pieces.setdefault(name, []).append(piece)

    def _stop(self, block: _Block) -> None:
        fields, kind = block.fields, block.fields["type"]
        for name, pieces in block.pieces.items():
            fields[name] = (fields.get(name) or "") + "".join(pieces)
        if kind == "text":
            self._preceding.append(block.length)
        elif kind in THINKING:
            self._preceding.append(fields)
            self._has_thought = True
        elif kind != "tool_use":
            if text := fields.pop("partial_json", None):
                fields["input"] = decode(ANY_JSON, text.encode())
            self.writer.add_native_part(0, fields)
        elif not block.length:
            arguments = msgspec.json.encode(fields.get("input") or {}).decode()
            self.writer.add_arguments(0, block.call_index, arguments)

    def finish_reasons(self) -> dict[int, str] | None:
        if not self.ended or not self._reason:
            return None
        reason = _REASONS.get(self._reason, self._reason)
        return {0: "tool_calls" if self._reason == "end_turn" and self._has_called else reason}

    def usage(self) -> Json | None:
        return chat_usage(self._usage_reader.usage(self._counts)) if self._counts else None
