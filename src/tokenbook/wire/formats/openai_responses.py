"""OpenAI's Responses: plain, streamed, polled in the background, and compacted."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count, InvalidCounts, check_total, combine, token_usage
from tokenbook.wire.decoding import (
    ABSENT,
    decode,
    error_name,
    normalize_tier,
    raw_or_none,
    short_name,
)
from tokenbook.wire.formats.chat_counts import usable_reasoning
from tokenbook.wire.formats.openai_media import MediaCounts, media_usage
from tokenbook.wire.usage_reader import UsageReader


class _Typed(msgspec.Struct, gc=False):
    type: Any = None


class _OutputItem(_Typed):
    action: _Typed | str | None = None
    container_id: Any = None
    environment: _Typed | None = None


class _Searches(msgspec.Struct, gc=False):
    num_requests: Count | None = None


class _ToolUsage(msgspec.Struct, gc=False):
    web_search: _Searches | None = None
    image_gen: MediaCounts | None = None


class _Tool(_Typed):
    model: Any = None


class _Incomplete(msgspec.Struct, gc=False):
    reason: str | None = None


class _Response(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    created_at: Any = None
    status: str | None = None
    background: Any = None
    service_tier: Any = None
    incomplete_details: _Incomplete | None = None
    output: list[_OutputItem] | None = None
    tools: list[_Tool] | None = None
    tool_usage: _ToolUsage | None = None
    usage: msgspec.Raw = ABSENT
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    response: _Response | None = None
    code: Any = None
    error: Any = None


class _WriteLifetimes(msgspec.Struct, gc=False):
    ttl_12h_tokens: Count | None = None


class _Details(msgspec.Struct, frozen=True, gc=False):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    cache_write_tokens_details: _WriteLifetimes | None = None
    reasoning_tokens: Count | None = None


class _Counts(msgspec.Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


_RESPONSE = msgspec.json.Decoder(_Response)
_EVENT = msgspec.json.Decoder(_Event)
_find_marker = re.compile(rb'"(?:response\.(?:completed|incomplete|failed)|error)"').search
_COUNTS = msgspec.json.Decoder(_Counts, strict=False)
_NO_DETAILS = _Details()
TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FEE_OF_ITEM = {"file_search_call": "file_search", "image_generation_call": "image_generation"}


def _tool_fees(response: _Response) -> dict[str, int]:
    fees: dict[str, int] = {}
    searches = 0
    containers = set()
    for item in response.output or ():
        if item.type == "web_search_call":
            # Opening a page or finding in one is free.
            searches += not isinstance(item.action, _Typed) or item.action.type == "search"
        elif item.type == "code_interpreter_call":
            containers.add(str(item.container_id))
        elif item.environment and item.environment.type == "container_reference":
            containers.add("shell")
        elif fee := _FEE_OF_ITEM.get(str(item.type)):
            fees[fee] = fees.get(fee, 0) + 1
    stated = response.tool_usage and response.tool_usage.web_search
    if stated and stated.num_requests is not None:
        searches = stated.num_requests
    if searches:
        tools = [str(tool.type) for tool in response.tools or ()]
        preview = any(tool.startswith("web_search_preview") for tool in tools)
        fees["web_search_preview" if preview else "web_search"] = searches
    if containers:
        fees["container"] = len(containers)
    return fees


def _image_usage(response: _Response) -> Usage | None:
    """The image tool's tokens, which are another model's and outside `usage`."""
    counts = response.tool_usage.image_gen if response.tool_usage else None
    if not counts or not counts.output_tokens:
        return None
    tools = [tool for tool in response.tools or () if tool.type == "image_generation"]
    model = short_name(tools[0].model) if tools else None
    # The default model changes, so one that the reply does not name stays unpriced.
    usage = media_usage(counts, "image", model or "image_generation")
    # The call's token totals stay those of its own model, as the provider reports them.
    return Usage(
        usage.items, lower_bound_reason=usage.lower_bound_reason, assumption=usage.assumption
    )


class ResponsesReader(UsageReader):
    _response = _Response()

    def matters(self, block: bytes) -> object:
        return not self.has_output or _find_marker(block)

    def read_whole(self, body: bytes) -> None:
        response = decode(_RESPONSE, body)
        self._read(response)
        self.running = response.status in ("queued", "in_progress")
        self.complete = not self.running

    def read_event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = decode(_EVENT, data)
        if event.response is not None:
            self._read(event.response)
            self.ended = self.complete = event.type in TERMINAL_EVENTS
            self.running = event.response.background is True and not self.ended
        elif event.type == "error":
            self.error = error_name(event.error or {"code": event.code})
            self.ended = True
        elif event.type.endswith(".delta"):
            self.has_output = True

    def _read(self, response: _Response) -> None:
        self.response_id = response.id or self.response_id
        self.model = response.model or self.model
        self.created = response.created_at
        self.tier = normalize_tier(response.service_tier)
        self.raw_usage = raw_or_none(response.usage)
        self._response = response
        if response.status not in ("queued", "in_progress"):
            details = response.incomplete_details
            self.finish_reason = (details.reason if details else None) or response.status
        if response.error:
            self.error = error_name(response.error)

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _COUNTS.decode(raw_usage)
        details = counts.input_tokens_details or _NO_DETAILS
        lifetimes = details.cache_write_tokens_details
        writes = details.cache_write_tokens or 0
        long_writes = (lifetimes.ttl_12h_tokens if lifetimes else None) or 0
        if long_writes > writes:
            raise InvalidCounts(f"{long_writes} 12-hour writes cannot be part of {writes} writes")
        reasoning = (counts.output_tokens_details or _NO_DETAILS).reasoning_tokens
        fees, images = _tool_fees(self._response), _image_usage(self._response)
        if images:
            fees.pop("image_generation", None)
        usage = token_usage(
            counts.input_tokens,
            {
                "cache_read": details.cached_tokens,
                "cache_write": writes - long_writes,
                "cache_write_12h": long_writes,
            },
            counts.output_tokens,
            {},
            usable_reasoning(reasoning, counts.output_tokens, self.context.provider),
            fees=fees,
            unproved=check_total(counts.total_tokens, counts.input_tokens, counts.output_tokens),
            assumption="each container is taken to be new" if "container" in fees else None,
        )
        return combine(usage, images) if images else usage
