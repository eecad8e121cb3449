"""The schema of a Chat Completions request. A field that is not listed cannot be translated.

The classes mirror the objects in OpenAI's API reference.
"""

from typing import Annotated, Any, Literal

import msgspec

from tokenbook.wire.decoding import ABSENT

Json = dict[str, Any]
ANY_JSON = msgspec.json.Decoder()
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Positive = Annotated[int, msgspec.Meta(ge=1)]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Decoding fails on an unknown field."""


class CacheControl(_Strict):
    """Anthropic's `cache_control` marker."""

    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None


class CacheBreakpoint(_Strict):
    """OpenAI's `prompt_cache_breakpoint` marker."""

    mode: Literal["explicit"]
    ttl: str | None = None


class ImageUrl(_Strict):
    """The payload of an `image_url` part."""

    url: str
    detail: str | None = None


class InputAudio(_Strict):
    """The payload of an `input_audio` part."""

    data: str
    format: str


class InputFile(_Strict):
    """The payload of a `file` part."""

    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class ContentPart(_Strict):
    """One part of a message's content."""

    type: Literal["text", "refusal", "image_url", "input_audio", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    input_audio: InputAudio | None = None
    file: InputFile | None = None
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: CacheBreakpoint | None = None
    # Added by the SDK's stream accumulator, and by LangChain's content blocks.
    index: int | None = None
    id: str | None = None


class FunctionCall(_Strict):
    """The function and arguments of a tool call."""

    name: str
    arguments: str | None = None
    # The SDK's decoded copy of `arguments`.
    parsed_arguments: msgspec.Raw = ABSENT


class _GoogleState(_Strict):
    thought_signature: str | None = None


class _ExtraContent(_Strict):
    google: _GoogleState | None = None


class ToolCall(_Strict):
    """A tool call in an assistant message."""

    id: str
    function: FunctionCall
    type: Literal["function"] | None = None
    index: int | None = None
    extra_content: _ExtraContent | None = None


class NativePart(_Strict):
    """A part of an earlier response that has no equivalent in OpenAI's format."""

    part: Json
    index: int | None = None


class ChatMessage(_Strict):
    """One message, including the extra fields that SDKs and frameworks send back."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    images: list[ContentPart] | None = None
    native_parts: list[NativePart] | None = None
    cache_control: CacheControl | None = None
    annotations: list[Any] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    audio: Any = None
    function_call: Any = None
    prefix: bool | None = None
    # The SDK's decoded copy of `content`.
    parsed: Any = None


class Function(_Strict):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: msgspec.Raw = ABSENT
    strict: bool | None = None


class Tool(_Strict):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function | None = None
    cache_control: CacheControl | None = None


class _AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(_Strict):
    """The object form of `tool_choice`."""

    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class OutputSchema(_Strict):
    """The `json_schema` of a response format."""

    name: str | None = None
    description: str | None = None
    schema: msgspec.Raw = ABSENT
    strict: bool | None = None


class ResponseFormat(_Strict):
    """The value of `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputSchema | None = None


class StreamOptions(_Strict):
    """The value of `stream_options`."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class ChatBody(_Strict):
    """The whole request body."""

    model: str
    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    max_completion_tokens: _Positive | None = None
    max_tokens: _Positive | None = None
    stop: str | list[str] | None = None
    n: _Positive | None = None
    modalities: list[Literal["text", "image", "audio"]] | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] | None = None
    cache_control: CacheControl | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    user: str | None = None
    safety_identifier: str | None = None
    # No provider supports the fields below. `request.py` decides which are dropped or rejected.
    logit_bias: Any = None
    metadata: Any = None
    store: Any = None
    prediction: Any = None
    verbosity: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    logprobs: Any = None
    top_logprobs: Any = None
    audio: Any = None
    functions: Any = None
    function_call: Any = None
    moderation: Any = None
    web_search_options: Any = None
