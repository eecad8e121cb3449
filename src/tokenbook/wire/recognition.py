"""Tells from a reply's shape which API gave it, for where there is no URL to tell."""

import re
from collections.abc import Callable

import msgspec

from tokenbook.providers.registry import GOOGLE_HOSTS, PROVIDERS
from tokenbook.wire.decoding import LazyObject
from tokenbook.wire.formats.anthropic_messages import MessagesReader
from tokenbook.wire.formats.bedrock import ConverseReader, InvokeModelReader
from tokenbook.wire.formats.documents import DocumentJobReader, DocumentsReader, ExtractionReader
from tokenbook.wire.formats.gemini_generate import GenerateContentReader
from tokenbook.wire.formats.gemini_interactions import InteractionsReader
from tokenbook.wire.formats.gemini_other import (
    CacheCreationReader,
    GeminiEmbeddingsReader,
    LiveTurnReader,
)
from tokenbook.wire.formats.ollama import OllamaReader
from tokenbook.wire.formats.openai_chat import ChatReader, EmbeddingsReader
from tokenbook.wire.formats.openai_media import ImagesReader, TranscriptionReader, VideoReader
from tokenbook.wire.formats.openai_realtime import RealtimeReader
from tokenbook.wire.formats.openai_responses import TERMINAL_EVENTS, ResponsesReader
from tokenbook.wire.usage_reader import UsageReader


class Kind(msgspec.Struct, frozen=True, gc=False):
    api: str
    format: type[UsageReader]
    # The only built-in providers that give such replies; empty where many do.
    hosts: tuple[str, ...] = ()
    # The end of the path, where the format reads it.
    path: str = ""


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None


_CHOICES = msgspec.json.Decoder(list[_Choice])

CHAT = Kind("chat", ChatReader)
COMPLETIONS = Kind("completions", ChatReader)
EMBEDDINGS = Kind("embeddings", EmbeddingsReader)
RESPONSES = Kind("responses", ResponsesReader)
DECISION = Kind("decisions", ResponsesReader)
REALTIME = Kind("realtime", RealtimeReader)
IMAGES = Kind("images", ImagesReader)
TRANSCRIPTION = Kind("transcription", TranscriptionReader)
VIDEO = Kind("videos", VideoReader)
MESSAGES = Kind("messages", MessagesReader)
GENERATED = Kind("generate_content", GenerateContentReader, GOOGLE_HOSTS)
GEMINI_EMBEDDINGS = Kind("embeddings", GeminiEmbeddingsReader, GOOGLE_HOSTS)
INTERACTION = Kind("interactions", InteractionsReader, GOOGLE_HOSTS)
CACHE = Kind("cache", CacheCreationReader, GOOGLE_HOSTS)
LIVE_TURN = Kind("live", LiveTurnReader, GOOGLE_HOSTS)
CONVERSE = Kind("converse", ConverseReader, ("bedrock",))
INVOKED = Kind("invoke_model", InvokeModelReader, ("bedrock",))
DOCUMENTS = Kind("documents", DocumentsReader, ("upstage", "mistral", "azure", "vertex"))
DOCUMENT_JOB = Kind("documents", DocumentJobReader, ("upstage",))
EXTRACTION = Kind("extraction", ExtractionReader, ("upstage",))
OLLAMA = Kind("ollama", OllamaReader, ("ollama", "ollama-cloud"))
OLLAMA_EMBEDDINGS = Kind("ollama", OllamaReader, OLLAMA.hosts, "/api/embed")

_BY_OBJECT = {
    "response": RESPONSES,
    "response.compaction": RESPONSES,
    "interaction": INTERACTION,
    "video": VIDEO,
}
# fmt: off
ANTHROPIC_COUNTS = (
    "cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation", "server_tool_use",
    "inference_geo", "iterations", "speed",
)
# fmt: on
# Upstage answers for these in chat's shape, and bills by the page.
_BY_THE_PAGE = ("information-extract", "document-classif")


def unwrap_response(shape: LazyObject) -> LazyObject:
    """A reply as its reader takes it, whether it came in a stream's last event or not."""
    if shape.has("response") and shape.text("type") in TERMINAL_EVENTS:
        return shape.inner("response")
    if shape.text("object") == "realtime.response":  # Its reader takes the whole event.
        return LazyObject(b'{"type":"response.done","response":%b}' % shape.json)
    return shape.inner("interaction") if shape.has("event_type") else shape


def recognize_response(reply: LazyObject) -> Kind | None:
    if reply.has("choices"):
        if reply.text("id").startswith("iex-") or reply.text("model").startswith(_BY_THE_PAGE):
            return EXTRACTION
        return COMPLETIONS if reply.text("object").startswith("text") else CHAT
    if kind := _BY_OBJECT.get(reply.text("object")):
        return kind
    return _kind_with_usage(reply) if reply.has("usage") else _kind_without_usage(reply)


def _kind_with_usage(reply: LazyObject) -> Kind | None:
    label, usage = reply.text("type"), reply.inner("usage")
    if label == "message":
        return MESSAGES
    if reply.text("object") == "list" or (reply.has("data") and usage.has("prompt_tokens")):
        return EMBEDDINGS
    if reply.has("stopReason") or (reply.has("output", "metrics") and usage.has("inputTokens")):
        return CONVERSE
    if usage.has("total_input_tokens") and reply.has("status"):
        return INTERACTION
    if reply.has("answers"):
        return DECISION
    if usage.has("pages", "standard", "enhanced"):
        return DOCUMENTS
    if (reply.has("data") and not reply.has("object")) or label.startswith("image_"):
        return IMAGES
    if reply.has("text") and usage.has("type", "seconds", "prompt_audio_seconds"):
        return TRANSCRIPTION
    # An event, such as the end of an agent's turn, may add up calls that are told elsewhere.
    return _kind_of_trimmed(reply, usage) if reply.has("model", "object") and not label else None


def _kind_of_trimmed(reply: LazyObject, usage: LazyObject) -> Kind | None:
    """People keep a reply without its text, and write one by hand without its labels."""
    if usage.has("prompt_tokens") and usage.has("completion_tokens"):
        return CHAT
    if not (usage.has("input_tokens") and usage.has("output_tokens")):
        return None
    if usage.has("input_tokens_details"):
        return RESPONSES
    is_anthropics = (
        usage.has(*ANTHROPIC_COUNTS)
        or reply.has("role", "stop_reason")
        or reply.text("id").startswith("msg_")
        or "claude" in reply.text("model")
    )
    return MESSAGES if is_anthropics else RESPONSES


def _kind_without_usage(reply: LazyObject) -> Kind | None:
    if reply.has("candidates", "promptFeedback"):
        return GENERATED
    if reply.has("prompt_eval_count", "eval_count"):
        return OLLAMA_EMBEDDINGS if reply.has("embeddings") else OLLAMA
    if reply.has("inputTextTokenCount", "generation_token_count"):
        return INVOKED
    if reply.has("usageMetadata"):
        if reply.has("expireTime"):
            return CACHE
        if reply.has("embedding", "embeddings"):
            return GEMINI_EMBEDDINGS
        is_live = reply.inner("usageMetadata").has("responseTokenCount")
        return LIVE_TURN if is_live or reply.has("serverContent") else GENERATED
    if b'"values"' in reply.raw("embedding") + reply.raw("embeddings") + reply.raw("predictions"):
        return GEMINI_EMBEDDINGS
    if reply.has("numBilledPages", "usage_info"):
        return DOCUMENTS
    if reply.has("total_pages") and reply.has("status"):
        return DOCUMENT_JOB
    if reply.has("data") and reply.has("created"):
        return IMAGES
    if reply.text("type") == "response.done":
        return REALTIME
    return None


def incomplete_reason(reply: LazyObject) -> str | None:
    """Why a reply's counts are not all that was billed, where its reader cannot see that."""
    if b'"functionResponse"' in reply.raw("automaticFunctionCallingHistory"):
        return "the SDK called functions itself, and its reply counts only the last request"
    if reply.has("candidates"):
        candidates = reply.raw("candidates")
        is_piece = b"{" in candidates and b'"finishReason"' not in candidates
    elif reply.text("object").endswith(".chunk"):
        choices = _CHOICES.decode(reply.raw("choices"))
        is_piece = not all(choice.finish_reason for choice in choices)
    else:
        is_piece = reply.lists("stop_reason") and not reply.has("stop_reason", "stopReason")
    return "with no finish reason, this is a piece of a stream" if is_piece else None


# The host, and the fields of the reply and of its usage that it alone adds. Resellers come first,
# as they pass on the marks of those behind them. None stands for a mark that several hosts share.
_MARKS: tuple[tuple[str | None, tuple[str, ...], tuple[str, ...]], ...] = (
    ("openrouter", (), ("is_byok",)),
    ("azure", ("prompt_filter_results",), ("audio_prompt_tokens", "latency_checkpoint")),
    ("venice", ("venice_parameters",), ()),
    ("groq", ("x_groq",), ()),
    ("perplexity", (), ("search_context_size",)),
    (None, ("provider", "time_info", "kv_transfer_params", "cost"), ("cost",)),
    ("xai", (), ("cost_in_usd_ticks",)),
    (None, ("content_filters",), ("num_sources_used", "prompt_cache_miss_tokens")),
)
_BY_ID = (("gen-", "openrouter"), ("msg_bdrk_", "bedrock"), ("msg_vrtx_", "vertex"))
_UPSTAGE_MODELS = re.compile(r"solar-[\w.-]+|embedding-(query|passage)")
_OPENAI_IDS = re.compile(r"(chat)?cmpl-[0-9A-Za-z]{29}|resp_[0-9a-f]{48,50}")
_OPENAI_PREFIXES = ("chatcmpl-", "cmpl-", "resp_", "video_")
_PARTS = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens")
_COUNT = re.compile(rb'"?(\d{1,18})(\.0*)?"?')
_ANTHROPIC_MODELS = re.compile(r"claude-[\w-]+")


def identify_provider(
    kind: Kind, reply: LazyObject, model: str, is_own_price: Callable[[str], bool]
) -> str | None:
    """`is_own_price` says whether the user has given this model a price at a provider."""
    if kind.hosts:
        return _among_its_hosts(kind, reply)
    reply_id, usage = reply.text("id"), reply.inner("usage")
    if named := provider_of_response_id(reply_id):
        return named
    for host, fields, counts in _MARKS:
        if reply.has(*fields) or usage.has(*counts):
            return host
    if kind is MESSAGES:
        is_its_model = _ANTHROPIC_MODELS.fullmatch(model) or is_own_price("anthropic")
        return "anthropic" if is_its_model else None
    if _UPSTAGE_MODELS.fullmatch(model):
        return "upstage"
    if PROVIDERS["openai"].makes(model) or _OPENAI_IDS.fullmatch(reply_id):
        return "openai"
    has_its_id = reply_id.startswith(_OPENAI_PREFIXES) if reply_id else reply.has("object", "data")
    is_as_its_own = has_its_id or _reads_alike_anywhere(reply, usage)
    return "openai" if is_as_its_own and is_own_price("openai") else None


def provider_of_response_id(reply_id: str) -> str | None:
    """The reseller that an id names, if it names one."""
    for prefix, name in _BY_ID:
        if reply_id.startswith(prefix):
            return name
    return None


def _reads_alike_anywhere(reply: LazyObject, usage: LazyObject) -> bool:
    """Whether it has OpenAI's shape, and no total that shows counts outside the other two."""
    is_chat = usage.has("prompt_tokens") and reply.has("model")
    if not (is_chat or reply.has("choices", "object", "output")):
        return False
    parts = sum(_count(usage, name) or 0 for name in _PARTS)
    return _count(usage, "total_tokens") in (None, parts)


def _count(usage: LazyObject, name: str) -> int | None:
    """Its reader is the one to judge a count that is no number."""
    found = _COUNT.fullmatch(usage.raw(name))
    return int(found[1]) if found else None


def _among_its_hosts(kind: Kind, reply: LazyObject) -> str | None:
    if kind.hosts == GOOGLE_HOSTS:
        on_vertex = (
            reply.inner("usageMetadata").has("trafficType")
            or reply.has("predictions")
            or (reply.has("createTime") and not reply.has("expireTime"))
            or reply.text("name").startswith("projects/")
        )
        return "vertex" if on_vertex else "gemini"
    if kind is DOCUMENTS:
        return "mistral" if reply.has("usage_info") else "upstage"
    if kind.api == "ollama":  # Only a model on the user's own machine has to be loaded.
        return "ollama" if reply.has("load_duration") else None
    return kind.hosts[0]


_WRAPPERS = {
    MESSAGES: b'{"type":"message","usage":%b}',
    GENERATED: b'{"usageMetadata":%b}',
    LIVE_TURN: b'{"usageMetadata":%b}',
    REALTIME: b'{"type":"response.done","response":{"usage":%b}}',
}
_CACHE_COUNT = re.compile(rb'"((?!\w*miss)\w*[cC]ache\w*)":\s*"?[1-9]')
_FRAMEWORK_DETAIL = re.compile(rb'"(audio|image|video|(?:priority|flex)\w*)":\s*[1-9]')


def wrap_bare_usage(usage: LazyObject, is_anthropics: bool) -> tuple[Kind, LazyObject] | None:
    """`is_anthropics` decides for counts that Anthropic and OpenAI name, and add up, alike."""
    kind = _kind_of_usage(usage, is_anthropics)
    return (kind, LazyObject(_WRAPPERS.get(kind, b'{"usage":%b}') % usage.json)) if kind else None


def find_framework_count(usage: LazyObject) -> str | None:
    """The name of a count that changes the price, as LangChain spells it and no provider does."""
    found = _FRAMEWORK_DETAIL.search(usage.json)
    return found[1].decode() if found else None


def find_cache_count(usage: LazyObject) -> str | None:
    """The name of a field that counts cached tokens and is not zero."""
    found = _CACHE_COUNT.search(usage.json)
    return found[1].decode() if found else None


def _kind_of_usage(usage: LazyObject, is_anthropics: bool) -> Kind | None:
    if usage.has("prompt_tokens"):
        # A null count is one that is not known; only embeddings have none at all.
        return CHAT if b'"completion_tokens"' in usage.json else EMBEDDINGS
    if usage.has("promptTokenCount"):
        return LIVE_TURN if usage.has("responseTokenCount") else GENERATED
    if usage.has("total_input_tokens"):
        return INTERACTION
    if usage.has("inputTokens"):
        return CONVERSE
    if usage.text("type") in ("tokens", "duration"):
        return TRANSCRIPTION
    if usage.raw("pages").isdigit():
        return DOCUMENTS
    # Counting tokens is free, and is answered with the first alone.
    if not (usage.has("input_tokens") and usage.has("output_tokens")):
        return None
    if usage.inner("input_tokens_details").has("image_tokens", "text_tokens"):
        return IMAGES
    if usage.inner("input_token_details").has("audio_tokens", "text_tokens"):
        return REALTIME
    if usage.has("input_tokens_details"):
        return RESPONSES
    return MESSAGES if is_anthropics or usage.has(*ANTHROPIC_COUNTS) else RESPONSES
