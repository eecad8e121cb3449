"""The schemas that Pydantic generates, adapted to what each provider can enforce."""

from typing import Any, Literal

import openai
import pytest
from pydantic import BaseModel, Field, create_model

from tests.translate.helpers import both_targets, native, refusal, tool
from tests.translate.sdk_types import validate

PATH = "response_format.json_schema.schema"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Owner(BaseModel):
    # Named like keywords, which they must not be taken for.
    pattern: str = Field(pattern="^a", description="A code")
    default: int = Field(ge=1)
    first: Cat = Field(description="The first pet")
    pet: Cat | Dog = Field(discriminator="kind")
    spot: tuple[int, str]
    note: str | None = None


class Tree(BaseModel):
    children: list["Tree"] = []


def wanting(schema, **fields):
    described = {"name": "answer", "schema": schema, **fields}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def test_an_output_schema_is_adapted_for_gemini():
    body = native("gemini", **wanting(Owner.model_json_schema(), description="An owner"))
    validate("gemini", body)
    assert body["generationConfig"]["responseMimeType"] == "application/json"
    schema = body["generationConfig"]["responseJsonSchema"]
    fields = schema["properties"]
    assert list(fields) == list(Owner.model_fields)
    assert schema["description"] == "An owner"
    assert schema["$defs"]["Cat"]["properties"]["kind"]["enum"] == ["cat"]
    assert fields["pattern"]["description"] == 'A code\n\n{"pattern":"^a"}'
    assert fields["default"]["minimum"] == 1
    assert fields["first"] == {"anyOf": [{"$ref": "#/$defs/Cat"}], "description": "The first pet"}
    assert fields["pet"].keys() == {"oneOf", "title"}
    assert body.dropped == ("schema.pattern",)


def test_an_output_schema_is_adapted_for_anthropic():
    body = native("anthropic", **wanting(Owner.model_json_schema()), reasoning_effort="low")
    validate("anthropic", body)
    assert body["output_config"]["effort"] == "low"
    schema = body["output_config"]["format"]["schema"]
    fields = schema["properties"]
    assert list(fields) == list(Owner.model_fields)
    assert all(
        each["additionalProperties"] is False for each in (schema, *schema["$defs"].values())
    )
    assert fields["default"] == {
        "type": "integer",
        "title": "Default",
        "description": '{"minimum":1}',
    }
    assert fields["pet"]["anyOf"] == [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]
    assert fields["spot"]["items"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    unenforced = ("maxItems", "minItems", "minimum", "pattern", "prefixItems")
    assert body.dropped == tuple(f"schema.{name}" for name in unenforced)


def test_json_with_no_schema_on_gemini():
    config = native("gemini", response_format={"type": "json_object"})["generationConfig"]
    assert config == {"responseMimeType": "application/json"}


def test_strict_tools():
    tools = [openai.pydantic_function_tool(Owner)]
    body = native("anthropic", tools=tools)
    assert body["tools"][0]["strict"] is True
    assert "minimum" not in body["tools"][0]["input_schema"]["properties"]["default"]
    config = native("gemini", tools=tools)["toolConfig"]
    assert config == {"functionCallingConfig": {"mode": "VALIDATED"}}


def strict_flags(schemas, **fields):
    tools = [tool(f"f{at}", parameters=each, strict=True) for at, each in enumerate(schemas)]
    body = native("anthropic", tools=tools, **fields)
    flags = [each.get("strict", False) for each in body["tools"]]
    assert ("tools.strict" in body.dropped) != all(flags)
    for sent, schema, is_strict in zip(body["tools"], schemas, flags, strict=True):
        assert is_strict or sent["input_schema"] == schema
    return flags


def having(count, kind, default=...):
    fields = {f"p{at}": (kind, default) for at in range(count)}
    return create_model("Arguments", **fields).model_json_schema()


def test_a_tool_that_anthropic_cannot_enforce_is_sent_whole_and_not_strict():
    schemas = [having(1, Tree), having(1, dict[str, int]), having(1, str)]
    assert strict_flags(schemas) == [False, False, True]
    assert strict_flags([having(1, str)], model="claude-sonnet-4-20250514") == [False]


def test_strict_tools_stay_within_anthropics_limits():
    """A request may have 20 of them, 24 optional parameters and 16 that are unions."""
    assert strict_flags([having(1, str)] * 21) == [True] * 20 + [False]
    assert strict_flags([having(1, str)] * 21, model="claude-opus-5-6") == [True] * 21
    assert strict_flags([having(n, str, "") for n in (20, 5, 4)]) == [True, False, True]
    assert strict_flags([having(n, str | None) for n in (10, 7, 6)]) == [True, False, True]
    assert strict_flags([having(7, str | None)], **wanting(having(10, str | None))) == [False]
    inner = create_model("Inner", value=(str | None, ...))
    assert strict_flags([having(17, inner), having(16, inner)]) == [False, True]


def test_other_tools_keep_their_whole_schema():
    schema = create_model("Search", code=(str, Field("a", pattern="^a")), tags=(dict[str, Any], {}))
    schema = schema.model_json_schema()
    tools = [tool(parameters=schema)]
    assert native("anthropic", tools=tools)["tools"][0]["input_schema"] == schema
    declared = native("gemini", tools=tools)["tools"][0]["functionDeclarations"][0]
    assert declared["parametersJsonSchema"] == schema


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (dict[str, int], ".properties.x"),
        (dict[str, Any], ".properties.x"),
        (list[Any], ".properties.x.items"),
        (Tree, ""),
    ],
)
def test_what_anthropic_cannot_enforce_is_rejected_not_narrowed(kind, path):
    wanted = wanting(create_model("Holder", x=(kind, ...)).model_json_schema())
    assert refusal("anthropic", **wanted).param == PATH + path
    validate("gemini", native("gemini", **wanted))


def test_a_dictionary_whose_keys_have_a_pattern_is_not_closed_to_nothing():
    keyed = {"patternProperties": {"^a": {"type": "integer"}}, "additionalProperties": False}
    assert "free keys" in str(refusal("anthropic", **wanting({"type": "object", **keyed})))


def test_older_references():
    schema = {"allOf": [{"$ref": "#/definitions/A"}], "definitions": {"A": {"type": "string"}}}
    fitted = native("gemini", **wanting(schema))["generationConfig"]["responseJsonSchema"]
    assert fitted == {"anyOf": [{"$ref": "#/$defs/A"}], "$defs": {"A": {"type": "string"}}}


@both_targets
def test_an_odd_keyword_cannot_reach_a_header(target):
    body = native(target, **wanting({"type": "string", "a\r\nb: 한": 1}))
    assert body.dropped == ("schema.other",)


@both_targets
def test_depth_is_limited(target):
    schema = {"type": "string"}
    for _ in range(65):
        schema = {"type": "array", "items": schema}
    assert "more than 64 deep" in str(refusal(target, **wanting(schema)))
