"""The role of a store that answers queries about calls and their totals."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, tzinfo
from decimal import Decimal
from itertools import islice
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.blocks import BLOCK_ROWS, NUMBERS, CallBlock, terms_sql
from tokenbook.ledger.orders import CallSort, SessionOrder
from tokenbook.ledger.query import TOTALS, Filter, Group, Query, Timings, Totals
from tokenbook.ledger.rows import CALL_COLUMNS, encode, from_columns
from tokenbook.ledger.sql import BUDGET_COUNTS, TAG_NAMES, WINDOW_DIMENSIONS, SqlBuilder, at_times
from tokenbook.model.call import Call
from tokenbook.model.periods import HOUR_MS, SLOT_MS
from tokenbook.model.units import REQUESTS, USD, Unit
from tokenbook.model.usage import SETTLED

# Both stores use these texts in their messages.
ROLLUP_MISMATCH = "do not agree with the calls"
UNBALANCED_CALLS = "The cost of {} is not the sum of the charge lines."
TOTAL_TOO_LARGE = "A total is too large for the ledger's 64-bit integers."
RANKS = (50, 95, 99)
# Budgets count the first two, less the third.
SPEND_SUMS = ("cost_nanos", "assumed_nanos", "undated_nanos")
Sums = dict[Group, tuple[int, ...]]
# A call's time and id, which are its place in the order of time.
Position = tuple[int, str]
# How a line was priced. A `stated` line costs 0, because the provider stated the call's whole cost,
# which is on a separate line of the kind `stated`.
Basis = Literal["rate", "free", "stated", "unpriced"]


class SessionTotals(msgspec.Struct, frozen=True):
    """The totals of one session. `user` and `feature` are those of its latest call."""

    name: str
    first_ms: int
    last_ms: int
    user: str | None
    feature: str | None
    totals: Totals


class ChargeSum(msgspec.Struct, frozen=True, gc=False):
    """The sum of a group's charge lines that share a model, tier, kind, basis and prompt band."""

    group: Group
    model: str | None
    tier: str
    kind: str
    basis: Basis
    # The highest of the requested thresholds that the prompts exceed, or 0.
    above: int
    lines: int
    quantity: int
    cost_nanos: int
    # The lines' rate and where it came from, if the sums were asked for by price.
    rate: Decimal | None = None
    source: str | None = None


class CallReader(ABC):
    """Reads calls and totals. Only the ledger package may use the three methods that take SQL."""

    # The filters that this reader adds to every query. A cache of results must be keyed on them.
    scope: tuple[Filter, ...] = ()

    @abstractmethod
    def sql_builder(self, zone: tzinfo = UTC) -> SqlBuilder: ...

    @abstractmethod
    def fetch(self, sql: str, builder: SqlBuilder) -> Iterable[tuple[Any, ...]]: ...

    @abstractmethod
    def fetch_ordered(
        self, columns: str, builder: SqlBuilder, condition: str, limit: int | None, backwards: bool
    ) -> Iterator[tuple[Any, ...]]:
        """Yield columns of the matching rows in order of time and id, in constant memory."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Take a snapshot, so that all sums that are read inside agree with each other."""

    @property
    @abstractmethod
    def zone(self) -> tzinfo:
        """This process's home time zone."""

    @property
    def rollup_zone(self) -> tzinfo:
        """The time zone whose days are the fastest to sum. It is usually the home one."""
        return self.zone

    def totals(self, query: Query, scan: bool = False) -> dict[Group, Totals]:
        """Return each group's totals. With `scan`, bypass all rollups and caches."""
        groups = (self._scan_sums if scan else self.sums)(query, TOTALS)
        return {group: Totals(*sums) for group, sums in groups.items()}

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        """Return only the named fields of Totals, which is faster than computing them all."""
        return self._scan_sums(query, measures)

    def will_read(self, query: Query, measures: Sequence[str], with_prices: bool = False) -> None:  # noqa: B027
        """Announce all that the next queries will read, so that a cache is filled in one pass.

        `with_prices` stands for `charge_sums` by price.
        """

    def prepare_reads(self, end_ms: int) -> int | None:
        """Fill the store's caches for some of the calls before this time, from the latest.

        Return the time to go on from, or None if nothing is left.
        """
        return None

    def _scan_sums(self, query: Query, measures: Sequence[str], skip: Collection[str] = ()) -> Sums:
        builder = self.sql_builder(query.zone)
        sql = builder.sums(query, measures, f"id NOT {builder.among(skip)}" if skip else "1")
        return self._fetch_sums(sql, builder, len(query.by))

    def _fetch_sums(self, sql: str, builder: SqlBuilder, width: int) -> Sums:
        # Skip empty groups, which come from a query that matches nothing or an emptied rollup row.
        return {row[:width]: row[width + 1 :] for row in self.fetch(sql, builder) if row[width]}

    def spend(
        self, query: Query, without: Collection[str] = (), unit: Unit = USD
    ) -> dict[Group, int]:
        """Return what budgets count, with what is assumed, skipping the ids in `without`."""
        measures = SPEND_SUMS if unit == USD else (unit,)
        if without:
            groups = self._sums_without(query, measures, without)
        else:
            groups = self._budget_sums(query, measures)
        if unit != USD:
            return {key: count for key, (count,) in groups.items()}
        return {key: cost + assumed - undated for key, (cost, assumed, undated) in groups.items()}

    def budget_use(self, query: Query, unit: Unit) -> Sums:
        """Return each group's known amount, its assumed amount, and its calls with no price."""
        if unit == USD:
            sums = self._budget_sums(query, (*SPEND_SUMS, "calls", "priced")).items()
            return {
                key: (cost - undated, assumed, calls - priced)
                for key, (cost, assumed, undated, calls, priced) in sums
            }
        if unit == REQUESTS:
            return {key: (count, 0, 0) for key, count in self.spend(query, unit=unit).items()}
        sums = self._budget_sums(query, ("tokens", "assumed_tokens")).items()
        return {key: (tokens - assumed, assumed, 0) for key, (tokens, assumed) in sums}

    def _sums_without(self, query: Query, measures: Sequence[str], ids: Collection[str]) -> Sums:
        return self._scan_sums(query, measures, ids)

    def _budget_sums(self, query: Query, measures: Sequence[str]) -> Sums:
        """Like `sums`, but with the measures and the dimensions that only budgets use, too."""
        needs_scan = BUDGET_COUNTS.keys() & measures or WINDOW_DIMENSIONS.keys() & query.dimensions
        return self._scan_sums(query, measures) if needs_scan else self.sums(query, measures)

    @abstractmethod
    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        """Return the groups with the most of one field of Totals, largest first."""

    @abstractmethod
    def percentiles(self, query: Query, ranks: Sequence[int] = RANKS) -> dict[Group, Timings]:
        """Return exact percentiles of latency and time to first token, by nearest rank."""

    def sessions(
        self, query: Query, limit: int, order: SessionOrder = "recent", reverse: bool = False
    ) -> list[SessionTotals]:
        """Return the latest or the largest sessions, counting only the calls that match."""
        where = (*query.where, Filter("session", ("",), exclude=True))
        grouped = replace(query, by=("session",), where=where)
        return self._top_sessions(grouped, limit, order, -1 if reverse else 1)

    @abstractmethod
    def _top_sessions(
        self, query: Query, limit: int, order: SessionOrder, sign: int
    ) -> list[SessionTotals]:
        """Rank the groups of a query that is already grouped by session, by `sign` times a key."""

    def tag_names(self, query: Query) -> set[str]:
        lists = map(msgspec.json.decode, self._distinct(query, TAG_NAMES))
        return {name for names in lists for name in names}

    def _distinct(self, query: Query, dimension: str) -> list[Any]:
        return [value for (value,) in self.sums(replace(query, by=(dimension,)), ("calls",))]

    def search(self, query: Query, dimension: str, text: str, limit: int) -> list[str]:
        """Return the values that contain the text in any case: equal ones, then the latest used."""
        builder = self.sql_builder(query.zone)
        value = f"ifnull({builder.column(dimension)}, '')"
        sql = (
            f"SELECT {value} AS found FROM {builder.rows} "
            f"WHERE {builder.where(query)} AND {builder.contains(value, text)} GROUP BY found "
            f"ORDER BY {builder.characters('found')} > {len(text)}, max(time_ms) DESC, found "
            f"LIMIT {limit:d}"
        )
        return [found for (found,) in self.fetch(sql, builder)]

    @abstractmethod
    def charge_sums(
        self, query: Query, thresholds: Sequence[int] = (), by_price: bool = False
    ) -> list[ChargeSum]:
        """Sum each group's charge lines, separating prompts by the thresholds that they exceed."""

    def time_span(self, query: Query) -> tuple[int, int] | None:
        """Return the times of the first and the last call."""
        builder = self.sql_builder(query.zone)
        condition = builder.where(query)
        with self.reading():
            ends = [
                time_ms
                for backwards in (False, True)
                for (time_ms,) in self.fetch_ordered("time_ms", builder, condition, 1, backwards)
            ]
        return (ends[0], ends[-1]) if ends else None

    def page(
        self, query: Query, limit: int, after: Position | None = None, backwards: bool = True
    ) -> list[Call]:
        """Return calls, by default newest first, that follow the position `after` in that order."""
        builder = self.sql_builder(query.zone)
        return self._page(builder, builder.where(query), limit, after, backwards)

    def _page(
        self,
        builder: SqlBuilder,
        condition: str,
        limit: int,
        after: Position | None = None,
        backwards: bool = True,
    ) -> list[Call]:
        if after:
            condition += f" AND {builder.beyond(after, backwards)}"
        rows = self.fetch_ordered(CALL_COLUMNS, builder, condition, limit, backwards)
        return list(map(from_columns, rows))

    def sorted_page(self, query: Query, sort: CallSort, limit: int, skip: int = 0) -> list[Call]:
        """Return calls in the order of a figure or a name, without the first `skip`."""
        builder = self.sql_builder(query.zone)
        # Sort only the keys, since whole rows are large.
        sql = (
            f"SELECT id, time_ms FROM {builder.rows} "
            f"WHERE {builder.where(query)} AND {self._may_lead(query, sort, skip + limit)} "
            f"ORDER BY {builder.ordering(sort)} LIMIT {limit:d} OFFSET {skip:d}"
        )
        if not (times := dict(self.fetch(sql, builder))):
            return []
        condition = f"{at_times(times.values())} AND id {builder.among(times)}"
        calls = {call.id: call for call in self._page(builder, condition, limit)}
        return [calls[call_id] for call_id in times if call_id in calls]

    def _may_lead(self, query: Query, sort: CallSort, count: int) -> str:
        """Return a cheap condition that the first `count` calls meet."""
        return "1"

    def stream(
        self, fields: Sequence[str], query: Query, start_ms: int, end_ms: int
    ) -> Iterator[tuple[Any, ...]]:
        """Yield some fields of the calls in a span, in order of time. Tags and charges are JSON."""
        builder = self.sql_builder(query.zone)
        start, end = query.span_ms
        query = replace(query, start_ms=max(start, start_ms), end_ms=min(end, end_ms))
        columns = ", ".join(map(builder.column, fields))
        return self.fetch_ordered(columns, builder, builder.where(query), None, backwards=False)

    def matches(self, query: Query, where: Sequence[Filter]) -> bytes:
        """Return 1 for each call that also meets `where`, and else 0, in the order of `stream`."""
        builder = self.sql_builder(query.zone)
        test = builder.where(Query(where=tuple(where)), with_settled=True)
        rows = self.fetch_ordered(test, builder, builder.where(query), None, backwards=False)
        return bytes(int(row[0]) for row in rows)

    def blocks(self, query: Query, with_key: bool) -> Iterator[CallBlock]:
        """Yield what pricing needs of the calls, in blocks of a limited size. None is empty."""
        builder, terms, width = self.sql_builder(query.zone), terms_sql(with_key), len(query.by)
        labels = (builder.group(name)[0] for name in query.by)
        columns = ", ".join([*labels, *terms, "charges", *NUMBERS])
        rows = self.fetch_ordered(columns, builder, builder.where(query), None, backwards=False)
        end = width + len(terms)
        while batch := list(islice(rows, BLOCK_ROWS)):
            charges, *numbers = zip(*(row[end:] for row in batch), strict=True)
            texts = [encode(row[width:end]).decode() for row in batch]
            groups = [row[:width] for row in batch]
            yield CallBlock(groups, texts, f"[{','.join(charges)}]", *numbers)

    def calls(self, query: Query, newest: int | None = None) -> Iterator[Call]:
        """Yield the calls in order of time. With `newest`, yield only that many of the latest."""
        builder = self.sql_builder(query.zone)
        if newest is not None:
            return reversed(self._page(builder, builder.where(query), newest))
        return self._calls_in_order(builder, builder.where(query))

    def _calls_in_order(self, builder: SqlBuilder, condition: str) -> Iterator[Call]:
        rows = self.fetch_ordered(CALL_COLUMNS, builder, condition, None, backwards=False)
        return map(from_columns, rows)

    def complete_calls(
        self, provider: str, model: str, since_ms: int, before_ms: int | None, limit: int
    ) -> list[Call]:
        """Return the latest calls with final usage whose model starts with `model`, oldest first.

        With `before_ms`, only those that were recorded before then.
        """
        builder = self.sql_builder()
        condition = (
            f"time_ms >= {builder.bind(since_ms)} AND provider = {builder.bind(provider)} "
            f"AND instr(ifnull(model, ''), {builder.bind(model)}) = 1 "
            "AND usage_status = 'final' AND summarizes IS NULL"
        )
        if before_ms:
            condition += f" AND recorded_ms < {builder.bind(before_ms)}"
        return self._page(builder, condition, limit)[::-1]

    def count_in_flight(self, query: Query) -> int:
        ((count,),) = self._fetch_in_flight("count(*)", query)
        return int(count)

    def calls_in_flight(self, query: Query) -> list[Call]:
        calls = map(from_columns, self._fetch_in_flight(CALL_COLUMNS, query))
        return [call for call in calls if call.usage_status != SETTLED]

    def _fetch_in_flight(self, columns: str, query: Query) -> Iterable[tuple[Any, ...]]:
        builder = self.sql_builder(query.zone)
        condition = f"writer IS NOT NULL AND {builder.where(query, with_settled=True)}"
        source = builder.sparse_rows(condition, "call_rows_in_flight")
        return self.fetch(f"SELECT {columns} FROM {source}", builder)

    def has_summaries(self, query: Query) -> bool:
        """Return whether anything in the period is pruned or erased. Filters are ignored."""
        builder = self.sql_builder()
        condition = f"marks IS NOT NULL AND {builder.between(*query.span_ms)}"
        sql = f"SELECT 1 FROM {builder.sparse_rows(condition, 'call_rows_marked')} LIMIT 1"
        return bool(list(self.fetch(sql, builder)))

    def slot_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        """Like `hour_versions`, by quarter hour. A store may give each the version of its hour."""
        hours, per_hour = self.hour_versions(start_ms, end_ms).items(), HOUR_MS // SLOT_MS
        return {hour * per_hour + n: version for hour, version in hours for n in range(per_hour)}

    @abstractmethod
    def hour_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        """Return a version for each UTC hour with calls. It changes whenever those calls do."""
