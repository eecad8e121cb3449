"""Searches, compares and updates prices, and reprices stored calls."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, tzinfo
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tokenbook.config.home import write_private_file
from tokenbook.config.run_time import PRICE_LISTS, PRICE_LISTS_FILE, REPRICE
from tokenbook.keys.roles import OWNER
from tokenbook.ledger.change_follower import follow_changes
from tokenbook.ledger.changes.copies import pack_price_lists
from tokenbook.ledger.changes.log import Edit, Note, join_name
from tokenbook.ledger.opening import open_changes
from tokenbook.ledger.parallel import map_spans
from tokenbook.ledger.query import Query
from tokenbook.ledger.records import CostChanges, RecordStore, RelatedRows
from tokenbook.ledger.store import Store
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.model.merge import Row, correction_record
from tokenbook.model.money import usd
from tokenbook.model.periods import SLOT_MS, day_start_ms, from_ms, now_ms
from tokenbook.model.usage import CostStatus
from tokenbook.pricing.book import Cost, PriceBook, lazy_pricer
from tokenbook.reconcile.statement.notices import ClosedMonthNotice, ClosedMonthWatch
from tokenbook.render.tables import printable
from tokenbook.reports.prices import ListedPrice, Workload, cost_of_one_call, search_prices
from tokenbook.services.context import AppContext, load_prices

if TYPE_CHECKING:
    from tokenbook.pricing.update import PriceUpdate

BATCH_ROWS = 2000


class PriceSearch(msgspec.Struct, frozen=True):
    """The prices that match a search, and the date of the list prices."""

    as_of: date
    prices: list[ListedPrice]
    # If no price applies on the day, those of other days.
    other_days: list[ListedPrice] = []


class WorkloadCost(msgspec.Struct, frozen=True):
    """What a workload would cost on one model."""

    provider: str
    model: str
    cost_usd: Decimal | None
    cost_status: CostStatus
    cost_note: str | None


class RepricedGroup(msgspec.Struct):
    """The calls to one model in one month whose amount changes. A sum is None if all is unknown."""

    month: str
    provider: str
    model: str | None
    calls: int = 0
    old_usd: Decimal | None = None
    new_usd: Decimal | None = None
    was_unknown: int = 0
    becomes_unknown: int = 0

    def add(self, old_nanos: int | None, new_nanos: int | None) -> None:
        self.calls += 1
        self.old_usd, self.new_usd = _plus(self.old_usd, old_nanos), _plus(self.new_usd, new_nanos)
        self.was_unknown += old_nanos is None
        self.becomes_unknown += new_nanos is None


def _plus(total: Decimal | None, nanos: int | None) -> Decimal | None:
    return total if nanos is None else ((total or 0) + usd(nanos)).normalize()


class RepriceResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What repricing changed, or would change."""

    applied: bool
    rows: list[RepricedGroup]
    # These amounts are list values. They are kept apart so that nobody adds them to costs.
    subscription_rows: list[RepricedGroup] = []
    # The number of calls whose `likely_usd` changes.
    estimates: int = 0
    closed_months: list[ClosedMonthNotice] = []


def find_prices(book: PriceBook, text: str, provider: str | None, day: date | None) -> PriceSearch:
    """Find the prices in effect on a day, or the whole price history if `day` is None."""
    prices = search_prices(book, text, provider, day)
    history = search_prices(book, text, provider, None) if day and not prices else []
    return PriceSearch(book.catalog.as_of, prices, history)


def compare_models(
    book: PriceBook, models: Iterable[str], workload: Workload, calls: int, day: date | None
) -> list[WorkloadCost]:
    """Price `calls` identical calls on each model, cheapest first. The default day is today."""
    time_ms, quotes = day_start_ms(day) if day else now_ms(), []
    for name in models:
        provider, model, cost = cost_of_one_call(book, name, workload, time_ms)
        total = None if cost.cost_nanos is None else usd(cost.cost_nanos * calls)
        quotes.append(WorkloadCost(provider, model, total, cost.cost_status, cost.cost_note))
    return sorted(quotes, key=lambda quote: (quote.cost_usd is None, quote.cost_usd or 0))


def latest_prices(home: Path) -> PriceBook:
    """Include other machines' changes, if the ledger's server answers."""
    follow_changes(home, lazy_pricer(home))
    return load_prices(home)


def update_list_prices(home: Path, url: str | None, litellm_url: str | None) -> "PriceUpdate":
    from tokenbook.pricing.update import update_prices  # It loads an HTTP client.

    with open_changes(home, lazy_pricer(home)) as changes:

        def save(content: bytes) -> None:
            if not changes.put(OWNER.name, PRICE_LISTS, PRICE_LISTS, pack_price_lists(content)):
                # The lists are the same, but their file may be damaged.
                write_private_file((home / PRICE_LISTS_FILE).resolve(), content)

        return update_prices(home, save, url, litellm_url)


def reprice(context: AppContext, query: Query, apply: bool) -> RepriceResult:
    """Price stored calls again, each at its own date. An interrupted run can be repeated."""
    store, book, changed_ms, estimates = context.store, context.prices, now_ms(), 0
    groups: dict[tuple[str, str, str | None, bool], RepricedGroup] = {}
    watch, changes = ClosedMonthWatch(store), CostChanges()
    with closing(map_spans(store, query, partial(_rows_to_check, book), Row, apply)) as rows:
        while found := list(islice(rows, BATCH_ROWS)):
            corrected = (
                _correct(store, book, found, changed_ms) if apply else _changed_rows(book, found)
            )
            estimates += sum(new.likely_nanos != row.call.likely_nanos for row, new in corrected)
            changed = _changed_amounts(corrected)
            changes.add([old for old, _ in changed], [new for _, new in changed])
            for old, new in changed:
                key = _month(new.time_ms // SLOT_MS, query.zone), new.provider, new.model
                is_listed = new.billing == SUBSCRIPTION
                if not (group := groups.get((*key, is_listed))):
                    group = groups[*key, is_listed] = RepricedGroup(*key)
                group.add(*(c.list_nanos if is_listed else c.cost_nanos for c in (old, new)))
    notices = watch.notices() if apply else watch.for_cost_changes(changes)
    result = RepriceResult(apply, [], [], estimates, notices)
    for group_key in sorted(groups, key=str):
        (result.subscription_rows if group_key[-1] else result.rows).append(groups[group_key])
    if apply and groups:
        edits = [_log_entry(group, is_list_value=key[-1]) for key, group in groups.items()]
        store.changes.commit(context.principal.name, lambda: edits)
    return result


@lru_cache(maxsize=16)
def _month(slot: int, zone: tzinfo) -> str:
    return f"{from_ms(slot * SLOT_MS).astimezone(zone):%Y-%m}"


def _rows_to_check(book: PriceBook, store: RecordStore, query: Query) -> Iterator[Row]:
    """Yield the rows whose cost or likely cost may change. No query is under way meanwhile."""
    count, last = BATCH_ROWS, None
    while count == BATCH_ROWS:
        count, found = 0, []
        for row in store.rows(query, last, BATCH_ROWS):
            count, last = count + 1, row.call
            basis = last.likely_basis
            if would_change(book, last) or (
                basis and (basis.items or last.likely_nanos is not None)
            ):
                found.append(row)
        yield from found


def _correct(
    store: Store, book: PriceBook, found: list[Row], changed_ms: int
) -> list[tuple[Row, Call]]:
    """Store the new costs of these rows as they are by now, and return what changed."""

    def plan() -> tuple[list[tuple[Row, Call]], RelatedRows | None]:
        current = store.rows_containing(ids := [row.call.id for row in found])
        corrected = _changed_rows(book, [current[each] for each in ids if each in current])
        # Other machines write to a shared store at any time, so it looks them up as it writes.
        return corrected, None if store.is_shared else store.rows_around([r for r, _ in corrected])

    # Planning with no lock held gives `serve` a chance to write.
    with store.reading():
        version = store.data_version()
        planned = None if version is None else plan()
    with store.writing():
        corrected, related = planned if planned and version == store.data_version() else plan()
        # Log first, so that a store without transactions never loses an old cost.
        store.log_cost_changes(changed_ms, _changed_amounts(corrected))
        store.add([correction_record(row, new) for row, new in corrected], related=related)
    return corrected


def _changed_amounts(corrected: list[tuple[Row, Call]]) -> list[tuple[Call, Call]]:
    return [(row.call, new) for row, new in corrected if _amounts(new) != _amounts(row.call)]


def _log_entry(group: RepricedGroup, is_list_value: bool) -> Edit:
    field = "list_usd" if is_list_value else "cost_usd"
    old, new = ({"calls": group.calls, field: each} for each in (group.old_usd, group.new_usd))
    names = (printable(name or "")[:300] for name in (group.month, group.provider, group.model))
    return Edit(REPRICE, join_name(*names), Note(old, new))


def would_change(book: PriceBook, call: Call) -> bool:
    """Whether repricing would give the call another cost."""
    return _can_reprice(call) and _amounts(book.current_cost(call)) != _amounts(call)


def _can_reprice(call: Call) -> bool:
    # A call in flight is priced when it ends. A summary lacks the prompt sizes that pricing needs.
    return not (call.writer or call.summarizes)


def _changed_rows(book: PriceBook, rows: list[Row]) -> list[tuple[Row, Call]]:
    priced = ((row, book.reprice(row.call)) for row in rows if _can_reprice(row.call))
    return [
        (row, new)
        for row, new in priced
        if _amounts(new) != _amounts(row.call) or new.likely_nanos != row.call.likely_nanos
    ]


def _amounts(call: Call | Cost) -> tuple[object, ...]:
    """Leave out the price's source, so that a newer list with the same rates changes nothing."""
    lines = [line.cost_nanos for line in call.charges]
    return call.cost_nanos, call.cost_status, call.billing, call.list_nanos, call.list_status, lines
