"""Passes each call through the saving rules, and sums what they save.

Each rule acts on what the previous one left, so no saving is counted twice. Each day's sums are
cached in a file until that day's calls or the prices change.
"""

import hashlib
import os
import tempfile
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta, tzinfo
from enum import IntEnum
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

import msgspec

from tokenbook.config.home import make_private_folder
from tokenbook.ledger.query import Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.periods import HOUR_MS, day_start_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.registry import provider_named
from tokenbook.reports.savings import caching_rules, usage_rules
from tokenbook.reports.savings.caching_rules import PREFIXES
from tokenbook.reports.savings.calls import MINUTE_MS, WINDOW_MS, AnalyzedCall, read_calls
from tokenbook.reports.savings.scenarios import (
    WRITE_KINDS,
    ChangeRule,
    RateLookup,
    Scenario,
    WasteRule,
    as_plain_input,
    recorded_scenario,
)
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


_SumKey = tuple[str, str | None, str | None, CachingCase, str, str | None]


class SavingTotals:
    """Adds up savings, call by call."""

    def __init__(self) -> None:
        self._sums: dict[_SumKey, list[int]] = {}

    def add(
        self, call: AnalyzedCall, case: CachingCase, rule: str, detail: str | None, nanos: int
    ) -> None:
        key = call.provider, call.model, call.feature, case, rule, detail
        sums = self._sums.get(key) or self._sums.setdefault(key, [0, 0])
        sums[0] += 1
        sums[1] += nanos

    def sums(self) -> list[SavingSum]:
        return [SavingSum(*key, calls, nanos) for key, (calls, nanos) in self._sums.items()]


# The most certain come first, so that their amounts hold whether or not later ones are adopted.
RULES: tuple[ChangeRule | WasteRule, ...] = (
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


def add_savings(call: AnalyzedCall, lookup: RateLookup, totals: SavingTotals) -> None:
    cost = call.cost_nanos or 0
    if api_named(call.api).is_cache_storage:
        totals.add(call, CachingCase.ALWAYS, CACHE_FEES, None, cost)
        return
    if call.cost_note or call.cost_status not in ("priced", "partial"):
        return  # Its cost is an estimate.
    scenario = recorded_scenario(call, lookup)
    if scenario is None and call.cost_status == "priced":
        totals.add(call, CachingCase.ALWAYS, NOT_REPRICED, None, cost)
    if scenario and (call.cache_read_tokens or call.cache_write_tokens):
        _count_cache_effect(call, scenario, totals)
    scenario = _apply_rules(_BEFORE_PREFIXES, call, scenario, totals, CachingCase.ALWAYS)
    if scenario is None or call.cost_status != "priced":
        return
    cached = PREFIXES.apply(call, scenario)
    if cached is None:
        _apply_rules(_AFTER_PREFIXES, call, scenario, totals, CachingCase.ALWAYS)
        return
    # Whether a feature's hits would pay for its misses depends on the whole period, so sum both.
    totals.add(call, CachingCase.CACHED, PREFIXES.name, None, scenario.nanos - cached.nanos)
    _apply_rules(_AFTER_PREFIXES, call, cached, totals, CachingCase.CACHED)
    _apply_rules(_AFTER_PREFIXES, call, scenario, totals, CachingCase.UNCACHED)


def _apply_rules(
    rules: Sequence[ChangeRule | WasteRule],
    call: AnalyzedCall,
    scenario: Scenario | None,
    totals: SavingTotals,
    case: CachingCase,
) -> Scenario | None:
    """Apply the rules in turn, and return what is left. With no scenario, only waste is found."""
    for rule in rules:
        if isinstance(rule, WasteRule):
            if rule.applies(call):
                detail = getattr(call, rule.detail_field) if rule.detail_field else None
                left = scenario.nanos if scenario else call.cost_nanos or 0
                totals.add(call, case, rule.name, detail, left)
                return None
        elif scenario and (new := rule.apply(call, scenario)) and new.nanos < scenario.nanos:
            detail = rule.detail(new) if rule.detail else None
            totals.add(call, case, rule.name, detail, scenario.nanos - new.nanos)
            scenario = new
    return scenario


def _count_cache_effect(call: AnalyzedCall, scenario: Scenario, totals: SavingTotals) -> None:
    if call.cache_read_tokens and (
        plain := scenario.changed(as_plain_input(scenario.counts, "cache_read"))
    ):
        totals.add(call, CachingCase.ALWAYS, CACHE_READS, None, plain.nanos - scenario.nanos)
    if call.cache_write_tokens and (
        plain := scenario.changed(as_plain_input(scenario.counts, WRITE_KINDS))
    ):
        totals.add(call, CachingCase.ALWAYS, CACHE_FEES, None, scenario.nanos - plain.nanos)


_MAX_FILES = 16
# A start and an end, which is excluded.
Span = tuple[int, int]


class _CachedSpan(msgspec.Struct, array_like=True):
    span: Span
    # A digest of everything that the sums were computed from.
    fingerprint: str
    # Left encoded, so that only the days asked for are decoded.
    sums: msgspec.Raw


_CACHE_FILE = msgspec.json.Decoder(list[_CachedSpan])
_SUMS = msgspec.json.Decoder(list[SavingSum])


def sums_for_days(
    store: CallReader,
    prices: PriceBook,
    query: Query,
    days: tuple[date, date],
    folder: Path,
    now_ms: int,
) -> Iterator[SavingSum]:
    """Yield the sums for the calls that match the query's filters. Call it inside `reading`."""
    path = folder / f"{_digest(str(query.zone), query.where)}.json"
    cached = _load(path)
    now_ms -= now_ms % MINUTE_MS
    spans = list(_spans(*days, query.zone, now_ms))
    current = _fingerprints(store, prices, spans, now_ms)
    stale = current.keys() - {s for s, e in cached.items() if e.fingerprint == current.get(s)}
    lookup = RateLookup(prices)
    for is_stale, neighbours in groupby(current, key=stale.__contains__):
        if is_stale:
            for span, totals in _analyze(store, lookup, query, list(neighbours), now_ms):
                sums = msgspec.Raw(msgspec.json.encode(totals.sums()))
                cached[span] = _CachedSpan(span, current[span], sums)
    if stale:
        start_ms, end_ms = spans[0][0], spans[-1][1]
        _save(path, [e for s, e in cached.items() if s in current or not start_ms <= s[0] < end_ms])
    for span in current:
        yield from _SUMS.decode(cached[span].sums)


def _spans(first: date, last: date, zone: tzinfo, now_ms: int) -> Iterator[Span]:
    """Yield whole days, except for hours in a day that new calls can still change."""
    days = (first + timedelta(n) for n in range((last - first).days + 2))
    for start_ms, end_ms in pairwise(day_start_ms(day, zone) for day in days):
        step = HOUR_MS if start_ms <= now_ms < end_ms + WINDOW_MS else end_ms - start_ms
        yield from pairwise((*range(start_ms, end_ms, step or 1), end_ms))


def _fingerprints(
    store: CallReader, prices: PriceBook, spans: list[Span], now_ms: int
) -> dict[Span, str]:
    """Return a fingerprint for each span that has calls."""
    versions = store.hour_versions(
        spans[0][0] - WINDOW_MS - HOUR_MS, spans[-1][1] + WINDOW_MS + HOUR_MS
    )
    rules = _digest(_program_fingerprint(), _prices_fingerprint(store, prices))

    def versions_in(start_ms: int, end_ms: int) -> list[object]:
        return [
            versions.get(hour) for hour in range(start_ms // HOUR_MS, (end_ms - 1) // HOUR_MS + 1)
        ]

    return {
        # Until the window after a span has passed, time alone can make a cache write unread.
        (start, end): _digest(
            rules, versions_in(start - WINDOW_MS, end + WINDOW_MS), min(now_ms, end + WINDOW_MS)
        )
        for start, end in spans
        if any(version is not None for version in versions_in(start, end))
    }


def _analyze(
    store: CallReader, lookup: RateLookup, query: Query, spans: list[Span], now_ms: int
) -> Iterator[tuple[Span, SavingTotals]]:
    start_ms, end_ms = spans[0][0], spans[-1][1]
    starts, span_totals = [start for start, _ in spans], [SavingTotals() for _ in spans]
    calls = read_calls(store, query, start_ms - WINDOW_MS, end_ms + WINDOW_MS)
    for call in annotate_calls(calls, start_ms, end_ms, now_ms):
        add_savings(call, lookup, span_totals[bisect_right(starts, call.time_ms) - 1])
    return zip(spans, span_totals, strict=True)


def _prices_fingerprint(store: CallReader, prices: PriceBook) -> str:
    providers = [str(name) for (name,) in store.totals(Query(by=("provider",)))]
    settings = prices.settings
    providers += [model.partition("/")[0] for model in settings.aliases.values()]
    tables = sorted({table for name in providers for table in provider_named(name).prices.tables})
    accounts = {
        name: (p.provider, p.region, p.deployments) for name, p in settings.providers.items()
    }
    listed = [prices.catalog.listings(table) for table in tables]
    return _digest(settings.prices, settings.aliases, settings.discounts, accounts, listed)


@cache
def _program_fingerprint() -> str:
    """Identify this version of tokenbook, since another may compute different sums."""
    here = Path(__file__).parent
    root = here.parents[1]
    folders = here, root / "pricing", root / "providers", root / "wire/formats", root / "model"
    files = [file for folder in folders for file in folder.glob("*.*")]
    return _digest([(file.name, file.stat().st_mtime_ns) for file in sorted(files)])


def _digest(*values: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=12).hexdigest()


def _load(path: Path) -> dict[Span, _CachedSpan]:
    try:
        return {entry.span: entry for entry in _CACHE_FILE.decode(path.read_bytes())}
    except (OSError, msgspec.DecodeError):
        return {}


def _save(path: Path, entries: list[_CachedSpan]) -> None:
    """Replace the file atomically. A failure is ignored, since it only costs time."""
    with suppress(OSError):
        make_private_folder(path.parent)
        handle, draft = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(handle, "wb") as file:
            file.write(msgspec.json.encode(entries))
        Path(draft).replace(path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MAX_FILES]:
            old.unlink()
