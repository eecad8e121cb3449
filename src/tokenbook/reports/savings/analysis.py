"""Passes each call through the levers, each acting on what the one before left."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

import msgspec

from tokenbook.reports.savings.caching_rules import (
    PREFIXES,
    UNREAD_WRITES,
    PrefixDetector,
    UnreadWriteDetector,
)
from tokenbook.reports.savings.calls import WINDOW_MS, AnalyzedCall
from tokenbook.reports.savings.rates import RateLookup
from tokenbook.reports.savings.scenarios import (
    WRITE_KINDS,
    ChangeRule,
    Scenario,
    WasteRule,
    as_plain_input,
    recorded_scenario,
)
from tokenbook.reports.savings.usage_rules import (
    CHEAPER_MODEL,
    CUT,
    EMPTY,
    HISTORY,
    LONG_ANSWERS,
    REASONING,
    RETRIED,
    THRESHOLDS,
    TIERS,
    TRUNCATED,
    HistoryDetector,
    RetryDetector,
)
from tokenbook.wire.routes import api_named

# Sums that are kept beside those of the levers.
CACHE_READS, CACHE_FEES, NOT_REPRICED = "cache_reads", "cache_fees", "not_repriced"
# The fields that a cell keeps, and so can be filtered by afterwards.
SUM_FIELDS = ("provider", "model", "feature")


class CachingCase(IntEnum):
    """Whether a sum holds always, only if its feature's prefixes are cached, or only if not."""

    ALWAYS = 0
    CACHED = 1
    UNCACHED = 2


class SavingSum(msgspec.Struct, frozen=True, array_like=True, gc=False):
    provider: str
    model: str | None
    feature: str | None
    case: CachingCase
    lever: str
    detail: str | None
    calls: int
    nanos: int


class SavingTotals:
    def __init__(self) -> None:
        self._sums: dict[
            tuple[str, str | None, str | None, CachingCase, str, str | None], list[int]
        ] = {}

    def add(
        self, call: AnalyzedCall, case: CachingCase, lever: str, detail: str | None, nanos: int
    ) -> None:
        key = call.provider, call.model, call.feature, case, lever, detail
        sums = self._sums.get(key) or self._sums.setdefault(key, [0, 0])
        sums[0] += 1
        sums[1] += nanos

    def cells(self) -> list[SavingSum]:
        return [SavingSum(*key, calls, nanos) for key, (calls, nanos) in self._sums.items()]


# The surest come first, so that their amounts hold whether or not the later ones are taken.
RULES: tuple[ChangeRule | WasteRule, ...] = (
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
_BEFORE_PREFIXES = RULES[: RULES.index(PREFIXES)]
_AFTER_PREFIXES = RULES[RULES.index(PREFIXES) + 1 :]
_MOST_WAITING = 50_000


def annotate_calls(
    calls: Iterable[tuple[AnalyzedCall, bool]], start_ms: int, end_ms: int, now_ms: int
) -> Iterator[AnalyzedCall]:
    """The kept calls of that span that have a cost, once all that bears on each has been seen."""
    watches = (
        RetryDetector().see,
        UnreadWriteDetector().see,
        PrefixDetector().see,
        HistoryDetector().see,
    )
    waiting: deque[AnalyzedCall] = deque()

    def settled(seen_until_ms: int) -> AnalyzedCall:
        call = waiting.popleft()
        if call.unread_at_ms and call.unread_at_ms > min(seen_until_ms, call.time_ms + WINDOW_MS):
            call.unread_at_ms = None  # It may yet be read.
        return call

    for call, is_kept in calls:
        time_ms = call.time_ms
        while waiting and (
            waiting[0].time_ms + WINDOW_MS < time_ms or len(waiting) > _MOST_WAITING
        ):
            yield settled(min(time_ms, now_ms))
        for see in watches:
            see(call)
        if is_kept and call.cost_nanos and start_ms <= time_ms < end_ms:
            waiting.append(call)
    while waiting:
        yield settled(now_ms)


def add_savings(call: AnalyzedCall, sheets: RateLookup, tally: SavingTotals) -> None:
    cost = call.cost_nanos or 0
    if api_named(call.api).is_cache_storage:
        tally.add(call, CachingCase.ALWAYS, CACHE_FEES, None, cost)
        return
    if call.cost_note or call.cost_status not in ("priced", "partial"):
        return  # Its cost rests on a guess.
    plan = recorded_scenario(call, sheets)
    if plan is None and call.cost_status == "priced":
        tally.add(call, CachingCase.ALWAYS, NOT_REPRICED, None, cost)
    if plan and (call.cache_read_tokens or call.cache_write_tokens):
        _count_cache_effect(call, plan, tally)
    plan = _apply_rules(_BEFORE_PREFIXES, call, plan, tally, CachingCase.ALWAYS)
    if plan is None or call.cost_status != "priced":
        return
    cached = PREFIXES.apply(call, plan)
    if cached is None:
        _apply_rules(_AFTER_PREFIXES, call, plan, tally, CachingCase.ALWAYS)
        return
    # Only the whole period tells whether a feature's hits would pay for its misses.
    tally.add(call, CachingCase.CACHED, PREFIXES.name, None, plan.nanos - cached.nanos)
    _apply_rules(_AFTER_PREFIXES, call, cached, tally, CachingCase.CACHED)
    _apply_rules(_AFTER_PREFIXES, call, plan, tally, CachingCase.UNCACHED)


def _apply_rules(
    levers: Sequence[ChangeRule | WasteRule],
    call: AnalyzedCall,
    plan: Scenario | None,
    tally: SavingTotals,
    case: CachingCase,
) -> Scenario | None:
    """Returns what is left of the call. One with no plan can only be lost whole."""
    for lever in levers:
        if isinstance(lever, WasteRule):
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


def _count_cache_effect(call: AnalyzedCall, plan: Scenario, tally: SavingTotals) -> None:
    if call.cache_read_tokens and (
        plain := plan.changed(as_plain_input(plan.counts, "cache_read"))
    ):
        tally.add(call, CachingCase.ALWAYS, CACHE_READS, None, plain.nanos - plan.nanos)
    if call.cache_write_tokens and (
        plain := plan.changed(as_plain_input(plan.counts, WRITE_KINDS))
    ):
        tally.add(call, CachingCase.ALWAYS, CACHE_FEES, None, plan.nanos - plain.nanos)
