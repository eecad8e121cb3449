"""Output is the dearest kind of token: reasoning that outweighs the answer, and long answers."""

from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reports.savings.plan import Change, Plan
from tokenbook.reports.savings.spend import TEXT_APIS, Spend

_LEAST_REASONING = 256
_LONG_ANSWER = 1000


def _less_reasoning(call: Spend, plan: Plan) -> Plan | None:
    reasoning = call.reasoning_tokens
    if not reasoning or reasoning < _LEAST_REASONING or reasoning <= call.visible_tokens:
        return None
    return plan.with_shorter_output(reasoning // 2)


def _shorter_answer(call: Spend, plan: Plan) -> Plan | None:
    # Audio and images are output too, and are not made shorter by asking.
    text = min(call.visible_tokens, plan.counts.get("output", 0))
    if text <= _LONG_ANSWER or call.api not in TEXT_APIS:
        return None
    return plan.with_shorter_output((text - _LONG_ANSWER) // 2)


def _reasoning_step(provider: str, model: str, detail: str | None) -> str:
    if provider == "anthropic" or "claude" in model:
        return "Lower the effort, or the thinking budget, by one step and compare the answers."
    setting = "thinking level or budget" if provider in GOOGLE_HOSTS else "reasoning effort"
    return f"Lower the {setting} by one step and compare the answers."


REASONING = Change(
    name="reasoning",
    title="Reason less where thinking outweighs the answer",
    certainty="changes_answers",
    apply=_less_reasoning,
    next_step=_reasoning_step,
    assumptions=(
        f"Reasoning of {_LEAST_REASONING} tokens or more is halved where it is most of the output.",
    ),
)
LONG_ANSWERS = Change(
    name="long_outputs",
    title="Ask for shorter answers",
    certainty="changes_answers",
    apply=_shorter_answer,
    next_step=lambda *source: (
        "State a length in the prompt, or ask for only what changed. A lower output limit "
        "would only truncate."
    ),
    assumptions=(f"What an answer has beyond {_LONG_ANSWER:,} tokens is halved.",),
)
