"""What each provider would have answered, read and priced as any real reply is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from functools import cache, lru_cache
from random import Random
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.demo.plan import EMBEDDING, PARSER, SOLAR, UNLISTED, DemoModel, PlannedCall
from tokenbook.metering.finished import FinishedCall, meter_finished, timed_id
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import Tags
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.periods import HOUR_MS
from tokenbook.model.prefixes import PrefixHasher
from tokenbook.model.usage import STANDARD_TIER
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.bills import (
    Bill,
    BillCategory,
    BillLine,
    billing_day,
    billing_period,
    first_unfinished_ms,
)
from tokenbook.providers.registry import provider_named
from tokenbook.wire.request import RequestFields
from tokenbook.wire.routes import Endpoint, endpoint_for

_SOURCES = {
    "openai": "OpenAI's costs API",
    "anthropic": "Anthropic's cost report",
    "gemini": "Google's billing export",
    "upstage": "upstage-usage.csv",
}
_DELAY_MS = 2 * HOUR_MS
_UNLISTED_NANOS_A_TOKEN = {"input": 4000, "output": 16_000}
_STORAGE_NANOS_A_DAY = 180_000_000
# Upstage has charged double for its model for this many days, and the price list has not heard.
_PRICE_RISE_DAYS = 35

# A day, a model, a kind and a tier.
_Heading = tuple[date, str | None, str, str]


def sample_bills(served: Iterable[Call], now_ms: int) -> list[Bill]:
    """`served` is every call as its provider saw it: whole, and tracked or not."""
    day_of = lru_cache(maxsize=None)(lambda provider, hour: billing_day(provider, hour * HOUR_MS))
    sums: dict[str, dict[_Heading, list[int]]] = {n: defaultdict(lambda: [0, 0]) for n in _SOURCES}
    for call in served:
        if call.time_ms >= now_ms - _DELAY_MS:
            continue
        day = day_of(call.provider, call.time_ms // HOUR_MS)
        for line in call.charges:
            total = sums[call.provider][day, line.model, line.kind, call.tier or STANDARD_TIER]
            total[0] += line.quantity
            total[1] += line.cost_nanos or 0
    return [_bill(provider, totals, now_ms) for provider, totals in sums.items()]


def _bill(provider: str, totals: dict[_Heading, list[int]], now_ms: int) -> Bill:
    today = billing_day(provider, now_ms)
    lines = []
    usage_by_day: dict[date, int] = defaultdict(int)
    for (day, model, kind, tier), (quantity, listed) in totals.items():
        has_risen = model == SOLAR.name and day > today - timedelta(_PRICE_RISE_DAYS)
        nanos = listed * 2 if has_risen else listed
        if model == UNLISTED.name:
            nanos = quantity * _UNLISTED_NANOS_A_TOKEN[kind]
        usage_by_day[day] += nanos
        start_ms, end_ms = billing_period(provider, day, day)
        lines.append(
            BillLine(
                start_ms=start_ms,
                end_ms=end_ms,
                item=f"{model}, {kind.replace('_', ' ')}",
                model=model,
                kind=kind,
                tier=tier,
                quantity=quantity,
                cost_nanos=nanos,
            )
        )
    for day, usage_nanos in usage_by_day.items():
        start_ms, end_ms = billing_period(provider, day, day)
        lines += [
            BillLine(start_ms=start_ms, end_ms=end_ms, item=item, category=sort, cost_nanos=nanos)
            for item, sort, nanos in _extras(provider, usage_nanos)
        ]
    start_ms, end_ms = billing_period(provider, min(usage_by_day), today)
    return Bill(
        provider=provider,
        account=DEFAULT_ACCOUNT,
        holds="costs",
        source=_SOURCES[provider],
        start_ms=start_ms,
        end_ms=end_ms,
        lines=tuple(lines),
        obtained_ms=now_ms,
        open_from_ms=first_unfinished_ms(provider, now_ms - _DELAY_MS, start_ms, end_ms),
    )


def _extras(provider: str, usage_nanos: int) -> Iterator[tuple[str, BillCategory, int]]:
    if provider == "openai":
        yield "vector store storage", "other", _STORAGE_NANOS_A_DAY
    elif provider == "upstage":
        yield "VAT", "tax", usage_nanos // 10


Body = dict[str, Any]
_FAILURES = {
    "limited": (429, "rate_limit_error"),
    "overloaded": (529, "overloaded_error"),
    "timeout": (504, "timeout_error"),
}
_KEYS = {
    "openai": "7c1e09b4a2f3",
    "anthropic": "d94f6a03be71",
    "gemini": "35b8e2c7d410",
    "upstage": "a06d51f9c8e2",
}
_BYTES_A_TOKEN = 4
_MARKER = PrefixHasher(b"demo")
_encode = msgspec.json.Encoder().encode


def _chat(plan: PlannedCall, reply_id: str) -> Body:
    usage = {
        "prompt_tokens": plan.prompt,
        "completion_tokens": plan.output,
        "total_tokens": plan.prompt + plan.output,
        "prompt_tokens_details": {"cached_tokens": plan.cache_read},
        "completion_tokens_details": {"reasoning_tokens": plan.reasoning},
    }
    choice = {"finish_reason": "length" if plan.ending == "truncated" else "stop"}
    head = {"id": f"chatcmpl-{reply_id}", "model": plan.model.name}
    return head if plan.ending == "cut" else head | {"choices": [choice], "usage": usage}


def _message(plan: PlannedCall, reply_id: str) -> Body:
    usage = {
        "input_tokens": plan.fresh,
        "cache_creation_input_tokens": plan.cache_write,
        "cache_read_input_tokens": plan.cache_read,
        "output_tokens": 1 if plan.ending == "cut" else plan.output,
        "service_tier": "batch" if plan.is_batch else "standard",
    }
    head = {"id": f"msg_{reply_id}", "model": plan.model.name, "usage": usage}
    if plan.ending == "cut":
        return {"type": "message_start", "message": head}
    return head | {"stop_reason": "end_turn"}


def _generated(plan: PlannedCall, reply_id: str) -> Body:
    usage = {
        "promptTokenCount": plan.prompt,
        "candidatesTokenCount": plan.answer,
        "thoughtsTokenCount": plan.reasoning,
        "totalTokenCount": plan.prompt + plan.output,
    }
    head = {"responseId": reply_id, "modelVersion": plan.model.name}
    return head | {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}


def _embedded(plan: PlannedCall, _: str) -> Body:
    usage = {"prompt_tokens": plan.prompt, "total_tokens": plan.prompt}
    return {"model": plan.model.name, "usage": usage}


def _parsed(plan: PlannedCall, _: str) -> Body:
    pages = list(range(1, plan.pages + 1))
    usage = {"pages": plan.pages, "standard": pages[1:], "enhanced": pages[:1]}
    return {"model": plan.model.name, "usage": usage}


@cache
def _route(model: DemoModel) -> tuple[Endpoint, Callable[[PlannedCall, str], Body]]:
    path, shape = {
        EMBEDDING.name: ("/v1/embeddings", _embedded),
        PARSER.name: ("/v1/document-digitization", _parsed),
    }.get(model.name) or {
        "anthropic": ("/v1/messages", _message),
        "gemini": (f"/v1beta/models/{model.name}:generateContent", _generated),
    }.get(model.provider, ("/v1/chat/completions", _chat))
    endpoint = endpoint_for(model.provider, "POST", path)
    assert endpoint
    return endpoint, shape


def _prompt(plan: PlannedCall) -> bytes:
    """Only its likeness to others matters."""
    shared = str(plan.feature).encode().ljust(plan.shared_prefix * _BYTES_A_TOKEN)
    size = plan.prompt * _BYTES_A_TOKEN
    return (shared + plan.own_text.encode()).ljust(size)


def metered(plan: PlannedCall, book: PriceBook, dice: Random) -> Call:
    model, (endpoint, shape) = plan.model, _route(plan.model)
    meter = ResponseMeter(book, provider_named(model.provider), endpoint, RequestFields(model.name))
    call_id = timed_id(f"{dice.getrandbits(52):013x}", plan.time_ms)
    status, error = _FAILURES.get(plan.ending, (200, None))
    reply_id = f"{dice.getrandbits(96):024x}"
    body = _encode({"error": {"type": error}} if error else shape(plan, reply_id))
    if plan.ending == "cut":
        body, meter.failure = b"data: %b\n\n" % body, "caller_left"
    call = FinishedCall(
        call_id,
        plan.source or "import",
        meter,
        meter.read_whole(status, {}, body),
        plan.time_ms,
        Tags(plan.feature, plan.user, plan.session, plan.tags),
        account=DEFAULT_ACCOUNT,
        key=_KEYS[model.provider],
        attempt=plan.attempt,
        prefixes=_MARKER.hash_prompt(_prompt(plan)),
        latency_ms=plan.latency_ms,
        first_token_ms=plan.first_token_ms,
    )
    (record,) = meter_finished(book, call)
    return replace(record, recorded_ms=plan.time_ms)
