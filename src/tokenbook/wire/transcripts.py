"""Converts the prompt of a request and the answer in a response to turns that can be displayed.

The APIs' message shapes do not conflict, so one reader serves them all. Only the fields named here
are kept. An unknown field or block is never copied, because it might hold a secret.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.transcript import Turn, TurnKind
from tokenbook.wire.decoding import ANY_VALUE, BAD_JSON, as_list, decode
from tokenbook.wire.framing import Framing
from tokenbook.wire.request import PromptLayout
from tokenbook.wire.response import ResponseReader
from tokenbook.wire.usage_reader import ResponseContext, UsageReader

_ROLES = {
    "system": "system", "developer": "system", "user": "user", "tool": "tool", "function": "tool",
    "assistant": "assistant", "model": "assistant", "user_input": "user",
    "model_output": "assistant",
}  # fmt: skip
_REASONING = re.compile(r"reasoning|thinking|thought")
_CALL = re.compile(r"(_call|tool_use|approval_request)$")
_RESULT = re.compile(r"(_output|_result)$")
_MEDIA = re.compile(r"image|audio|video|document|file")
# Gemini and Bedrock mark a block's type by its one key.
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
_DECLARATIONS = ("function", "custom", "toolSpec", "functionDeclarations", "function_declarations")
_OUTPUTS = ("output", "content", "steps", "outputs", "results", "generations")
_ARGUMENTS = ("arguments", "input", "args", "action", "code", "queries", "revised_prompt")
_RESULT_FIELDS = ("title", "url", "stdout", "stderr", "logs", "error_code", "error_message")
_MAX_NAME_LENGTH = 80


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _first_of(block: Any, *names: str) -> Any:
    return next(filter(None, map(_as_object(block).get, names)), None)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode() if value else ""


def _name(value: Any) -> str | None:
    return value[:_MAX_NAME_LENGTH] if isinstance(value, str) and value else None


def prompt_turns(request: dict[str, Any], layout: PromptLayout) -> list[Turn]:
    container = request.get(layout.tools_inside) if layout.tools_inside else None
    tools = _first_of(request, *layout.tools) or _first_of(container, *layout.tools)
    system = _content_turns(_first_of(request, *layout.system), "system", keep_role=True)
    messages = _content_turns(_first_of(request, *layout.messages), "user")
    return [*_tool_list_turns(tools), *system, *messages]


def _tool_list_turns(tools: Any) -> Iterator[Turn]:
    """Only names are kept, because a definition can hold a server's address, headers and token."""
    names = []
    for tool in as_list(tools):
        declared = as_list(_first_of(tool, *_DECLARATIONS))
        names += [_first_of(each, "name") for each in declared]
        if not declared:
            only_key = next(iter(_as_object(tool)), "")
            names.append(_first_of(tool, "name", "server_label", "type") or only_key)
    if text := ", ".join(filter(None, map(_name, names))):
        yield Turn("system", "tools", text)


def _content_turns(content: Any, role: str, keep_role: bool = False) -> Iterator[Turn]:
    """`content` is text, a message, a block or a list. With `keep_role`, `role` always wins."""
    for each in as_list(content):
        if isinstance(each, str) and each:
            yield Turn(role, "text", each)
        elif isinstance(each, dict):
            kind = _name(each.get("type")) or ""
            if kind in ("message", "user_input", "model_output") or ("role" in each and not kind):
                own = None if keep_role else _ROLES.get(_name(each.get("role")) or kind)
                yield from _message_turns(each, own or role)
            elif "parts" in each:
                yield from _message_turns(each, role)
            else:
                yield from _block_turns(each, kind, role)


def _message_turns(message: dict[str, Any], role: str) -> Iterator[Turn]:
    content = _first_of(message, "content", "parts")
    if role == "tool":
        yield from _tool_result_turns(content, _name(message.get("name")))
        return
    thought = _first_of(message, "reasoning_content", "reasoning", "reasoning_details", "thinking")
    yield from _turns_as(thought, "assistant", "reasoning")
    yield from _content_turns(content, role)
    other_text = _first_of(message, "refusal") or _first_of(message.get("audio"), "transcript")
    yield from _content_turns(other_text, role)
    for _ in as_list(message.get("images")):
        yield Turn(role, "media", "[image]")
    for call in as_list(_first_of(message, "tool_calls", "function_call")):
        yield _tool_call_turn(_first_of(call, "function", "custom") or call)


def _tool_call_turn(call: Any, kind: str | None = None) -> Turn:
    name = _name(_first_of(call, "name")) or kind
    return Turn("assistant", "tool_call", _as_text(_first_of(call, *_ARGUMENTS)), name)


def _block_turns(block: dict[str, Any], kind: str, role: str) -> Iterator[Turn]:
    if not kind and (key := next((k for k in _TYPE_OF_KEY if block.get(k)), None)):
        block, kind = _as_object(block[key]), _TYPE_OF_KEY[key]
    if _REASONING.search(kind) or block.get("thought") is True:
        thought = _first_of(block, "text", "thinking", "reasoningText", "content", "summary")
        yield from _turns_as(thought, "assistant", "reasoning")
    elif _CALL.search(kind):
        yield _tool_call_turn(block, kind)
        if kind == "image_generation_call" and block.get("result"):
            yield Turn("assistant", "media", "[image]")
        elif outcome := _first_of(block, "output", "outputs", "results"):
            yield from _tool_result_turns(outcome, _name(block.get("name")))
    elif _RESULT.search(kind) and role != "tool" and "tools" not in block:
        name = _name(block.get("name"))
        outcome = _as_text(block.get("response")) or _first_of(block, "content", "output", "result")
        yield from _tool_result_turns(outcome, name)
    elif "tools" in block:
        yield from _tool_list_turns(block["tools"])
    elif media := _MEDIA.search(kind):
        yield Turn(role, "media", _placeholder(media[0], block))
    elif text := _first_of(block, "text", "refusal", "content") or _as_text(block.get("json")):
        yield from _content_turns(text, role)
    elif role == "tool" and kind and any(name in block for name in _RESULT_FIELDS):
        lines = (_as_text(block[name]) for name in _RESULT_FIELDS if block.get(name))
        yield from _content_turns("\n".join(lines), role)
    elif kind and not kind.endswith("text"):
        yield Turn(role, "media", f"[{kind}]")


def _tool_result_turns(content: Any, name: str | None) -> list[Turn]:
    # What a tool returned as plain JSON is not made of blocks.
    if isinstance(content, dict) and "type" not in content:
        content = _as_text(content)
    turns = list(_turns_as(content, "tool", "tool_result", name))
    return turns or [Turn("tool", "tool_result", "", name)]


def _turns_as(content: Any, role: str, kind: TurnKind, name: str | None = None) -> Iterator[Turn]:
    for turn in _content_turns(content, role, keep_role=True):
        yield replace(turn, kind=kind, name=name) if turn.kind == "text" else turn


def _placeholder(what: str, block: dict[str, Any]) -> str:
    """The URL is never kept, because it may be signed."""
    form = _first_of(block, "mimeType", "mime_type") or _first_of(block.get("source"), "media_type")
    return f"[{_name(form) or what}]"


_ROLE = "assistant"
# The Responses events that add text, without `response.` and `.delta`.
_RESPONSE_DELTAS: dict[str, TurnKind] = {
    "output_text": "text", "refusal": "text",
    "reasoning_text": "reasoning", "reasoning_summary_text": "reasoning",
    "function_call_arguments": "tool_call", "mcp_call_arguments": "tool_call",
    "custom_tool_call_input": "tool_call", "code_interpreter_call_code": "tool_call",
}  # fmt: skip


def answer_turns(
    chunks: Iterable[bytes],
    encoding: str | None,
    framing: type[Framing] | None = None,
    answer_text: Callable[[dict[str, Any]], str] | None = None,
) -> tuple[list[Turn], bool]:
    """Return the turns, and whether every byte could be read. `answer_text` is the spec's."""
    answer = _AnswerReader(ResponseContext())
    answer.framing, answer.answer_text = framing, answer_text
    reader = ResponseReader(answer, encoding)
    for chunk in chunks:
        reader.feed(chunk)
    reader.close(cut=False)
    return answer.turns(), not answer.is_damaged


class _AnswerReader(UsageReader):
    """Reassembles an answer. It is a usage reader only in order to share ResponseReader."""

    answer_text: Callable[[dict[str, Any]], str] | None = None
    is_damaged = _has_deltas = False

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        # A slot is a block, choice or tool call that the stream numbers. Each has its turns, with
        # the pieces of their text so far.
        self._slots: dict[str, list[tuple[Turn, list[str]]]] = {}
        self._call_slots: dict[str, str] = {}

    def turns(self) -> list[Turn]:
        pieces = (each for slot in self._slots.values() for each in slot)
        joined = (replace(turn, text="".join(texts)) for turn, texts in pieces)
        return [turn for turn in joined if turn.text or turn.name]

    def read_end(self, cut: bool) -> None:
        self.is_damaged |= cut

    def read_whole(self, body: bytes) -> None:
        try:
            if body != b"[DONE]":
                self._read(_as_object(decode(ANY_VALUE, body)))
        except BAD_JSON:
            self.is_damaged = True

    def _add(self, slot: object, turns: Iterable[Turn]) -> None:
        """Append turns to a slot. Text that continues the slot's last turn is joined to it."""
        slot_turns = self._slots.setdefault(repr(slot), [])
        for number, turn in enumerate(turns):
            last = slot_turns[-1][0] if slot_turns and not number else None
            if last and last.kind == turn.kind != "media" and not turn.name:
                slot_turns[-1][1].append(turn.text)
            else:
                slot_turns.append((turn, [turn.text]))

    def _set(self, slot: object, turns: Iterable[Turn]) -> None:
        self._slots[repr(slot)] = [(turn, [turn.text]) for turn in turns]

    def _read(self, event: dict[str, Any]) -> None:
        kind = _as_text(_first_of(event, "type", "event_type"))
        if error := event.get("error") or (kind == "error" and event):
            self._add_error(error)
        if self.answer_text:
            self._add(0, [Turn(_ROLE, "text", self.answer_text(event))])
        elif "choices" in event:
            for choice in as_list(event["choices"]):
                self._read_choice(_as_object(choice))
        elif "candidates" in event:
            for each in map(_as_object, as_list(event["candidates"])):
                turns = _message_turns(_as_object(each.get("content")), _ROLE)
                self._add(each.get("index") or 0, turns)
        elif kind.startswith("response."):
            self._read_response_event(kind.removeprefix("response."), event)
        elif kind.endswith(("start", "delta")):
            self._read_block_event(event.get("index"), event)
        elif block := _as_object(_first_of(event, "contentBlockStart", "contentBlockDelta")):
            self._read_block_event(block.get("contentBlockIndex"), block)
        elif isinstance(message := event.get("message"), dict):
            self._add(0, _message_turns(message, _ROLE))
        elif text := _first_of(event, "response", "completion", "generation", "outputText"):
            self._add(0, _content_turns(text, _ROLE))
        elif output := _first_of(event, *_OUTPUTS):
            self._add(0, _content_turns(_first_of(output, "message") or output, _ROLE))
        elif not error and (message := _first_of(event, "message", "Message", "detail")):
            self._add_error(message)

    def _add_error(self, error: Any) -> None:
        text = error if isinstance(error, str) else _first_of(error, "message", "type", "code")
        self._add("error", [Turn(_ROLE, "error", _as_text(text))])

    def _read_choice(self, choice: dict[str, Any]) -> None:
        index = choice.get("index") or 0
        delta, whole = _as_object(choice.get("delta")), _as_object(choice.get("message"))
        # Perplexity sends both: an empty delta when whole, and the text so far when streaming.
        if whole and not _first_of(delta, "content", "tool_calls") and not self._has_deltas:
            self._add(index, _message_turns(whole, _ROLE))
            return
        self._has_deltas |= bool(_first_of(delta, "content", "tool_calls"))
        delta = delta or {"content": choice.get("text")}
        for turn in _message_turns(delta | {"tool_calls": None}, _ROLE):
            self._add((index, turn.kind), [turn])
        for call in map(_as_object, as_list(delta.get("tool_calls"))):
            # Some hosts give every call the same index, and some repeat a call's id and name.
            position, call_id = repr((index, call.get("index"))), _as_text(call.get("id"))
            if call_id:
                self._call_slots[position] = position + call_id
            slot = self._call_slots.get(position, position)
            turn = _tool_call_turn(_first_of(call, "function", "custom"))
            begun = self._slots.get(repr(slot))
            self._add(slot, [replace(turn, name=None) if begun and call_id else turn])

    def _read_response_event(self, kind: str, event: dict[str, Any]) -> None:
        slot, response = event.get("output_index"), _as_object(event.get("response"))
        if kind.startswith("output_item."):
            if turns := list(_content_turns(event.get("item"), _ROLE)):
                self._set(slot, turns)
        elif adds := _RESPONSE_DELTAS.get(kind.removesuffix(".delta")):
            self._add(slot, [Turn(_ROLE, adds, _as_text(event.get("delta")))])
        elif response.get("error"):
            self._add_error(response["error"])
        elif not self._slots:  # Some hosts stream only the last event.
            for number, item in enumerate(as_list(response.get("output"))):
                self._set(number, _content_turns(item, _ROLE))

    def _read_block_event(self, slot: object, event: dict[str, Any]) -> None:
        """Anthropic, Bedrock and Gemini's Interactions all open a numbered block and add to it."""
        delta = _as_object(event.get("delta"))
        arguments = _first_of(delta, "partial_json") or _first_of(delta.get("toolUse"), "input")
        if delta.get("type") == "arguments_delta":
            arguments = delta.get("arguments")
        if arguments:
            self._add(slot, [Turn(_ROLE, "tool_call", _as_text(arguments))])
        elif result := delta.get("toolResult"):
            self._add(slot, _content_turns({"toolResult": {"content": result}}, _ROLE))
        else:
            block = _first_of(event, "content_block", "step", "start", "delta")
            turns = _content_turns(block, _ROLE)
            # A delta with only a signature or a citation has nothing to show.
            self._add(slot, (turn for turn in turns if not turn.text.endswith("_delta]")))
