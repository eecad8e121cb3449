"""Builds a realistic ledger through the real store: `python -m bench.ledgers HOME N`."""

import random
import sys
import time
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenbook.demo.providers import sample_bills
from tokenbook.ledger.bills import store_bills
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import FIRST_RESULT, Call, Charge
from tokenbook.model.periods import DAY_MS, HOUR_MS, from_ms, now_ms
from tokenbook.model.usage import UsageItem, UsageStatus
from tokenbook.pricing.book import PriceBook, PricingInput
from tokenbook.pricing.tariff import PricingTerms
from tokenbook.services.context import open_context

DAYS, USERS, BATCH = 90, 5000, 2000
_APIS = {
    "openai": ("chat", "/v1/chat/completions", "stop"),
    "anthropic": ("messages", "/v1/messages", "end_turn"),
    "gemini": ("generate_content", "/v1beta/models/m:generateContent", "STOP"),
    "upstage": ("chat", "/v1/chat/completions", "stop"),
}


class Feature(NamedTuple):
    """The shape of one feature's calls, and its share of the sessions."""

    weight: int
    provider: str
    # The first is the usual one.
    models: tuple[str, ...]
    prompt: int
    answer: int
    cached: int = 0
    turns: int = 1
    tier: str | None = None


FEATURES = {
    "support-chat": Feature(8, "openai", ("gpt-5.4-mini", "gpt-5.4"), 900, 250, 4096, 8),
    "agent": Feature(
        1, "anthropic", ("claude-sonnet-4-6", "claude-opus-4-6"), 3000, 600, 20000, 20
    ),
    "code-review": Feature(3, "anthropic", ("claude-sonnet-4-6",), 6000, 1200, 12000, 2),
    "research": Feature(3, "gemini", ("gemini-3.5-flash", "gemini-2.5-pro"), 40000, 1800, 0, 3),
    "search": Feature(14, "gemini", ("gemini-2.5-flash", "gemini-2.5-flash-lite"), 1500, 150),
    "classify": Feature(16, "openai", ("gpt-4o-mini", "gpt-4.1-mini"), 400, 10),
    "summarize": Feature(6, "upstage", ("solar-pro4-260806",), 3000, 400),
    "translate": Feature(6, "anthropic", ("claude-haiku-4-5",), 700, 700),
    "nightly-eval": Feature(4, "openai", ("gpt-5.4",), 2500, 500, tier="flex"),
    "experiment": Feature(1, "openai", ("gpt-5.4-mini", "ft:next-model:bench"), 1200, 300),
}


def generate_calls(
    prices: PriceBook, calls: int, seed: int = 1, span: tuple[int, int] | None = None
) -> Iterator[Call]:
    """Yield calls hour by hour, with more in daytime, on weekdays and towards the end."""
    rng, end = random.Random(seed), now_ms() - HOUR_MS // 6
    hours = range(*span or (end - DAYS * DAY_MS, end), HOUR_MS)
    busy = list(
        accumulate(
            (1 + place / len(hours))
            * (0.5 if from_ms(hour).weekday() >= 5 else 1)
            * (2 if 8 <= from_ms(hour).hour < 20 else 1)
            for place, hour in enumerate(hours)
        )
    )
    names, weights = list(FEATURES), list(accumulate(f.weight for f in FEATURES.values()))
    generated = 0
    for hour, so_far in zip(hours, busy, strict=True):
        while generated < round(calls * so_far / busy[-1]):
            name = rng.choices(names, cum_weights=weights)[0]
            for call in islice(_session(prices, rng, name, hour), calls - generated):
                generated += 1
                yield call


def _session(prices: PriceBook, rng: random.Random, name: str, hour: int) -> Iterator[Call]:
    feature = FEATURES[name]
    provider, user = feature.provider, int(USERS * rng.random() ** 2)
    api, endpoint, finish = _APIS[provider]
    model = feature.models[-1 if rng.random() < 0.2 else 0]
    terms, time_ms = PricingTerms(provider, feature.tier, api=api), hour + rng.randrange(HOUR_MS)
    shared: dict[str, Any] = {
        "source": "proxy",
        "provider": provider,
        "account": "default",
        "api": api,
        "endpoint": endpoint,
        "key": f"{provider}-{user % 3}",
        "feature": name,
        "user": f"user-{user:04d}",
        "session": f"s-{rng.getrandbits(48):012x}" if feature.turns > 1 else None,
        "tags": {"team": ("growth", "platform", "support", "data")[user % 4]},
        "model": model,
        "tier": feature.tier,
        "revision": FIRST_RESULT,
    }
    for turn in range(rng.randint(1, feature.turns)):
        fresh = int(feature.prompt * rng.lognormvariate(0, 0.6) * (1 + turn / 4)) + 1
        output = int(feature.answer * rng.lognormvariate(0, 0.5)) + 1
        read = feature.cached if turn else 0
        written = feature.cached - read if provider == "anthropic" else 0
        first_token = int(400 * rng.lognormvariate(0, 0.5))
        prompt, draw = fresh + read + written, rng.random()
        counts = {"input": fresh, "cache_read": read, "cache_write": written, "output": output}
        items = [UsageItem(kind, count, prompt) for kind, count in counts.items() if count]
        status: UsageStatus = "none" if draw < 0.015 else "missing" if draw < 0.018 else "final"
        outcome: dict[str, Any] = {"status": 429, "error": "rate_limit", "latency_ms": 80}
        if status == "missing":
            outcome = {"status": 504, "error": "timeout", "latency_ms": 60_000}
        elif status == "final":
            outcome = {
                "status": 200,
                "response_id": f"reply-{rng.getrandbits(96):024x}",
                "finish_reason": "length" if draw > 0.99 else finish,
                "latency_ms": first_token + output * 12,
                "first_token_ms": first_token if feature.turns > 1 else None,
                "input_tokens": prompt,
                "cache_read_tokens": read,
                "cache_write_tokens": written,
                "output_tokens": output,
                "reasoning_tokens": output // 2 if name == "research" else None,
                "raw_usage_json": f'{{"input_tokens":{prompt},"output_tokens":{output}}}',
            }
        cost = prices.cost(
            PricingInput(items if status == "final" else (), status, model, time_ms, terms)
        )
        yield Call(
            id=f"{time_ms:012x}{rng.getrandbits(48):012x}",
            time_ms=time_ms,
            recorded_ms=time_ms,
            price_time_ms=time_ms,
            usage_status=status,
            **shared,
            **outcome,
            **msgspec.structs.asdict(cost),
        )
        time_ms += rng.randrange(2000, 30_000)


def build(home: Path, calls: int, seed: int = 1) -> float:
    """Return the CPU microseconds that it took to store each call."""
    spent = 0.0
    with open_context(home) as context:
        generated = generate_calls(context.prices, calls, seed)
        while batch := list(islice(generated, BATCH)):
            began = time.process_time()
            with context.store.writing():
                context.store.add(batch)
            spent += time.process_time() - began
    return spent / calls * 1e6


def add_bills(store: Store) -> None:
    """Store bills that are 5% above the ledger, so that there is a gap to explain."""
    sql = (
        "SELECT hour, provider, nullif(tier, ''), nullif(model, ''), kind, quantity, cost_nanos "
        f"FROM hourly_charge_totals WHERE lines > 0 AND hour >= {now_ms() // HOUR_MS - 65 * 24}"
    )
    (example,) = store.calls(Query(), newest=1)
    served = (
        msgspec.structs.replace(
            example,
            time_ms=hour * HOUR_MS,
            provider=provider,
            tier=tier,
            charges=(Charge(model, kind, count * 21 // 20, 0, None, None, nanos * 21 // 20),),
        )
        for hour, provider, tier, model, kind, count, nanos in store.db.execute(sql)
    )
    store_bills(store, sample_bills(served, now_ms()))


if __name__ == "__main__":
    print(f"{build(Path(sys.argv[1]), int(sys.argv[2])):.1f} µs of CPU to store a call")
