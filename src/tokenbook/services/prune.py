"""Replaces old calls with summaries. Each batch is stored whole, so it can be run again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from datetime import date, timedelta
from functools import cache

import msgspec

from tokenbook.budgets.scope import BudgetScope
from tokenbook.ledger.bodies import BodyStore
from tokenbook.ledger.query import NOT_SUMMARIES, Filter, Query
from tokenbook.ledger.retention.summaries import (
    build_summaries,
    can_be_summarized,
    forget_dimensions,
)
from tokenbook.ledger.retention.tombstones import index_tombstones, tombstones_for, was_pruned
from tokenbook.ledger.rows import records_of
from tokenbook.model.call import TAG_PREFIX, parse_dimension
from tokenbook.model.errors import InputError
from tokenbook.model.merge import Row, merge
from tokenbook.model.periods import now_ms
from tokenbook.reports.report import ReportLine, sum_totals
from tokenbook.services.context import AppContext

BATCH_ROWS = 2000


class Plan(msgspec.Struct, frozen=True):
    # The calls that become summaries.
    total: ReportLine
    # Those that stay as they are, because they have not ended.
    pending: int


def fields_to_forget(spellings: Iterable[str]) -> list[str]:
    names = [parse_dimension(name) for given in spellings for name in given.split(",")]
    for name in names:
        if name not in ("user", "session") and not name.startswith(TAG_PREFIX):
            raise InputError(f"Summaries keep {name}. They can forget user, session and tag:NAME.")
    return list(dict.fromkeys(names))


def check_budgets(books: AppContext, forget: Collection[str], before: date) -> None:
    settings = books.prices.settings
    for budget in settings.budgets:
        scope = BudgetScope(budget, settings.zone)
        first_day = scope.period_at(now_ms()).first_day or date.min
        if first_day < before and (needed := set(forget).intersection(scope.dimensions)):
            raise InputError(
                f"The budget {budget.name!r} still counts those calls by their {min(needed)}, so "
                "it cannot be forgotten. Choose an earlier day, or change the budget."
            )


def _old(books: AppContext, before: date, *where: Filter) -> Query:
    return Query(where=where, until=before - timedelta(1), zone=books.prices.settings.zone)


def plan(books: AppContext, before: date, forget: Collection[str]) -> Plan:
    query = _old(books, before)
    if not forget and books.store.has_summaries(query):
        query = _old(books, before, NOT_SUMMARIES)
    found = books.store.totals(msgspec.structs.replace(query, by=("usage_status",)))
    pending = found.pop(("pending",), None)
    return Plan(sum_totals(found.values()), pending.calls if pending else 0)


def prune(books: AppContext, before: date, forget: Collection[str]) -> None:
    store, query = books.store, _old(books, before, *(() if forget else (NOT_SUMMARIES,)))
    bodies = BodyStore(books.home, books.prices.settings.bodies)
    end_ms, last = query.span_ms[1], None
    # Found with no lock held, which is when `serve` has its turn to write.
    while found := store.rows_after(query, last, BATCH_ROWS):
        last = found[-1].call
        with store.writing():
            family = store.rows_touched_by(records_of(found)).values()
            rows = free_to_go(books, family, lambda row: row.call.time_ms < end_ms)
            bodies.erase(record.id for record in records_of(rows))
            store.replace_rows(rows, summarized(books, rows, forget))
    store.purge(None)


def summarized(books: AppContext, rows: Iterable[Row], forget: Collection[str]) -> list[Row]:
    @cache
    def thresholds(provider: str, account: str, api: str, model: str) -> set[int]:
        offers = books.prices.lookup.offers(provider, account, api, model)
        return {band.above for offer in offers for band in offer.card.bands}

    return build_summaries(
        [Row(forget_dimensions(r.call, forget), r.records) for r in rows], thresholds
    )


def free_to_go(
    books: AppContext, rows: Iterable[Row], is_wanted: Callable[[Row], bool]
) -> list[Row]:
    """The wanted rows that can become summaries. `rows` has all that share a reply's id with one.

    A row must stay if those that are left would merge otherwise without it, or if a ledger that
    imports them would take one of them for it.
    """
    going: list[Row] = []
    staying: dict[str | None, list[Row]] = defaultdict(list)
    for row in rows:
        if is_wanted(row) and can_be_summarized(row.call):
            going.append(row)
        elif row.call.response_id:
            staying[row.call.response_id].append(row)
    known = index_tombstones(
        mark for r in going if r.call.response_id in staying for mark in tombstones_for(r)
    )
    tangled = {
        reply
        for reply, left in staying.items()
        if any(was_pruned(record, known) for row in left for record in (row.call, *row.records))
        or {row.call.id: row.call for row in merge(records_of(left), books.prices.reprice)}
        != {row.call.id: row.call for row in left}
    }
    return [row for row in going if row.call.response_id not in tangled]
