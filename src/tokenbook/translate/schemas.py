"""Adapts a JSON Schema to the subset that a provider supports.

A constraint that the provider cannot enforce is moved into the schema's description.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

from tokenbook.translate.chat import ANY_JSON, ChatBody, Json, OutputSchema
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.request import OfferedTool
from tokenbook.wire.decoding import BAD_JSON, decode, raw_or_none

MAX_DEPTH = 64
_OUTPUT_PATH = "response_format.json_schema.schema"
_MAX_CACHED_BYTES = 32_768

_SHARED = {"type", "title", "description", "enum", "items", "anyOf", "properties", "required"}
_SHARED |= {"additionalProperties", "$defs", "$ref", "format", "minItems"}
_GEMINI = _SHARED | {"prefixItems", "maxItems", "minimum", "maximum", "oneOf", "$id", "$anchor"}
_GEMINI |= {"propertyOrdering"}
_ANTHROPIC = _SHARED | {"const", "allOf"}
_ANTHROPIC_FORMATS = ["date-time", "time", "date", "duration", "email", "hostname", "uri"]
_ANTHROPIC_FORMATS += ["ipv4", "ipv6", "uuid"]
_TYPING = {"type", "anyOf", "allOf", "enum", "const", "$ref"}
# These keywords add nothing to the rest of the schema.
_REDUNDANT = ("$schema", "$comment", "discriminator")
_NOTES = ("default", "examples", "deprecated", "readOnly", "writeOnly")
_is_keyword = re.compile(r"[$A-Za-z_-]{1,32}").fullmatch

# Adapts one node, after its children, and adds the keywords that are left unenforced to the set.
Rule = Callable[[Json, set[str]], None]


def requested_output(chat: ChatBody) -> OutputSchema | None:
    """Return None for free text. If any JSON is acceptable, the result has no `schema`."""
    requested = chat.response_format
    if requested is None:
        return None
    if (requested.type == "json_schema") != (requested.json_schema is not None):
        problem = "must be given when the type is json_schema, and only then."
        raise Untranslatable("response_format.json_schema", problem)
    return None if requested.type == "text" else requested.json_schema or OutputSchema()


def adapt_tool(tool: OfferedTool, rule: Rule | None, dropped: list[str]) -> msgspec.Raw:
    """With no `rule`, any schema of an object is accepted."""
    path = f"tools[{tool.index}].function.parameters"
    return _adapt(tool.function.parameters, None, rule, path, dropped)


def adapt_output(output: OutputSchema, rule: Rule, dropped: list[str]) -> msgspec.Raw:
    return _adapt(output.schema, output.description, rule, _OUTPUT_PATH, dropped)


def _adapt(
    raw: msgspec.Raw, description: str | None, rule: Rule | None, path: str, dropped: list[str]
) -> msgspec.Raw:
    text = raw_or_none(raw) or b"{}"
    is_small = len(text) + len(description or "") <= _MAX_CACHED_BYTES
    rewrite = _rewrite_cached if is_small else _rewrite
    try:
        schema, unenforced = rewrite(text, description, rule, path != _OUTPUT_PATH)
    except Untranslatable as error:
        raise error.inside(path) from None
    except BAD_JSON:
        raise Untranslatable(path, "is too deep, or has too large a number. Simplify it.") from None
    dropped += unenforced
    return schema


def _rewrite(
    text: bytes, description: str | None, rule: Rule | None, is_tool: bool
) -> tuple[msgspec.Raw, tuple[str, ...]]:
    root = decode(ANY_JSON, text)
    if not isinstance(root, dict):
        raise Untranslatable("", "must be a JSON Schema object.")
    if description:
        _describe(root, description)
    if is_tool and root.setdefault("type", "object") != "object":
        raise Untranslatable("type", "must be object, since a function takes named arguments.")
    if is_tool and len(root) == 1:
        root["properties"] = {}
    unenforced: set[str] = set()
    if rule:
        _walk(root, rule, unenforced, 0)
    if rule is anthropic_strict:
        _reject_cycles(root)
    names = {f"schema.{name if _is_keyword(name) else 'other'}" for name in unenforced}
    return msgspec.Raw(msgspec.json.encode(root)), tuple(sorted(names))


# An agent sends the same schemas with every turn.
_rewrite_cached = lru_cache(maxsize=512)(_rewrite)


def _children(node: Json) -> list[tuple[str, Any]]:
    children: list[tuple[str, Any]]
    children = [(key, node[key]) for key in ("items", "additionalProperties") if key in node]
    for key in ("properties", "$defs", "definitions"):
        if isinstance(named := node.get(key), dict):
            children += [(f"{key}.{name[:64]}", child) for name, child in named.items()]
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        if isinstance(listed := node.get(key), list):
            children += [(f"{key}[{at}]", child) for at, child in enumerate(listed)]
    return [(path, child) for path, child in children if isinstance(child, dict)]


def _walk(node: Json, rule: Rule, unenforced: set[str], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Untranslatable("", f"is nested more than {MAX_DEPTH} deep. Flatten it.")
    for path, child in _children(node):
        try:
            _walk(child, rule, unenforced, depth + 1)
        except Untranslatable as error:
            raise error.inside(path) from None
    # Pydantic 1 uses the older name `definitions`.
    if isinstance(node.get("definitions"), dict) and "$defs" not in node:
        node["$defs"] = node.pop("definitions")
    if isinstance(node.get("$ref"), str):
        node["$ref"] = node["$ref"].replace("#/definitions/", "#/$defs/")
    rule(node, unenforced)


def _describe(node: Json, text: str) -> None:
    before = node.get("description")
    node["description"] = f"{before}\n\n{text}" if before else text


def _move_to_description(node: Json, keywords: list[str], unenforced: set[str]) -> None:
    moved = {key: node.pop(key) for key in keywords}
    if moved := {key: value for key, value in moved.items() if key not in _REDUNDANT}:
        _describe(node, msgspec.json.encode(moved).decode())
        unenforced.update(key for key in moved if key not in _NOTES)


def _isolate_reference(node: Json) -> None:
    """Gemini allows only keywords that start with `$` beside a `$ref`."""
    if "$ref" in node and "anyOf" not in node and any(not key.startswith("$") for key in node):
        node["anyOf"] = [{"$ref": node.pop("$ref")}]


def gemini_tool(node: Json, unenforced: set[str]) -> None:
    """A tool's schema may contain any keyword, so change only what Gemini would misread."""
    if type(node.get("const")) in (str, int, float):
        node["enum"] = [node.pop("const")]
    if isinstance(node.get("allOf"), list) and len(node["allOf"]) == 1 and "anyOf" not in node:
        node["anyOf"] = node.pop("allOf")
    _isolate_reference(node)


def gemini_output(node: Json, unenforced: set[str]) -> None:
    gemini_tool(node, unenforced)
    if "allOf" in node:
        raise Untranslatable("allOf", "is not supported by Gemini. Merge its schemas into one.")
    _move_to_description(node, [key for key in node if key not in _GEMINI], unenforced)
    _isolate_reference(node)


def anthropic_strict(node: Json, unenforced: set[str]) -> None:
    """Anthropic has the same rules for an output schema and for a strict tool."""
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if not node.keys() & _TYPING and "properties" not in node:
        raise Untranslatable("", "allows any value, which Anthropic cannot enforce. Give a type.")
    kinds = node.get("type")
    if "properties" in node or "object" in (kinds if isinstance(kinds, list) else [kinds]):
        _close_object(node)
    if isinstance(node.get("prefixItems"), list) and "items" not in node:
        node["items"] = {"anyOf": node["prefixItems"]}
    unsupported = [key for key in node if key not in _ANTHROPIC]
    if node.get("minItems", 0) not in (0, 1):
        unsupported.append("minItems")
    if node.get("format", "uri") not in _ANTHROPIC_FORMATS:
        unsupported.append("format")
    _move_to_description(node, unsupported, unenforced)


def _close_object(node: Json) -> None:
    # Closing a free-form dictionary would silently make the model answer {} every time.
    others = node.get("additionalProperties")
    is_dictionary = "patternProperties" in node or not (others is False or "properties" in node)
    if is_dictionary or isinstance(others, dict) or (others and not node["properties"]):
        problem = "is an object with free keys, which Anthropic cannot enforce."
        raise Untranslatable("", f"{problem} List its properties, or use an array of pairs.")
    node.setdefault("type", "object")
    node.setdefault("properties", {})
    node["additionalProperties"] = False


def _references(node: Json) -> set[str]:
    references = {node["$ref"]} if isinstance(node.get("$ref"), str) else set()
    inner = [child for path, child in _children(node) if not path.startswith("$defs.")]
    return references.union(*map(_references, inner))


def _definitions(root: Json) -> dict[str, Json]:
    """Return the definitions, keyed by the `$ref` that points to each."""
    named = root["$defs"].items() if isinstance(root.get("$defs"), dict) else ()
    return {"#": root} | {f"#/$defs/{name}": each for name, each in named if isinstance(each, dict)}


def _dependency_order(definitions: dict[str, Json]) -> list[str]:
    graph = {name: _references(node) for name, node in definitions.items()}
    return list(TopologicalSorter(graph).static_order())


def _reject_cycles(root: Json) -> None:
    try:
        _dependency_order(_definitions(root))
    except CycleError:
        problem = "refers to itself, which Anthropic cannot enforce. Unroll it to a fixed depth."
        raise Untranslatable("", problem) from None


def complexity(schema: msgspec.Raw) -> tuple[int, int]:
    """Count the optional and union parameters of an adapted schema. Anthropic limits both."""
    text = bytes(schema)
    return (_complexity_cached if len(text) <= _MAX_CACHED_BYTES else _complexity)(text)


def _complexity(text: bytes) -> tuple[int, int]:
    definitions = _definitions(ANY_JSON.decode(text))
    counted: dict[str, tuple[int, int]] = {}

    def count(node: Json) -> tuple[int, int]:
        # A definition counts each time that it is used.
        optional, unions = counted.get(str(node.get("$ref")), (0, 0))
        if isinstance(properties := node.get("properties"), dict):
            required = node["required"] if isinstance(node.get("required"), list) else []
            optional += len(properties.keys() - set(map(str, required)))
        for path, child in _children(node):
            if not path.startswith("$defs."):
                inner = count(child)
                is_union = "anyOf" in child or isinstance(child.get("type"), list)
                optional += inner[0]
                unions += inner[1] + (is_union and path.startswith("properties."))
        return optional, unions

    for name in _dependency_order(definitions):
        counted[name] = count(definitions.get(name, {}))
    return counted["#"]


_complexity_cached = lru_cache(maxsize=512)(_complexity)
