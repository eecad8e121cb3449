"""google-genai's dumps of a reply, in snake_case and full of nulls, as the API itself sent it."""

import re
from typing import Any

import msgspec

from tokenbook.wire.decoding import LazyObject, decode

_ANY = msgspec.json.Decoder(Any)
_OWN_FIELDS = (
    "usage_metadata",
    "prompt_token_count",
    "dest",
    "sdk_http_response",
    "sdkHttpResponse",
)
_find_own_name = re.compile(
    rb'"(?:(?:prompt_|total_)?token_count|sdk_?[hH]ttp_?[rR]esponse)"'
).search


def undo_sdk_dump(reply: LazyObject) -> LazyObject:
    """Any other reply is returned as it is."""
    is_dumped = any(map(reply.lists, _OWN_FIELDS)) or b'"statistics"' in reply.raw("embeddings")
    if not (is_dumped or reply.inner("response").lists("usage_metadata")):
        return reply
    # LangChain and Llama use some of the same names.
    if not _find_own_name(reply.json) or reply.lists("generation_token_count"):
        return reply
    fields = _respelled(decode(_ANY, reply.json))
    # For Vertex, the SDK moves the counts of `predictions` to `embeddings`.
    counts = [each.get("statistics") for each in _objects(fields.get("embeddings"))]
    if counts and all(isinstance(each, dict) for each in counts) and "usageMetadata" not in fields:
        statistics = [{"token_count": each.get("tokenCount")} for each in counts if each]
        fields["predictions"] = [{"embeddings": {"statistics": each}} for each in statistics]
    return LazyObject(msgspec.json.encode(fields))


def _objects(values: object) -> list[dict[str, Any]]:
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _respelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {_camel(name): _respelled(each) for name, each in value.items() if each is not None}
    return [_respelled(each) for each in value] if isinstance(value, list) else value


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))
