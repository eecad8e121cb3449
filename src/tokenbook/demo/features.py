"""What the company's product does with models. Most features waste money in some way."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta
from random import Random
from typing import NamedTuple

import msgspec

from tokenbook.demo import plan
from tokenbook.demo.plan import PlannedCall, random_size
from tokenbook.model.call import Call
from tokenbook.model.transcript import OMISSION, Transcript, Turn

# By feature: the instructions, and then pairs of a question and its answer.
_TEXTS: dict[str | None, tuple[str, Sequence[tuple[str, str]]]] = {
    "support-chat": (
        "You answer questions about our shipping software. Use only the help articles below.",
        [
            (
                "My labels print at half size since this morning. Nothing changed on our side.",
                "That happens when the printer driver goes back to A4. Open Settings > Printing, "
                "choose the 4 x 6 inch format and print a test label.",
            ),
            (
                "Can I change the address of a parcel that has been picked up?",
                "Yes, until it reaches the last depot. Open the shipment and choose Redirect. "
                "The carrier's fee is shown before you confirm.",
            ),
        ],
    ),
    "ticket-triage": (
        "Give each ticket a queue and an urgency, as JSON. The routing rules follow.",
        [
            ("We were charged twice for March.", '{"queue": "billing", "urgency": "normal"}'),
            ("No order has synced since 06:10.", '{"queue": "integrations", "urgency": "high"}'),
        ],
    ),
    "code-review": (
        "Review this change. Read the files that you need, and report only real defects.",
        [
            (
                "-    if parcel.weight > limit:\n+    if parcel.weight >= limit:",
                "A parcel of exactly the limit now pays the surcharge, but the rate card says "
                '"over 30 kg". Keep `>`, or change the card and its test.',
            )
        ],
    ),
    "deep-research": (
        "Write a brief from the attached sources. Say where they disagree.",
        [
            (
                "Should we offer parcel lockers to shops with under 200 orders a month?",
                "Only in cities. Lockers save a second delivery attempt, but the monthly fee "
                "outweighs that below about 120 locker orders.",
            )
        ],
    ),
    "search": (
        "Answer in two sentences from the passages below.",
        [("customs form for samples", "Samples need a pro forma invoice. State their real value.")],
    ),
    "account-brief": (
        "Summarize this customer's file for a sales call.",
        [("Account 2291", "Volume is up by a third, and the contract ends next quarter.")],
    ),
    "contract-analysis": (
        "List each clause of these carrier contracts that lets the price change.",
        [("Master agreement and annexes A to F", "7.2: fuel surcharge, monthly. 9.1: indexation.")],
    ),
    "nightly-digest": (
        "Summarize yesterday's events for the shop's owner.",
        [("412 events", "Nine parcels are late, all at one depot. Two returns need an answer.")],
    ),
    "회의록 요약": (
        "회의록을 읽고 결정 사항과 할 일을 정리하세요.",
        [
            (
                "주간 영업 회의 녹취록입니다.",
                "결정: 신규 요금제는 다음 달에 시작합니다.\n할 일: 기존 고객 안내문을 작성합니다.",
            )
        ],
    ),
}


def transcript_of(call: Call) -> Transcript | None:
    if call.feature not in _TEXTS or call.status != 200 or call.api == "embeddings":
        return None
    instructions, pairs = _TEXTS[call.feature]
    question, answer = pairs[call.time_ms % len(pairs)]
    prompt = [
        Turn("system", "text", instructions + OMISSION.rstrip()),
        Turn("user", "text", question),
    ]
    is_cut = call.usage_status != "final"
    said = Turn("assistant", "text", answer[: len(answer) // 2] if is_cut else answer)
    return Transcript(prompt, [said], is_shortened=True, is_cut=is_cut)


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
    calls: Callable[[Random, int], Iterator[PlannedCall]]
    # Set for a job that no user waits for: the hour at which it runs each day.
    hour: int | None = None
    streams: bool = False
    # The seconds between a session's calls. None if it has no sessions.
    pause: int | None = None
    since_days_ago: int | None = None
    source: str | None = "proxy"


def _support_chat(dice: Random, days_ago: int) -> Iterator[PlannedCall]:
    """Sends the whole conversation again each turn, and lately to a dearer model."""
    is_upgraded = days_ago <= CHAT_UPGRADE and dice.random() < 0.75
    model, prompt, seen = plan.GPT if is_upgraded else plan.GPT_MINI, 3200, 3200
    for _ in range(random_size(dice, 4, 0.7)):
        cached = seen - seen % _CACHE_BLOCK if dice.random() < 0.7 else 0
        prompt = seen = prompt + random_size(dice, 1500)
        answer = random_size(dice, 320)
        yield PlannedCall(model, prompt - cached, answer, cached, shared_prefix=3200)
        prompt += answer


def _agent_turns(dice: Random, turns: int, step: int) -> Iterator[PlannedCall]:
    cached, added = 0, 14_000 + random_size(dice, 9000)
    for _ in range(turns):
        answer = random_size(dice, 520, 0.7)
        yield PlannedCall(
            plan.SONNET, dice.randint(3, 40), answer, cached, added, shared_prefix=14_000
        )
        cached, added = cached + added, answer + random_size(dice, step, 0.7)


def _code_review(dice: Random, _: int) -> Iterator[PlannedCall]:
    """An agent that caches well."""
    return _agent_turns(dice, random_size(dice, 7), 2600)


def runaway_review(dice: Random) -> Iterator[PlannedCall]:
    """The spike: the same agent, in a loop for hours."""
    for _ in range(7):
        yield from _agent_turns(dice, 120, 600)


def _ticket_triage(dice: Random, _: int) -> Iterator[PlannedCall]:
    """Sweeps the queue, with the same long instructions for each ticket and no cache."""
    for _ticket in range(random_size(dice, 6)):
        yield PlannedCall(
            plan.SONNET, 9400 + random_size(dice, 450), random_size(dice, 45), shared_prefix=9400
        )


def _account_brief(dice: Random, _: int) -> Iterator[PlannedCall]:
    """Writes each customer's file to the cache, and never asks a second question."""
    yield PlannedCall(
        plan.SONNET,
        random_size(dice, 90),
        random_size(dice, 700),
        cache_write=random_size(dice, 48_000, 0.3),
    )


def _deep_research(dice: Random, _: int) -> Iterator[PlannedCall]:
    """Mostly reasoning, which now and then uses up the cap before any answer."""
    made = PlannedCall(
        plan.GPT_LARGE,
        random_size(dice, 7000),
        random_size(dice, 1300),
        reasoning=random_size(dice, 8000),
    )
    if made.output > 16_000:
        made.reasoning = min(made.reasoning, 16_000)
        made.answer, made.ending = 16_000 - made.reasoning, "truncated"
    yield made


def _contract_analysis(dice: Random, _: int) -> Iterator[PlannedCall]:
    """Many prompts are just past the 200,000 tokens at which the rate doubles."""
    prompt = (
        dice.randint(201_000, 214_000) if dice.random() < 0.55 else random_size(dice, 90_000, 0.3)
    )
    yield PlannedCall(
        plan.GEMINI_PRO, prompt, random_size(dice, 1500), reasoning=random_size(dice, 1800)
    )


def _nightly_digest(dice: Random, _: int) -> Iterator[PlannedCall]:
    """Nobody waits for it, yet it is not sent as a batch."""
    yield PlannedCall(plan.GPT, random_size(dice, 26_000), random_size(dice, 1100))


def _catalog_tagging(dice: Random, _: int) -> Iterator[PlannedCall]:
    yield PlannedCall(plan.HAIKU, random_size(dice, 16_000), random_size(dice, 1900), is_batch=True)


def _meeting_notes(dice: Random, _: int) -> Iterator[PlannedCall]:
    yield PlannedCall(plan.SOLAR, random_size(dice, 52_000), random_size(dice, 1700))


def _invoice_scan(dice: Random, _: int) -> Iterator[PlannedCall]:
    yield PlannedCall(plan.PARSER, pages=random_size(dice, 6, 0.7))


def _search(dice: Random, _: int) -> Iterator[PlannedCall]:
    yield PlannedCall(plan.EMBEDDING, random_size(dice, 30))
    yield PlannedCall(
        plan.GEMINI_FLASH,
        random_size(dice, 8500),
        random_size(dice, 280),
        reasoning=random_size(dice, 240),
    )


def _experiment(dice: Random, _: int) -> Iterator[PlannedCall]:
    """On a model that no price list has."""
    yield PlannedCall(plan.UNLISTED, random_size(dice, 9000), random_size(dice, 400))


def _script(dice: Random, _: int) -> Iterator[PlannedCall]:
    yield PlannedCall(plan.GPT, random_size(dice, 30_000), random_size(dice, 1500))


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


class TourStop(NamedTuple):
    what: str
    page: str
    command: str


def tour_stops(today: date) -> list[TourStop]:
    spike = today - timedelta(SPIKE)
    return [
        TourStop(
            f"Who caused the spike on {spike}?",
            "Overview",
            f"report --by user,feature --since {spike} --until {spike}",
        ),
        TourStop("Why is spend up?", "Insights", "explain"),
        TourStop("What should be cut first?", "Insights", "savings"),
        TourStop("Which budget is about to run out?", "Budgets", "budgets"),
        TourStop(
            "Why is OpenAI's bill above the ledger?",
            "Bills",
            "reconcile openai --since 30d --no-fetch",
        ),
        TourStop("Which model has no price?", "Prices", "doctor"),
    ]
