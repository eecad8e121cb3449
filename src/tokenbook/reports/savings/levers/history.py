"""Conversations that send all of their history again with each turn."""

from collections import deque

from tokenbook.model.periods import HOUR_MS
from tokenbook.reports.savings.plan import Change, Plan
from tokenbook.reports.savings.recent import Recent
from tokenbook.reports.savings.spend import TEXT_APIS, Spend

_KEPT_TURNS = 5


class HistoryWatch:
    def __init__(self) -> None:
        # The time and prompt size of each turn in the last hour, since the prompt last shrank.
        self._turns: Recent[tuple[str | None, ...], deque[tuple[int, int]]] = Recent()

    def see(self, call: Spend) -> None:
        size = call.input_tokens
        if not (call.session and size and call.api in TEXT_APIS):
            return
        key, now_ms = (call.session, call.user, call.feature, call.model), call.time_ms
        turns = self._turns.get(key, now_ms)
        if not turns or size < turns[-1][1]:
            turns = deque()
        if not turns or size > turns[-1][1]:  # One of the same size is the same turn again.
            turns.append((now_ms, size))
        while len(turns) > 1 and turns[0][0] < now_ms - HOUR_MS:
            turns.popleft()
        self._turns.put(key, turns, now_ms, HOUR_MS)
        if len(turns) > _KEPT_TURNS:
            call.old_history_tokens = turns[-1 - _KEPT_TURNS][1] - turns[0][1]


def _trimmed(call: Spend, plan: Plan) -> Plan | None:
    return plan.with_shorter_prompt(call.old_history_tokens) if call.old_history_tokens else None


HISTORY = Change(
    name="history",
    title="Trim the history that grows with each turn",
    certainty="changes_answers",
    apply=_trimmed,
    next_step=lambda *source: (
        f"Keep the opening prompt and the last {_KEPT_TURNS} turns. Drop or summarize the rest "
        "several turns at a time, so that the cache still hits."
    ),
    assumptions=(
        "A conversation is a session's calls to one model, whose prompts keep growing.",
        "Only the growth of the last hour counts, and summaries are taken to cost nothing.",
    ),
)
