"""Any provider's messages as turns to display. Their shapes do not clash, so one reader serves.

Only what is named here is kept. A field or a kind of block that is new is never copied, since
nobody knows what it holds.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.transcript import Turn, TurnKind
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.framing import Framing
from tokenbook.wire.response import ResponseReader
from tokenbook.wire.usage_reader import ResponseContext, UsageReader

_ROLES = {
    "system": "system", "developer": "system", "user": "user", "tool": "tool", "function": "tool",
    "assistant": "assistant", "model": "assistant", "user_input": "user",
    "model_output": "assistant",
}  # fmt: skip
_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_MESSAGE_FIELDS = ("messages", "input", "contents", "prompt", "inputText")
_REASONING = re.compile(r"reasoning|thinking|thought")
_CALL = re.compile(r"(_call|tool_use|approval_request)$")
_RESULT = re.compile(r"(_output|_result)$")
_MEDIA = re.compile(r"image|audio|video|document|file")
# Gemini and Bedrock tell a block's type by its one key.
_TYPE_OF_KEY = {
    "functionCall": "tool_use", "function_call": "tool_use", "toolUse": "tool_use",
    "toolCall": "tool_use", "executableCode": "tool_use",
    "functionResponse": "tool_result", "function_response": "tool_result",
    "toolResult": "tool_result", "toolResponse": "tool_result",
    "codeExecutionResult": "tool_result", "reasoningContent": "reasoning",
    "inlineData": "file", "inline_data": "file", "fileData": "file", "file_data": "file",
    "image": "image", "document": "document", "video": "video", "audio": "audio",
    "citationsContent": "text", "guardContent": "text", "searchResult": "text",
}  # fmt: skip
_ARGUMENTS = ("arguments", "input", "args", "action", "code", "queries", "revised_prompt")
_FINDINGS = ("title", "url", "stdout", "stderr", "logs", "error_code", "error_message")
_MOST_NAME_CHARACTERS = 80


def fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def first(block: Any, *names: str) -> Any:
    return next(filter(None, map(fields(block).get, names)), None)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode() if value else ""


def _name(value: Any) -> str | None:
    return value[:_MOST_NAME_CHARACTERS] if isinstance(value, str) and value else None


def prompt_turns(request: dict[str, Any]) -> list[Turn]:
    tools = first(request, "tools", "functions") or first(request.get("toolConfig"), "tools")
    turns = [*_offered(tools), *turns_of(first(request, *_SYSTEM_FIELDS), "system", fixed=True)]
    return [*turns, *turns_of(first(request, *_MESSAGE_FIELDS), "user")]


def _offered(tools: Any) -> Iterator[Turn]:
    """Names alone: a definition can carry a server's address, headers and token."""
    names = []
    for tool in items(tools):
        declared = first(tool, "function", "custom", "toolSpec")
        for each in items(declared or first(tool, "functionDeclarations", "function_declarations")):
            names.append(first(each, "name"))
            declared = each
        if not declared:
            names.append(
                first(tool, "name", "server_label", "type") or next(iter(fields(tool)), "")
            )
    if text := ", ".join(filter(None, map(_name, names))):
        yield Turn("system", "tools", text)


def turns_of(content: Any, role: str, fixed: bool = False) -> Iterator[Turn]:
    """`content` is text, a message, a block or a list of those. A `fixed` role replaces theirs."""
    for each in items(content):
        if isinstance(each, str) and each:
            yield Turn(role, "text", each)
        elif isinstance(each, dict):
            kind = _name(each.get("type")) or ""
            if kind in ("message", "user_input", "model_output") or ("role" in each and not kind):
                own = None if fixed else _ROLES.get(_name(each.get("role")) or kind)
                yield from message_turns(each, own or role)
            elif "parts" in each:
                yield from message_turns(each, role)
            else:
                yield from _block_turns(each, kind, role)


def message_turns(message: dict[str, Any], role: str) -> Iterator[Turn]:
    content = first(message, "content", "parts")
    if role == "tool":
        yield from _result(content, _name(message.get("name")))
        return
    thought = first(message, "reasoning_content", "reasoning", "reasoning_details", "thinking")
    yield from _retyped(thought, "assistant", "reasoning")
    yield from turns_of(content, role)
    yield from turns_of(
        first(message, "refusal") or first(message.get("audio"), "transcript"), role
    )
    for _ in items(message.get("images")):
        yield Turn(role, "media", "[image]")
    for call in items(first(message, "tool_calls", "function_call")):
        yield call_turn(first(call, "function", "custom") or call)


def call_turn(call: Any, kind: str | None = None) -> Turn:
    name = _name(first(call, "name")) or kind
    return Turn("assistant", "tool_call", as_text(first(call, *_ARGUMENTS)), name)


def _block_turns(block: dict[str, Any], kind: str, role: str) -> Iterator[Turn]:
    if not kind and (key := next((k for k in _TYPE_OF_KEY if block.get(k)), None)):
        block, kind = fields(block[key]), _TYPE_OF_KEY[key]
    if _REASONING.search(kind) or block.get("thought") is True:
        thought = first(block, "text", "thinking", "reasoningText", "content", "summary")
        yield from _retyped(thought, "assistant", "reasoning")
    elif _CALL.search(kind):
        yield call_turn(block, kind)
        if kind == "image_generation_call" and block.get("result"):
            yield Turn("assistant", "media", "[image]")
        elif outcome := first(block, "output", "outputs", "results"):
            yield from _result(outcome, _name(block.get("name")))
    elif _RESULT.search(kind) and role != "tool" and "tools" not in block:
        name = _name(block.get("name"))
        outcome = as_text(block.get("response")) or first(block, "content", "output", "result")
        yield from _result(outcome, name)
    elif "tools" in block:
        yield from _offered(block["tools"])
    elif media := _MEDIA.search(kind):
        yield Turn(role, "media", _placeholder(media[0], block))
    elif said := first(block, "text", "refusal", "content") or as_text(block.get("json")):
        yield from turns_of(said, role)
    elif role == "tool" and kind and any(name in block for name in _FINDINGS):
        yield from turns_of("\n".join(as_text(block[n]) for n in _FINDINGS if block.get(n)), role)
    elif kind and not kind.endswith("text"):
        yield Turn(role, "media", f"[{kind}]")


def _result(content: Any, name: str | None) -> list[Turn]:
    # What a tool returned as plain JSON is not made of blocks.
    if isinstance(content, dict) and "type" not in content:
        content = as_text(content)
    return list(_retyped(content, "tool", "tool_result", name)) or [
        Turn("tool", "tool_result", "", name)
    ]


def _retyped(content: Any, role: str, kind: TurnKind, name: str | None = None) -> Iterator[Turn]:
    for turn in turns_of(content, role, fixed=True):
        yield replace(turn, kind=kind, name=name) if turn.kind == "text" else turn


def _placeholder(what: str, block: dict[str, Any]) -> str:
    """Never its address, which may be signed."""
    form = first(block, "mimeType", "mime_type") or first(block.get("source"), "media_type")
    return f"[{_name(form) or what}]"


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
    reader = ResponseReader(answer, encoding)
    for chunk in chunks:
        reader.feed(chunk)
    reader.close(cut=False)
    return answer.turns(), not answer.is_damaged


class _Answer(UsageReader):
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
