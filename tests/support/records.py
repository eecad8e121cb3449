"""Journal records, made by hand."""

from tokenbook.model.call import FIRST_RESULT, Call, Charge

NOON = 1797768000_000  # 2026-12-20T12:00:00Z


def started(call_id, time_ms=NOON, **fields):
    fixed = {"source": "proxy", "provider": "openai", "api": "chat", "endpoint": "/v1/chat"}
    times = {"time_ms": time_ms, "recorded_ms": time_ms, "price_time_ms": time_ms}
    return Call(id=call_id, **fixed | times | {"account": "default", "model": "m"} | fields)


def finished(call_id, reply_id=None, tokens=100, **fields):
    """Priced at one nano-dollar a token."""
    figures = {
        "revision": FIRST_RESULT,
        "response_id": reply_id,
        "usage_status": "final",
        "input_tokens": tokens,
        "cost_nanos": tokens,
        "cost_status": "priced",
        "charges": (Charge("m", "input", tokens, tokens, None, "test", tokens),),
    }
    return started(call_id, **figures | fields)


def unchanged(call):
    return call


def random_records(dice, requests):
    """Starts, losses and results that collide on ids in every way that they can."""
    records = []
    for number in range(requests):
        request = {
            "time_ms": NOON + dice.randrange(40) * 86_400_000 + dice.randrange(86_400_000),
            "account": dice.choice(["default", "default", "other", None]),
            "provider": dice.choice(["openai", "openai", "gemini"]),
            "feature": dice.choice(["a", "b", None]),
            "user": dice.choice(["u", "v", None]),
            "creates": dice.random() < 0.7,
            "retold": dice.random() < 0.3,
        }
        records.append(started(f"c{number}", **request))
        for revision in range(FIRST_RESULT, FIRST_RESULT + dice.randrange(3)):
            outcome = {
                "revision": revision,
                "usage_status": dice.choice(["final", "final", "partial", "pending"]),
                "status": dice.choice([200, 500, None]),
                "latency_ms": dice.choice([5, None]),
            }
            reply_id = dice.choice([None, *(f"r{n}" for n in range(requests // 4 + 1))])
            tokens = dice.choice([100, 200])
            records.append(finished(f"c{number}", reply_id, tokens, **request | outcome))
    return records
