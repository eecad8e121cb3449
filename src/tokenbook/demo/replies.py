"""What each provider would have answered, read and priced as any real reply is."""

from collections.abc import Callable
from functools import cache
from random import Random
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.demo.plan import EMBEDDING, PARSER, Model, Plan
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import Tags
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.prefixes import PrefixHasher
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.registry import provider_named
from tokenbook.wire.request import RequestFields
from tokenbook.wire.routes import Endpoint, endpoint_for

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


def _chat(plan: Plan, reply_id: str) -> Body:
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


def _message(plan: Plan, reply_id: str) -> Body:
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


def _generated(plan: Plan, reply_id: str) -> Body:
    usage = {
        "promptTokenCount": plan.prompt,
        "candidatesTokenCount": plan.answer,
        "thoughtsTokenCount": plan.reasoning,
        "totalTokenCount": plan.prompt + plan.output,
    }
    head = {"responseId": reply_id, "modelVersion": plan.model.name}
    return head | {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}


def _embedded(plan: Plan, _: str) -> Body:
    usage = {"prompt_tokens": plan.prompt, "total_tokens": plan.prompt}
    return {"model": plan.model.name, "usage": usage}


def _parsed(plan: Plan, _: str) -> Body:
    pages = list(range(1, plan.pages + 1))
    usage = {"pages": plan.pages, "standard": pages[1:], "enhanced": pages[:1]}
    return {"model": plan.model.name, "usage": usage}


@cache
def _route(model: Model) -> tuple[Endpoint, Callable[[Plan, str], Body]]:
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


def _prompt(plan: Plan) -> bytes:
    """Only its likeness to others matters."""
    shared = str(plan.feature).encode().ljust(plan.shared_prefix * _BYTES_A_TOKEN)
    size = plan.prompt * _BYTES_A_TOKEN
    return (shared + plan.own_text.encode()).ljust(size)


def metered(plan: Plan, book: PriceBook, dice: Random) -> Call:
    model, (endpoint, shape) = plan.model, _route(plan.model)
    capture = ResponseMeter(
        book, provider_named(model.provider), endpoint, RequestFields(model.name)
    )
    start = capture.start_record(
        f"{plan.time_ms:011x}{dice.getrandbits(52):013x}",
        plan.time_ms,
        plan.source or "import",
        Tags(plan.feature, plan.user, plan.session, plan.tags),
        account=DEFAULT_ACCOUNT,
        key=_KEYS[model.provider],
        attempt=plan.attempt,
        writer="demo",
    )
    status, error = _FAILURES.get(plan.ending, (200, None))
    reply_id = f"{dice.getrandbits(96):024x}"
    body = _encode({"error": {"type": error}} if error else shape(plan, reply_id))
    if is_cut := plan.ending == "cut":
        body, capture.failure = b"data: %b\n\n" % body, "caller_left"
    capture.begin_reply(status, {})
    assert capture.reader
    capture.reader.feed(body)
    capture.reader.close(cut=is_cut)
    call = capture.result(
        start, capture.reading(), latency_ms=plan.latency_ms, first_token_ms=plan.first_token_ms
    )
    assert call
    return replace(call, prefixes=_MARKER.mark(_prompt(plan)))
