"""A usage object on its own, put back into the least reply that its reader can read."""

import re

from tokenbook.wire import reply_kinds as kinds
from tokenbook.wire.reply_kinds import Kind
from tokenbook.wire.shape import Shape

_WRAPPERS = {
    kinds.MESSAGES: b'{"type":"message","usage":%b}',
    kinds.GENERATED: b'{"usageMetadata":%b}',
    kinds.LIVE_TURN: b'{"usageMetadata":%b}',
    kinds.REALTIME: b'{"type":"response.done","response":{"usage":%b}}',
}
_CACHE_COUNT = re.compile(rb'"((?!\w*miss)\w*[cC]ache\w*)":\s*"?[1-9]')
_FRAMEWORK_DETAIL = re.compile(rb'"(audio|image|video|(?:priority|flex)\w*)":\s*[1-9]')


def reply_around(usage: Shape, is_anthropics: bool) -> tuple[Kind, Shape] | None:
    """`is_anthropics` decides for counts that Anthropic and OpenAI name, and add up, alike."""
    kind = _kind_of_usage(usage, is_anthropics)
    return (kind, Shape(_WRAPPERS.get(kind, b'{"usage":%b}') % usage.json)) if kind else None


def framework_detail_in(usage: Shape) -> str | None:
    """The name of a count that changes the price, as LangChain spells it and no provider does."""
    found = _FRAMEWORK_DETAIL.search(usage.json)
    return found[1].decode() if found else None


def cache_count_in(usage: Shape) -> str | None:
    """The name of a field that counts cached tokens and is not zero."""
    found = _CACHE_COUNT.search(usage.json)
    return found[1].decode() if found else None


def _kind_of_usage(usage: Shape, is_anthropics: bool) -> Kind | None:
    if usage.has("prompt_tokens"):
        # A null count is one that is not known; only embeddings have none at all.
        return kinds.CHAT if b'"completion_tokens"' in usage.json else kinds.EMBEDDINGS
    if usage.has("promptTokenCount"):
        return kinds.LIVE_TURN if usage.has("responseTokenCount") else kinds.GENERATED
    if usage.has("total_input_tokens"):
        return kinds.INTERACTION
    if usage.has("inputTokens"):
        return kinds.CONVERSE
    if usage.text("type") in ("tokens", "duration"):
        return kinds.TRANSCRIPTION
    if usage.raw("pages").isdigit():
        return kinds.DOCUMENTS
    # Counting tokens is free, and is answered with the first alone.
    if not (usage.has("input_tokens") and usage.has("output_tokens")):
        return None
    if usage.inner("input_tokens_details").has("image_tokens", "text_tokens"):
        return kinds.IMAGES
    if usage.inner("input_token_details").has("audio_tokens", "text_tokens"):
        return kinds.REALTIME
    if usage.has("input_tokens_details"):
        return kinds.RESPONSES
    return (
        kinds.MESSAGES if is_anthropics or usage.has(*kinds.ANTHROPIC_COUNTS) else kinds.RESPONSES
    )
