"""Answers each question by a scan of the rows of its period."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, tzinfo
from typing import Any

from msgspec.structs import replace

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.sql import LATEST_ROWS, ClickHouseBuilder, integers
from tokenbook.ledger.query import (
    TOTALS,
    CallSizes,
    ChargeSum,
    Filter,
    Group,
    Query,
    SessionOrder,
    SessionTotals,
    Timings,
    Totals,
)
from tokenbook.ledger.reader import Reader, Sums, top_groups
from tokenbook.ledger.sql import WEIGHT, SqlBuilder
from tokenbook.model.periods import HOUR_MS
from tokenbook.model.usage import STANDARD_TIER

PAGE_ROWS = 20_000
# As the projection `hour_marks` has it.
_HOUR = f"intDiv(time_ms, {HOUR_MS})"


class ClickHouseReader(Reader):
    _last_insert: int | None = None

    @property
    @abstractmethod
    def _server(self) -> ClickHouseClient: ...

    def sql_builder(self, zone: tzinfo = UTC) -> ClickHouseBuilder:
        return ClickHouseBuilder(zone, self._last_insert)

    def fetch(self, sql: str, statement: SqlBuilder) -> Iterable[tuple[Any, ...]]:
        return self._server.fetch(sql)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Sums are as of one insert. Lists of calls are not: a long one would miss corrections."""
        if self._last_insert is not None:
            yield
            return
        ((self._last_insert,),) = self._server.fetch(
            "SELECT max(max_block_number) FROM system.parts "
            "WHERE database = currentDatabase() AND table = 'call_rows' AND active"
        )
        try:
            yield
        finally:
            self._last_insert = None

    def fetch_ordered(
        self,
        columns: str,
        statement: SqlBuilder,
        condition: str,
        limit: int | None = None,
        backwards: bool = False,
    ) -> Iterator[tuple[Any, ...]]:
        """A page at a time, so that no query stays open for as long as its reader takes."""
        order = "ORDER BY time_ms DESC, id DESC" if backwards else "ORDER BY time_ms, id"
        rest, size = condition, PAGE_ROWS if limit is None else min(2 * limit, PAGE_ROWS)
        while limit != 0:
            # FINAL may read all that it is given, so the page's end is found without it.
            edge = self._server.fetch(
                f"SELECT time_ms, id FROM call_rows WHERE {rest} {order} LIMIT 1 OFFSET {size}"
            )
            page = f"{rest} AND {statement.beyond(edge[0], not backwards)}" if edge else rest
            if edge:
                time_ms, call_id = map(statement.bind, edge[0])
                sign = "<" if backwards else ">"
                rest = f"{condition} AND time_ms {sign}= {time_ms}"
                rest += f" AND (time_ms {sign} {time_ms} OR id {sign}= {call_id})"
            most = "" if limit is None else f"LIMIT {limit:d}"
            found = self._server.fetch(
                f"SELECT {columns} FROM {LATEST_ROWS} WHERE {page} {order} {most}"
            )
            yield from found
            if not edge:
                return
            limit = limit and limit - len(found)
            # A page of nothing may be many versions of one row.
            size = min(4 * size, PAGE_ROWS) if found else 2 * size

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        # In order of group, so that ties in a report fall the same way each time.
        statement, places = self.sql_builder(query.zone), range(1, len(query.by) + 1)
        order = ", ".join(f"{place} NULLS FIRST" for place in places)
        sql = f"{statement.sums(query, measures)} {order and f'ORDER BY {order}'}"
        return self._sums_of(sql, statement, len(query.by))

    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        statement = self.sql_builder(query.zone)
        sql = f"{statement.sums(query, TOTALS)} {_first(statement.measure(order), limit)}"
        found = self._sums_of(sql, statement, len(query.by))
        return top_groups({group: Totals(*sums) for group, sums in found.items()}, limit, order)

    def percentiles(
        self, query: Query, ranks: Sequence[int] = (50, 95, 99)
    ) -> dict[Group, Timings]:
        # A hair under, so that no rounding of a float moves an exact rank up.
        levels = ", ".join(repr(max(rank / 100 - 1e-13, 0)) for rank in ranks)
        timed = (f"if(summarizes IS NULL, {name}, NULL)" for name in Timings.__struct_fields__)
        values = [
            f"if(count({ms}) > 0, quantilesExactWeighted({levels})({ms}, 1), [])" for ms in timed
        ]
        found = self._by_group(query, values)
        return {
            group: Timings(*(dict(zip(ranks, times, strict=False)) for times in both))
            for group, both in found.items()
        }

    def sessions(
        self, query: Query, limit: int, order: SessionOrder = "recent"
    ) -> list[SessionTotals]:
        tagged = (*query.where, Filter("session", ("",), exclude=True))
        statement = self.sql_builder(query.zone)
        score = "max(time_ms)" if order == "recent" else statement.measure("cost_nanos")
        latest = "argMax((nullif(user, ''), nullif(feature, '')), (time_ms, id))"
        values = [score, "min(time_ms)", "max(time_ms)", latest, *map(statement.measure, TOTALS)]
        query = replace(query, by=("session",), where=tagged)
        found = self._by_group(query, values, ending=_first(score, limit))
        ranked = sorted(found.items(), key=lambda item: (-item[1][0], str(item[0])))
        return [
            SessionTotals(str(name), first_ms, last_ms, user, feature, Totals(*sums))
            for (name,), (_, first_ms, last_ms, (user, feature), *sums) in ranked[:limit]
        ]

    def charge_sums(self, query: Query, thresholds: Sequence[int] = ()) -> list[ChargeSum]:
        statement = self.sql_builder(query.zone)
        keys = (
            f"line.model, ifnull(nullif(tier, ''), '{STANDARD_TIER}'), line.kind, "
            "multiIf(line.cost_nanos IS NULL, 'unpriced', "
            "no_charge_reason = '', 'rate', no_charge_reason), "
            f"roundDown(line.context_tokens - 1, {integers(sorted({0, *thresholds}))})"
        )
        sums = map(statement.total, (WEIGHT, "line.quantity", "line.cost_nanos"))
        source = f"{statement.lines_with_reasons} WHERE {statement.where(query)}"
        sql = statement.grouped(query.by, [keys, *sums], source)
        found = self._server.fetch(f"{sql}{',' if query.by else ' GROUP BY'} {keys}")
        return [ChargeSum(row[: len(query.by)], *row[len(query.by) :]) for row in found]

    def call_sizes(self, query: Query) -> dict[Group, CallSizes]:
        total = self.sql_builder().total("cost_nanos")
        values = [total, f"sum({WEIGHT})", f"max(intDiv(cost_nanos, {WEIGHT}))"]
        found = self._by_group(query, values, "cost_nanos > 0")
        return {
            group: CallSizes(nanos // calls, dearest)
            for group, (nanos, calls, dearest) in found.items()
        }

    def _by_group(
        self, query: Query, values: Sequence[str], condition: str = "1", ending: str = ""
    ) -> dict[Group, tuple[Any, ...]]:
        statement = self.sql_builder(query.zone)
        source = f"{statement.rows} WHERE {statement.where(query)} AND {condition}"
        sql = statement.grouped(query.by, ["count()", *values], source)
        return self._sums_of(f"{sql} {ending}", statement, len(query.by))

    def hour_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        # Over all versions, so a mark may also change when ClickHouse drops an old one.
        found = self._server.fetch(
            f"SELECT {_HOUR}, sum(cityHash64(id, time_ms, version)) FROM call_rows "
            f"WHERE {_hours(start_ms, end_ms)} GROUP BY {_HOUR}"
        )
        return {hour: mark >> 8 for hour, mark in found}

    def warm_cache(self) -> None:
        """Nothing is kept ahead."""


def _first(score: str, limit: int) -> str:
    return f"ORDER BY {score} DESC LIMIT {max(limit, 1):d} WITH TIES"


def _hours(start_ms: int, end_ms: int) -> str:
    return f"{_HOUR} >= {start_ms // HOUR_MS:d} AND {_HOUR} < {-(-end_ms // HOUR_MS):d}"
