"""Measures what `tokenbook.track()` adds to a program's start-up and to each SDK call."""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import openai
import requests

import tokenbook
from bench import servers
from bench.proxies import BUDGET
from bench.responses import MODEL
from tokenbook.sdk.state import REFRESH_SECONDS

ROUNDS, CALLS = 41, 100


def start_up():
    def wall_ms(*command):
        began = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, stderr=subprocess.DEVNULL)
        return (time.perf_counter() - began) * 1000

    tracked = "import tokenbook; tokenbook.track()"
    loaded = f"{tracked}; import tokenbook.sdk.attempt"
    print("| Whole process | Wall time |\n| --- | ---: |")
    for title, command in (
        ("Python alone", ("-c", "pass")),
        (f"`{tracked}`", ("-c", tracked)),
        ("The same, and the readers that load with the first HTTP library", ("-c", loaded)),
        ("`tokenbook run -- true`", ("-m", "tokenbook", "run", "true")),
    ):
        print(f"| {title} | {statistics.median(wall_ms(*command) for _ in range(15)):.0f} ms |")


def cpu_us(make_calls, count):
    began = time.process_time()
    make_calls(count)
    return (time.process_time() - began) / count * 1e6


def compare(title, make_calls, count=CALLS, block=nullcontext):
    """Alternate untracked and tracked rounds, and print the median difference."""
    plain, added = [], []
    for _ in range(ROUNDS):
        plain.append(cpu_us(make_calls, count))
        with tokenbook.track(), block():
            added.append(cpu_us(make_calls, count) - plain[-1])
    low, middle, high = statistics.quantiles(added)
    print(
        f"| {title} | {statistics.median(plain):,.0f} | {middle:,.0f} ({low:,.0f} to {high:,.0f}) |"
    )
    return ROUNDS * count


def translated(*requests):
    """Time translated calls, and return how many were made."""
    client = openai.OpenAI(api_key="sk-bench", http_client=tokenbook.http_client())
    print("\n| µs of CPU per call through `http_client()` | 2 KB | 200 KB |\n| --- | ---: | ---: |")
    for target, model in servers.TRANSLATED_MODELS.items():
        asks = [
            each(partial(client.chat.completions.create, **r | {"model": model})) for r in requests
        ]
        costs = (statistics.median(cpu_us(ask, CALLS) for _ in range(9)) for ask in asks)
        print(f"| {target} | " + " | ".join(f"{cost:,.0f}" for cost in costs) + " |")
    return len(servers.TRANSLATED_MODELS) * len(requests) * 9 * CALLS


def each(call):
    return lambda count: [call() for _ in range(count)]


def per_call(folder, url):
    servers.write_settings(folder, url)
    options = {"base_url": f"{url}/v1", "api_key": "sk-bench"}
    client, async_client, session = (
        openai.OpenAI(**options),
        openai.AsyncOpenAI(**options),
        requests.Session(),
    )
    session.trust_env = False

    def chat(size):
        return {"model": MODEL, "messages": [{"role": "user", "content": "word " * (size // 5)}]}

    async def ask_async(count):
        for _ in range(count):
            await async_client.chat.completions.create(**small)

    def stream():
        return list(client.chat.completions.create(**small, stream=True))

    async def streams(count):
        await asyncio.gather(*(asyncio.to_thread(stream) for _ in range(count)))

    small, large, ask = chat(2000), chat(200_000), client.chat.completions.create
    print("\n| µs of CPU per call | Untracked | Added (quartiles) |\n| --- | ---: | ---: |")
    with asyncio.Runner() as runner:
        calls_made = compare("`openai`, 2 KB", each(lambda: ask(**small)))
        tagged = partial(tokenbook.tags, feature="bench", user="u-1")
        calls_made += compare(
            "The same, in a `tags` block", each(lambda: ask(**small)), block=tagged
        )
        calls_made += compare("`openai`, async, 2 KB", lambda count: runner.run(ask_async(count)))
        calls_made += compare("`openai`, 200 KB", each(lambda: ask(**large)))
        post = each(lambda: session.post(f"{url}/v1/chat/completions", json=small))
        calls_made += compare("`requests`, 2 KB", post)
        calls_made += compare("`openai`, 200-chunk stream", lambda n: runner.run(streams(n)), 4)
        runner.run(async_client.close())
    servers.write_settings(folder, url, BUDGET)
    time.sleep(2 * REFRESH_SECONDS)
    calls_made += compare(
        "`openai`, 2 KB, blocking budget", each(lambda: ask(**small)), block=tagged
    )
    servers.write_settings(folder, url)
    time.sleep(2 * REFRESH_SECONDS)
    calls_made += translated(small, large)
    total = tokenbook.report().total
    if (total["calls"], total["cost_status"]["priced"]) != (calls_made, calls_made):
        raise SystemExit(f"The ledger should hold {calls_made:,} priced calls: {total}")
    print(f"\nThe ledger holds all {calls_made:,} tracked calls, priced.\n")


def run(folder):
    os.environ["TOKENBOOK_HOME"] = str(folder)
    start_up()
    with servers.provider(folder) as url:
        per_call(folder, url)
