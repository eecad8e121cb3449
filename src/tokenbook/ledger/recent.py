"""Questions about spans shorter than a day. Each is in milliseconds, with its end excluded."""

from collections.abc import Sequence
from typing import Any

from tokenbook.core.call import BILLED
from tokenbook.core.periods import HOUR_MS
from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.sql import Statement
from tokenbook.ledger.store import Store

_HOURS = f"hourly_charge_totals WHERE hour >= ? AND hour < ? AND billing = '{BILLED}'"


def _hours(start_ms: int, end_ms: int) -> tuple[int, int]:
    return start_ms // HOUR_MS, -(-end_ms // HOUR_MS)


def spend_by_hour(store: Store, start_ms: int, end_ms: int) -> dict[int, int]:
    """By the start of each UTC hour that the span touches."""
    sql = f"SELECT hour * {HOUR_MS}, sum(cost_nanos) FROM {_HOURS} GROUP BY hour"
    return dict(store.db.execute(sql, _hours(start_ms, end_ms)))


def unpriced_models(store: Store, start_ms: int, end_ms: int) -> list[tuple[str, str, str, int]]:
    """Provider, model, a kind of usage with no rate, and its calls, in the hours touched."""
    sql = (
        f"SELECT provider, model, kind, sum(unpriced_lines) FROM {_HOURS} "
        "AND unpriced_lines > 0 GROUP BY 1, 2, 3"
    )
    return store.db.execute(sql, _hours(start_ms, end_ms)).fetchall()


class Span:
    """The calls of a span. Those imported with no time, and so dated now, are left out."""

    def __init__(self, store: Store, start_ms: int, end_ms: int, *where: Filter) -> None:
        self._store, self._start_ms, self._end_ms, self._where = store, start_ms, end_ms, where

    def spend(self, by: Sequence[str] = ()) -> dict[Group, int]:
        found = self._select(
            "SELECT {groups} sum(cost) FROM ({calls}) {grouping}", by, "ifnull(cost_nanos, 0) cost"
        )
        return {row[:-1]: row[-1] or 0 for row in found}

    def counts(self, by: Sequence[str], newest: int = -1) -> dict[Group, int]:
        sql = f"SELECT {{groups}} count(*) FROM ({{calls}} LIMIT {newest:d}) {{grouping}}"
        return {row[:-1]: row[-1] for row in self._select(sql, by)}

    def last_call_ms(self) -> int | None:
        found = self._select("{calls} LIMIT 1")
        return found[0][0] if found else None

    def active_hours(self) -> list[int]:
        """The start of each UTC hour that has a call."""
        found = self._select(f"SELECT DISTINCT time_ms / {HOUR_MS} FROM ({{calls}})")
        return [hour * HOUR_MS for (hour,) in found]

    def _select(self, template: str, by: Sequence[str] = (), column: str = "time_ms") -> list[Any]:
        statement = Statement("UTC")
        names = [f"g{number}" for number in range(len(by))]
        columns = [f"{statement.column(d)} {name}" for d, name in zip(by, names, strict=True)]
        calls = (
            f"SELECT {', '.join([column, *columns])} FROM call_rows "
            f"WHERE time_ms >= {self._start_ms:d} AND time_ms < {self._end_ms:d} "
            "AND (price_time_ms IS NOT NULL OR source != 'import') "
            f"AND {statement.where(Query(where=self._where))} ORDER BY time_ms DESC"
        )
        sql = template.format(
            calls=calls,
            groups="".join(f"{name}, " for name in names),
            grouping=f"GROUP BY {', '.join(names)}" if by else "",
        )
        return self._store.db.execute(sql, statement.parameters).fetchall()
