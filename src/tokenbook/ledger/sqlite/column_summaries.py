"""Summarizes the calls of a period in parts, and keeps the summaries of the parts that are over.

A query that is asked again then reads only the calls of the present hour, however many came before.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from tokenbook.ledger.query import Query
from tokenbook.ledger.rows import encode
from tokenbook.ledger.sqlite.column_cache import ColumnCache, Table
from tokenbook.ledger.sqlite.column_selection import CallSelection, ColumnFrame, select
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.model.periods import DAY_MS, HOUR_MS, SLOT_MS, now_ms

# Fewer calls are summarized in about the time that it takes to keep the result.
MIN_CALLS_TO_KEEP = 20_000
# These limit the memory that a query uses.
FRAME_CALLS, _MAX_FRAMES = 500_000, 10


class Summary(NamedTuple):
    """A way to reduce calls to a small table, which may hold codes but never text."""

    # Equal names must mean equal tables for equal calls, in any version of tokenbook.
    name: tuple[object, ...]
    columns: Collection[str]
    of_calls: Callable[[CallSelection], Table]
    of_tables: Callable[[Sequence[Table]], Table]


class Summarizer:
    """Reads the cache in frames, and keeps the latest ones for the other queries of a page."""

    def __init__(self, cache: ColumnCache, blocks_of: Callable[[Query], list[TimeBlock]]) -> None:
        self._cache, self._blocks_of = cache, blocks_of
        self._frames: OrderedDict[tuple[TimeBlock, ...], ColumnFrame] = OrderedDict()

    def clear_frames(self) -> None:
        self._frames.clear()

    def summarize(self, query: Query, summary: Summary) -> Table:
        """The table has no columns if no call matches."""
        blocks, tables = self._blocks_of(query), []
        for part, identity in _parts(query):
            own = _overlapping(blocks, part)
            compute = partial(self._summarize, part, own, summary)
            if identity and own and sum(block.calls for block in own) >= MIN_CALLS_TO_KEEP:
                filters = [(f.dimension, sorted(f.values), f.exclude) for f in query.where]
                key = _digest(summary.name, query.by, filters, str(query.zone), identity)
                tables.append(self._cache.summary(key, _digest(part.span_ms, own), compute))
            else:
                tables.append(compute())
        return _merged(tables, summary)

    def _summarize(self, query: Query, blocks: list[TimeBlock], summary: Summary) -> Table:
        names = [*query.by, *summary.columns]
        selections = (select(frame, query, names) for frame in self._in_frames(blocks))
        return _merged([summary.of_calls(each) for each in selections if each.calls], summary)

    def frames(self, query: Query) -> Iterator[ColumnFrame]:
        return self._in_frames(_overlapping(self._blocks_of(query), query))

    def nearest_frames(self, query: Query, backwards: bool) -> Iterator[ColumnFrame]:
        """Begin at one end with a small frame, for a search that may soon be over."""
        blocks = _overlapping(self._blocks_of(query), query)
        return self._in_frames(blocks[::-1] if backwards else blocks, FRAME_CALLS // 32)

    def _in_frames(self, blocks: list[TimeBlock], room: int = FRAME_CALLS) -> Iterator[ColumnFrame]:
        taken, calls = [], 0
        for block in blocks:
            taken.append(block)
            calls += block.calls
            if calls >= min(room, FRAME_CALLS) or block is blocks[-1]:
                key = tuple(sorted(taken))
                frame = self._frames.pop(key, None) or ColumnFrame(self._cache, key)
                self._frames[key] = frame
                if len(self._frames) > _MAX_FRAMES:
                    self._frames.popitem(last=False)
                yield frame
                taken, calls, room = [], 0, room * 4


def _parts(query: Query) -> Iterator[tuple[Query, tuple[int, ...] | None]]:
    """Split a period. The finished days, and today's finished hours, each come with an identity.

    An end that is not on a quarter hour moves with the clock, so its day is a part of its own.
    """
    (start, end), now = query.span_ms, now_ms()
    first = min(start + -start % DAY_MS, end) if start % SLOT_MS else start
    last = max(end - end % DAY_MS, first) if end % SLOT_MS else end
    today, hour = (min(max(now - now % unit, first), last) for unit in (DAY_MS, HOUR_MS))
    edges = pairwise((start, first, today, hour, end))
    for (a, b), identity in zip(
        edges, (None, (0, first, last), (1, first, last), None), strict=True
    ):
        if a < b:
            yield replace(query, start_ms=a, end_ms=b), identity


def _overlapping(blocks: list[TimeBlock], query: Query) -> list[TimeBlock]:
    start_ms, end_ms = query.span_ms
    return [block for block in blocks if block.start_ms < end_ms and start_ms < block.end_ms]


def _merged(tables: Iterable[Table], summary: Summary) -> Table:
    filled = list(filter(None, tables))
    return summary.of_tables(filled) if len(filled) > 1 else filled[0] if filled else {}


def _digest(*values: object) -> bytes:
    return blake2b(encode(values), digest_size=16).digest()
