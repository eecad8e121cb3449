"""A view of a store that holds only the calls that match some filters.

This is the one place that limits what a scoped viewer sees. The view has only the methods written
here, so a store's bills, its change log and raw SQL, and any method added later, are out of reach.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import tzinfo
from typing import Any, NoReturn

from msgspec.structs import replace

from tokenbook.ledger.blocks import CallBlock
from tokenbook.ledger.orders import CallSort, SessionOrder
from tokenbook.ledger.query import Filter, Group, Query, Timings, Totals
from tokenbook.ledger.reader import RANKS, CallReader, ChargeSum, Position, SessionTotals, Sums
from tokenbook.ledger.records import RecordStore
from tokenbook.ledger.retention.pruning import PRUNED
from tokenbook.ledger.rows import RepriceEntry
from tokenbook.model.call import Call
from tokenbook.model.errors import TokenbookError


class OutOfScope(TokenbookError):
    """A viewer who may see only some calls asked for something else."""


class ScopedReader(CallReader):
    """Adds its filters to every query, and finds no other call by its id."""

    def __init__(self, store: RecordStore, scope: Iterable[Filter]) -> None:
        self._store = store
        # A summary that has lost its user or tag may stand for the very calls that are excluded.
        self.scope = tuple(
            replace(each, values=(*each.values, PRUNED)) if each.exclude else each for each in scope
        )

    def _narrow(self, query: Query) -> Query:
        return replace(query, where=(*self.scope, *query.where))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise OutOfScope("This needs a key that is not limited with --where.")

    sql_builder = fetch = fetch_ordered = __getattr__ = _refuse

    def reading(self) -> AbstractContextManager[None]:
        return self._store.reading()

    @property
    def zone(self) -> tzinfo:
        return self._store.zone

    @property
    def rollup_zone(self) -> tzinfo:
        return self._store.rollup_zone

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        return self._store.sums(self._narrow(query), measures)

    def will_read(self, query: Query, measures: Sequence[str], with_prices: bool = False) -> None:
        self._store.will_read(self._narrow(query), measures, with_prices)

    def top(self, query: Query, limit: int, order: str = "cost_nanos") -> dict[Group, Totals]:
        return self._store.top(self._narrow(query), limit, order)

    def percentiles(self, query: Query, ranks: Sequence[int] = RANKS) -> dict[Group, Timings]:
        return self._store.percentiles(self._narrow(query), ranks)

    def _top_sessions(
        self, query: Query, limit: int, order: SessionOrder, sign: int
    ) -> list[SessionTotals]:
        return self._store._top_sessions(self._narrow(query), limit, order, sign)

    def tag_names(self, query: Query) -> set[str]:
        return self._store.tag_names(self._narrow(query))

    def search(self, query: Query, dimension: str, text: str, limit: int) -> list[str]:
        return self._store.search(self._narrow(query), dimension, text, limit)

    def charge_sums(
        self, query: Query, thresholds: Sequence[int] = (), by_price: bool = False
    ) -> list[ChargeSum]:
        return self._store.charge_sums(self._narrow(query), thresholds, by_price)

    def time_span(self, query: Query) -> tuple[int, int] | None:
        return self._store.time_span(self._narrow(query))

    def count_in_flight(self, query: Query) -> int:
        return self._store.count_in_flight(self._narrow(query))

    def calls_in_flight(self, query: Query) -> list[Call]:
        return self._store.calls_in_flight(self._narrow(query))

    def page(
        self, query: Query, limit: int, after: Position | None = None, backwards: bool = True
    ) -> list[Call]:
        calls = self._store.page(self._narrow(query), limit, after, backwards)
        return list(map(_without_budget, calls))

    def sorted_page(self, query: Query, sort: CallSort, limit: int, skip: int = 0) -> list[Call]:
        calls = self._store.sorted_page(self._narrow(query), sort, limit, skip)
        return list(map(_without_budget, calls))

    def calls(self, query: Query, newest: int | None = None) -> Iterator[Call]:
        return map(_without_budget, self._store.calls(self._narrow(query), newest))

    def stream(
        self, fields: Sequence[str], query: Query, start_ms: int, end_ms: int
    ) -> Iterator[tuple[Any, ...]]:
        return self._store.stream(fields, self._narrow(query), start_ms, end_ms)

    def matches(self, query: Query, where: Sequence[Filter]) -> bytes:
        return self._store.matches(self._narrow(query), where)

    def blocks(self, query: Query, with_key: bool) -> Iterator[CallBlock]:
        return self._store.blocks(self._narrow(query), with_key)

    def find(self, identifier: str) -> list[Call]:
        queries = map(_only_this_call, self._store.find(identifier))
        return [call for query in queries for call in self.calls(query)]

    def records(self, ids: Iterable[str]) -> dict[str, Call]:
        records = self._store.records(self._visible_ids(ids))
        return {key: _without_budget(record) for key, record in records.items()}

    def reprices(self, call_ids: Iterable[str]) -> list[RepriceEntry]:
        return self._store.reprices(self._visible_ids(call_ids))

    def _visible_ids(self, ids: Iterable[str]) -> list[str]:
        return [call.id for each in ids for call in self.find(each)]

    def has_summaries(self, query: Query) -> bool:
        """This is not narrowed, since pruning may have removed the tag that the scope names."""
        return self._store.has_summaries(query)

    def slot_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        return self._store.slot_versions(start_ms, end_ms)

    def hour_versions(self, start_ms: int, end_ms: int) -> dict[int, int]:
        """These are not narrowed. They only tell a cache when it is stale."""
        return self._store.hour_versions(start_ms, end_ms)


def _only_this_call(call: Call) -> Query:
    return Query((), (Filter("id", (call.id,)),), start_ms=call.time_ms, end_ms=call.time_ms + 1)


def _without_budget(call: Call) -> Call:
    """A rejected call's note names the budget and its spend, which may be the whole company's.

    A call that a client reported has such a note but no `rejected_by`.
    """
    if call.rejected_by is None and not (call.error or "").startswith("budget_"):
        return call
    note = "a limit stopped this call."
    return replace(call, usage_note=note, rejected_by=None, rejected_limit_nanos=None)
