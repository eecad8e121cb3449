"""Calls that were paid for and gave no whole answer."""

from tokenbook.reports.savings.plan import Loss
from tokenbook.reports.savings.spend import TEXT_APIS, Spend, lines_of

_OUT_OF_ROOM = frozenset(("length", "max_tokens", "MAX_TOKENS", "max_output_tokens"))
_PICTURES = ("output_image", "image_generation")
# A limit this low is set on purpose, as for a label or a score.
_LONGEST_LABEL = 16


def is_empty(call: Spend) -> bool:
    if call.visible_tokens or call.usage_status != "final" or call.api not in TEXT_APIS:
        return False
    if call.output_tokens is None:
        return False
    warms_cache = not call.output_tokens and (call.cache_write_tokens or call.cache_read_tokens)
    # A picture that a tool drew is not among the call's output tokens.
    draws = any(line.kind in _PICTURES for line in lines_of(call.charges))
    return not (warms_cache or draws)


def _is_truncated(call: Spend) -> bool:
    return call.finish_reason in _OUT_OF_ROOM and (call.output_tokens or 0) > _LONGEST_LABEL


def _empty_step(provider: str, model: str, finish_reason: str | None) -> str:
    if finish_reason in _OUT_OF_ROOM:
        return "Raise the output limit or lower the reasoning effort: thinking used it all."
    return "Look up why these ended with no answer, and stop sending such prompts."


def _cut_step(provider: str, model: str, error: str | None) -> str:
    if error in ("caller_left", "timeout"):
        return "Raise the client's timeout, and read each stream to its end."
    return "Look up these errors: the provider billed for answers that broke off."


EMPTY = Loss(
    name="empty",
    title="Stop paying for empty answers",
    certainty="sure",
    applies=is_empty,
    detail_field="finish_reason",
    next_step=_empty_step,
    assumptions=("A call with no output but reasoning gave nothing, unless it warmed a cache.",),
)
CUT = Loss(
    name="cut",
    title="Stop paying for answers that broke off",
    certainty="guess",
    applies=lambda call: call.error is not None,
    detail_field="error",
    next_step=_cut_step,
    assumptions=(
        "The part that arrived was of no use.",
        "Only the tokens seen before the cut count, so the loss may be greater.",
    ),
)
TRUNCATED = Loss(
    name="truncated",
    title="Stop paying for answers that hit the output limit",
    certainty="guess",
    applies=_is_truncated,
    detail_field="finish_reason",
    next_step=lambda *source: "Raise the output limit, or ask for an answer that fits it.",
    assumptions=(f"A truncated answer of more than {_LONGEST_LABEL} tokens was thrown away.",),
)
