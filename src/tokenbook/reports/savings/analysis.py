"""Passes each call through the saving rules, and sums what they save.

Each rule acts on what the previous one left, so no saving is counted twice.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any

import msgspec

from tokenbook.reports.savings import caching_rules, usage_rules
from tokenbook.reports.savings.caching_rules import PREFIXES
from tokenbook.reports.savings.calls import WINDOW_MS, AnalyzedCall
from tokenbook.reports.savings.scenarios import ChangeRule, RateLookup, Scenario, WasteRule
from tokenbook.wire.routes import api_named

# The names of sums that are kept alongside those of the rules.
CACHE_READS, CACHE_FEES, NOT_REPRICED = "cache_reads", "cache_fees", "not_repriced"
# The call fields that a sum keeps, so that it can be filtered by them afterwards.
SUM_FIELDS = ("provider", "model", "feature")


class CachingCase(IntEnum):
    """Whether a sum applies always, only if its feature's prefixes are cached, or only if not."""

    ALWAYS = 0
    CACHED = 1
    UNCACHED = 2


class SavingSum(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one rule saves on one feature's calls to one model."""

    provider: str
    model: str | None
    feature: str | None
    case: CachingCase
    rule: str
    detail: str | None
    calls: int
    nanos: int


_Rules = tuple[ChangeRule | WasteRule, ...]
# The most certain come first, so that their amounts hold whether or not later ones are adopted.
RULES: _Rules = (
    usage_rules.EMPTY,
    usage_rules.RETRIED,
    caching_rules.UNREAD_WRITES,
    usage_rules.CUT,
    usage_rules.TRUNCATED,
    PREFIXES,
    usage_rules.TIERS,
    usage_rules.HISTORY,
    usage_rules.THRESHOLDS,
    usage_rules.REASONING,
    usage_rules.LONG_ANSWERS,
    usage_rules.CHEAPER_MODEL,
)
_BEFORE_PREFIXES = RULES[: RULES.index(PREFIXES)]
_AFTER_PREFIXES = RULES[RULES.index(PREFIXES) + 1 :]
_MAX_WAITING = 50_000


def annotate_calls(
    calls: Iterable[tuple[AnalyzedCall, bool]], start_ms: int, end_ms: int, now_ms: int
) -> Iterator[AnalyzedCall]:
    """Yield the span's matching calls that have a cost, once the detectors are done with each."""
    detectors = (
        usage_rules.RetryDetector().observe,
        caching_rules.UnreadWriteDetector().observe,
        caching_rules.PrefixDetector().observe,
        usage_rules.HistoryDetector().observe,
    )
    waiting: deque[AnalyzedCall] = deque()

    def release_oldest(seen_until_ms: int) -> AnalyzedCall:
        call = waiting.popleft()
        if call.unread_at_ms and call.unread_at_ms > min(seen_until_ms, call.time_ms + WINDOW_MS):
            call.unread_at_ms = None  # It may yet be read.
        return call

    for call, matches in calls:
        time_ms = call.time_ms
        while waiting and (waiting[0].time_ms + WINDOW_MS < time_ms or len(waiting) > _MAX_WAITING):
            yield release_oldest(min(time_ms, now_ms))
        for observe in detectors:
            observe(call)
        if matches and call.cost_nanos and start_ms <= time_ms < end_ms:
            waiting.append(call)
    while waiting:
        yield release_oldest(now_ms)


class SavingTotals:
    """Adds up savings, call by call."""

    def __init__(self, lookup: RateLookup) -> None:
        self._lookup = lookup
        # The calls and nanos of each sum, by the other fields of SavingSum.
        self._sums: dict[tuple[Any, ...], list[int]] = {}

    def sums(self) -> list[SavingSum]:
        return [SavingSum(*key, *amounts) for key, amounts in self._sums.items()]

    def add_savings(self, call: AnalyzedCall) -> None:
        cost = call.cost_nanos or 0
        if api_named(call.api).is_cache_storage:
            self._add(call, CachingCase.ALWAYS, CACHE_FEES, None, cost)
            return
        if call.cost_note or call.cost_status not in ("priced", "partial"):
            return  # Its cost is an estimate.
        scenario = self._lookup.recorded_scenario(call)
        if scenario is None and call.cost_status == "priced":
            self._add(call, CachingCase.ALWAYS, NOT_REPRICED, None, cost)
        if scenario and call.cache_read_tokens and (plain := scenario.uncached("cache_read")):
            self._add(call, CachingCase.ALWAYS, CACHE_READS, None, plain.nanos - scenario.nanos)
        if scenario and call.cache_write_tokens and (plain := scenario.uncached("cache_write")):
            self._add(call, CachingCase.ALWAYS, CACHE_FEES, None, scenario.nanos - plain.nanos)
        scenario = self._apply_rules(_BEFORE_PREFIXES, call, scenario, CachingCase.ALWAYS)
        if scenario is None or call.cost_status != "priced":
            return
        cached = PREFIXES.apply(call, scenario)
        if cached is None:
            self._apply_rules(_AFTER_PREFIXES, call, scenario, CachingCase.ALWAYS)
            return
        # Whether a feature's hits would pay for its misses depends on the whole period. Sum both.
        self._add(call, CachingCase.CACHED, PREFIXES.name, None, scenario.nanos - cached.nanos)
        self._apply_rules(_AFTER_PREFIXES, call, cached, CachingCase.CACHED)
        self._apply_rules(_AFTER_PREFIXES, call, scenario, CachingCase.UNCACHED)

    def _apply_rules(
        self, rules: _Rules, call: AnalyzedCall, scenario: Scenario | None, case: CachingCase
    ) -> Scenario | None:
        """Apply the rules in turn, and return what is left. With no scenario, find only waste."""
        for rule in rules:
            if isinstance(rule, WasteRule):
                if rule.applies(call):
                    detail = getattr(call, rule.detail_field) if rule.detail_field else None
                    left = scenario.nanos if scenario else call.cost_nanos or 0
                    self._add(call, case, rule.name, detail, left)
                    return None
            elif scenario and (new := rule.apply(call, scenario)) and new.nanos < scenario.nanos:
                detail = rule.detail(new) if rule.detail else None
                self._add(call, case, rule.name, detail, scenario.nanos - new.nanos)
                scenario = new
        return scenario

    def _add(
        self, call: AnalyzedCall, case: CachingCase, rule: str, detail: str | None, nanos: int
    ) -> None:
        key = call.provider, call.model, call.feature, case, rule, detail
        sums = self._sums.get(key) or self._sums.setdefault(key, [0, 0])
        sums[0] += 1
        sums[1] += nanos
