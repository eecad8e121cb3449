"""Passes each call through the saving rules, and sums what they save.

Each rule is priced alone. Where several apply to a call, their overlap is summed too, so that the
total for all of them together counts nothing twice.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import product
from typing import Any, NamedTuple

import msgspec

from tokenbook.reports.savings import caching_rules, history_rule, usage_rules
from tokenbook.reports.savings.caching_rules import PREFIXES, SOME_UNREAD_WRITES, UNREAD_WRITES
from tokenbook.reports.savings.calls import WINDOW_MS, AnalyzedCall
from tokenbook.reports.savings.scenarios import ChangeRule, RateLookup, Scenario, WasteRule
from tokenbook.wire.routes import api_named

# The names of sums that are kept alongside those of the rules. An overlap's detail is the certainty
# of the rules that it is between, or None if it is between all of them.
CACHE_READS, CACHE_FEES, NOT_REPRICED = "cache_reads", "cache_fees", "not_repriced"
OVERLAP = "overlap"
# The call fields that a sum keeps, so that it can be filtered by them afterwards.
SUM_FIELDS = ("provider", "model", "feature")
# Conditional rules, each with whether it is advised.
Case = tuple[tuple[str, bool], ...]


class SavingSum(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one rule saves on one feature's calls to one model."""

    provider: str
    model: str | None
    feature: str | None
    api: str
    rule: str
    detail: str | None
    # It counts only in this case.
    case: Case
    calls: int
    nanos: int


_Rule = ChangeRule | WasteRule
# A rule, what it saves on a call, and the call after it.
_Saving = tuple[_Rule, int, Scenario | None]
# In the order in which they are combined. A wasted call counts only under its first reason.
RULES: tuple[_Rule, ...] = (
    usage_rules.EMPTY,
    usage_rules.RETRIED,
    UNREAD_WRITES,
    usage_rules.CUT,
    usage_rules.TRUNCATED,
    PREFIXES,
    usage_rules.TIERS,
    history_rule.HISTORY,
    usage_rules.THRESHOLDS,
    usage_rules.REASONING,
    usage_rules.LONG_ANSWERS,
    usage_rules.CHEAPER_MODEL,
)
NET_RULES = tuple(rule.name for rule in RULES if isinstance(rule, ChangeRule) and rule.is_net)
# Whether these are advised depends on a feature's whole period.
CONDITIONAL = frozenset((UNREAD_WRITES.name, usage_rules.TIERS.name, *NET_RULES))
# The others need a call's whole usage.
_FOR_PARTIAL_CALLS = RULES[: RULES.index(PREFIXES)]
_MAX_WAITING, _MAX_EARLIER = 50_000, 10_000


def annotate_calls(
    calls: Iterable[tuple[AnalyzedCall, bool]], start_ms: int, end_ms: int, now_ms: int
) -> Iterator[AnalyzedCall]:
    """Yield the span's matching calls that have a cost, once the detectors are done with each."""
    detectors = (
        usage_rules.RetryDetector().observe,
        caching_rules.UnreadWriteDetector().observe,
        caching_rules.PrefixDetector().observe,
        history_rule.HistoryDetector().observe,
    )
    # The other calls wait too, so that a filter does not change which must leave early.
    waiting: deque[tuple[AnalyzedCall, bool]] = deque()

    def ended(call: AnalyzedCall, seen_until_ms: int) -> AnalyzedCall:
        if call.unread_at_ms and call.unread_at_ms > min(seen_until_ms, call.time_ms + WINDOW_MS):
            call.unread_at_ms = None  # It may yet be read.
        return call

    for latest in calls:
        call = latest[0]
        time_ms = call.time_ms
        while waiting and (
            waiting[0][0].time_ms + WINDOW_MS < time_ms or len(waiting) > _MAX_WAITING
        ):
            oldest, matches = waiting.popleft()
            if matches:
                yield ended(oldest, min(time_ms, now_ms))
        for observe in detectors:
            observe(call)
        if call.cost_nanos and start_ms <= time_ms < end_ms:
            waiting.append(latest)
    yield from (ended(call, now_ms) for call, matches in waiting if matches)


# The other fields of a SavingSum, and the nanos that a call adds to it.
_Part = tuple[tuple[Any, ...], int]
# Calls as they were when they were last priced, and their parts, by id.
EarlierSavings = dict[str, tuple[AnalyzedCall, list[_Part]]]


class CallParts(NamedTuple):
    """Everything that was added to some sums: for which call, to which sum, and how much."""

    places: "array[int]"
    indexes: "array[int]"
    nanos: "array[int]"


class SavingTotals:
    """Adds up savings, call by call."""

    def __init__(self, lookup: RateLookup, earlier: EarlierSavings | None = None) -> None:
        """A call that is in `earlier`, unchanged, is not priced again. The others are put there."""
        self._lookup, self._earlier = lookup, earlier
        self.parts = CallParts(array("I"), array("I"), array("q"))
        # The calls, nanos and index of each sum, by the other fields of SavingSum.
        self._sums: dict[tuple[Any, ...], list[int]] = {}
        # The parts of the call that is being priced.
        self._found: list[_Part] = []

    def sums(self) -> list[SavingSum]:
        return [SavingSum(*key, *amounts[:2]) for key, amounts in self._sums.items()]

    def add_savings(self, call: AnalyzedCall) -> None:
        known = self._earlier and self._earlier.get(call.id)
        if known and known[0] == call:
            found = known[1]
        else:
            found = self._found = []
            self._price(call)
            if self._earlier is not None and (known or len(self._earlier) < _MAX_EARLIER):
                self._earlier[call.id] = copy(call), found  # A detector may yet change the call.
        places, indexes, amounts = self.parts
        for key, nanos in found:
            sums = self._sums.get(key) or self._sums.setdefault(key, [0, 0, len(self._sums)])
            sums[0] += 1
            sums[1] += nanos
            places.append(call.place)
            indexes.append(sums[2])
            amounts.append(nanos)

    def _price(self, call: AnalyzedCall) -> None:
        cost = call.cost_nanos or 0
        if api_named(call.api).is_cache_storage:
            self._add(call, CACHE_FEES, None, cost)
            return
        if call.cost_note or call.cost_status not in ("priced", "partial"):
            return  # Its cost is an estimate.
        scenario = self._lookup.recorded_scenario(call)
        if scenario is None and call.cost_status == "priced":
            self._add(call, NOT_REPRICED, None, cost)
        if scenario and call.cache_read_tokens and (plain := scenario.uncached("cache_read")):
            self._add(call, CACHE_READS, None, plain.nanos - cost)
        if scenario and call.cache_write_tokens and (plain := scenario.uncached("cache_write")):
            self._add(call, CACHE_FEES, None, cost - plain.nanos)
        if len(savings := self._add_each_alone(call, scenario)) > 1:
            self._add_overlaps(call, savings)

    def _add_each_alone(self, call: AnalyzedCall, scenario: Scenario | None) -> list[_Saving]:
        """With no scenario, only waste can be found."""
        savings: list[_Saving] = []
        cost, is_wasted = call.cost_nanos or 0, False
        for rule in RULES if call.cost_status == "priced" else _FOR_PARTIAL_CALLS:
            if isinstance(rule, WasteRule):
                if not is_wasted and (is_wasted := rule.applies(call)):
                    detail = getattr(call, rule.detail_field) if rule.detail_field else None
                    self._add(call, rule.name, detail, cost)
                    savings.append((rule, cost, None))
            elif scenario and (new := rule.apply(call, scenario)) and _is_taken(rule, new, cost):
                is_all_or_nothing = rule is UNREAD_WRITES and not _alternative(rule, call)
                case = ((rule.name, True),) if is_all_or_nothing else ()
                self._add(call, rule.name, rule.detail and rule.detail(new), cost - new.nanos, case)
                savings.append((rule, cost - new.nanos, new))
        return savings

    def _add_overlaps(self, call: AnalyzedCall, savings: list[_Saving]) -> None:
        names = [rule.name for rule, _, _ in savings if rule.name in CONDITIONAL]
        for choices in product((True, False), repeat=len(names)):
            case = tuple(zip(names, choices, strict=True))
            advised = _advised(call, savings, case) if names else savings
            if len(advised) < 2:
                continue
            overlap = _overlap(call, advised)
            self._add(call, OVERLAP, None, overlap, case)
            for certainty in {rule.certainty for rule, _, _ in advised}:
                alike = [saving for saving in advised if saving[0].certainty == certainty]
                if len(alike) > 1:
                    own = overlap if len(alike) == len(advised) else _overlap(call, alike)
                    self._add(call, OVERLAP, certainty, own, case)

    def _add(
        self, call: AnalyzedCall, rule: str, detail: str | None, nanos: int, case: Case = ()
    ) -> None:
        key = call.provider, call.model, call.feature, call.api, rule, detail, case
        self._found.append((key, nanos))


def _is_taken(rule: ChangeRule, new: Scenario, cost: int) -> bool:
    return new.nanos < cost or rule.is_net


def _alternative(rule: _Rule, call: AnalyzedCall) -> ChangeRule | None:
    """Return what is advised for the call if the rule is not advised for its feature."""
    # Nobody can tell beforehand whether a session will go on, even at its first turn.
    return SOME_UNREAD_WRITES if rule is UNREAD_WRITES and not call.session else None


def _advised(call: AnalyzedCall, savings: list[_Saving], case: Case) -> list[_Saving]:
    return [
        (advised, nanos, scenario)
        for rule, nanos, scenario in savings
        if (advised := _alternative(rule, call) if (rule.name, False) in case else rule)
    ]


def _overlap(call: AnalyzedCall, savings: Sequence[_Saving]) -> int:
    """Return how much more the savings add up to than their rules save when applied in turn."""
    scenario = savings[0][2]
    for rule, _, _ in savings[1:]:
        if scenario is None or isinstance(rule, WasteRule):
            scenario = None
        elif (new := rule.apply(call, scenario)) and _is_taken(rule, new, scenario.nanos):
            scenario = new
    combined = (call.cost_nanos or 0) - (scenario.nanos if scenario else 0)
    return sum([nanos for _, nanos, _ in savings]) - combined
