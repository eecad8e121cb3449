"""The questions that every ledger answers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, tzinfo
from heapq import nsmallest
from typing import Any

from msgspec.structs import replace

from tokenbook.ledger.query import (
    TOTALS,
    CallSizes,
    ChargeSum,
    Group,
    Query,
    SessionOrder,
    SessionTotals,
    Timings,
    Totals,
)
from tokenbook.ledger.rows import CALL_COLUMNS, from_columns
from tokenbook.ledger.sql import SqlBuilder
from tokenbook.model.call import Call

ROLLUP_MISMATCH = "do not agree with the calls"
Sums = dict[Group, tuple[int, ...]]


def top_groups(found: Mapping[Group, Totals], limit: int, order: str) -> dict[Group, Totals]:
    """Ties go by name."""
    return dict(nsmallest(limit, found.items(), lambda at: (-getattr(at[1], order), str(at[0]))))


class Reader(ABC):
    """`statement`, `ask` and `in_order` are for the modules of this package."""

    @abstractmethod
    def sql_builder(self, zone: tzinfo = UTC) -> SqlBuilder: ...

    @abstractmethod
    def fetch(self, sql: str, statement: SqlBuilder) -> Iterable[tuple[Any, ...]]: ...

    @abstractmethod
    def fetch_ordered(
        self,
        columns: str,
        statement: SqlBuilder,
        condition: str,
        limit: int | None = None,
        backwards: bool = False,
    ) -> Iterator[tuple[Any, ...]]:
        """By time and id, in flat memory."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Every sum inside is about the same moment."""

    def totals(self, query: Query, scan: bool = False) -> dict[Group, Totals]:
        found = (self._scanned if scan else self.sums)(query, TOTALS)
        return {group: Totals(*sums) for group, sums in found.items()}

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        """Only the named fields of Totals, which is quicker than all of them."""
        return self._scanned(query, measures)

    def _scanned(self, query: Query, measures: Sequence[str]) -> Sums:
        statement = self.sql_builder(query.zone)
        return self._sums_of(statement.sums(query, measures), statement, len(query.by))

    def _sums_of(self, sql: str, statement: SqlBuilder, width: int) -> Sums:
        # There is a line of zeros for no calls at all, and where a rollup has lost its last.
        return {row[:width]: row[width + 1 :] for row in self.fetch(sql, statement) if row[width]}

    def spend(self, query: Query, without: Collection[str] = ()) -> dict[Group, int]:
        """What budgets count: costs and assumed spend, but for the calls with these ids."""
        measures = "cost_nanos", "assumed_nanos"
        if without:
            statement = self.sql_builder(query.zone)
            sql = statement.sums(query, measures, f"id NOT {statement.among(without)}")
            found = self._sums_of(sql, statement, len(query.by))
        else:
            found = self.sums(query, measures)
        return {group: sum(nanos) for group, nanos in found.items()}

    @abstractmethod
    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        """The groups with the most of one field of Totals, greatest first."""

    @abstractmethod
    def percentiles(
        self, query: Query, ranks: Sequence[int] = (50, 95, 99)
    ) -> dict[Group, Timings]:
        """Exact, by nearest rank: the least time that so many percent of timed calls kept to."""

    @abstractmethod
    def sessions(
        self, query: Query, limit: int, order: SessionOrder = "recent"
    ) -> list[SessionTotals]:
        """The latest or dearest. Only the calls that the query keeps are counted in them."""

    @abstractmethod
    def charge_sums(self, query: Query, thresholds: Sequence[int] = ()) -> list[ChargeSum]:
        """The lines of each group of calls, with prompts apart by the thresholds they exceed."""

    @abstractmethod
    def call_sizes(self, query: Query) -> dict[Group, CallSizes]: ...

    def time_span(self, query: Query) -> tuple[int, int] | None:
        """The times of the first and the last call."""
        statement = self.sql_builder(query.zone)
        condition = statement.where(query)
        with self.reading():
            ends = [
                time_ms
                for backwards in (False, True)
                for (time_ms,) in self.fetch_ordered("time_ms", statement, condition, 1, backwards)
            ]
        return (ends[0], ends[-1]) if ends else None

    def page(self, query: Query, limit: int, before: tuple[int, str] | None = None) -> list[Call]:
        """Newest first. `before` is the time and id of the last call of the page before."""
        return self._page(self.sql_builder(query.zone), query, limit, before)

    def _page(
        self,
        statement: SqlBuilder,
        query: Query,
        limit: int,
        before: tuple[int, str] | None,
        condition: str = "1",
    ) -> list[Call]:
        condition += f" AND {statement.where(query)}"
        if before:
            condition += f" AND {statement.beyond(before, backwards=True)}"
        found = self.fetch_ordered(CALL_COLUMNS, statement, condition, limit, backwards=True)
        return list(map(from_columns, found))

    def stream(
        self, fields: Sequence[str], query: Query, start_ms: int, end_ms: int
    ) -> Iterator[tuple[Any, ...]]:
        """Some fields of the calls of a span, in order of time. Tags and charges stay JSON."""
        statement = self.sql_builder(query.zone)
        start, end = query.span_ms
        condition = statement.where(
            replace(query, start_ms=max(start, start_ms), end_ms=min(end, end_ms))
        )
        return self.fetch_ordered(", ".join(map(statement.column, fields)), statement, condition)

    def calls(self, query: Query, newest: int | None = None) -> Iterator[Call]:
        """The calls in order of time; with `newest`, only that many from the end."""
        statement = self.sql_builder(query.zone)
        if newest is not None:
            return reversed(self._page(statement, query, newest, None))
        return map(
            from_columns, self.fetch_ordered(CALL_COLUMNS, statement, statement.where(query))
        )

    @abstractmethod
    def hour_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        """For each UTC hour of the span that has calls, a number that changes when they do."""

    @abstractmethod
    def warm_cache(self) -> None:
        """Build ahead what the usual questions need. Their answers are the same without it."""

    @abstractmethod
    def faults(self) -> list[str]:
        """What is wrong with the ledger, in words; nothing if it is sound."""
