"""A Chat request as the body of Anthropic's Messages."""

import hashlib

import msgspec

from tokenbook.translate import options, schemas
from tokenbook.translate.anthropic_tools import Declarations
from tokenbook.translate.anthropic_turns import Turns
from tokenbook.translate.chat import Chat, Json
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.generations import Claude, claude_named
from tokenbook.wire.decoding import raw_or_none

API_VERSION = "2026-10-21"

# Anthropic's SDKs refuse to wait for much more than this without a stream.
_UNSTREAMED_MAX_TOKENS = 16_384
_MAX_USER_LENGTH = 256
_MIN_BUDGET = 1024
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384}
_MAX_BUDGET = 32_768
_CHOICES = {None: "auto", "auto": "auto", "none": "none", "required": "any"}


def anthropic_body(chat: Chat, name: str) -> tuple[Json, list[str]]:
    """The body, and the hints that were dropped."""
    model = claude_named(name)
    dropped = options.check_options(chat)
    _check(chat)
    conversation = Turns(dropped)
    conversation.read(chat.messages)
    if model.version >= (4, 6) and conversation.turns[-1]["role"] == "assistant":
        problem = "ends with the assistant, and this model cannot continue an answer."
        raise Untranslatable("messages", f"{problem} End with a user or tool message.")
    if model.version > (5, 0):
        conversation.forget_stale_thinking()
    default = model.max_output if chat.stream else min(model.max_output, _UNSTREAMED_MAX_TOKENS)
    limit = chat.max_completion_tokens or chat.max_tokens or default
    body: Json = {"model": name, "max_tokens": limit, "messages": conversation.turns}
    if conversation.system:
        body["system"] = conversation.system
    if output := _output_schema(chat, dropped):
        body["output_config"] = {"format": {"type": "json_schema", "schema": output}}
    if tools := options.read_tools(chat):
        body["tools"] = list(map(Declarations(model, output, dropped).declare, tools.offers))
        if tools.mode or chat.parallel_tool_calls is False:
            body["tool_choice"] = _tool_choice(tools, chat, model)
    if chat.reasoning_effort:
        is_forced = tools is not None and tools.mode == "required"
        if not _add_thinking(body, chat.reasoning_effort, model, is_forced):
            dropped.append("reasoning_effort")
    _add_settings(body, chat, dropped)
    return body, dropped


def _check(chat: Chat) -> None:
    if chat.n and chat.n > 1:
        raise Untranslatable("n", "must be 1 for Anthropic. Make a call for each answer.")
    if chat.modalities and "image" in chat.modalities:
        raise Untranslatable("modalities", "must be text alone for Anthropic.")
    if chat.service_tier == "flex":
        problem = "asks for a discount that Anthropic does not offer. Remove it to pay full price."
        raise Untranslatable("service_tier", problem)


def _add_settings(body: Json, chat: Chat, dropped: list[str]) -> None:
    if chat.stream:
        body["stream"] = True
    if chat.stop:
        body["stop_sequences"] = options.stop_sequences(chat)
    if user := chat.safety_identifier or chat.user:
        # Anthropic wants an opaque id, and never an e-mail address.
        if "@" in user or len(user) > _MAX_USER_LENGTH:
            user = hashlib.sha256(user.encode()).hexdigest()
        body["metadata"] = {"user_id": user}
    if chat.cache_control:
        body["cache_control"] = chat.cache_control
    if chat.service_tier == "default":
        body["service_tier"] = "standard_only"
    elif chat.service_tier not in (None, "auto"):
        dropped.append("service_tier")
    dropped += options.given(chat, ("temperature", "top_p", "top_k", "seed"))
    dropped += [name for name in ("presence_penalty", "frequency_penalty") if getattr(chat, name)]


def _tool_choice(tools: options.Tools, chat: Chat, model: Claude) -> Json:
    if tools.mode == "required" and not model.takes_forced_tools:
        problem = "forces a call, which this model refuses. Use auto, or `response_format`."
        raise Untranslatable("tool_choice", problem)
    choice: Json = {"type": _CHOICES[tools.mode]}
    if tools.forced:
        choice = {"type": "tool", "name": tools.forced}
    if chat.parallel_tool_calls is False and tools.mode != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _output_schema(chat: Chat, dropped: list[str]) -> msgspec.Raw | None:
    wanted = options.output_schema(chat)
    if wanted is None:
        return None
    if not raw_or_none(wanted.schema):
        problem = "asks for JSON with no schema, which Anthropic cannot enforce."
        raise Untranslatable("response_format", f"{problem} Use json_schema, with a schema.")
    path = "response_format.json_schema.schema"
    rule = schemas.anthropic_output
    return schemas.fitted(wanted.schema, rule, path, dropped, wanted.description)


def _add_thinking(body: Json, effort: str, model: Claude, is_forced: bool) -> bool:
    """Returns whether the effort could be honoured."""
    if model.version < (3, 7):
        return effort == "none"
    if effort == "none" and model.thinking_off:
        body["thinking"] = {"type": model.thinking_off}
        return True
    if model.version >= (4, 6):
        nearest = {"none": "low", "minimal": "low"}
        if model.version == (4, 6):
            nearest["xhigh"] = "max"
        body["thinking"] = {"type": "adaptive"}
        body.setdefault("output_config", {})["effort"] = nearest.get(effort, effort)
        return effort != "none"
    # A budget cannot go with a forced call or a prefill, and must leave room for the answer.
    limit = body["max_tokens"]
    if is_forced or limit <= _MIN_BUDGET or body["messages"][-1]["role"] == "assistant":
        return False
    budget = max(min(_BUDGETS.get(effort, _MAX_BUDGET), limit * 3 // 4), _MIN_BUDGET)
    body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    return True
