"""Prepares the request body for a provider, for the proxy and the in-process client.

`translate_request` converts it to another API. `for_compatible_host` keeps OpenAI's format and
removes only tokenbook's extensions.
"""

from collections.abc import Callable
from functools import lru_cache
from urllib.parse import quote

import msgspec

from tokenbook.translate import errors
from tokenbook.translate.anthropic_request import HEADERS, anthropic_body
from tokenbook.translate.anthropic_response import AnthropicReader
from tokenbook.translate.call_ids import STATE_SEPARATOR, portable_id, split_state
from tokenbook.translate.chat import ChatBody, Json
from tokenbook.translate.gemini_request import gemini_body
from tokenbook.translate.gemini_response import GeminiReader
from tokenbook.translate.request import ChatRequest
from tokenbook.translate.response import NativeReader, StreamTranslator, translate_response
from tokenbook.wire.decoding import BAD_JSON, decode

# Values stay as raw JSON, so that numbers and escapes are sent exactly as they arrived.
_Fields = dict[str, msgspec.Raw]

_FIELDS = msgspec.json.Decoder(_Fields)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_TEXT = msgspec.json.Decoder(str)
_SEPARATOR_BYTES = STATE_SEPARATOR.encode()
# The names go in a response header, and user-defined schema keywords could make it too long.
_MAX_DROPPED = 48
_encode = msgspec.json.Encoder().encode


def for_compatible_host(request: ChatRequest, model: str, cache_markers: bool = False) -> bytes:
    """Return the body for an OpenAI-compatible provider, without tokenbook's extensions.

    `cache_markers` keeps `cache_control`, for a provider that passes it on to Anthropic.
    """
    body = request.body
    # Checking the decoded fields is cheaper than searching a large body.
    may_have_extensions = request.decoded is None or _has_extensions(request.decoded)
    has_markers = may_have_extensions and not cache_markers and b'"cache_control"' in body
    has_state = may_have_extensions and (_SEPARATOR_BYTES in body or b'"native_parts"' in body)
    if not has_markers and not has_state and model == request.model:
        return body
    try:
        fields = decode(_FIELDS, body)
    except BAD_JSON:
        raise errors.Untranslatable("body", "is not JSON in UTF-8. Send one JSON object.") from None
    fields["model"] = _raw(model)
    if has_state:
        _edit_each(fields, "messages", _strip_message_state)
    if has_markers:
        _edit_each(fields, "messages", _strip_message_cache_control)
        _edit_each(fields, "tools", _strip_cache_control)
        _strip_cache_control(fields)
    return _encode(fields)


def _has_extensions(chat: ChatBody) -> bool:
    for message in chat.messages:
        if message.cache_control or message.native_parts:
            return True
        if message.tool_call_id and STATE_SEPARATOR in message.tool_call_id:
            return True
        if message.tool_calls and any(STATE_SEPARATOR in call.id for call in message.tool_calls):
            return True
        if type(message.content) is list and any(part.cache_control for part in message.content):
            return True
    return bool(chat.cache_control) or any(tool.cache_control for tool in chat.tools or ())


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(_encode(value))


def _edit_each(fields: _Fields, name: str, edit: Callable[[_Fields], bool]) -> bool:
    """Edit each object in a list, and return whether any changed. Other shapes are skipped."""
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


def _strip_message_state(message: _Fields) -> bool:
    had_state = _edit_each(message, "tool_calls", lambda call: _strip_state(call, "id"))
    if had_state:
        # On other messages this field may come from the provider, which may need it back.
        message.pop("reasoning_content", None)
    had_parts = message.pop("native_parts", None) is not None
    return _strip_state(message, "tool_call_id") or had_state or had_parts


def _strip_state(fields: _Fields, name: str) -> bool:
    try:
        plain, state = split_state(_TEXT.decode(fields[name]) if name in fields else "")
    except BAD_JSON:
        return False
    if state:
        fields[name] = _raw(portable_id(plain))
    return bool(state)


def _strip_cache_control(fields: _Fields) -> bool:
    return fields.pop("cache_control", None) is not None


def _strip_message_cache_control(message: _Fields) -> bool:
    return _edit_each(message, "content", _strip_cache_control) | _strip_cache_control(message)


class Translation(msgspec.Struct, frozen=True, gc=False):
    """A translated request, with the means to translate its response back."""

    # Relative to the host's root, including the query string.
    path: str
    body: bytes
    # Every header except the API key.
    headers: dict[str, str]
    dropped: tuple[str, ...]
    # The end user that the request named. The new body may lack it, or have only its hash.
    user: str | None
    _reader: type[NativeReader]
    _model: str
    _include_usage: bool

    def response(self, status: int, body: bytes) -> tuple[int, bytes]:
        """Convert a whole response or error to a status and OpenAI's JSON. Never raises."""
        try:
            if not 200 <= status < 300:
                raise errors.http_error(status, body)
            return 200, _encode(translate_response(self._reader, body, self._model))
        except errors.FailedReply as failure:
            return failure.status, errors.error_json(failure)
        except RecursionError:
            return 502, errors.error_json(errors.unreadable_response("is nested too deeply"))

    def stream(self) -> StreamTranslator:
        return StreamTranslator(self._reader, self._model, self._include_usage)


def translate_request(request: ChatRequest, translator: str, model: str) -> Translation:
    """Translate a request. `translator` is from the profile, and `model` is the provider's name."""
    chat = request.chat()
    native = _TRANSLATORS[translator]
    model = model.removeprefix(native.model_prefix)
    body, dropped = native.body(chat, model)
    path = native.path(model, request.stream)
    headers = {"content-type": "application/json", **native.headers}
    if not model:
        problem = "names a provider but no model. Add one after the slash."
        raise errors.Untranslatable("model", problem)
    names = tuple(dict.fromkeys(dropped))[:_MAX_DROPPED] if dropped else ()
    include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
    user, content = chat.user or chat.safety_identifier, _encode(body)
    return Translation(path, content, headers, names, user, native.reader, model, include_usage)


@lru_cache(maxsize=256)
def _gemini_path(model: str, stream: bool) -> str:
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return f"/v1beta/models/{quote(model, safe='')}:{method}"


class _Translator(msgspec.Struct, frozen=True):
    """How to send a chat request to one native API, and how to read its response."""

    body: Callable[[ChatBody, str], tuple[Json, list[str]]]
    # Given the model, and whether the request streams.
    path: Callable[[str, bool], str]
    reader: type[NativeReader]
    headers: dict[str, str] = {}
    # An optional start of a model's name, which is removed.
    model_prefix: str = ""


_TRANSLATORS = {
    "gemini": _Translator(gemini_body, _gemini_path, GeminiReader, model_prefix="models/"),
    "anthropic": _Translator(anthropic_body, lambda *_: "/v1/messages", AnthropicReader, HEADERS),
}
