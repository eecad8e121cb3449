"""Gemini's smaller APIs, which all report `usageMetadata`: embeddings, caches and Live."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.periods import now_ms, parse_call_time_ms
from tokenbook.model.usage import Usage, UsageBound, UsageItem
from tokenbook.wire import spec
from tokenbook.wire.bounds import UnsentRequest, token_bounds
from tokenbook.wire.counts import Count, NoCounts, largest_count
from tokenbook.wire.decoding import ABSENT, LazyObject, decode, dig, raw_or_none
from tokenbook.wire.formats import gemini_generate
from tokenbook.wire.formats.gemini_generate import GeminiTokenCounts, ModalityCount, gemini_usage
from tokenbook.wire.formats.openai_chat import EMBEDDINGS
from tokenbook.wire.formats.openai_realtime import LIVE
from tokenbook.wire.output import OutputFields, keys
from tokenbook.wire.request import RequestFields
from tokenbook.wire.sockets import SocketCall, SocketProtocol
from tokenbook.wire.usage_reader import ENDS_NOW, UsageReader


class _Statistics(msgspec.Struct, gc=False):
    token_count: Count | None = None


class _Embedding(msgspec.Struct, gc=False):
    statistics: _Statistics | None = None


class _Prediction(msgspec.Struct, gc=False):
    embeddings: _Embedding | None = None


class _Response(msgspec.Struct, rename="camel", gc=False):
    name: Any = None
    model: Any = None
    create_time: Any = None
    expire_time: Any = None
    predictions: list[_Prediction] | None = None
    usage_metadata: msgspec.Raw = ABSENT


class _Counts(GeminiTokenCounts, rename="camel"):
    prompt_token_details: list[ModalityCount] | None = None
    response_token_count: Count | None = None
    response_tokens_details: list[ModalityCount] | None = None


_RESPONSE = msgspec.json.Decoder(_Response, strict=False)
_COUNTS = msgspec.json.Decoder(_Counts, strict=False)


class GeminiEmbeddingsReader(UsageReader):
    """Reads the input tokens of an embeddings response."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        response = decode(_RESPONSE, body)
        self.raw_usage = raw_or_none(response.usage_metadata)
        # Vertex's :predict counts each text separately.
        statistics = [p.embeddings and p.embeddings.statistics for p in response.predictions or ()]
        tokens = [each.token_count if each else None for each in statistics]
        if tokens and None not in tokens:
            self.raw_usage = b'{"promptTokenCount":%d}' % sum(filter(None, tokens))
        self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        reported = _COUNTS.decode(raw_usage)
        counts = GeminiTokenCounts(
            prompt_token_count=reported.prompt_token_count,
            candidates_token_count=0,
            total_token_count=reported.total_token_count or reported.prompt_token_count,
            prompt_tokens_details=reported.prompt_tokens_details or reported.prompt_token_details,
        )
        return gemini_usage(counts)


class CacheCreationReader(UsageReader):
    """Reads a new explicit cache. No response states its storage, so its lifetime is used."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        cache = decode(_RESPONSE, body)
        self.response_id, self.model = _cache_id(cache.name), cache.model
        self.created, self.expires_ms = cache.create_time, parse_call_time_ms(cache.expire_time)
        self.raw_usage = raw_or_none(cache.usage_metadata)
        self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        tokens = _COUNTS.decode(raw_usage).total_token_count
        created_ms = parse_call_time_ms(self.created)
        if tokens is None or created_ms is None or self.expires_ms is None:
            raise NoCounts
        seconds = max(self.expires_ms // 1000 - created_ms // 1000, 0)
        storage = UsageItem("storage", tokens * seconds, tokens)
        assumption = "the cache is assumed to be kept until its last known expiry or its deletion"
        if self.context.provider.quirks.bills_cache_creation:
            items = UsageItem("input", tokens, tokens), storage
            return Usage(items, tokens, 0, 0, 0, assumption=assumption)
        return Usage((storage,), assumption=assumption)


class CacheChangeReader(UsageReader):
    """Reads an update, which sets a new expiry, or a deletion, whose response is empty."""

    streams = False
    no_usage_note = "the creation of this cache was not seen"

    def read_whole(self, body: bytes) -> None:
        cache = decode(_RESPONSE, body)
        self.response_id, self.model = _cache_id(self.context.path), cache.model
        self.expires_ms = parse_call_time_ms(cache.expire_time) if cache.name else ENDS_NOW
        self.complete = True


def _cache_id(name: object) -> str | None:
    # Vertex names the project by its number in responses, but by its id in requests.
    return f"cachedContents/{name.rpartition('/')[2]}" if isinstance(name, str) else None


class LiveTurnReader(UsageReader):
    """Reads one turn of a Live session."""

    find_marker = re.compile(rb'"usageMetadata"').search
    output_fields = OutputFields(audio=keys("data"))

    def read_whole(self, body: bytes) -> None:
        self.has_output = True
        self.raw_usage = raw_or_none(decode(_RESPONSE, body).usage_metadata)
        self.ended = self.complete = self.raw_usage is not None

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _COUNTS.decode(raw_usage)
        counts.candidates_token_count = counts.response_token_count or counts.candidates_token_count
        if counts.response_tokens_details:
            counts.candidates_tokens_details = counts.response_tokens_details
        if counts.prompt_token_count is None and counts.thoughts_token_count:
            raise NoCounts  # It does not follow from a total that may or may not have the thoughts.
        without_thoughts = (counts.prompt_token_count or 0) + (counts.candidates_token_count or 0)
        if counts.total_token_count == without_thoughts + (counts.tool_use_prompt_token_count or 0):
            # In Live, the total can leave out the thoughts.
            counts.total_token_count += counts.thoughts_token_count or 0
        assumption = "each turn of a Live session is assumed to be billed in full"
        return replace(gemini_usage(counts), assumption=assumption)


class _LiveMessage(msgspec.Struct, rename="camel", gc=False):
    setup: dict[str, Any] | None = None
    client_content: dict[str, Any] | None = None
    snake_content: dict[str, Any] | None = msgspec.field(default=None, name="client_content")


_LIVE_MESSAGE = msgspec.json.Decoder(_LiveMessage)


class GeminiLiveSocket(SocketProtocol):
    """A Live session, in which each turn is a call that ends with its usage."""

    _turn: SocketCall | None = None

    def _sent(self, message: bytes) -> None:
        sent = decode(_LIVE_MESSAGE, message)
        self._model = dig(sent.setup, "model") or self._model
        content = sent.client_content or sent.snake_content
        if dig(content, "turnComplete") or dig(content, "turn_complete"):
            self._current()

    def _received(self, message: bytes) -> None:
        has_usage = b'"usageMetadata"' in message
        if has_usage or b'"modelTurn"' in message or b'"toolCall"' in message:
            turn = self._current()
            turn.read(message)
            if has_usage:
                self._turn = None
                turn.end()

    def _current(self) -> SocketCall:
        self._turn = self._turn or self._begin("live", LiveTurnReader, RequestFields(self._model))
        return self._turn


_DEFAULT_CACHE_SECONDS = 3600
_VERTEX_EMBEDDINGS_PATH = r"/models/(?P<model>[^/]*embedding[^/]*):predict"


def _cache_bounds(request: UnsentRequest) -> list[UsageBound]:
    ttl = str(request.field("ttl")).removesuffix("s")
    left_ms = (parse_call_time_ms(request.field("expireTime")) or 0) - now_ms()
    seconds = largest_count(ttl, left_ms // 1000) or _DEFAULT_CACHE_SECONDS
    inputs = token_bounds(request)
    storage = [
        UsageBound(("storage",), bound.quantity * seconds, bound.context_tokens, bound.is_guess)
        for bound in inputs
    ]
    return inputs + storage


def _is_embedding(response: LazyObject) -> bool:
    if response.has("usageMetadata"):
        return response.has("embedding", "embeddings")
    vectors = (response.raw(name) for name in ("embedding", "embeddings", "predictions"))
    return not response.has("usage") and any(b'"values"' in each for each in vectors)


def _is_live_turn(response: LazyObject) -> bool:
    has_own_count = response.inner("usageMetadata").has("responseTokenCount")
    return has_own_count or response.has_all("serverContent", "usageMetadata")


GEMINI_EMBEDDINGS = replace(
    EMBEDDINGS,
    reader=GeminiEmbeddingsReader,
    hosts=gemini_generate.GOOGLE_HOSTS,
    routes=(
        spec.MeteredRoute("POST", rf"{spec.MODEL_PATH}:(embedContent|batchEmbedContents)"),
        spec.MeteredRoute("POST", _VERTEX_EMBEDDINGS_PATH, key_path=rf"{spec.MODEL_PATH}:predict"),
    ),
    match_response=_is_embedding,
    match_usage=None,
)
CACHE = spec.ApiSpec(
    name="cache",
    reader=CacheCreationReader,
    hosts=gemini_generate.GOOGLE_HOSTS,
    routes=(
        spec.MeteredRoute("POST", r"/cachedContents", grant="stored"),
        spec.MeteredRoute("PATCH DELETE", rf"/cachedContents/{spec.ID}", False, CacheChangeReader),
    ),
    key_routes=(spec.KeyRoute("GET PATCH DELETE", rf"/cachedContents(/{spec.ID})?", "stored"),),
    bounds=_cache_bounds,
    output=None,
    match_response=lambda response: response.has_all("expireTime", "usageMetadata"),
    is_separate_work=True,
    has_only_input=True,
    is_cache_storage=True,
)
GEMINI_LIVE = replace(
    LIVE,
    reader=LiveTurnReader,
    hosts=gemini_generate.GOOGLE_HOSTS,
    socket=spec.SocketRoute("BidiGenerateContent", GeminiLiveSocket),
    # A message names the model.
    key_routes=(spec.KeyRoute(spec.WEBSOCKET, r"/ws/google\.[\w.]+[./]BidiGenerateContent"),),
    references={"handle": "stored"},  # It resumes an earlier session.
    match_response=_is_live_turn,
    match_usage=lambda usage: usage.has_all("promptTokenCount", "responseTokenCount"),
    usage_wrapper=gemini_generate.GENERATE_CONTENT.usage_wrapper,
)
