"""Most of a long request is its conversation, which msgspec can clear faster than we can walk it.

No field here may be one that `mentions` looks for. Each value of a repeated field is checked.
"""

from contextlib import suppress
from typing import Literal

import msgspec

# Below this, reading it twice costs more than it saves.
MIN_BYTES = 1024
_HEAD_BYTES = 256


class _Plain(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _CacheControl(_Plain):
    type: str = ""
    ttl: str = ""


class _Part(_Plain):
    type: str = ""
    text: str = ""
    cache_control: _CacheControl | None = None


class _Function(_Plain):
    name: str = ""
    arguments: str = ""


class _ToolCall(_Plain):
    id: str = ""
    type: str = ""
    function: _Function | None = None


class _Turn(_Plain):
    type: Literal["message"] = "message"
    role: str = ""
    name: str | None = None
    content: str | list[_Part] | None = None
    parts: list[_Part] = []
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Conversation(msgspec.Struct, gc=False):
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    contents: msgspec.Raw = msgspec.Raw()


_conversation = msgspec.json.Decoder(_Conversation).decode
_turns = msgspec.json.Decoder(list[_Turn]).decode


def without_plain_turns(body: bytes) -> bytes:
    """The same JSON, with its conversation emptied if that is only text and calls of tools."""
    if len(body) < MIN_BYTES:
        return body
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        found = _conversation(body)
        turns = bytes(found.messages or found.input or found.contents)
        _turns(turns)
        head = turns[:_HEAD_BYTES]
        end = len(body) - len(turns) + len(head)
        # Unless it can begin in only one place, something else might be taken out.
        if (start := body.find(head, 0, end)) == body.rfind(head, 0, end):
            return b"%b[]%b" % (body[:start], body[start + len(turns) :])
    return body
