"""Questions about spans shorter than a day. Each is in milliseconds, with its end excluded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.sql import PER_CALL, SqlBuilder
from tokenbook.ledger.store import Store
from tokenbook.model.call import BILLED
from tokenbook.model.periods import HOUR_MS


def _billed_hours(statement: SqlBuilder, start_ms: int, end_ms: int) -> str:
    hours = statement.hourly_charges(start_ms // HOUR_MS, -(-end_ms // HOUR_MS))
    return f"{hours} WHERE billing = '{BILLED}'"


def spend_by_hour(store: Store, start_ms: int, end_ms: int) -> dict[int, int]:
    """By the start of each UTC hour that the span touches."""
    statement = store.sql_builder()
    hours = _billed_hours(statement, start_ms, end_ms)
    sql = f"SELECT hour, {statement.total('cost_nanos')} FROM {hours} GROUP BY hour ORDER BY hour"
    return {hour * HOUR_MS: nanos for hour, nanos in store.fetch(sql, statement)}


def unpriced_models(store: Store, start_ms: int, end_ms: int) -> list[tuple[str, str, str, int]]:
    """Provider, model, a kind of usage with no rate, and its calls, in the hours touched."""
    statement = store.sql_builder()
    sql = (
        "SELECT provider, model, kind, sum(unpriced_lines) "
        f"FROM {_billed_hours(statement, start_ms, end_ms)} "
        "AND unpriced_lines > 0 GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"
    )
    return list(store.fetch(sql, statement))


class CallWindow:
    """The calls of a span. Those imported with no time, and so dated now, are left out."""

    def __init__(self, store: Store, start_ms: int, end_ms: int, *where: Filter) -> None:
        self._store, self._start_ms, self._end_ms, self._where = store, start_ms, end_ms, where

    def spend(self, by: Sequence[str] = ()) -> dict[Group, int]:
        return self._sums("cost_nanos", by)

    def counts(self, by: Sequence[str], newest: int | None = None) -> dict[Group, int]:
        """With `newest`, of only that many calls from the end."""
        if newest is None:
            return self._sums("calls", by)
        counts: Counter[Group] = Counter()
        for calls, *group in self._newest(newest, PER_CALL["calls"], by):
            counts[tuple(group)] += calls
        return counts

    def last_call_ms(self) -> int | None:
        return next((time_ms for (time_ms,) in self._newest(1, "time_ms")), None)

    def active_hours(self) -> list[int]:
        """The start of each UTC hour that has a call, latest first."""
        statement = self._store.sql_builder()
        hours = f"DISTINCT {statement.quotient('time_ms', HOUR_MS)}"
        sql = f"SELECT {hours} FROM {statement.rows} WHERE {self._condition(statement)}"
        return sorted(
            (hour * HOUR_MS for (hour,) in self._store.fetch(sql, statement)), reverse=True
        )

    def _sums(self, measure: str, by: Sequence[str]) -> dict[Group, int]:
        statement = self._store.sql_builder()
        source = f"{statement.rows} WHERE {self._condition(statement)}"
        sql = statement.grouped(by, [statement.measure(measure)], source)
        return {row[:-1]: row[-1] or 0 for row in self._store.fetch(sql, statement)}

    def _newest(self, limit: int, value: str, by: Sequence[str] = ()) -> Iterator[tuple[Any, ...]]:
        statement = self._store.sql_builder()
        columns = ", ".join([value, *(statement.group(name)[0] for name in by)])
        condition = self._condition(statement)
        return self._store.fetch_ordered(columns, statement, condition, limit, backwards=True)

    def _condition(self, statement: SqlBuilder) -> str:
        query = Query(where=self._where, start_ms=self._start_ms, end_ms=self._end_ms)
        return f"{statement.where(query)} AND (price_time_ms IS NOT NULL OR source != 'import')"
