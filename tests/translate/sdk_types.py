"""Validates a native body against the types of the provider's own SDK, rejecting unknown keys."""

import json
from collections.abc import Iterator
from functools import cache

from anthropic.types import message_create_params
from google.genai import types
from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic.alias_generators import to_camel


class GeminiBody(BaseModel):
    """The SDK has a model for each field of the REST body, but none for the whole."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)

    contents: list[types.Content]
    system_instruction: types.Content | None = None
    tools: list[types.Tool] | None = None
    tool_config: types.ToolConfig | None = None
    generation_config: types.GenerationConfig | None = None
    service_tier: types.ServiceTier | None = None


@cache
def anthropic_adapter(stream):
    streamed = message_create_params.MessageCreateParamsStreaming
    whole = message_create_params.MessageCreateParamsNonStreaming
    # A TypedDict takes its config from what holds it.
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return TypeAdapter(list[streamed if stream else whole], config=config)


def forced(value):
    """Pydantic checks the items of an Iterable only as they are read."""
    if isinstance(value, dict):
        return {name: forced(item) for name, item in value.items()}
    return [forced(item) for item in value] if isinstance(value, list | Iterator) else value


def validate(target, body):
    if target == "gemini":
        GeminiBody.model_validate_json(json.dumps(body))
    else:
        checked = anthropic_adapter(bool(body.get("stream"))).validate_python([body])
        # Inside an Iterable an unknown key is left out, not rejected, so the two must be equal.
        assert forced(checked) == [body]
