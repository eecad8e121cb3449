"""The questions that the ledger answers, each from a rollup, the column cache or the calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from heapq import nsmallest
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenbook.core.call import Call
from tokenbook.core.dimensions import FIELDS
from tokenbook.ledger import rollups, slots
from tokenbook.ledger.database import connect
from tokenbook.ledger.integrity import ROLLUP_FAULT, find_faults
from tokenbook.ledger.query import (
    TOTALS,
    CallSizes,
    ChargeSum,
    Group,
    Query,
    Session,
    SessionOrder,
    Timings,
    Totals,
)
from tokenbook.ledger.rows import COLUMNS, IN_LIST, encode, from_columns
from tokenbook.ledger.sql import Statement, add_functions, snapshot, sums_statement

if TYPE_CHECKING:
    from tokenbook.ledger.columns import Columns

COLUMNS_SUFFIX = "-columns"
# Up to this many calls, a scan is done before the column cache could be opened.
FEW_CALLS = 5000
_QUICKLY_BUILT = 25_000


class Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._is_writing = path, False
        self._connect()

    def _connect(self) -> None:
        # For the other modules of this package. It is replaced when the file is.
        self.db = connect(self._path)
        self._opened_as = self._path.stat()
        self._opened_columns: Columns | None = None
        add_functions(self.db)

    @property
    def _columns_path(self) -> Path:
        return self._path.with_name(self._path.name + COLUMNS_SUFFIX)

    @property
    def _columns(self) -> "Columns":
        if self._opened_columns is None:
            from tokenbook.ledger.columns import Columns  # NumPy is slow to import.

            self._opened_columns = Columns(self._columns_path, self.db)
        return self._opened_columns

    def close(self) -> None:
        if self._opened_columns:
            self._opened_columns.cache.close()
        self.db.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Every answer inside is about the same moment, and columns are read only once."""
        try:
            with snapshot(self.db):
                yield
        finally:
            if self._opened_columns and not self.db.in_transaction:
                self._opened_columns.forget()

    def totals(self, query: Query, scan: bool = False) -> dict[Group, Totals]:
        found = self._sums_in(None, query, TOTALS) if scan else self.sums(query, TOTALS)
        return {group: Totals(*sums) for group, sums in found.items()}

    def sums(self, query: Query, measures: Sequence[str]) -> dict[Group, tuple[int, ...]]:
        """Only the named fields of Totals, which is quicker than all of them."""
        rollup = rollups.rollup_for(self.db, query)
        if self._columns_are_better(query, measures, rollup):
            return self._columns.sums(query, measures)
        return self._sums_in(rollup, query, measures)

    def _columns_are_better(
        self, query: Query, measures: Sequence[str], rollup: str | None
    ) -> bool:
        # A writer must not hold the lock while columns are built, and a program that
        # `tokenbook run` tracks may have no NumPy.
        if rollup == rollups.SMALLEST or self._is_writing or self._is_small(query):
            return False
        if not find_spec("numpy") or (rollup and not self._columns_path.exists()):
            return False
        # The users' rollup is slower than the columns, but quicker than building them.
        return not rollup or self._columns.calls_to_build(query, measures) <= _QUICKLY_BUILT

    def _sums_in(
        self, rollup: str | None, query: Query, measures: Sequence[str]
    ) -> dict[Group, tuple[int, ...]]:
        width = len(query.by)
        found = self.db.execute(*sums_statement(query, measures, rollup))
        # A rollup keeps a line of zeros where its last call was taken out.
        return {row[:width]: row[width + 1 :] for row in found if row[width]}

    def _is_small(self, query: Query) -> bool:
        return sum(block.calls for block in slots.blocks(self.db, query)) <= FEW_CALLS

    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        """The groups with the most of one field of Totals, greatest first."""
        if rollups.rollup_for(self.db, query) != rollups.SMALLEST:
            return self._columns.top(query, limit, order)
        found = self.totals(query).items()
        return dict(nsmallest(limit, found, lambda item: (-getattr(item[1], order), str(item[0]))))

    def percentiles(
        self, query: Query, ranks: Sequence[int] = (50, 95, 99)
    ) -> dict[Group, Timings]:
        """Exact, by nearest rank: the least time that so many percent of timed calls kept to."""
        return self._columns.percentiles(query, ranks)

    def sessions(self, query: Query, limit: int, order: SessionOrder = "recent") -> list[Session]:
        """The latest or dearest. Only the calls that the query keeps are counted in them."""
        return self._columns.sessions(query, limit, order)

    def charge_sums(self, query: Query, thresholds: Sequence[int] = ()) -> list[ChargeSum]:
        """The lines of each group of calls, with prompts apart by the thresholds they exceed."""
        return self._columns.charge_sums(query, thresholds)

    def call_sizes(self, query: Query) -> dict[Group, CallSizes]:
        return self._columns.call_sizes(query)

    def time_span(self, query: Query) -> tuple[int, int] | None:
        """The times of the first and the last call."""
        if query.where and not self._is_small(query):
            times = self._columns.times(query)
            return (int(times[0]), int(times[-1])) if len(times) else None
        statement = Statement(query.zone)
        sql = f"SELECT time_ms FROM call_rows WHERE {statement.where(query)} ORDER BY time_ms"
        ends = f"SELECT ({sql} LIMIT 1), ({sql} DESC LIMIT 1)"
        first, last = self.db.execute(ends, statement.parameters).fetchone()
        return None if first is None else (first, last)

    def page(self, query: Query, limit: int, before: tuple[int, str] | None = None) -> list[Call]:
        """Newest first. `before` is the time and id of the last call of the page before."""
        statement = Statement(query.zone)
        condition = statement.where(query)
        if before:
            condition += (
                f" AND (time_ms, id) < ({statement.bind(before[0])}, {statement.bind(before[1])})"
            )
        with self.reading():
            if query.where and not self._is_small(query):
                # The columns say when the calls were, which spares an index for every field.
                times = self._columns.times(query)
                earlier = times[times < before[0]] if before else times
                moments = [*earlier[max(len(earlier) - limit, 0) :].tolist(), *(before or ())[:1]]
                statement.parameters["value"] = encode(moments).decode()
                condition += f" AND time_ms {IN_LIST}"
            sql = f"SELECT {COLUMNS} FROM call_rows WHERE {condition}"
            sql += f" ORDER BY time_ms DESC, id DESC LIMIT {limit:d}"
            return list(map(from_columns, self.db.execute(sql, statement.parameters)))

    def stream(
        self, fields: Sequence[str], query: Query, start_ms: int, end_ms: int
    ) -> Iterator[tuple[Any, ...]]:
        """Some fields of the calls of a span, in order of time. Tags and charges stay JSON."""
        statement = Statement(query.zone)
        start, end = query.span_ms
        condition = statement.where(
            replace(query, start_ms=max(start, start_ms), end_ms=min(end, end_ms))
        )
        columns = ", ".join(map(statement.column, fields))
        sql = f"SELECT {columns} FROM call_rows WHERE {condition} ORDER BY time_ms, id"
        return self.db.execute(sql, statement.parameters)

    def hour_marks(self, start_ms: int, end_ms: int) -> dict[int, int]:
        """For each UTC hour of the span that has calls, a number that changes when they do."""
        return slots.hour_marks(self.db, start_ms, end_ms)

    def summarize(self) -> None:
        """Build ahead what the usual questions need. Their answers are the same without it."""
        self._columns.build([*FIELDS, "asked_model"])

    def calls(self, query: Query, newest: int | None = None) -> Iterator[Call]:
        """The calls in order of time; with `newest`, only that many from the end."""
        statement = Statement(query.zone)
        sql = f"SELECT {COLUMNS} FROM call_rows WHERE {statement.where(query)}"
        if newest is not None:
            sql = f"SELECT * FROM ({sql} ORDER BY time_ms DESC, id DESC LIMIT {newest:d})"
        found = self.db.execute(f"{sql} ORDER BY time_ms, id", statement.parameters)
        return map(from_columns, found)

    def faults(self) -> list[str]:
        """What is wrong with the file, in words; nothing if it is sound."""
        with self.reading():
            faults = find_faults(self.db)
            if faults or not self._columns_path.exists():
                return faults
            agrees = self._columns.cache.agrees_with_ledger(slots.blocks(self.db, Query()))
            return [] if agrees else [f"The columns in {self._columns_path.name} {ROLLUP_FAULT}."]
