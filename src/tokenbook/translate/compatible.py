"""A request for a host that speaks OpenAI's shape itself, less what only we understand."""

from collections.abc import Callable

import msgspec

from tokenbook.translate import call_ids
from tokenbook.translate.chat import Chat
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.reading import ChatRequest
from tokenbook.wire.decoding import BAD_JSON, decode

# Values stay as the text that was sent, so that no number or escape is respelled.
_Fields = dict[str, msgspec.Raw]

_FIELDS = msgspec.json.Decoder(_Fields)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_TEXT = msgspec.json.Decoder(str)
_MARK = call_ids.MARK.encode()


def for_compatible_host(request: ChatRequest, model: str, cache_markers: bool = False) -> bytes:
    """`cache_markers` keeps `cache_control`, for a host that passes it on to Anthropic."""
    body = request.body
    # Searching a large body costs more than looking through what is decoded already.
    may_have_ours = request.decoded is None or _has_ours(request.decoded)
    has_markers = may_have_ours and not cache_markers and b'"cache_control"' in body
    has_state = may_have_ours and (_MARK in body or b'"native_parts"' in body)
    if not has_markers and not has_state and model == request.model:
        return body
    try:
        fields = decode(_FIELDS, body)
    except BAD_JSON:
        raise Untranslatable("body", "is not JSON in UTF-8. Send one JSON object.") from None
    fields["model"] = _raw(model)
    if has_state:
        _edit_each(fields, "messages", _clean_message)
    if has_markers:
        _edit_each(fields, "messages", _unmark_message)
        _edit_each(fields, "tools", _unmark)
        _unmark(fields)
    return msgspec.json.encode(fields)


def _has_ours(chat: Chat) -> bool:
    for message in chat.messages:
        if message.cache_control or message.native_parts:
            return True
        if message.tool_call_id and call_ids.MARK in message.tool_call_id:
            return True
        if message.tool_calls and any(call_ids.MARK in call.id for call in message.tool_calls):
            return True
        if type(message.content) is list and any(part.cache_control for part in message.content):
            return True
    return bool(chat.cache_control) or any(tool.cache_control for tool in chat.tools or ())


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _edit_each(fields: _Fields, name: str, edit: Callable[[_Fields], bool]) -> bool:
    """Edit the objects of a list, and say if any changed. Other shapes are the host's to judge."""
    try:
        items = _ITEMS.decode(fields[name]) if name in fields else []
    except BAD_JSON:
        return False
    changed = False
    for at, item in enumerate(items):
        try:
            inner = _FIELDS.decode(item)
        except BAD_JSON:
            continue
        if edit(inner):
            items[at], changed = _raw(inner), True
    if changed:
        fields[name] = _raw(items)
    return changed


def _clean_message(message: _Fields) -> bool:
    had_state = _edit_each(message, "tool_calls", lambda call: _dismount(call, "id"))
    if had_state:
        # On other messages this may be the host's own, which some need back.
        message.pop("reasoning_content", None)
    had_parts = message.pop("native_parts", None) is not None
    return _dismount(message, "tool_call_id") or had_state or had_parts


def _dismount(fields: _Fields, name: str) -> bool:
    try:
        plain, rider = call_ids.split(_TEXT.decode(fields[name]) if name in fields else "")
    except BAD_JSON:
        return False
    if rider:
        fields[name] = _raw(call_ids.portable(plain))
    return bool(rider)


def _unmark(fields: _Fields) -> bool:
    return fields.pop("cache_control", None) is not None


def _unmark_message(message: _Fields) -> bool:
    return _edit_each(message, "content", _unmark) | _unmark(message)
