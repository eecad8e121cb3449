"""Chooses the blocks that answer a query, builds the missing ones, and checks them afterwards.

No lock is taken. The hours' versions are read before a query and again after it. If they agree, the
blocks held the same calls as a scan would have found at any moment between. If not, the query is
asked again, with a scan of the hours that changed.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import tzinfo
from time import monotonic
from typing import TypeVar

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.derivation import RelatedEntries
from tokenbook.ledger.clickhouse.hours import ALL_TIME, Span, local_periods, read_hours
from tokenbook.ledger.clickhouse.rollups import (
    STANDARD,
    Block,
    Layout,
    Rollup,
    RollupBuilder,
    batches,
    layout_for,
)
from tokenbook.ledger.clickhouse.sql import ClickHouseBuilder
from tokenbook.ledger.query import Query
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import DAY_MS, HOUR_MS, MINUTE_MS, now_ms

log = logging.getLogger("tokenbook")
Result = TypeVar("Result")

# A period with fewer rows than the first is faster to scan than to read from blocks. Missing blocks
# are built once they would hold the second.
ROWS_TO_READ, ROWS_TO_BUILD = 150_000, 20_000
# Most calls of an hour have ended this long after it.
_SETTLING_MS = 5 * MINUTE_MS
_ATTEMPTS = 3
_RETRY_SECONDS = 300
# When this process next tries to build a layout that it could not, as with no right to insert.
_next_build: dict[tuple[str, Layout], float] = {}


def settled_part(span: Span) -> Span:
    """Return the part of the span whose calls seldom change any more."""
    return Span(span.start_ms, min(span.end_ms, (now_ms() - _SETTLING_MS) // HOUR_MS * HOUR_MS))


def may_use_rollups(query: Query) -> bool:
    start_ms, end_ms = settled_part(Span(*query.span_ms))
    return end_ms - start_ms >= HOUR_MS and layout_for(query) is not None


class RollupReader:
    """Uses the blocks that match the hours as they were when it was created."""

    def __init__(self, client: ClickHouseClient, span: Span = ALL_TIME) -> None:
        self._client, self._span = client, settled_part(span)
        self._hours = read_hours(client, self._span)
        # The hours that have been seen to change since, and the blocks that have been seen to hold.
        self._changed: set[int] = set()
        self._confirmed: set[Block] = set()
        self._listed: dict[Layout, dict[tuple[Span, int], Block]] = {}

    def answer(
        self,
        query: Query,
        ask: Callable[[ClickHouseBuilder], Result],
        home_zone: tzinfo,
        last_insert: int | None,
        without: Collection[str],
    ) -> Result:
        """`ask` sums the query with the builder that it is given, leaving out the ids `without`."""
        layout, span = layout_for(query), self._part_of(query)
        if layout and self._is_large(span):
            rollup, skipped = Rollup(self._client, layout), self._hours_of(without)
            has_days = (
                query.since or query.until or query.dimensions.intersection(PERIOD_DIMENSIONS)
            )
            zone = query.zone if has_days else home_zone
            lengths = (HOUR_MS,) if "hour" in query.dimensions else (DAY_MS, HOUR_MS)
            for _ in range(_ATTEMPTS):
                spans = local_periods(span, zone, lengths, self._hours, self._changed | skipped)
                if not (blocks := self._blocks(rollup, [*spans])):
                    break
                result = ask(RollupBuilder(query.zone, last_insert, rollup, blocks))
                if last_insert is None:  # The scan was of a later moment than any earlier check.
                    self._confirmed.clear()
                if self._have_held(rollup, blocks):
                    return result
        return ask(ClickHouseBuilder(query.zone, last_insert))

    def build_some(self, zone: tzinfo) -> bool:
        """Run one statement towards having the standard layouts. Return whether there was one."""
        if not self._is_large(self._span):
            return False
        spans = [*local_periods(self._span, zone, (DAY_MS, HOUR_MS), self._hours, ())]
        rollups = (Rollup(self._client, layout) for layout in STANDARD)
        return any(batch for rollup in rollups for batch in self._build(rollup, spans[::-1]))

    def _part_of(self, query: Query) -> Span:
        start_ms, end_ms = query.span_ms
        return Span(max(start_ms, self._span.start_ms), min(end_ms, self._span.end_ms))

    def _is_large(self, span: Span) -> bool:
        hours = span.hours
        return sum(own.rows for hour, own in self._hours.items() if hour in hours) >= ROWS_TO_READ

    def _hours_of(self, ids: Collection[str]) -> set[int]:
        times = RelatedEntries(self._client, ids).times
        return {ms // HOUR_MS for own in times.values() for ms in own}

    def _blocks(self, rollup: Rollup, spans: Sequence[Span]) -> list[Block]:
        """Return the blocks of those of the spans that have one, or are worth building one for."""
        for _ in self._build(rollup, spans):
            pass
        return [*filter(None, self._find(rollup, spans))]

    def _find(self, rollup: Rollup, spans: Sequence[Span]) -> list[Block | None]:
        if (listed := self._listed.get(rollup.layout)) is None:
            listed = self._listed[rollup.layout] = {(b.span, b.version): b for b in rollup.blocks()}
        return [listed.get((span, rollup.version(span, self._hours))) for span in spans]

    def _build(self, rollup: Rollup, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """Build the missing blocks, and yield after each statement."""
        found, key = self._find(rollup, spans), (str(self._client.service), rollup.layout)
        missing = (span for span, block in zip(spans, found, strict=True) if not block)
        rows = {span: span.state(self._hours).rows for span in missing}
        if not rows or sum(rows.values()) < ROWS_TO_BUILD or monotonic() < _next_build.get(key, 0):
            return
        try:
            if rollup.is_worth_building(max(rows, key=rows.__getitem__)):
                for batch in batches(rows, self._hours):
                    self._listed.pop(rollup.layout, None)
                    rollup.build(sorted(batch), self._hours)
                    yield batch
        except LedgerError as error:
            log.debug("Sums by %s are scanned. %s", ", ".join(rollup.layout), error)
            _next_build[key] = monotonic() + _RETRY_SECONDS

    def _have_held(self, rollup: Rollup, blocks: Collection[Block]) -> bool:
        """Whether the query that has just run read all these blocks, and they were current."""
        if not rollup.has_all(blocks):
            del self._listed[rollup.layout]
            return False
        if not self._confirmed.issuperset(blocks):
            before, after = self._hours, read_hours(self._client, self._span)
            self._changed |= {hour for hour, _ in before.items() ^ after.items()}
            # All that were listed before this reading, which saves the next queries from one.
            listed = self._listed[rollup.layout].values()
            self._confirmed |= {b for b in listed if self._changed.isdisjoint(b.span.hours)}
        return self._confirmed.issuperset(blocks)
