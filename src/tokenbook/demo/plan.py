"""A made-up call, before any provider's shape is put on it."""

from random import Random
from typing import Literal

import msgspec

Ending = Literal["whole", "truncated", "cut", "limited", "overloaded", "timeout"]


class DemoModel(msgspec.Struct, frozen=True):
    provider: str
    name: str
    wait_ms: int
    tokens_a_second: int


GPT = DemoModel("openai", "gpt-5.4", 620, 75)
GPT_MINI = DemoModel("openai", "gpt-5.4-mini", 340, 150)
GPT_LARGE = DemoModel("openai", "gpt-5.5", 900, 70)
EMBEDDING = DemoModel("openai", "text-embedding-3-small", 160, 1)
UNLISTED = DemoModel("openai", "router-preview-2", 280, 170)
SONNET = DemoModel("anthropic", "claude-sonnet-4-6", 950, 60)
HAIKU = DemoModel("anthropic", "claude-haiku-4-5", 430, 120)
GEMINI_PRO = DemoModel("gemini", "gemini-3.1-pro-preview", 2400, 95)
GEMINI_FLASH = DemoModel("gemini", "gemini-3.5-flash", 520, 190)
SOLAR = DemoModel("upstage", "solar-pro4", 450, 100)
PARSER = DemoModel("upstage", "document-parse", 2100, 1)


class PlannedCall(msgspec.Struct, gc=False):
    model: DemoModel
    # The parts of the prompt do not overlap, and nor do `answer` and `reasoning`.
    fresh: int = 0
    answer: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    pages: int = 0
    # How many tokens begin every prompt of its feature.
    shared_prefix: int = 0
    # Stands for the rest of the prompt, which a session's turns and a call's tries share.
    own_text: str = ""
    is_batch: bool = False
    ending: Ending = "whole"

    time_ms: int = 0
    latency_ms: int | None = None
    first_token_ms: int | None = None
    attempt: int = 1
    feature: str | None = None
    user: str | None = None
    session: str | None = None
    tags: dict[str, str] = {}
    # None for a call that went round tokenbook, and is only on the bill.
    source: str | None = "proxy"

    @property
    def prompt(self) -> int:
        return self.fresh + self.cache_read + self.cache_write

    @property
    def output(self) -> int:
        return self.answer + self.reasoning


def random_size(dice: Random, median: int, spread: float = 0.45) -> int:
    """Sizes and waits have a long tail to the right."""
    return max(round(median * dice.lognormvariate(0, spread)), 1)
