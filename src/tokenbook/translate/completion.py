"""Writes what a reply says in OpenAI's shape, as one completion or as chunks."""

import os
import time
from abc import ABC, abstractmethod

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.translate.chat import Json

_encode = msgspec.json.Encoder().encode


def made_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def chat_usage(usage: Usage) -> Json | None:
    """None unless both totals are known, since OpenAI's shape cannot say that one is not."""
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


class Writer(ABC):
    """Takes a reply piece by piece. `choice` is the index of the answer that a piece is part of."""

    KIND: str

    def __init__(self, model: str) -> None:
        self._model = model
        self.head: Json = {}

    def begin(self, reply_id: str | None, model: str | None) -> None:
        self.head = {
            "id": reply_id or made_id("chatcmpl-"),
            "object": self.KIND,
            "created": int(time.time()),
            "model": model or self._model,
        }

    @abstractmethod
    def say(self, choice: int, field: str, text: str) -> None:
        """Add to `content`, `reasoning_content` or `refusal`."""

    @abstractmethod
    def append(self, choice: int, field: str, item: Json) -> int:
        """Add to a list of the message, and return the item's place in it."""

    @abstractmethod
    def more_arguments(self, choice: int, call: int, text: str) -> None: ...

    @abstractmethod
    def end(self, reasons: dict[int, str], usage: Json | None) -> None: ...

    def call(self, choice: int, call_id: str, name: str, arguments: str) -> int:
        if not name or not isinstance(name, str):
            raise TypeError("a call has no name")
        function = {"name": name, "arguments": arguments}
        item = {"id": call_id, "type": "function", "function": function}
        return self.append(choice, "tool_calls", item)

    def keep(self, choice: int, part: Json) -> None:
        """Hand on something that OpenAI's shape has no place for."""
        self.append(choice, "native_parts", {"part": part})


class Whole(Writer):
    KIND = "chat.completion"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._messages: dict[int, Json] = {}

    def _message(self, choice: int) -> Json:
        if choice not in self._messages:
            self._messages[choice] = {"role": "assistant", "content": None, "refusal": None}
        return self._messages[choice]

    def say(self, choice: int, field: str, text: str) -> None:
        message = self._message(choice)
        message[field] = (message.get(field) or "") + text

    def append(self, choice: int, field: str, item: Json) -> int:
        items = self._message(choice).setdefault(field, [])
        items.append(item)
        return len(items) - 1

    def more_arguments(self, choice: int, call: int, text: str) -> None:
        self._messages[choice]["tool_calls"][call]["function"]["arguments"] += text

    def end(self, reasons: dict[int, str], usage: Json | None) -> None:
        for choice in reasons:
            # As with OpenAI, only a message that makes calls has null content.
            if "tool_calls" not in self._message(choice):
                self.say(choice, "content", "")
        self.head["choices"] = [
            {"index": at, "message": self._message(at), "finish_reason": reason, "logprobs": None}
            for at, reason in sorted(reasons.items())
        ]
        self.head["usage"] = usage


class Chunks(Writer):
    """Leaves server-sent events in `frames`, for the caller to take."""

    KIND = "chat.completion.chunk"

    def __init__(self, model: str, include_usage: bool) -> None:
        super().__init__(model)
        self.frames: list[bytes] = []
        self._include_usage = include_usage
        self._opening = b""
        # For each choice begun, its frame up to the delta.
        self._starts: list[bytes] = []
        self._lengths: dict[tuple[int, str], int] = {}

    def begin(self, reply_id: str | None, model: str | None) -> None:
        super().begin(reply_id, model)
        self._opening = b"data: " + _encode(self.head)[:-1]
        self._begin_choices(0)

    def _begin_choices(self, last: int) -> None:
        # The SDK's accumulator needs the choices to appear in order.
        for choice in range(len(self._starts), last + 1):
            usage = b',"usage":null' if self._include_usage else b""
            start = b'%b%b,"choices":[{"index":%d,"delta":' % (self._opening, usage, choice)
            self._starts.append(start)
            self._delta(choice, {"role": "assistant"})

    def _delta(
        self, choice: int, delta: Json, end: bytes = b',"finish_reason":null}]}\n\n'
    ) -> None:
        if choice >= len(self._starts):
            self._begin_choices(choice)
        self.frames.append(self._starts[choice] + _encode(delta) + end)

    def say(self, choice: int, field: str, text: str) -> None:
        if type(text) is not str:
            raise TypeError("text is not a string")
        self._delta(choice, {field: text})

    def append(self, choice: int, field: str, item: Json) -> int:
        index = self._lengths.get((choice, field), 0)
        self._lengths[choice, field] = index + 1
        self._delta(choice, {field: [{"index": index, **item}]})
        return index

    def more_arguments(self, choice: int, call: int, text: str) -> None:
        self._delta(choice, {"tool_calls": [{"index": call, "function": {"arguments": text}}]})

    def end(self, reasons: dict[int, str], usage: Json | None) -> None:
        for choice, reason in sorted(reasons.items()):
            delta = {} if (choice, "tool_calls") in self._lengths else {"content": ""}
            self._delta(choice, delta, b',"finish_reason":%b}]}\n\n' % _encode(reason))
        if usage and self._include_usage:
            self.frames.append(b'%b,"choices":[],"usage":%b}\n\n' % (self._opening, _encode(usage)))


class Reader(ABC):
    """Reads one provider's reply into a writer. Raises FailedReply for the provider's error."""

    # The provider's terminal event has come. Gemini has none.
    ended = False

    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    @abstractmethod
    def read_whole(self, body: bytes) -> None: ...

    @abstractmethod
    def read_event(self, data: bytes) -> None: ...

    @abstractmethod
    def reasons(self) -> dict[int, str] | None:
        """Why each choice finished, or None unless all have."""

    @abstractmethod
    def usage(self) -> Json | None:
        """May raise what the sums in `wire` do."""
