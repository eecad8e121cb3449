"""Puts a reply together again, whole or streamed, as turns to display."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.transcript import Turn, TurnKind
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.format import Format, ResponseContext
from tokenbook.wire.framing import Framing
from tokenbook.wire.reply import ReplyReader
from tokenbook.wire.turns import as_text, call_turn, fields, first, items, message_turns, turns_of

_ANY = msgspec.json.Decoder(Any)
_ROLE = "assistant"
# The Responses events that add text, less `response.` and `.delta`.
_RESPONSE_DELTAS: dict[str, TurnKind] = {
    "output_text": "text", "refusal": "text",
    "reasoning_text": "reasoning", "reasoning_summary_text": "reasoning",
    "function_call_arguments": "tool_call", "mcp_call_arguments": "tool_call",
    "custom_tool_call_input": "tool_call", "code_interpreter_call_code": "tool_call",
}  # fmt: skip


def answer_turns(
    chunks: Iterable[bytes], encoding: str | None, framing: type[Framing] | None = None
) -> tuple[list[Turn], bool]:
    """The turns, and whether every byte could be read."""
    answer = _Answer(ResponseContext())
    answer.framing = framing
    reader = ReplyReader(answer, encoding)
    for chunk in chunks:
        reader.feed(chunk)
    reader.close(cut=False)
    return answer.turns(), not answer.is_damaged


class _Answer(Format):
    is_damaged = _has_deltas = False

    def __init__(self, scene: ResponseContext) -> None:
        super().__init__(scene)
        # For each block, choice or call that a stream numbers: its turns, with their text so far.
        self._places: dict[str, list[tuple[Turn, list[str]]]] = {}
        self._call_places: dict[str, str] = {}

    def turns(self) -> list[Turn]:
        joined = (
            replace(turn, text="".join(texts))
            for place in self._places.values()
            for turn, texts in place
        )
        return [turn for turn in joined if turn.text or turn.name]

    def read_end(self, cut: bool) -> None:
        self.is_damaged |= cut

    def read_whole(self, body: bytes) -> None:
        try:
            if body != b"[DONE]":
                self._read(fields(decode(_ANY, body)))
        except BAD_JSON:
            self.is_damaged = True

    def _add(self, place: object, turns: Iterable[Turn]) -> None:
        """Text that goes on from the place's last turn joins it."""
        held = self._places.setdefault(repr(place), [])
        for number, turn in enumerate(turns):
            last = held[-1][0] if held and not number else None
            if last and last.kind == turn.kind != "media" and not turn.name:
                held[-1][1].append(turn.text)
            else:
                held.append((turn, [turn.text]))

    def _set(self, place: object, turns: Iterable[Turn]) -> None:
        self._places[repr(place)] = [(turn, [turn.text]) for turn in turns]

    def _read(self, event: dict[str, Any]) -> None:
        kind = as_text(first(event, "type", "event_type"))
        if error := event.get("error") or (kind == "error" and event):
            self._add_error(error)
        if "choices" in event:
            for choice in items(event["choices"]):
                self._read_choice(fields(choice))
        elif "candidates" in event:
            for each in map(fields, items(event["candidates"])):
                self._add(each.get("index") or 0, message_turns(fields(each.get("content")), _ROLE))
        elif kind.startswith("response."):
            self._read_response_event(kind.removeprefix("response."), event)
        elif kind.endswith(("start", "delta")):
            self._read_block_event(event.get("index"), event)
        elif block := fields(first(event, "contentBlockStart", "contentBlockDelta")):
            self._read_block_event(block.get("contentBlockIndex"), block)
        elif isinstance(message := event.get("message"), dict):
            self._add(0, message_turns(message, _ROLE))
        elif text := first(event, "response", "completion", "generation", "outputText"):
            self._add(0, turns_of(text, _ROLE))
        elif output := first(
            event, "output", "content", "steps", "outputs", "results", "generations"
        ):
            self._add(0, turns_of(first(output, "message") or output, _ROLE))
        elif not error and (message := first(event, "message", "Message", "detail")):
            self._add_error(message)

    def _add_error(self, error: Any) -> None:
        said = error if isinstance(error, str) else first(error, "message", "type", "code")
        self._add("error", [Turn(_ROLE, "error", as_text(said))])

    def _read_choice(self, choice: dict[str, Any]) -> None:
        index = choice.get("index") or 0
        delta, whole = fields(choice.get("delta")), fields(choice.get("message"))
        # Perplexity sends both: an empty delta in a whole reply, and the text so far in a stream.
        if whole and not first(delta, "content", "tool_calls") and not self._has_deltas:
            self._add(index, message_turns(whole, _ROLE))
            return
        self._has_deltas |= bool(first(delta, "content", "tool_calls"))
        delta = delta or {"content": choice.get("text")}
        for turn in message_turns(delta | {"tool_calls": None}, _ROLE):
            self._add((index, turn.kind), [turn])
        for call in map(fields, items(delta.get("tool_calls"))):
            # Some hosts give every call the same index, and some repeat a call's id and name.
            slot, call_id = repr((index, call.get("index"))), as_text(call.get("id"))
            if call_id:
                self._call_places[slot] = slot + call_id
            place = self._call_places.get(slot, slot)
            turn = call_turn(first(call, "function", "custom"))
            begun = self._places.get(repr(place))
            self._add(place, [replace(turn, name=None) if begun and call_id else turn])

    def _read_response_event(self, kind: str, event: dict[str, Any]) -> None:
        place, response = event.get("output_index"), fields(event.get("response"))
        if kind.startswith("output_item."):
            turns = list(turns_of(event.get("item"), _ROLE))
            if turns:
                self._set(place, turns)
        elif adds := _RESPONSE_DELTAS.get(kind.removesuffix(".delta")):
            self._add(place, [Turn(_ROLE, adds, as_text(event.get("delta")))])
        elif response.get("error"):
            self._add_error(response["error"])
        elif not self._places:  # Some hosts stream nothing but the end.
            for number, item in enumerate(items(response.get("output"))):
                self._set(number, turns_of(item, _ROLE))

    def _read_block_event(self, place: object, event: dict[str, Any]) -> None:
        """Anthropic, Bedrock and Gemini's Interactions all open a numbered block and add to it."""
        delta = fields(event.get("delta"))
        arguments = first(delta, "partial_json") or first(delta.get("toolUse"), "input")
        if delta.get("type") == "arguments_delta":
            arguments = delta.get("arguments")
        if arguments:
            self._add(place, [Turn(_ROLE, "tool_call", as_text(arguments))])
        elif result := delta.get("toolResult"):
            self._add(place, turns_of({"toolResult": {"content": result}}, _ROLE))
        else:
            turns = turns_of(first(event, "content_block", "step", "start", "delta"), _ROLE)
            # A delta that only signs or cites says nothing to show.
            self._add(place, (turn for turn in turns if not turn.text.endswith("_delta]")))
