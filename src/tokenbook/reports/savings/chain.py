"""Passes each call through the levers, each acting on what the one before left."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tokenbook.reports.savings.levers.cheaper_model import CHEAPER_MODEL
from tokenbook.reports.savings.levers.history import HISTORY, HistoryWatch
from tokenbook.reports.savings.levers.lost_calls import CUT, EMPTY, TRUNCATED
from tokenbook.reports.savings.levers.outputs import LONG_ANSWERS, REASONING
from tokenbook.reports.savings.levers.prefixes import PREFIXES, PrefixWatch
from tokenbook.reports.savings.levers.retries import RETRIED, RetryWatch
from tokenbook.reports.savings.levers.thresholds import THRESHOLDS
from tokenbook.reports.savings.levers.tiers import TIERS
from tokenbook.reports.savings.levers.unread_writes import UNREAD_WRITES, WriteWatch
from tokenbook.reports.savings.plan import (
    WRITE_KINDS,
    Change,
    Loss,
    Plan,
    as_it_was,
    as_plain_input,
)
from tokenbook.reports.savings.recent import REACH_MS
from tokenbook.reports.savings.sheets import Sheets
from tokenbook.reports.savings.spend import Spend
from tokenbook.reports.savings.tally import CACHE_FEES, CACHE_READS, NOT_REPRICED, Case, Tally

# The surest come first, so that their amounts hold whether or not the later ones are taken.
LEVERS: tuple[Change | Loss, ...] = (
    EMPTY,
    RETRIED,
    UNREAD_WRITES,
    CUT,
    TRUNCATED,
    PREFIXES,
    TIERS,
    HISTORY,
    THRESHOLDS,
    REASONING,
    LONG_ANSWERS,
    CHEAPER_MODEL,
)
_BEFORE_PREFIXES = LEVERS[: LEVERS.index(PREFIXES)]
_AFTER_PREFIXES = LEVERS[LEVERS.index(PREFIXES) + 1 :]
_MOST_WAITING = 50_000


def watched(
    calls: Iterable[tuple[Spend, bool]], start_ms: int, end_ms: int, now_ms: int
) -> Iterator[Spend]:
    """The kept calls of that span that have a cost, once all that bears on each has been seen."""
    watches = RetryWatch().see, WriteWatch().see, PrefixWatch().see, HistoryWatch().see
    waiting: deque[Spend] = deque()

    def settled(seen_until_ms: int) -> Spend:
        call = waiting.popleft()
        if call.unread_at_ms and call.unread_at_ms > min(seen_until_ms, call.time_ms + REACH_MS):
            call.unread_at_ms = None  # It may yet be read.
        return call

    for call, is_kept in calls:
        time_ms = call.time_ms
        while waiting and (waiting[0].time_ms + REACH_MS < time_ms or len(waiting) > _MOST_WAITING):
            yield settled(min(time_ms, now_ms))
        for see in watches:
            see(call)
        if is_kept and call.cost_nanos and start_ms <= time_ms < end_ms:
            waiting.append(call)
    while waiting:
        yield settled(now_ms)


def count_call(call: Spend, sheets: Sheets, tally: Tally) -> None:
    cost = call.cost_nanos or 0
    if call.api == "cache":
        tally.add(call, Case.ALWAYS, CACHE_FEES, None, cost)
        return
    if call.cost_note or call.cost_status not in ("priced", "partial"):
        return  # Its cost rests on a guess.
    plan = as_it_was(call, sheets)
    if plan is None and call.cost_status == "priced":
        tally.add(call, Case.ALWAYS, NOT_REPRICED, None, cost)
    if plan and (call.cache_read_tokens or call.cache_write_tokens):
        _count_cache_effect(call, plan, tally)
    plan = _pull(_BEFORE_PREFIXES, call, plan, tally, Case.ALWAYS)
    if plan is None or call.cost_status != "priced":
        return
    cached = PREFIXES.apply(call, plan)
    if cached is None:
        _pull(_AFTER_PREFIXES, call, plan, tally, Case.ALWAYS)
        return
    # Only the whole period tells whether a feature's hits would pay for its misses.
    tally.add(call, Case.CACHED, PREFIXES.name, None, plan.nanos - cached.nanos)
    _pull(_AFTER_PREFIXES, call, cached, tally, Case.CACHED)
    _pull(_AFTER_PREFIXES, call, plan, tally, Case.UNCACHED)


def _pull(
    levers: Sequence[Change | Loss], call: Spend, plan: Plan | None, tally: Tally, case: Case
) -> Plan | None:
    """Returns what is left of the call. One with no plan can only be lost whole."""
    for lever in levers:
        if isinstance(lever, Loss):
            if lever.applies(call):
                detail = getattr(call, lever.detail_field) if lever.detail_field else None
                left = plan.nanos if plan else call.cost_nanos or 0
                tally.add(call, case, lever.name, detail, left)
                return None
        elif plan and (new := lever.apply(call, plan)) and new.nanos < plan.nanos:
            detail = lever.detail(new) if lever.detail else None
            tally.add(call, case, lever.name, detail, plan.nanos - new.nanos)
            plan = new
    return plan


def _count_cache_effect(call: Spend, plan: Plan, tally: Tally) -> None:
    if call.cache_read_tokens and (
        plain := plan.changed(as_plain_input(plan.counts, "cache_read"))
    ):
        tally.add(call, Case.ALWAYS, CACHE_READS, None, plain.nanos - plan.nanos)
    if call.cache_write_tokens and (
        plain := plan.changed(as_plain_input(plan.counts, WRITE_KINDS))
    ):
        tally.add(call, Case.ALWAYS, CACHE_FEES, None, plan.nanos - plain.nanos)
