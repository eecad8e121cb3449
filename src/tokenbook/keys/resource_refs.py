"""Finds the models, files and stored responses that a request's body refers to."""

import re
from email.parser import BytesHeaderParser
from functools import lru_cache
from typing import Any

import jiter

from tokenbook.model.errors import Rejection
from tokenbook.providers.profile import Grant
from tokenbook.providers.registry import PRIVATE_DOMAINS
from tokenbook.wire.decoding import without_lone_surrogates
from tokenbook.wire.routes import APIS

MAX_FORM_PARTS = 1000

# In lower case with no underscores: Google takes two spellings, and servers in Go any case.
_REFERENCES = {name: rule for spec in APIS for name, rule in spec.references.items()}
_ADDRESSES = frozenset({"fileuri", "uri", "url", "imageurl", "fileurl"})
# The caller's own data, in which a field named `model` or `file_id` means nothing to the provider.
_OPAQUE = frozenset({
    "parameters", "parametersjsonschema", "inputschema", "outputschema", "inputexamples", "schema",
    "jsonschema", "responseschema", "responsejsonschema", "metadata", "labels", "args", "arguments",
    "json",
})  # fmt: skip
_RELEVANT_FIELDS = {*_REFERENCES, *_ADDRESSES, "model", "models", "fallbacks"}
_is_address = re.compile(r"\s*(\w+:|(/?v1\w*/)?files/)").match
_PRIVATE_DOMAIN = "|".join(map(re.escape, PRIVATE_DOMAINS))
_is_public = re.compile(
    rf"data:|https?://(?![\w.-]*({_PRIVATE_DOMAIN})\.?[:/])[\w.-]+(:\d+)?([/?]|$)", re.I | re.A
).match
_FORM = re.compile(r'multipart/form-data; *boundary=("?)([\w\'()+./:=?-]{1,70})\1', re.I | re.A)
_DISPOSITION = re.compile(r'form-data; *name=("?)([\w\[\].-]+)\1(; *filename\*?=("[^"]*"|[^;]*))*')


class ReferencedResources:
    """Collects the models and the provider-stored resources that a request body names."""

    def __init__(self) -> None:
        self.models: set[str] = set()
        # The grants that the request needs, each with a field that needs it.
        self.grants: dict[Grant, str] = {}
        # False if only a tool or some other nested part names a model.
        self.names_its_model = False
        self.lists_requests = False

    def walk(self, value: Any, parent: str) -> None:
        if type(value) is list:
            for item in value:
                if type(item) in (dict, list):
                    self.walk(item, parent)
            return
        if parent == "input" and _is_item_reference(value):
            self.grants["stored"] = "input[].id"
        for field, inner in value.items():
            name = _normalized(field) if len(field) < 64 else ""
            if name in _RELEVANT_FIELDS and inner:
                self._record_field(name, field, inner, value, parent)
            if type(inner) in (dict, list) and not _is_opaque(name, value, parent):
                self.lists_requests |= name == "requests" and bool(inner)
                self.walk(inner, name)

    def _record_field(
        self, name: str, field: str, value: Any, owner: dict[str, Any], parent: str
    ) -> None:
        is_text = isinstance(value, str)
        if name in ("model", "models", "fallbacks"):
            names = value if type(value) is list else [value]
            self.models.update(model for model in names if isinstance(model, str))
            self.names_its_model |= is_text and field == "model" and parent in ("", "params")
        elif rule := _REFERENCES.get(name):
            if grant := rule if isinstance(rule, str) else rule(value, owner):
                self.grants[grant] = field
        elif is_text and _is_address(value) and not _is_public(value):
            self.grants["files"] = field


@lru_cache(maxsize=4096)
def _normalized(field: str) -> str:
    return field.casefold().replace("_", "")


def _is_opaque(name: str, owner: dict[str, Any], parent: str) -> bool:
    if name == "input":
        is_tool_use = parent == "content" and str(owner.get("type")).endswith("tool_use")
        return is_tool_use or parent == "tooluse"
    if name == "response":
        return parent in ("functionresponse", "functionresponses")
    return name in _OPAQUE


def _is_item_reference(item: dict[str, Any]) -> bool:
    """An item that is sent in full may keep its id, but reads nothing stored at the provider."""
    if item.get("type") == "reasoning":
        return "id" in item and not item.get("encrypted_content")
    has_body = any(value for name, value in item.items() if name not in ("id", "type", "status"))
    return item.get("type") == "item_reference" or ("id" in item and not has_body)


def _unreadable(reason: str) -> Rejection:
    message = f"{reason}, so it cannot be checked against the key."
    return Rejection(400, "unreadable_request", message)


def _decode(body: bytes) -> Any:
    try:
        return jiter.from_json(body, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        if "duplicate key" in str(error):  # Servers differ on which one counts.
            raise _unreadable("the request's JSON gives a field twice") from None
        if (repaired := without_lone_surrogates(body)) == body:
            raise
    return _decode(repaired)


def references_in_json(body: bytes) -> ReferencedResources:
    """A body's outline has the same references as all of it, and is quicker to read."""
    refs = ReferencedResources()
    try:
        fields = _decode(body)
        if type(fields) is not dict:
            raise ValueError
        refs.walk(fields, "")
    except (ValueError, RecursionError):
        raise _unreadable("the request is not a JSON object in UTF-8") from None
    return refs


def references_in_form(body: bytes, content_type: str) -> ReferencedResources:
    form = _FORM.fullmatch(content_type)
    parts = body.split(b"--" + form[2].encode(), MAX_FORM_PARTS + 1) if form else []
    if len(parts) < 3 or parts[0].strip() or parts[-1].strip() != b"--":
        raise _unreadable(f"the form is malformed, or has over {MAX_FORM_PARTS} parts")
    refs = ReferencedResources()
    for part in parts[1:-1]:
        head, _, value = part[:8192].partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head.removeprefix(b"\r\n"))
        dispositions = headers.get_all("content-disposition", ())
        text = str(dispositions[0]).encode(errors="replace").decode() if dispositions else ""
        named = _DISPOSITION.fullmatch(text) if len(dispositions) == 1 else None
        if not named or not value or b"\n\n" in head or b"\n\r\n" in head:
            raise _unreadable("a part of the form has no plain name")
        field: Any = value.removesuffix(b"\r\n").decode(errors="replace")
        for name in reversed(re.findall(r"[^\[\].\d][^\[\].]*", named[2]) or [""]):
            field = {name: field}
        refs.walk(field, "")
    return refs
