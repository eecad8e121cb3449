"""Reads a span's attributes, under both the old and the new names of the GenAI conventions."""

from functools import lru_cache

from tokenbook.metering.tags import Tags, parse_tags
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import PROVIDERS, provider_named
from tokenbook.wire.decoding import short_name
from tokenbook.wire.formats.span_usage import USAGE_ATTRIBUTES
from tokenbook.wire.otlp import Attributes, Span

OPERATION = ("gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
PROVIDER = ("gen_ai.provider.name", "gen_ai.system")
REQUESTED_MODEL, SERVED_MODEL = ("gen_ai.request.model",), ("gen_ai.response.model",)
RESPONSE_ID = ("gen_ai.response.id",)
REQUEST_ID = ("anthropic.request.id", "aws.request_id")
FINISH_REASON = ("anthropic.message.stop_reason", "gen_ai.response.finish_reasons")
_TIER_PREFIXES = ("openai", "gen_ai.openai", "anthropic")
REQUESTED_TIER = tuple(f"{prefix}.request.service_tier" for prefix in _TIER_PREFIXES)
SERVED_TIER = tuple(f"{prefix}.response.service_tier" for prefix in _TIER_PREFIXES)
HOST, PORT = ("server.address",), ("server.port",)
ERROR = ("error.type",)
STATUS = ("http.response.status_code", *ERROR)
RESENDS = ("http.request.resend_count",)
SECONDS_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"

_OWN_TAG_PREFIX = "tokenbook.tag."
_TAGS = {
    "feature": ("tokenbook.feature",),
    "user": ("tokenbook.user", "user.id", "enduser.id"),
    "session": ("tokenbook.session", "gen_ai.conversation.id", "session.id"),
    "agent": ("gen_ai.agent.name",),
    "service": ("service.name",),
    "environment": ("deployment.environment.name", "deployment.environment"),
}
# fmt: off
_WANTED = USAGE_ATTRIBUTES.union(
    OPERATION, PROVIDER, REQUESTED_MODEL, SERVED_MODEL, RESPONSE_ID, REQUEST_ID, FINISH_REASON,
    REQUESTED_TIER, SERVED_TIER, HOST, PORT, STATUS, RESENDS, [SECONDS_TO_FIRST_CHUNK],
    *_TAGS.values(),
)
_API_OF_OPERATION = {
    "chat": "chat", "generate_content": "generate_content", "text_completion": "completions",
    "completion": "completions", "embeddings": "embeddings", "embedding": "embeddings",
    "image_generation": "images", "transcription": "transcription",
}
_WRAPPER_WORDS = ("agent", "tool", "workflow", "chain", "task", "retriev")
# fmt: on


def is_wanted(name: str) -> bool:
    return name in _WANTED or name.startswith(_OWN_TAG_PREFIX)


def text(attributes: Attributes, names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in attributes and (value := short_name(attributes[name])):
            return value
    return None


def number(attributes: Attributes, names: tuple[str, ...]) -> int | None:
    """Read a small whole number, which some libraries send as text."""
    values = (str(attributes[name]) for name in names if name in attributes)
    return next((int(each) for each in values if each.isdecimal() and len(each) < 7), None)


def span_api(attributes: Attributes) -> str | None:
    """Return None if the span is not a model call, even if it repeats the usage of some."""
    operation = (text(attributes, OPERATION) or "").lower()
    if operation in _API_OF_OPERATION:
        return _API_OF_OPERATION[operation]
    if any(word in operation for word in _WRAPPER_WORDS) or USAGE_ATTRIBUTES.isdisjoint(attributes):
        return None
    return "chat" if text(attributes, SERVED_MODEL + REQUESTED_MODEL + PROVIDER) else None


@lru_cache(maxsize=256)
def span_provider(spelling: str | None) -> Provider:
    name = (spelling or "unknown").lower()
    matching = (provider for provider in PROVIDERS.values() if name in provider.clients.span_names)
    return next(matching, provider_named(name))


def span_tags(span: Span) -> Tags:
    """Read tags from the span and, with lower priority, its resource. May raise InputError."""
    merged = span.resource | span.attributes
    values = {
        tag: merged[name] for tag, names in _TAGS.items() for name in names[::-1] if name in merged
    }
    if str(values.get("service")).startswith("unknown_service"):
        del values["service"]
    for name, value in merged.items():
        if name.startswith(_OWN_TAG_PREFIX):
            values[name.removeprefix(_OWN_TAG_PREFIX)] = value
    return parse_tags({tag: str(v) if isinstance(v, float) else v for tag, v in values.items()})
