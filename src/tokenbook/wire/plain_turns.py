"""Recognizes the turns of a conversation that hold only text, tool calls and their results.

msgspec checks a turn against these shapes much faster than Python can search it. It unescapes each
key and checks every value of a repeated one, so a turn that fits is plain however it is read. No
shape may have room for anything that `features` or `keys/resource_refs.py` looks for. A turn that
fits none is only slower to check.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw
from msgspec.json import Decoder

from tokenbook.wire.decoding import BAD_JSON
from tokenbook.wire.features import FEATURE_KEYS

# Trying more turns than this one by one would take longer than searching them.
_MAX_SINGLE_TURNS = 20_000
_FAILED_TURN = re.compile(r" - at `(?:key` in `)?\$\[(\d+)\][^`]*`$")


def _data(depth: int) -> Any:
    """The type of an object that is nested at most this deeply, and has no key of a feature."""
    value: Any = str | int | float | bool | None
    value = value | _data(depth - 1) if depth > 1 else value
    return dict[Annotated[str, Meta(pattern=f"^(?!{FEATURE_KEYS})")], value | list[value]]


# A tool's arguments or result. It is the caller's own data, and so refers to nothing.
if TYPE_CHECKING:
    _Data = dict[str, Any]
else:
    _Data = _data(4)
_Filled = Annotated[str, Meta(min_length=1)]
_Empty = tuple[()] | None


class _Plain(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _Text(_Plain, tag="text"):
    text: str = ""
    annotations: _Empty = None
    logprobs: _Empty = None


class _InputText(_Text, tag="input_text"):
    pass


class _OutputText(_Text, tag="output_text"):
    pass


class _SummaryText(_Text, tag="summary_text"):
    pass


_AnyText = _Text | _InputText | _OutputText | _SummaryText


class _Thinking(_Plain, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class _ToolUse(_Plain, tag="tool_use"):
    id: str = ""
    name: str = ""
    input: _Data | None = None
    caller: dict[Literal["type"], Literal["direct"]] | None = None


class _ToolResult(_Plain, tag="tool_result"):
    tool_use_id: str = ""
    content: str | list[_Text] | None = None
    is_error: bool | None = None


class _Function(_Plain):
    name: str = ""
    arguments: str | _Data = ""


class _ToolCall(_Plain):
    id: str = ""
    type: Literal["function"] = "function"
    index: int | None = None
    function: _Function | None = None


class _Message(_Plain):
    """A turn of OpenAI's chat or Anthropic's messages, or of an API that copies one."""

    role: str
    content: str | list[_AnyText | _Thinking | _ToolUse | _ToolResult] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    prefix: bool | None = None
    annotations: _Empty = None


class _Item(_Plain, kw_only=True):
    """An item of the Responses API. Each requires a field, since an id alone is a reference."""

    id: str | None = None
    status: str | None = None


class _MessageItem(_Item, tag="message"):
    role: _Filled
    content: str | list[_AnyText] | None = None
    phase: str | None = None


class _CallItem(_Item, tag="function_call"):
    call_id: _Filled
    name: str = ""
    namespace: str | None = None
    arguments: str = ""


class _CustomCallItem(_CallItem, tag="custom_tool_call"):
    input: str = ""


class _OutputItem(_Item, tag="function_call_output"):
    call_id: _Filled
    output: str | list[_AnyText] = ""


class _CustomOutputItem(_OutputItem, tag="custom_tool_call_output"):
    pass


class _ReasoningItem(_Item, tag="reasoning"):
    encrypted_content: _Filled
    summary: list[_AnyText] | None = None
    content: _Empty = None


class _GeminiCall(_Plain):
    id: str | None = None
    name: str = ""
    args: _Data | None = None


class _GeminiResult(_Plain):
    id: str | None = None
    name: str = ""
    response: _Data | None = None


class _GeminiPart(_Plain):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _GeminiCall | None = None
    function_response: _GeminiResult | None = None
    camel_signature: str | None = msgspec.field(default=None, name="thoughtSignature")
    camel_call: _GeminiCall | None = msgspec.field(default=None, name="functionCall")
    camel_response: _GeminiResult | None = msgspec.field(default=None, name="functionResponse")


class _GeminiTurn(_Plain):
    parts: list[_GeminiPart]
    role: str | None = None


class _ConverseCall(_Plain, rename="camel"):
    tool_use_id: str = ""
    name: str = ""
    input: _Data | None = None


class _ConverseContent(_Plain):
    text: str | None = None
    json: _Data | None = None


class _ConverseResult(_Plain, rename="camel"):
    tool_use_id: str = ""
    content: list[_ConverseContent] | None = None
    status: str | None = None


class _ConverseBlock(_Plain, rename="camel"):
    text: str | None = None
    tool_use: _ConverseCall | None = None
    tool_result: _ConverseResult | None = None


class _ConverseTurn(_Plain):
    role: str
    content: list[_ConverseBlock]


_AnyItem = (
    _MessageItem | _CallItem | _CustomCallItem | _OutputItem | _CustomOutputItem | _ReasoningItem
)
# The top-level fields that may hold a text or a conversation, with the shapes of their turns.
TURN_SHAPES: dict[str, tuple[Any, ...]] = {
    "messages": (_Message, _ConverseTurn),
    "input": (_AnyItem, _Message),
    "contents": (_GeminiTurn,),
    "prompt": (),
    "system": (_Text,),
    "instructions": (),
}


@cache
def _decoder(shape: Any) -> Callable[[Raw], Any]:
    return Decoder(shape).decode


@cache
def _checks(field: str) -> tuple[list[Callable[[Raw], Any]], list[Callable[[Raw], Any]]]:
    """The checks of a field's whole value, and of one turn."""
    shapes = TURN_SHAPES[field]
    wholes = [str | list[shape] for shape in shapes] or [str]  # type: ignore[valid-type]
    return [*map(_decoder, wholes)], [*map(_decoder, shapes)]


def split_turns(field: str, value: Raw) -> tuple[Sequence[Raw], Sequence[Raw]]:
    """Return the plain parts of a field's value and its other turns, or nothing of either."""
    whole_checks, turn_checks = _checks(field)
    known = 0
    try:
        for check in whole_checks:
            try:
                check(value)
            except msgspec.ValidationError as error:
                # The turns before the one that failed need not be checked again.
                if failed := _FAILED_TURN.search(str(error)[-500:]):
                    known = int(failed[1])
                if known:
                    break
            else:
                return [value], []
        turns = _decoder(list[Raw])(value)
        if len(turns) - known > _MAX_SINGLE_TURNS:
            return [], []
        plain = turns[:known]
        others: list[Raw] = []
        for turn in turns[known:]:
            (plain if _fits(turn_checks, turn) else others).append(turn)
    except BAD_JSON:
        return [], []
    return plain, others


def is_plain(field: str, value: bytes) -> bool:
    """Whether all of a field's value is plain."""
    with suppress(*BAD_JSON):
        return _fits(_checks(field)[0], Raw(value))
    return False


def _fits(checks: list[Callable[[Raw], Any]], turn: Raw) -> bool:
    for check in checks:
        try:
            check(turn)
        except msgspec.ValidationError:
            continue
        return True
    return False
