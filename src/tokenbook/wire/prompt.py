"""The bytes of a request's prompt, found in the one pass that reads the request anyway."""

from typing import Any

import msgspec
from msgspec import Raw

from tokenbook.model.prefixes import MIN_PROMPT_BYTES
from tokenbook.wire.decoding import ABSENT, BAD_JSON, decode
from tokenbook.wire.request import UNREAD, RequestFields, read_request

# fmt: off
PROMPTED_APIS = frozenset({
    "chat", "completions", "responses", "messages", "generate_content", "interactions",
    "converse", "invoke_model", "ollama",
})
# fmt: on


class _ToolConfig(msgspec.Struct, frozen=True, gc=False):
    """Bedrock has its tools in here, beside a choice among them that is no part of the prompt."""

    tools: Raw = ABSENT


class RequestWithPrompt(RequestFields, frozen=True, gc=False):
    """Each Raw is a view of the body, not a copy."""

    tools: Raw = ABSENT
    functions: Raw = ABSENT
    toolConfig: _ToolConfig | list[Any] | str | float | bool | None = None
    system: Raw = ABSENT
    instructions: Raw = ABSENT
    systemInstruction: Raw = ABSENT
    system_instruction: Raw = ABSENT
    messages: Raw = ABSENT
    input: Raw = ABSENT
    contents: Raw = ABSENT
    prompt: Raw = ABSENT
    previous_response_id: Any = None
    previous_interaction_id: Any = None
    conversation: Any = None
    cachedContent: Any = None
    cached_content: Any = None

    def without_prompt(self) -> RequestFields:
        """For keeping while a reply streams, since the views keep the whole body in memory."""
        return RequestFields(*msgspec.structs.astuple(self)[: len(RequestFields.__struct_fields__)])

    def whole_prompt(self) -> bytes:
        """In the order in which providers cache it. Empty if the provider holds a part of it."""
        if (
            self.previous_response_id
            or self.previous_interaction_id
            or self.conversation
            or self.cachedContent
            or self.cached_content
        ):
            return b""
        config = self.toolConfig
        # fmt: off
        parts = (
            self.tools, self.functions, config.tools if type(config) is _ToolConfig else ABSENT,
            self.system, self.instructions, self.systemInstruction, self.system_instruction,
            self.messages, self.input, self.contents, self.prompt,
        )
        # fmt: on
        # null and [] say the same as nothing.
        return b"".join([part for part in parts if part is not ABSENT and len(part) > 4])


_PROMPTED = msgspec.json.Decoder(RequestWithPrompt)


def read_with_prompt(api: str, body: bytes) -> RequestFields:
    """A PromptedRequest if it may be long enough to be cached."""
    if len(body) < MIN_PROMPT_BYTES or api not in PROMPTED_APIS:
        return read_request(body)
    try:
        return decode(_PROMPTED, body)
    except BAD_JSON:
        return UNREAD
