"""Tools as Anthropic declares them, each strict only where Anthropic can enforce that."""

import re

import msgspec

from tokenbook.translate import schemas
from tokenbook.translate.chat import Json
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.generations import Claude
from tokenbook.translate.options import Offer

_is_function_name = re.compile(r"[A-Za-z0-9_-]{1,128}").fullmatch


class Declarations:
    """Frameworks mark every tool strict unasked, so one that cannot be is sent plain, and named."""

    def __init__(self, model: Claude, output: msgspec.Raw | None, dropped: list[str]) -> None:
        self._dropped = dropped
        self._tools_left, self._optional_left, self._unions_left = model.strict_limits
        if output is not None:
            optional, unions = schemas.complexity(output)
            self._optional_left -= optional
            self._unions_left -= unions

    def declare(self, offer: Offer) -> Json:
        function = offer.function
        if not _is_function_name(function.name):
            problem = "must be 1 to 128 letters, digits, _ or - for Anthropic."
            raise Untranslatable(f"tools[{offer.at}].function.name", problem)
        tool: Json = {"name": function.name}
        if function.description:
            tool["description"] = function.description
        if function.strict and (schema := self._enforced(function.parameters)):
            tool["input_schema"], tool["strict"] = schema, True
        else:
            path, rule = f"tools[{offer.at}].function.parameters", schemas.anthropic_tool
            tool["input_schema"] = schemas.fitted(function.parameters, rule, path, self._dropped)
            if function.strict:
                self._dropped.append("tools.strict")
        if offer.cache_control:
            tool["cache_control"] = offer.cache_control
        return tool

    def _enforced(self, parameters: msgspec.Raw) -> msgspec.Raw | None:
        if not self._tools_left:
            return None
        unenforced: list[str] = []
        try:
            schema = schemas.fitted(parameters, schemas.anthropic_strict_tool, "", unenforced)
        except Untranslatable:
            return None
        optional, unions = schemas.complexity(schema)
        if optional > self._optional_left or unions > self._unions_left:
            return None
        self._tools_left -= 1
        self._optional_left -= optional
        self._unions_left -= unions
        self._dropped += unenforced
        return schema
