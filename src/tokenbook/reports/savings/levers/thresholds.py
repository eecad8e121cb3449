"""Prompts just over the size from which the whole request pays a long-context rate."""

from tokenbook.reports.savings.plan import Change, Plan
from tokenbook.reports.savings.spend import Spend

_MOST_OVER_PERCENT = 10


def _under(call: Spend, plan: Plan) -> Plan | None:
    size = plan.context_tokens
    for threshold in plan.sheet.thresholds:
        if threshold < size and size * 100 <= threshold * (100 + _MOST_OVER_PERCENT):
            return plan.with_shorter_prompt(size - threshold)
    return None


THRESHOLDS = Change(
    name="long_context",
    title="Keep prompts under the long-context threshold",
    certainty="changes_answers",
    apply=_under,
    detail=lambda plan: f"{plan.context_tokens:,} tokens",
    next_step=lambda provider, model, size: (
        f"Cap prompts at {size}: one token more, and the whole request pays the higher rate."
    ),
    assumptions=(f"A prompt at most {_MOST_OVER_PERCENT}% over the threshold can be cut to it.",),
)
