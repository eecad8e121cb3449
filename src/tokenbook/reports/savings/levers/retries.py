"""Requests that an SDK sent again, though the provider answered and billed the earlier try."""

from bisect import bisect_left, insort

from tokenbook.reports.savings.levers.lost_calls import is_empty
from tokenbook.reports.savings.plan import Loss
from tokenbook.reports.savings.recent import MINUTE_MS, REACH_MS, Recent
from tokenbook.reports.savings.spend import Spend

# SDKs wait at most a minute between tries.
_LONGEST_PAUSE_MS = 2 * MINUTE_MS


class RetryWatch:
    def __init__(self) -> None:
        # Until when each try may be retried: failed ones by sender, answered ones by request.
        self._tries: Recent[tuple[object, ...], list[int]] = Recent()

    def see(self, call: Spend) -> None:
        if not call.attempt:
            return
        sender = call.provider, call.account, call.key, call.feature, call.user, call.session
        request = *sender, call.model, call.input_tokens, call.prefixes
        if call.attempt > 1 and not self._take((call.attempt - 1, sender), call.time_ms):
            call.is_paid_twice = self._take((call.attempt - 1, request), call.time_ms)
        is_answered = call.usage_status == "final" and not call.error and not is_empty(call)
        key = call.attempt, request if is_answered else sender
        waiting = self._waiting(key, call.time_ms)
        insort(waiting, call.time_ms + min((call.latency_ms or 0) + _LONGEST_PAUSE_MS, REACH_MS))
        self._tries.put(key, waiting, call.time_ms, waiting[-1] - call.time_ms)

    def _waiting(self, key: tuple[object, ...], now_ms: int) -> list[int]:
        waiting = self._tries.get(key, now_ms) or []
        del waiting[: bisect_left(waiting, now_ms)]
        return waiting

    def _take(self, key: tuple[object, ...], now_ms: int) -> bool:
        waiting = self._waiting(key, now_ms)
        return bool(waiting and waiting.pop(0))


RETRIED = Loss(
    name="retried",
    title="Stop paying twice for retried requests",
    certainty="sure",
    applies=lambda call: call.is_paid_twice,
    next_step=lambda *source: (
        "Raise the client's timeout, or stream: it gave up on answers that were on their way."
    ),
    assumptions=(
        "A retry repeats the billed try before it that has the same key, tags and prompt size.",
    ),
)
