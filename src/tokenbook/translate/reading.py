"""Decodes a request, and names the field where that fails."""

import re
from typing import Any

import msgspec

from tokenbook.translate.chat import Chat
from tokenbook.translate.errors import Untranslatable
from tokenbook.wire.decoding import BAD_JSON, check_value_count, decode

MAX_MODEL_LENGTH = 256


class _Route(msgspec.Struct, gc=False):
    model: str
    stream: bool | None = None


_CHAT = msgspec.json.Decoder(Chat)
_ROUTE = msgspec.json.Decoder(_Route)
ANY_JSON = msgspec.json.Decoder()
_FIELD_FAULT = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)
# A null inside these is part of the user's own data.
_OPAQUE = ("parameters", "schema")


class ChatRequest(msgspec.Struct, frozen=True, gc=False):
    """Enough to route by. A field that only a compatible host knows is no fault yet."""

    body: bytes
    model: str
    stream: bool
    # None if some field is not one that we know.
    decoded: Chat | None

    def chat(self) -> Chat:
        if self.decoded is not None:
            return self.decoded
        try:
            # Clients write null for what is unset, even in fields that we do not know.
            return _CHAT.decode(msgspec.json.encode(_without_nulls(decode(ANY_JSON, self.body))))
        except BAD_JSON as error:
            raise _refusal(error) from None


def read_request(body: bytes) -> ChatRequest:
    chat = None
    route: Chat | _Route
    try:
        check_value_count(body)
        try:
            route = chat = _CHAT.decode(body)
        except msgspec.DecodeError:
            route = decode(_ROUTE, body)
    except BAD_JSON as error:
        raise _refusal(error) from None
    if not 0 < len(route.model) <= MAX_MODEL_LENGTH:
        raise Untranslatable("model", f"must be a name of 1 to {MAX_MODEL_LENGTH} characters.")
    return ChatRequest(body, route.model, bool(route.stream), chat)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: item if name in _OPAQUE else _without_nulls(item)
        for name, item in value.items()
        if item is not None
    }


def _refusal(error: Exception) -> Untranslatable:
    if isinstance(error, RecursionError):
        return Untranslatable("body", "is nested too deeply. Flatten it.")
    if not isinstance(error, msgspec.ValidationError):
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        return Untranslatable("body", f"is not JSON ({reason}). Send one JSON object.")
    fault, at, path = str(error).rpartition(" - at `$")
    fault, path = (fault, path.strip(".`")) if at else (path, "")
    if found := _FIELD_FAULT.fullmatch(fault):
        path = f"{path}.{found[2][:64]}".lstrip(".")
        if found[1] == "missing required":
            return Untranslatable(path, "is required. Add it.")
        return Untranslatable(path, "is not a field that can be translated. Remove it.")
    if fault.startswith("Invalid enum value"):
        return Untranslatable(path, f"has a value that cannot be translated. {_choices(path)}")
    return Untranslatable(path or "body", f"is not valid: {fault}.")


def _choices(path: str) -> str:
    """What the field at `path` may be. The value that was sent is never quoted."""
    kinds = [msgspec.inspect.type_info(Chat)]
    for name in re.findall(r"[a-z_]+", path):
        fields = [field for kind in kinds for field in getattr(kind, "fields", ())]
        kinds = [leaf for field in fields if field.name == name for leaf in _leaves(field.type)]
    values = [value for kind in kinds for value in getattr(kind, "values", ())]
    return f"Choose from: {', '.join(values)}."


def _leaves(kind: msgspec.inspect.Type) -> list[msgspec.inspect.Type]:
    if isinstance(kind, msgspec.inspect.UnionType):
        return [leaf for member in kind.types for leaf in _leaves(member)]
    return _leaves(kind.item_type) if isinstance(kind, msgspec.inspect.ListType) else [kind]
