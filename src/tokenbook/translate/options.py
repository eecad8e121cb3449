"""The settings of a request that read the same whatever the target."""

from collections.abc import Iterable
from operator import attrgetter

import msgspec

from tokenbook.translate.chat import CacheControl, Chat, Function, OutputSchema, ToolChoice
from tokenbook.translate.errors import Untranslatable

_HINTS = (
    "logit_bias",
    "metadata",
    "store",
    "prediction",
    "verbosity",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
_REFUSED = {
    "logprobs": "cannot be translated. Remove it.",
    "top_logprobs": "cannot be translated. Remove it.",
    "audio": "asks for spoken output, which cannot be translated. Remove it.",
    "functions": "is the old form of tools. Use `tools`.",
    "function_call": "is the old form of tool choice. Use `tool_choice`.",
    "moderation": "is a service of OpenAI's own. Remove it.",
}
_unportable = attrgetter(*_HINTS, *_REFUSED)


class Offer(msgspec.Struct, gc=False):
    # The tool's place in the request.
    at: int
    function: Function
    cache_control: CacheControl | None


class Tools(msgspec.Struct, gc=False):
    offers: list[Offer]
    # auto, none or required; None where the request does not say.
    mode: str | None = None
    # The one function that must be called.
    forced: str | None = None


def check_options(chat: Chat) -> list[str]:
    """Refuse what no target can honour, and return the hints that none takes."""
    if chat.web_search_options is not None:
        problem = "is a service of OpenAI's own. Use the provider's search through its own API."
        raise Untranslatable("web_search_options", problem)
    if chat.modalities and "audio" in chat.modalities:
        raise Untranslatable("modalities", _REFUSED["audio"])
    if not any(_unportable(chat)):
        return []
    for name, problem in _REFUSED.items():
        if getattr(chat, name):
            raise Untranslatable(name, problem)
    return [name for name in _HINTS if getattr(chat, name)]


def given(chat: Chat, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(chat, name) is not None]


def stop_sequences(chat: Chat) -> list[str]:
    stop = chat.stop or []
    return [stop] if isinstance(stop, str) else stop


def output_schema(chat: Chat) -> OutputSchema | None:
    """None for free text. Where any JSON will do, its `schema` is absent."""
    wanted = chat.response_format
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        problem = "must be given when the type is json_schema, and only then."
        raise Untranslatable("response_format.json_schema", problem)
    return None if wanted.type == "text" else wanted.json_schema or OutputSchema()


def read_tools(chat: Chat) -> Tools | None:
    offers = []
    for at, tool in enumerate(chat.tools or ()):
        if tool.function is None:
            raise Untranslatable(f"tools[{at}].function", "is required. Add it.")
        offers.append(Offer(at, tool.function, tool.cache_control))
    choice = chat.tool_choice
    if isinstance(choice, ToolChoice):
        return _narrowed(offers, choice)
    mode = "required" if choice == "any" else choice
    if mode == "required" and not offers:
        raise Untranslatable("tool_choice", "asks for a call, but there are no `tools`. Add one.")
    return Tools(offers, mode) if offers else None


def _narrowed(offers: list[Offer], choice: ToolChoice) -> Tools:
    allowed = choice.allowed_tools
    functions = [tool.function for tool in allowed.tools] if allowed else [choice.function]
    names = {function and function.name for function in functions}
    if not names or not names <= {offer.function.name for offer in offers}:
        raise Untranslatable("tool_choice", "must name a function that is in `tools`.")
    if allowed:
        return Tools([offer for offer in offers if offer.function.name in names], allowed.mode)
    return Tools(offers, "required", choice.function.name if choice.function else None)
