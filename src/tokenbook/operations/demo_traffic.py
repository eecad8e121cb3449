"""Two weeks of a made-up product's calls, as each provider would have answered them."""

import random
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Any

import msgspec

DAYS = 14
_OPENAI, _UPSTAGE = "https://api.openai.com/v1", "https://api.upstage.ai/v1"
_GEMINI = "https://generativelanguage.googleapis.com/v1"

# The URL, the model asked for, and the reply's body.
Reply = tuple[str, str, Any]


def _chat(dice: random.Random, base: str, model: str, cached: int) -> Reply:
    prompt, completion = cached + dice.randint(200, 3000), dice.randint(40, 700)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    body = {"id": f"chatcmpl-{dice.getrandbits(64):x}", "model": model, "usage": usage}
    return f"{base}/chat/completions", model, body | {"choices": [{"finish_reason": "stop"}]}


def _support_chat(dice: random.Random) -> Reply:
    return _chat(dice, _OPENAI, "gpt-5.4-mini", cached=dice.choice((0, 4096, 4096)))


def _korean_summary(dice: random.Random) -> Reply:
    return _chat(dice, _UPSTAGE, "solar-pro4-260806", cached=0)


def _experiment(dice: random.Random) -> Reply:
    return _chat(dice, _OPENAI, "ft:next-model:demo", cached=0)


def _code_review(dice: random.Random) -> Reply:
    model = "claude-sonnet-4-6"
    cache = dice.choice(("cache_read_input_tokens",) * 4 + ("cache_creation_input_tokens",))
    usage = {"input_tokens": dice.randint(2000, 9000), cache: 24_000, "output_tokens": 1}
    message = {"id": f"msg_{dice.getrandbits(64):x}", "model": model, "usage": usage}
    ending = {
        "usage": {"output_tokens": dice.randint(300, 2500)},
        "delta": {"stop_reason": "end_turn"},
    }
    events = [
        {"type": "message_start", "message": message},
        {"type": "message_delta"} | ending,
        {"type": "message_stop"},
    ]
    sent = events[:1] if dice.random() < 0.02 else events  # Now and then a stream is cut.
    stream = "".join(f"data: {msgspec.json.encode(event).decode()}\n\n" for event in sent)
    return "https://api.anthropic.com/v1/messages", model, stream


def _research(dice: random.Random) -> Reply:
    model = "gemini-3.5-flash"
    counts = {
        "promptTokenCount": dice.randint(1000, 30_000),
        "candidatesTokenCount": dice.randint(200, 900),
        "thoughtsTokenCount": dice.randint(400, 3000),
    }
    body = {
        "responseId": f"{dice.getrandbits(64):x}",
        "modelVersion": model,
        "candidates": [{"finishReason": "STOP"}],
        "usageMetadata": counts | {"totalTokenCount": sum(counts.values())},
    }
    return f"{_GEMINI}/models/{model}:generateContent", model, body


def _invoice_scan(dice: random.Random) -> Reply:
    pages = list(range(1, dice.randint(2, 6)))
    usage = {"pages": len(pages), "standard": pages[1:], "enhanced": pages[:1]}
    body = {"model": "document-parse-260930", "usage": usage}
    return f"{_UPSTAGE}/document-digitization", "document-parse", body


# Each feature's calls on a weekday, and what one looks like.
_FEATURES: dict[str | None, tuple[int, Callable[[random.Random], Reply]]] = {
    "support-chat": (120, _support_chat),
    "code-review": (25, _code_review),
    "research": (20, _research),
    "회의록 요약": (40, _korean_summary),
    "invoice-scan": (10, _invoice_scan),
    "experiment": (2, _experiment),
    None: (8, _support_chat),
}


def demo_exchanges(now: datetime) -> Iterator[bytes]:
    dice = random.Random(7)
    for days_ago in range(DAYS):
        day_end = now - timedelta(days=days_ago)
        share = 0.4 if day_end.weekday() >= 5 else 1
        for feature, (calls, make_reply) in _FEATURES.items():
            for _ in range(round(calls * share * dice.uniform(0.7, 1.3))):
                url, model, body = make_reply(dice)
                limited = dice.random() < 0.01
                exchange = {
                    "time": day_end - timedelta(seconds=dice.randrange(86_400)),
                    "url": url,
                    "request": {"model": model},
                    "status": 429 if limited else 200,
                    "body": {"error": {"type": "rate_limit_error"}} if limited else body,
                    "tags": {"feature": feature, "user": f"user-{dice.randint(1, 12):02d}"},
                }
                yield msgspec.json.encode(exchange)
