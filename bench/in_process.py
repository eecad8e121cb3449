"""Compares `tokenbook.meter` with genai-prices, and writes sample exchanges."""

import json
import os
import statistics
import timeit
from datetime import UTC, datetime, timedelta
from random import Random

import genai_prices

import tokenbook
from bench.responses import MODEL, OPENAI, USAGE

URL = "https://api.openai.com/v1/chat/completions"
MODELS = ["gpt-5.4", "gpt-5.4-mini", "gpt-5.5", "unlisted"]


def meter(folder):
    os.environ["TOKENBOOK_HOME"] = str(folder)
    text = (OPENAI.whole % 1).decode()
    parsed = json.loads(text)
    exchange = {"method": "POST", "url": URL, "request": {"model": MODEL}, "status": 200}
    exchange |= {"headers": {"content-type": "application/json"}, "body": text}

    def ours():
        return tokenbook.meter(exchange)[0].cost_usd

    def theirs():
        usage = genai_prices.extract_usage(parsed, provider_id="openai", api_flavor="chat")
        return usage.calc_price().total_price

    if ours() != theirs():
        raise SystemExit(f"The two disagree: {ours()} and {theirs()}")
    rounds = [
        [timeit.timeit(each, number=2000) / 2000 for each in (ours, theirs)] for _ in range(9)
    ]
    mine, peer = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    print(f"A {len(text):,}-byte response: meter {mine:.1f} µs from text, ", end="")
    print(f"genai-prices {peer:.1f} µs from the parsed body ({mine / peer:.2f} of it)\n")


def write_exchanges(path, calls):
    rng, start = Random(1), datetime(2026, 10, 1, tzinfo=UTC)
    with path.open("w") as file:
        for number in range(calls):
            model = rng.choice(MODELS)
            body = {"id": f"chatcmpl-{rng.getrandbits(96):x}", "model": model, "usage": USAGE}
            tags = {"feature": f"f{rng.randrange(8)}", "user": f"u{rng.randrange(1000)}"}
            moment = start + timedelta(days=90 * number / calls)
            line = {"url": URL, "status": 200, "time": moment.isoformat(), "tags": tags}
            print(json.dumps(line | {"body": json.dumps(body)}), file=file)
