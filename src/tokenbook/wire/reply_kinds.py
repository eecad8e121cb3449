"""Tells from a reply's shape which API gave it, for where there is no URL to tell."""

import msgspec

from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.wire.format import Format
from tokenbook.wire.formats.anthropic_messages import Messages
from tokenbook.wire.formats.bedrock import Converse, InvokeModel
from tokenbook.wire.formats.documents import DocumentJob, Documents, Extraction
from tokenbook.wire.formats.gemini_generate import GenerateContent
from tokenbook.wire.formats.gemini_interactions import Interactions
from tokenbook.wire.formats.gemini_other import CacheCreation, GeminiEmbeddings, LiveTurn
from tokenbook.wire.formats.ollama import Ollama
from tokenbook.wire.formats.openai_chat import Chat, Embeddings
from tokenbook.wire.formats.openai_media import Images, Transcription, Video
from tokenbook.wire.formats.openai_realtime import RealtimeResponse
from tokenbook.wire.formats.openai_responses import TERMINAL_EVENTS, Responses
from tokenbook.wire.shape import Shape


class Kind(msgspec.Struct, frozen=True, gc=False):
    api: str
    format: type[Format]
    # The only built-in providers that give such replies; empty where many do.
    hosts: tuple[str, ...] = ()
    # The end of the path, where the format reads it.
    path: str = ""


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None


_CHOICES = msgspec.json.Decoder(list[_Choice])

CHAT = Kind("chat", Chat)
COMPLETIONS = Kind("completions", Chat)
EMBEDDINGS = Kind("embeddings", Embeddings)
RESPONSES = Kind("responses", Responses)
DECISION = Kind("decisions", Responses)
REALTIME = Kind("realtime", RealtimeResponse)
IMAGES = Kind("images", Images)
TRANSCRIPTION = Kind("transcription", Transcription)
VIDEO = Kind("videos", Video)
MESSAGES = Kind("messages", Messages)
GENERATED = Kind("generate_content", GenerateContent, GOOGLE_HOSTS)
GEMINI_EMBEDDINGS = Kind("embeddings", GeminiEmbeddings, GOOGLE_HOSTS)
INTERACTION = Kind("interactions", Interactions, GOOGLE_HOSTS)
CACHE = Kind("cache", CacheCreation, GOOGLE_HOSTS)
LIVE_TURN = Kind("live", LiveTurn, GOOGLE_HOSTS)
CONVERSE = Kind("converse", Converse, ("bedrock",))
INVOKED = Kind("invoke_model", InvokeModel, ("bedrock",))
DOCUMENTS = Kind("documents", Documents, ("upstage", "mistral", "azure", "vertex"))
DOCUMENT_JOB = Kind("documents", DocumentJob, ("upstage",))
EXTRACTION = Kind("extraction", Extraction, ("upstage",))
OLLAMA = Kind("ollama", Ollama, ("ollama", "ollama-cloud"))
OLLAMA_EMBEDDINGS = Kind("ollama", Ollama, OLLAMA.hosts, "/api/embed")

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


def as_readable(shape: Shape) -> Shape:
    """A reply as its reader takes it, whether it came in a stream's last event or not."""
    if shape.has("response") and shape.text("type") in TERMINAL_EVENTS:
        return shape.inner("response")
    if shape.text("object") == "realtime.response":  # Its reader takes the whole event.
        return Shape(b'{"type":"response.done","response":%b}' % shape.json)
    return shape.inner("interaction") if shape.has("event_type") else shape


def kind_of(reply: Shape) -> Kind | None:
    if reply.has("choices"):
        if reply.text("id").startswith("iex-") or reply.text("model").startswith(_BY_THE_PAGE):
            return EXTRACTION
        return COMPLETIONS if reply.text("object").startswith("text") else CHAT
    if kind := _BY_OBJECT.get(reply.text("object")):
        return kind
    return _kind_with_usage(reply) if reply.has("usage") else _kind_without_usage(reply)


def _kind_with_usage(reply: Shape) -> Kind | None:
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


def _kind_of_trimmed(reply: Shape, usage: Shape) -> Kind | None:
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


def _kind_without_usage(reply: Shape) -> Kind | None:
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


def unfinished_because(reply: Shape) -> str | None:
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
