"""Tells from a reply's shape whose it is, where the evidence leaves no doubt.

Many hosts copy OpenAI's and Anthropic's shapes. A reply is taken to be the maker's own only if it
has no other host's mark, and its model or its id is spelled as the maker spells them.
"""

import re
from collections.abc import Callable

from tokenbook.providers.registry import GOOGLE_HOSTS, PROVIDERS
from tokenbook.wire.reply_kinds import DOCUMENTS, MESSAGES, Kind
from tokenbook.wire.shape import Shape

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


def host_of(
    kind: Kind, reply: Shape, model: str, is_own_price: Callable[[str], bool]
) -> str | None:
    """`is_own_price` says whether the user has given this model a price at a provider."""
    if kind.hosts:
        return _among_its_hosts(kind, reply)
    reply_id, usage = reply.text("id"), reply.inner("usage")
    if named := host_of_id(reply_id):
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


def host_of_id(reply_id: str) -> str | None:
    """The reseller that an id names, if it names one."""
    for prefix, name in _BY_ID:
        if reply_id.startswith(prefix):
            return name
    return None


def _reads_alike_anywhere(reply: Shape, usage: Shape) -> bool:
    """Whether it has OpenAI's shape, and no total that shows counts outside the other two."""
    is_chat = usage.has("prompt_tokens") and reply.has("model")
    if not (is_chat or reply.has("choices", "object", "output")):
        return False
    parts = sum(_count(usage, name) or 0 for name in _PARTS)
    return _count(usage, "total_tokens") in (None, parts)


def _count(usage: Shape, name: str) -> int | None:
    """Its reader is the one to judge a count that is no number."""
    found = _COUNT.fullmatch(usage.raw(name))
    return int(found[1]) if found else None


def _among_its_hosts(kind: Kind, reply: Shape) -> str | None:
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
