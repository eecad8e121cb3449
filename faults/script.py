"""What each call is and what befalls it. All of it follows from the seed and the call's number."""

import random
from typing import NamedTuple

MODEL = "fault-model"
# Nano-dollars a token.
INPUT_RATE, CACHED_RATE, OUTPUT_RATE = 2000, 200, 10_000
OUTPUT_CAP = 4000
BUDGET_USD = 1
# A new allowance this often, so that some limit is being reached during every fault.
CALLS_FOR_EACH_ALLOWANCE = 400

# A provider, and the form of its replies.
APIS = [
    ("openai", "chat"),
    ("openai", "responses"),
    ("anthropic", "messages"),
    ("gemini", "generate"),
    ("upstage", "chat"),
]
FATES = {
    "answer": 880,
    "answer in gzip": 50,
    "refuse": 15,
    "time out": 5,
    "hang": 3,
    "hang midway": 3,
    "reset": 10,
    "reset midway": 14,
    "garbage for HTTP": 5,
    "garbage for a body": 5,
    "garbage for gzip": 5,
    "garbage midway": 5,
}


class Counts(NamedTuple):
    input: int
    cached: int
    output: int

    @property
    def nanos(self):
        fresh = self.input - self.cached
        return fresh * INPUT_RATE + self.cached * CACHED_RATE + self.output * OUTPUT_RATE


class Call(NamedTuple):
    number: int
    provider: str
    form: str
    streams: bool
    is_translated: bool
    caller_leaves: bool
    # The user whose budget it counts against.
    allowance: str | None
    fate: str
    counts: Counts


def call_for(seed, number):
    draw = random.Random(seed << 40 | number)
    provider, form = draw.choice(APIS)
    return Call(
        number,
        provider,
        form,
        streams=draw.random() < 0.4,
        is_translated=form in ("messages", "generate") and draw.random() < 0.3,
        caller_leaves=draw.random() < 0.04,
        allowance=f"user-{number // CALLS_FOR_EACH_ALLOWANCE}" if draw.random() < 0.1 else None,
        fate=draw.choices(list(FATES), FATES.values())[0],
        # Close to the cap, so that one call too many passes a budget.
        counts=Counts(
            draw.randint(50, 150), draw.choice((0, 32)), OUTPUT_CAP - draw.randrange(200)
        ),
    )
