"""Tallies a period piece by piece, and keeps each piece until its calls or the prices change."""

import hashlib
import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta, tzinfo
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

import msgspec

from tokenbook.config.home import make_private_folder
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.model.periods import HOUR_MS, day_start_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.registry import provider_named
from tokenbook.reports.savings.analysis import SavingSum, SavingTotals, add_savings, annotate_calls
from tokenbook.reports.savings.calls import MINUTE_MS, WINDOW_MS, read_calls
from tokenbook.reports.savings.rates import RateLookup

_MOST_FILES = 16
# From, and up to.
Span = tuple[int, int]


class _CachedSpan(msgspec.Struct, array_like=True):
    span: Span
    # Stands for all that the cells were worked out from.
    stamp: str
    # Left encoded, so that only the days asked for are decoded.
    cells: msgspec.Raw


_PIECES = msgspec.json.Decoder(list[_CachedSpan])
_CELLS = msgspec.json.Decoder(list[SavingSum])


def sums_for_days(
    store: Store,
    prices: PriceBook,
    query: Query,
    days: tuple[date, date],
    folder: Path,
    now_ms: int,
) -> Iterator[SavingSum]:
    """The cells of the calls that the query's filters keep. Call it inside `store.reading`."""
    path = folder / f"{_digest(str(query.zone), query.where)}.json"
    kept = _load(path)
    now_ms -= now_ms % MINUTE_MS
    spans = list(_spans(*days, query.zone, now_ms))
    stamps = _stamps(store, prices, spans, now_ms)
    stale = {span for span in stamps if span not in kept or kept[span].stamp != stamps[span]}
    sheets = RateLookup(prices)
    for is_stale, neighbours in groupby(stamps, key=stale.__contains__):
        if is_stale:
            for span, tally in _tally(store, sheets, query, list(neighbours), now_ms):
                cells = msgspec.Raw(msgspec.json.encode(tally.cells()))
                kept[span] = _CachedSpan(span, stamps[span], cells)
    if stale:
        start_ms, end_ms = spans[0][0], spans[-1][1]
        _save(path, [p for s, p in kept.items() if s in stamps or not start_ms <= s[0] < end_ms])
    for span in stamps:
        yield from _CELLS.decode(kept[span].cells)


def _spans(first: date, last: date, zone: tzinfo, now_ms: int) -> Iterator[Span]:
    """Whole days, but the hours of a day that new calls still change."""
    days = (first + timedelta(n) for n in range((last - first).days + 2))
    for start_ms, end_ms in pairwise(day_start_ms(day, zone) for day in days):
        step = HOUR_MS if start_ms <= now_ms < end_ms + WINDOW_MS else end_ms - start_ms
        yield from pairwise((*range(start_ms, end_ms, step or 1), end_ms))


def _stamps(store: Store, prices: PriceBook, spans: list[Span], now_ms: int) -> dict[Span, str]:
    """For the spans that have calls."""
    marks = store.hour_versions(
        spans[0][0] - WINDOW_MS - HOUR_MS, spans[-1][1] + WINDOW_MS + HOUR_MS
    )
    rules = _digest(_program_stamp(), _prices_stamp(store, prices))

    def marks_of(start_ms: int, end_ms: int) -> list[object]:
        return [marks.get(hour) for hour in range(start_ms // HOUR_MS, (end_ms - 1) // HOUR_MS + 1)]

    return {
        # Until the hour after it has passed, time alone can leave a cache write unread.
        (start, end): _digest(
            rules, marks_of(start - WINDOW_MS, end + WINDOW_MS), min(now_ms, end + WINDOW_MS)
        )
        for start, end in spans
        if any(mark is not None for mark in marks_of(start, end))
    }


def _tally(
    store: Store, sheets: RateLookup, query: Query, spans: list[Span], now_ms: int
) -> Iterator[tuple[Span, SavingTotals]]:
    start_ms, end_ms = spans[0][0], spans[-1][1]
    starts, tallies = [start for start, _ in spans], [SavingTotals() for _ in spans]
    calls = read_calls(store, query, start_ms - WINDOW_MS, end_ms + WINDOW_MS)
    for call in annotate_calls(calls, start_ms, end_ms, now_ms):
        add_savings(call, sheets, tallies[bisect_right(starts, call.time_ms) - 1])
    return zip(spans, tallies, strict=True)


def _prices_stamp(store: Store, prices: PriceBook) -> str:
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
def _program_stamp() -> str:
    """Another version of tokenbook may count otherwise."""
    here = Path(__file__).parent
    root = here.parents[1]
    folders = here, root / "pricing", root / "providers", root / "wire/formats", root / "model"
    files = [file for folder in folders for file in folder.glob("*.*")]
    return _digest([(file.name, file.stat().st_mtime_ns) for file in sorted(files)])


def _digest(*values: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=12).hexdigest()


def _load(path: Path) -> dict[Span, _CachedSpan]:
    try:
        return {piece.span: piece for piece in _PIECES.decode(path.read_bytes())}
    except (OSError, msgspec.DecodeError):
        return {}


def _save(path: Path, pieces: list[_CachedSpan]) -> None:
    """A reader sees the old file or the new one. Without either, it is only slower."""
    with suppress(OSError):
        make_private_folder(path.parent)
        handle, draft = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(handle, "wb") as file:
            file.write(msgspec.json.encode(pieces))
        Path(draft).replace(path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink()
