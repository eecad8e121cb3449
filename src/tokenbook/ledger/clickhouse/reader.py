"""Answers sums from rollups where it can, and all else by scanning the rows of the period."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, tzinfo
from decimal import Decimal
from typing import Any

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.hours import Span, read_hours
from tokenbook.ledger.clickhouse.rollup_reader import RollupReader, may_use_rollups
from tokenbook.ledger.clickhouse.sql import LATEST_ROWS, ClickHouseBuilder, among, integers
from tokenbook.ledger.orders import ORDER_FIELDS, SessionOrder
from tokenbook.ledger.query import TOTALS, Group, Query, Timings, Totals, top_groups
from tokenbook.ledger.reader import RANKS, CallReader, ChargeSum, SessionTotals, Sums
from tokenbook.ledger.sql import WEIGHT, SqlBuilder
from tokenbook.model.usage import STANDARD_TIER

PAGE_ROWS = 20_000


class ClickHouseReader(CallReader):
    """The reading half of `ClickHouseStore`."""

    # Both are set inside `reading`.
    _last_insert: int | None = None
    _rollups: RollupReader | None = None

    @property
    @abstractmethod
    def _client(self) -> ClickHouseClient: ...

    def sql_builder(self, zone: tzinfo = UTC) -> ClickHouseBuilder:
        return ClickHouseBuilder(zone, self._last_insert)

    def fetch(self, sql: str, builder: SqlBuilder) -> Iterable[tuple[Any, ...]]:
        return self._client.fetch(sql)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Pin sums to the latest insert. Lists are not pinned, or they would miss corrections."""
        if self._last_insert is not None:
            yield
            return
        # First, so that a block which is later seen to have held is of the pinned moment too.
        rollups = RollupReader(self._client)
        ((self._last_insert,),) = self._client.fetch(
            "SELECT max(max_block_number) FROM system.parts "
            "WHERE database = currentDatabase() AND table = 'call_rows' AND active"
        )
        self._rollups = rollups
        try:
            yield
        finally:
            self._last_insert = self._rollups = None

    def fetch_ordered(
        self, columns: str, builder: SqlBuilder, condition: str, limit: int | None, backwards: bool
    ) -> Iterator[tuple[Any, ...]]:
        """Read page by page, so that no query stays open while the caller works."""
        order = "ORDER BY time_ms DESC, id DESC" if backwards else "ORDER BY time_ms, id"
        rest, size = condition, PAGE_ROWS if limit is None else min(2 * limit, PAGE_ROWS)
        while limit != 0:
            # FINAL may read the whole range that it is given, so find the page's end without it.
            boundary = self._client.fetch(
                f"SELECT time_ms, id FROM call_rows WHERE {rest} {order} LIMIT 1 OFFSET {size}"
            )
            page = rest
            if boundary:
                page += f" AND {builder.beyond(boundary[0], not backwards)}"
                rest = f"{condition} AND {builder.beyond(boundary[0], backwards, inclusive=True)}"
            limit_sql = "" if limit is None else f"LIMIT {limit:d}"
            sql = f"SELECT {columns} FROM {LATEST_ROWS} WHERE {page} {order} {limit_sql}"
            yield from (rows := self._client.fetch(sql))
            if not boundary:
                return
            limit = limit and limit - len(rows)
            # An empty page may have been many versions of a single row.
            size = min(4 * size, PAGE_ROWS) if rows else 2 * size

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        return self._sums_without(query, measures, ())

    _budget_sums = sums

    def _sums_without(self, query: Query, measures: Sequence[str], ids: Collection[str]) -> Sums:
        # Order by group, so that ties in a report are always broken the same way.
        order = ", ".join(f"{place} NULLS FIRST" for place in range(1, len(query.by) + 1))
        return self._sums(query, measures, lambda _: order and f"ORDER BY {order}", ids)

    def _sums(
        self,
        query: Query,
        measures: Sequence[str],
        ending: Callable[[ClickHouseBuilder], str],
        without: Collection[str] = (),
    ) -> Sums:
        def ask(builder: ClickHouseBuilder) -> Sums:
            sql = builder.sums(query, measures, f"id NOT {among(without)}" if without else "1")
            return self._fetch_sums(f"{sql} {ending(builder)}", builder, len(query.by))

        if not may_use_rollups(query):
            return ask(self.sql_builder(query.zone))
        rollups = self._rollups or RollupReader(self._client, Span(*query.span_ms))
        return rollups.answer(query, ask, self.zone, self._last_insert, without)

    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        keys = order, "subscription_nanos"
        rows = self._sums(query, TOTALS, lambda sql: _top_clause(map(sql.measure, keys), limit))
        return top_groups({group: Totals(*sums) for group, sums in rows.items()}, limit, order)

    def percentiles(self, query: Query, ranks: Sequence[int] = RANKS) -> dict[Group, Timings]:
        # Aim just below each rank, so that float rounding cannot move an exact rank up.
        levels = ", ".join(repr(max(rank / 100 - 1e-13, 0)) for rank in ranks)
        timed = (f"if(summarizes IS NULL, {name}, NULL)" for name in Timings.__struct_fields__)
        quantiles = f"quantilesExactWeighted({levels})"
        values = [f"if(count({ms}) > 0, {quantiles}({ms}, 1), [])" for ms in timed]
        return {
            group: Timings(*(dict(zip(ranks, times, strict=False)) for times in both))
            for group, both in self._by_group(query, values).items()
        }

    def _top_sessions(
        self, query: Query, limit: int, order: SessionOrder, sign: int
    ) -> list[SessionTotals]:
        builder = self.sql_builder(query.zone)
        keys = [*map(builder.measure, ORDER_FIELDS.get(order, ())), "max(time_ms)"]
        keys = [f"{sign:d} * toInt64({key})" for key in keys]
        latest = "argMax((nullif(user, ''), nullif(feature, '')), (time_ms, id))"
        values = [f"[{', '.join(keys)}]", "min(time_ms)", "max(time_ms)", latest]
        values += map(builder.measure, TOTALS)
        rows = self._by_group(query, values, ending=_top_clause(keys, limit))
        ranked = sorted(rows.items(), key=lambda item: ([-key for key in item[1][0]], str(item[0])))
        return [
            SessionTotals(str(name), first_ms, last_ms, user, feature, Totals(*sums))
            for (name,), (_, first_ms, last_ms, (user, feature), *sums) in ranked[:limit]
        ]

    def charge_sums(
        self, query: Query, thresholds: Sequence[int] = (), by_price: bool = False
    ) -> list[ChargeSum]:
        builder = self.sql_builder(query.zone)
        keys = (
            f"line.model, ifnull(nullif(tier, ''), '{STANDARD_TIER}'), line.kind, "
            "multiIf(line.cost_nanos IS NULL, 'unpriced', "
            "no_charge_reason = '', 'rate', no_charge_reason), "
            f"roundDown(line.context_tokens - 1, {integers(sorted({0, *thresholds}))})"
        )
        sums = map(builder.total, (WEIGHT, "line.quantity", "line.cost_nanos"))
        source = f"{builder.lines_with_reasons} WHERE {builder.where(query)}"
        prices = ["line.rate", "line.source"] if by_price else []
        sql = builder.grouped(query.by, [keys, *sums, *(prices or ["NULL"] * 2)], source)
        grouping = f"{',' if query.by else ' GROUP BY'} {', '.join([keys, *prices])}"
        rows, width = self._client.fetch(sql + grouping), len(query.by)
        exact: list[Any] = [(*row, rate and Decimal(rate), origin) for *row, rate, origin in rows]
        return [ChargeSum(row[:width], *row[width:]) for row in exact]

    def _by_group(
        self, query: Query, values: Sequence[str], ending: str = ""
    ) -> dict[Group, tuple[Any, ...]]:
        builder = self.sql_builder(query.zone)
        source = f"{builder.rows} WHERE {builder.where(query)}"
        sql = builder.grouped(query.by, ["count()", *values], source)
        return self._fetch_sums(f"{sql} {ending}", builder, len(query.by))

    def hour_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        hours = read_hours(self._client, Span(start_ms, end_ms))
        return {hour: state.version >> 8 for hour, state in hours.items()}


def _top_clause(keys: Iterable[str], limit: int) -> str:
    terms = ", ".join(f"{key} DESC" for key in keys)
    return f"ORDER BY {terms} LIMIT {max(limit, 1):d} WITH TIES"
