"""What the company's product does with models. Most features waste money in some way."""

from collections.abc import Callable, Iterator
from random import Random

import msgspec

from tokenbook.demo import plan
from tokenbook.demo.plan import Plan, about

# The days ago on which things changed.
CHAT_UPGRADE, EXPERIMENT_START, SCRIPT_START, CONTRACTS_START = 16, 12, 40, 55
SPIKE = 6
SPIKE_USER = "user-0412"
# OpenAI caches in blocks of this many tokens.
_CACHE_BLOCK = 128


class Feature(msgspec.Struct, frozen=True):
    name: str | None
    team: str | None
    # Uses on a weekday, at today's size. A use is one call, or the calls of one session.
    uses: float
    calls: Callable[[Random, int], Iterator[Plan]]
    # Set for a job that no user waits for: the hour at which it runs each day.
    hour: int | None = None
    streams: bool = False
    # The seconds between a session's calls. None if it has no sessions.
    pause: int | None = None
    since_days_ago: int | None = None
    source: str | None = "proxy"


def _support_chat(dice: Random, days_ago: int) -> Iterator[Plan]:
    """Sends the whole conversation again each turn, and lately to a dearer model."""
    is_upgraded = days_ago <= CHAT_UPGRADE and dice.random() < 0.75
    model, prompt, seen = plan.GPT if is_upgraded else plan.GPT_MINI, 3200, 3200
    for _ in range(about(dice, 4, 0.7)):
        cached = seen - seen % _CACHE_BLOCK if dice.random() < 0.7 else 0
        prompt = seen = prompt + about(dice, 1500)
        answer = about(dice, 320)
        yield Plan(model, prompt - cached, answer, cached, shared_prefix=3200)
        prompt += answer


def _agent_turns(dice: Random, turns: int, step: int) -> Iterator[Plan]:
    cached, added = 0, 14_000 + about(dice, 9000)
    for _ in range(turns):
        answer = about(dice, 520, 0.7)
        yield Plan(plan.SONNET, dice.randint(3, 40), answer, cached, added, shared_prefix=14_000)
        cached, added = cached + added, answer + about(dice, step, 0.7)


def _code_review(dice: Random, _: int) -> Iterator[Plan]:
    """An agent that caches well."""
    return _agent_turns(dice, about(dice, 7), 2600)


def runaway_review(dice: Random) -> Iterator[Plan]:
    """The spike: the same agent, in a loop for hours."""
    for _ in range(7):
        yield from _agent_turns(dice, 120, 600)


def _ticket_triage(dice: Random, _: int) -> Iterator[Plan]:
    """Sweeps the queue, with the same long instructions for each ticket and no cache."""
    for _ticket in range(about(dice, 6)):
        yield Plan(plan.SONNET, 9400 + about(dice, 450), about(dice, 45), shared_prefix=9400)


def _account_brief(dice: Random, _: int) -> Iterator[Plan]:
    """Writes each customer's file to the cache, and never asks a second question."""
    yield Plan(plan.SONNET, about(dice, 90), about(dice, 700), cache_write=about(dice, 48_000, 0.3))


def _deep_research(dice: Random, _: int) -> Iterator[Plan]:
    """Mostly reasoning, which now and then uses up the cap before any answer."""
    made = Plan(plan.GPT_LARGE, about(dice, 7000), about(dice, 1300), reasoning=about(dice, 8000))
    if made.output > 16_000:
        made.reasoning = min(made.reasoning, 16_000)
        made.answer, made.ending = 16_000 - made.reasoning, "truncated"
    yield made


def _contract_analysis(dice: Random, _: int) -> Iterator[Plan]:
    """Many prompts are just past the 200,000 tokens at which the rate doubles."""
    prompt = dice.randint(201_000, 214_000) if dice.random() < 0.55 else about(dice, 90_000, 0.3)
    yield Plan(plan.GEMINI_PRO, prompt, about(dice, 1500), reasoning=about(dice, 1800))


def _nightly_digest(dice: Random, _: int) -> Iterator[Plan]:
    """Nobody waits for it, yet it is not sent as a batch."""
    yield Plan(plan.GPT, about(dice, 26_000), about(dice, 1100))


def _catalog_tagging(dice: Random, _: int) -> Iterator[Plan]:
    yield Plan(plan.HAIKU, about(dice, 16_000), about(dice, 1900), is_batch=True)


def _meeting_notes(dice: Random, _: int) -> Iterator[Plan]:
    yield Plan(plan.SOLAR, about(dice, 52_000), about(dice, 1700))


def _invoice_scan(dice: Random, _: int) -> Iterator[Plan]:
    yield Plan(plan.PARSER, pages=about(dice, 6, 0.7))


def _search(dice: Random, _: int) -> Iterator[Plan]:
    yield Plan(plan.EMBEDDING, about(dice, 30))
    yield Plan(plan.GEMINI_FLASH, about(dice, 8500), about(dice, 280), reasoning=about(dice, 240))


def _experiment(dice: Random, _: int) -> Iterator[Plan]:
    """On a model that no price list has."""
    yield Plan(plan.UNLISTED, about(dice, 9000), about(dice, 400))


def _script(dice: Random, _: int) -> Iterator[Plan]:
    yield Plan(plan.GPT, about(dice, 30_000), about(dice, 1500))


FEATURES = (
    Feature("support-chat", "support", 30, _support_chat, streams=True, pause=45),
    Feature("ticket-triage", "support", 11, _ticket_triage),
    CODE_REVIEW := Feature("code-review", "engineering", 7, _code_review, streams=True, pause=4),
    Feature("deep-research", "product", 9, _deep_research, streams=True),
    Feature("search", "product", 22, _search, streams=True),
    Feature("account-brief", "sales", 7, _account_brief, source="track"),
    Feature("contract-analysis", "legal", 4, _contract_analysis, since_days_ago=CONTRACTS_START),
    Feature("nightly-digest", "product", 22, _nightly_digest, hour=2, source="track"),
    Feature("catalog-tagging", "product", 16, _catalog_tagging, hour=4, source="track"),
    Feature("회의록 요약", "sales", 20, _meeting_notes, streams=True),
    Feature("invoice-scan", "finance", 7, _invoice_scan, source="track"),
    Feature("routing-experiment", "engineering", 6, _experiment, since_days_ago=EXPERIMENT_START),
    Feature(None, None, 3, _script),
    Feature(None, None, 7, _script, hour=0, since_days_ago=SCRIPT_START, source=None),
)
