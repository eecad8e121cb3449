"""Runs the analysis day by day, and keeps each day's sums until its calls or the prices change."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta, tzinfo
from functools import cache, lru_cache, partial
from itertools import groupby, pairwise
from pathlib import Path

import msgspec

from tokenbook.config.home import make_private_folder, write_private_file
from tokenbook.incidents.incident import Incident
from tokenbook.ledger.query import Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.periods import HOUR_MS, SLOT_MS, day_start_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.registry import provider_named
from tokenbook.reports.savings.analysis import EarlierSavings, SavingTotals, annotate_calls
from tokenbook.reports.savings.call_savings import CallSavings, Span, SpanSums, delete_oldest
from tokenbook.reports.savings.calls import (
    MINUTE_MS,
    WINDOW_MS,
    AnalyzedCall,
    find_matches,
    read_calls,
)
from tokenbook.reports.savings.scenarios import RateLookup
from tokenbook.reports.savings.schedules import RunRecorder

_MAX_FILES = 16
# A span with fewer calls is analysed again faster than its calls' savings are read.
MIN_CALLS = 100


class _SpanAnalysis(msgspec.Struct):
    totals: SavingTotals
    runs: RunRecorder
    calls: int = 0


class _CachedSpan(msgspec.Struct, array_like=True):
    span: Span
    # A digest of everything that the sums were computed from.
    fingerprint: str
    # Left encoded, so that only the days asked for are decoded.
    sums: msgspec.Raw


_CACHE_FILE = msgspec.json.Decoder(list[_CachedSpan])
_SUMS = msgspec.json.Decoder(SpanSums)


def sums_for_days(
    store: CallReader,
    prices: PriceBook,
    query: Query,
    left_out: Sequence[Incident],
    folder: Path,
    now_ms: int,
) -> Iterator[SpanSums]:
    """Yield the query's sums in order of time, without the incidents. Call it inside `reading`."""
    assert query.since and query.until  # `build_savings` fills in both.
    path = folder / f"{_digest(str(query.zone), query.where, store.scope)}.json"
    cached = _load(path)
    now_ms -= now_ms % MINUTE_MS
    spans = list(_spans(query.since, query.until, query.zone, now_ms))
    rules = _digest(_program_fingerprint(), _prices_fingerprint(store, prices))
    current = _fingerprints(store, rules, spans, left_out, now_ms)
    stale = current.keys() - {s for s, e in cached.items() if e.fingerprint == current.get(s)}
    pricing = _pricing(prices, rules)
    by_call, found = CallSavings(folder, _digest(store.scope)), dict[Span, SpanSums]()
    for span in stale if query.where else ():
        if sums := by_call.sums(span, current[span], partial(find_matches, store, query, *span)):
            found[span] = sums
    for needs_analysis, neighbours in groupby(current, key=(stale - found.keys()).__contains__):
        if needs_analysis:
            for span, done in _analyze(store, pricing, query, list(neighbours), left_out, now_ms):
                found[span] = sums = SpanSums(done.totals.sums(), done.runs.runs)
                if not query.where and done.calls >= MIN_CALLS and span[1] + WINDOW_MS <= now_ms:
                    by_call.save(span, current[span], sums, done.calls, done.totals.parts)
    for span, sums in found.items():
        cached[span] = _CachedSpan(span, current[span], msgspec.Raw(msgspec.json.encode(sums)))
    if stale:
        start_ms, end_ms = spans[0][0], spans[-1][1]
        _save(path, [e for s, e in cached.items() if s in current or not start_ms <= s[0] < end_ms])
    for span in current:
        yield _SUMS.decode(cached[span].sums)


class _Pricing:
    """What a process keeps between one page and the next, until the price lists change."""

    def __init__(self, prices: PriceBook) -> None:
        self._lookup = RateLookup(prices)
        self._recent: dict[Span, EarlierSavings] = {}

    def new_totals(self, span: Span, now_ms: int) -> SavingTotals:
        """Each new call has the last hours analysed again, but changes few of their calls."""
        oldest_ms = now_ms - WINDOW_MS - SLOT_MS
        self._recent = {s: own for s, own in self._recent.copy().items() if s[1] > oldest_ms}
        is_recent = oldest_ms < span[1] and span[0] <= now_ms
        return SavingTotals(self._lookup, self._recent.setdefault(span, {}) if is_recent else None)


@lru_cache(maxsize=1)
def _pricing(prices: PriceBook, fingerprint: str) -> _Pricing:
    return _Pricing(prices)


def _spans(first: date, last: date, zone: tzinfo, now_ms: int) -> Iterator[Span]:
    """Yield whole days, but the hours and quarter hours of one that new calls can still change."""

    def divided(start_ms: int, end_ms: int, steps: Sequence[int]) -> Iterator[Span]:
        if steps and start_ms <= now_ms < end_ms + WINDOW_MS + SLOT_MS:
            for part in pairwise((*range(start_ms, end_ms, steps[0]), end_ms)):
                yield from divided(*part, steps[1:])
        elif start_ms < end_ms:
            yield start_ms, end_ms

    days = (first + timedelta(n) for n in range((last - first).days + 2))
    for day in pairwise(day_start_ms(day, zone) for day in days):
        yield from divided(*day, (HOUR_MS, SLOT_MS))


def _fingerprints(
    store: CallReader,
    rules: str,
    spans: list[Span],
    left_out: Sequence[Incident],
    now_ms: int,
) -> dict[Span, str]:
    """Return a fingerprint for each span that has calls."""
    margin_ms = WINDOW_MS + HOUR_MS
    versions = store.slot_versions(spans[0][0] - margin_ms, spans[-1][1] + margin_ms)

    def versions_in(start_ms: int, end_ms: int) -> list[object]:
        return list(map(versions.get, range(start_ms // SLOT_MS, (end_ms - 1) // SLOT_MS + 1)))

    return {
        # Until the window after a span has passed, time alone can make a cache write unread.
        (start, end): _digest(
            rules,
            versions_in(start - WINDOW_MS, end + WINDOW_MS),
            min(now_ms, end + WINDOW_MS),
            [
                (each.filters, max(each.start_ms, start), min(each.end_ms, end))
                for each in left_out
                if each.overlaps(start, end)
            ],
        )
        for start, end in spans
        if any(version is not None for version in versions_in(start, end))
    }


def _analyze(
    store: CallReader,
    pricing: _Pricing,
    query: Query,
    spans: list[Span],
    left_out: Sequence[Incident],
    now_ms: int,
) -> Iterator[tuple[Span, _SpanAnalysis]]:
    """Yield each span as soon as it is done, so that memory holds only a few."""
    start_ms, end_ms = spans[0][0], spans[-1][1]
    starts = [start for start, _ in spans]
    analyses = {
        n: _SpanAnalysis(pricing.new_totals(span, now_ms), RunRecorder())
        for n, span in enumerate(spans)
    }
    incidents = [[each for each in left_out if each.overlaps(*span)] for span in spans]

    def sift(calls: Iterable[tuple[AnalyzedCall, bool]]) -> Iterator[tuple[AnalyzedCall, bool]]:
        for call, matches in calls:
            if start_ms <= call.time_ms < end_ms:
                own = analyses[number := bisect_right(starts, call.time_ms) - 1]
                call.place, own.calls = own.calls, own.calls + 1
                if incidents[number] and any(each.covers(call) for each in incidents[number]):
                    yield call, False
                    continue
                own.runs.observe(call)
            yield call, matches

    calls = sift(read_calls(store, query, start_ms - WINDOW_MS, end_ms + WINDOW_MS))
    done = 0
    for call in annotate_calls(calls, start_ms, end_ms, now_ms):
        while done + 1 < len(spans) and starts[done + 1] <= call.time_ms:
            yield spans[done], analyses.pop(done)
            done += 1
        analyses[done].totals.add_savings(call)
    yield from zip(spans[done:], analyses.values(), strict=True)


def _prices_fingerprint(store: CallReader, prices: PriceBook) -> str:
    providers = [str(name) for (name,) in store.sums(Query(by=("provider",)), ("calls",))]
    settings = prices.settings
    providers += [model.partition("/")[0] for model in settings.aliases.values()]
    tables = sorted({table for name in providers for table in provider_named(name).prices.tables})
    accounts = {key: (p.provider, p.region, p.deployments) for key, p in settings.providers.items()}
    listed = [prices.catalog.listings(table) for table in tables]
    return _digest(
        settings.prices, settings.aliases, settings.discounts, settings.savings, accounts, listed
    )


@cache
def _program_fingerprint() -> str:
    """Identify this version of tokenbook, since another may compute different sums."""
    here = Path(__file__).parent
    root = here.parents[1]
    folders = here, root / "pricing", root / "providers", root / "wire/formats", root / "model"
    files = [file for folder in folders for file in folder.glob("*.*")]
    return _digest([(file.name, file.stat().st_mtime_ns) for file in sorted(files)])


def _digest(*values: object) -> str:
    encoded = msgspec.json.encode(values, order="deterministic")
    return hashlib.blake2b(encoded, digest_size=12).hexdigest()


def _load(path: Path) -> dict[Span, _CachedSpan]:
    try:
        return {entry.span: entry for entry in _CACHE_FILE.decode(path.read_bytes())}
    except (OSError, msgspec.DecodeError):
        return {}


def _save(path: Path, entries: list[_CachedSpan]) -> None:
    """Replace the file atomically. A failure is ignored, since it only costs time."""
    with suppress(OSError):
        make_private_folder(path.parent)
        write_private_file(path, msgspec.json.encode(entries))
        delete_oldest(path.parent, "*.json", _MAX_FILES)
