"""Stored prompts and answers for the newest calls. They are shortened, as long ones really are."""

from collections.abc import Sequence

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
