"""Answers each query from a rollup, the column cache or the call rows, whichever is fastest."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, timedelta, tzinfo
from importlib.util import find_spec
from operator import add
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenbook.config.settings import load_zone
from tokenbook.ledger.blocks import CallBlock
from tokenbook.ledger.database import LocalDatabase, migrations_beside
from tokenbook.ledger.orders import CallSort, SessionOrder
from tokenbook.ledger.query import TOTALS, Filter, Group, Query, Timings, Totals, top_groups
from tokenbook.ledger.reader import RANKS, CallReader, ChargeSum, Position, SessionTotals, Sums
from tokenbook.ledger.sql import BUDGET_COUNTS, SqlBuilder, at_times
from tokenbook.ledger.sqlite import budget_rollups, daily_rollups, hourly_rollups
from tokenbook.ledger.sqlite.call_blocks import read_blocks
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.ledger.sqlite.sql import RollupBuilder, SqliteBuilder, local_hour, snapshot
from tokenbook.model.call import PERIOD_DIMENSIONS, Call
from tokenbook.model.periods import HOUR_MS, NEVER_MS, SLOT_MS

if TYPE_CHECKING:
    from tokenbook.ledger.sqlite.column_queries import ColumnQueries

MIGRATIONS = migrations_beside(__file__)
COLUMNS_SUFFIX = "-columns"
# Up to this many calls, a scan finishes before the column cache could be opened.
FEW_CALLS = 5000
_MAX_CALLS_TO_BUILD = 25_000
_ONE_DAY = timedelta(1)


def _only(query: Query, groups: Iterable[Group]) -> Query:
    """Narrow a query that is grouped by one dimension to some of its groups."""
    values = tuple(str(value or "") for (value,) in groups)
    return replace(query, where=(*query.where, Filter(query.by[0], values)))


class SqliteReader(CallReader, LocalDatabase):
    """The reading half of `SqliteStore`."""

    _zone: str | None = None

    def _connect(self) -> None:
        super()._connect()
        self._columns_path = self._path.with_name(self._path.name + COLUMNS_SUFFIX)
        self._opened_columns: ColumnQueries | None = None
        # Only within `reading`: the blocks of each span, by the count of this connection's writes.
        self._blocks: dict[tuple[int, ...], list[TimeBlock]] | None = None
        self.db.create_function("local_hour", 2, local_hour, deterministic=True)

    @property
    def _columns(self) -> "ColumnQueries":
        if self._opened_columns is None:
            # NumPy is slow to import.
            from tokenbook.ledger.sqlite.column_queries import ColumnQueries

            self._opened_columns = ColumnQueries(self._columns_path, self.db, self._time_blocks)
        return self._opened_columns

    def close(self) -> None:
        if self._opened_columns:
            self._opened_columns.cache.close()
        super().close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Within one snapshot, each column is also loaded only once."""
        is_outermost = not self.db.in_transaction
        try:
            with snapshot(self.db):
                if is_outermost:
                    self._blocks = {}
                yield
        finally:
            if is_outermost:
                self._blocks = None
            if self._opened_columns and not self.db.in_transaction:
                self._opened_columns.clear_frames()

    def _time_blocks(self, query: Query) -> list[TimeBlock]:
        known = self._blocks if self._blocks is not None and self.db.in_transaction else {}
        key = *query.span_ms, self.db.total_changes
        if key not in known:
            known[key] = hourly_rollups.time_blocks(self.db, query)
        return known[key]

    @property
    def zone(self) -> tzinfo:
        return load_zone(self._zone) if self._zone else self.rollup_zone

    @property
    def rollup_zone(self) -> tzinfo:
        return load_zone(daily_rollups.zone_name(self.db))

    def set_zone(self, zone: str) -> None:
        self._zone = zone

    @property
    def _is_aligned(self) -> bool:
        return self._zone in (None, daily_rollups.zone_name(self.db))

    def align_rollups(self) -> None:
        if not self._is_aligned:
            with self.writing():
                self._sum_days_again(str(self.zone))

    def _sum_days_again(self, zone: str) -> None:
        daily_rollups.rebuild(self.db, zone)
        budget_rollups.clear(self.db)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The rollups take the time zone of whoever stores the first call."""
        with super().writing():
            if not (self._is_aligned or self.db.execute("SELECT 1 FROM call_rows").fetchone()):
                self._sum_days_again(str(self.zone))
            yield

    def sql_builder(self, zone: tzinfo = UTC) -> SqlBuilder:
        return SqliteBuilder(zone)

    def fetch(self, sql: str, builder: SqlBuilder) -> Iterable[tuple[Any, ...]]:
        return self.db.execute(sql, builder.parameters)

    def fetch_ordered(
        self, columns: str, builder: SqlBuilder, condition: str, limit: int | None, backwards: bool
    ) -> Iterator[tuple[Any, ...]]:
        order = "time_ms DESC, id DESC" if backwards else "time_ms, id"
        # With no time range, SQLite would sort the table instead of using the index.
        if "time_ms" not in condition:
            condition = f"time_ms >= 0 AND ({condition})"
        sql = f"SELECT {columns} FROM call_rows WHERE {condition} ORDER BY {order}"
        return iter(self.fetch(sql if limit is None else f"{sql} LIMIT {limit:d}", builder))

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        rollup = daily_rollups.rollup_for(self.db, query)
        if self._prefers_columns(query, measures, rollup):
            if not rollup and (parts := self._whole_days_apart(query, measures)):
                return self._sum_parts(parts, measures)
            return self._columns.sums(query, measures)
        source = rollup and daily_rollups.rollup_source(rollup, query)
        builder = RollupBuilder(query.zone, source) if source else self.sql_builder(query.zone)
        return self._fetch_sums(builder.sums(query, measures), builder, len(query.by))

    def _whole_days_apart(self, query: Query, measures: Sequence[str]) -> list[Query]:
        """Split a period, if the rollup has its whole days and their columns are not built yet."""
        (start_ms, end_ms), zone = query.span_ms, self.rollup_zone
        if query.dimensions.intersection(PERIOD_DIMENSIONS) or not 0 < start_ms < end_ms < NEVER_MS:
            return []
        inner = Query(query.by, query.where, zone=zone)
        first, last = inner.day_of(start_ms - 1) + _ONE_DAY, inner.day_of(end_ms) - _ONE_DAY
        if first > last:
            return []
        inner = replace(inner, since=first, until=last)
        if daily_rollups.rollup_for(self.db, inner) != daily_rollups.MAIN:
            return []
        if self._has_columns(inner, measures):
            return []
        ends = (start_ms, inner.span_ms[0]), (inner.span_ms[1], end_ms)
        return [inner, *(replace(query, start_ms=a, end_ms=b) for a, b in ends if a < b)]

    def _sum_parts(self, parts: Iterable[Query], measures: Sequence[str]) -> Sums:
        total: Sums = {}
        with self.reading():
            for group, own in (each for q in parts for each in self.sums(q, measures).items()):
                total[group] = tuple(map(add, total[group], own)) if group in total else own
        return total

    def will_read(self, query: Query, measures: Sequence[str], with_prices: bool = False) -> None:
        if self._prefers_columns(query, measures, None):
            self._columns.will_read(query, measures, with_prices)

    def prepare_reads(self, end_ms: int) -> int | None:
        return self._columns.prepare(end_ms)

    def _budget_sums(self, query: Query, measures: Sequence[str]) -> Sums:
        with snapshot(self.db):
            builder = budget_rollups.builder_for(self.db, query)
            # For all of a budget's allowances at once, the column cache is faster if it can serve.
            if builder and (query.where or self._is_writing or BUDGET_COUNTS.keys() & measures):
                return self._fetch_sums(builder.sums(query, measures), builder, len(query.by))
        return super()._budget_sums(query, measures)

    def _prefers_columns(self, query: Query, measures: Sequence[str], rollup: str | None) -> bool:
        # A writer must not hold the lock while columns are built, and a program that
        # `tokenbook run` tracks may have no NumPy.
        is_indexed = daily_rollups.covers_months(query) or daily_rollups.names_few_users(query)
        is_fast = rollup == daily_rollups.MAIN or (rollup and is_indexed)
        if is_fast or self._is_writing or self._is_small(query):
            return False
        # The users' rollup is slower than the columns, but faster than building them.
        return bool(find_spec("numpy")) and (not rollup or self._has_columns(query, measures))

    def _has_columns(self, query: Query, measures: Sequence[str]) -> bool:
        """Return whether all but a few calls, or all but the latest twentieth, are in the cache."""
        few = max(_MAX_CALLS_TO_BUILD, self._count_calls(query) // 20)
        return self._columns_path.exists() and self._columns.calls_to_build(query, measures) <= few

    def _count_calls(self, query: Query) -> int:
        """Count the calls of the UTC days that the period touches, without the filters."""
        return sum(block.calls for block in self._time_blocks(query))

    def _is_small(self, query: Query) -> bool:
        return self._count_calls(query) <= FEW_CALLS

    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        rollup = daily_rollups.rollup_for(self.db, query)
        if rollup == daily_rollups.MAIN:
            return top_groups(self.totals(query), limit, order)
        if not rollup or query.by != ("user",) or self._has_columns(query, TOTALS):
            return self._columns.top(query, limit, order)
        # There are many users, so they are ranked before all their totals are read.
        keys = order, "subscription_nanos"
        with self.reading():
            sums = self.sums(query, keys).items()
            partial = {user: Totals(**dict(zip(keys, own, strict=True))) for user, own in sums}
            totals = self.totals(_only(query, top_groups(partial, limit, order))) if sums else {}
        return top_groups(totals, limit, order)

    def percentiles(self, query: Query, ranks: Sequence[int] = RANKS) -> dict[Group, Timings]:
        return self._columns.percentiles(query, ranks)

    def _top_sessions(
        self, query: Query, limit: int, order: SessionOrder, sign: int
    ) -> list[SessionTotals]:
        with self.reading():
            if not (spans := self._columns.session_spans(query, limit, order, sign)):
                return []
            start_ms = min(first_ms for first_ms, _ in spans.values()) // SLOT_MS * SLOT_MS
            own = replace(_only(query, spans), start_ms=max(start_ms, query.start_ms))
            totals, builder = self.totals(own), self.sql_builder(query.zone)
            condition = f"{at_times(ms for _, ms in spans.values())} AND {builder.where(own)}"
            fields = "session, nullif(user, ''), nullif(feature, '')"
            rows = self.fetch_ordered(fields, builder, condition, None, backwards=False)
            latest = {name: (user, feature) for name, user, feature in rows}
        return [
            SessionTotals(str(name), first_ms, last_ms, *latest[name], totals[(name,)])
            for (name,), (first_ms, last_ms) in spans.items()
        ]

    def matches(self, query: Query, where: Sequence[Filter]) -> bytes:
        return (super().matches if self._is_small(query) else self._columns.matches)(query, where)

    def _distinct(self, query: Query, dimension: str) -> list[Any]:
        distinct = super()._distinct if self._is_small(query) else self._columns.distinct
        return distinct(query, dimension)

    def search(self, query: Query, dimension: str, text: str, limit: int) -> list[str]:
        search = super().search if self._is_small(query) else self._columns.search
        return search(query, dimension, text, limit)

    def _may_lead(self, query: Query, sort: CallSort, count: int) -> str:
        if self._is_small(query):
            return super()._may_lead(query, sort, count)
        return at_times(self._columns.leading_times(query, sort, count))

    def charge_sums(
        self, query: Query, thresholds: Sequence[int] = (), by_price: bool = False
    ) -> list[ChargeSum]:
        return self._columns.charge_sums(query, thresholds, by_price)

    def blocks(self, query: Query, with_key: bool) -> Iterator[CallBlock]:
        return read_blocks(self.db, query, with_key)

    def time_span(self, query: Query) -> tuple[int, int] | None:
        if query.where and not self._is_small(query):
            with self.reading():
                first = self._columns.nearest_times(query, 1, False)
                return (first[0], self._columns.nearest_times(query, 1, True)[0]) if first else None
        return super().time_span(query)

    def page(
        self, query: Query, limit: int, after: Position | None = None, backwards: bool = True
    ) -> list[Call]:
        with self.reading():
            if not query.where or self._is_small(query):
                return super().page(query, limit, after, backwards)
            # The column cache finds the times of the calls, which avoids an index on every field.
            beyond, (start_ms, end_ms) = query, query.span_ms
            if after and backwards:
                beyond = replace(query, end_ms=min(end_ms, after[0]))
            elif after:
                beyond = replace(query, start_ms=max(start_ms, after[0] + 1))
            nearest = self._columns.nearest_times(beyond, limit, backwards)
            builder = self.sql_builder(query.zone)
            condition = f"{at_times([*nearest, *(after or ())[:1]])} AND {builder.where(query)}"
            return self._page(builder, condition, limit, after, backwards)

    def slot_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        sql = "SELECT slot, stamp FROM call_slots WHERE slot >= ? AND slot < ? AND calls > 0"
        return dict(self.db.execute(sql, (start_ms // SLOT_MS, -(-end_ms // SLOT_MS))))

    def hour_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        per_hour = HOUR_MS // SLOT_MS
        sql = (
            f"SELECT slot / {per_hour}, sum(stamp) FROM call_slots "
            "WHERE slot >= ? AND slot < ? AND calls > 0 GROUP BY 1"
        )
        hours = start_ms // HOUR_MS, -(-end_ms // HOUR_MS)
        return dict(self.db.execute(sql, [hour * per_hour for hour in hours]))
