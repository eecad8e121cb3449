"""Takes one user's name out of the home folder, and keeps the totals. It can be run again."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import msgspec

from tokenbook.alerts.state import purge_alerts
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.sync import open_counters
from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.keys.store import KEYS_FILE
from tokenbook.ledger.blanking import blank_journals
from tokenbook.ledger.bodies import BodyStore
from tokenbook.ledger.opening import catch_up
from tokenbook.ledger.retention.erasure import ERASED, Erasure
from tokenbook.ledger.retention.summaries import PRUNED
from tokenbook.ledger.rows import records_of
from tokenbook.model.call import BILLED, Call
from tokenbook.model.errors import InputError, LedgerError
from tokenbook.model.merge import Row
from tokenbook.model.periods import now_ms
from tokenbook.model.usage import SETTLED
from tokenbook.services.calls import erase_bodies
from tokenbook.services.context import AppContext
from tokenbook.services.prune import BATCH_ROWS, free_to_go, summarized
from tokenbook.services.reports import CACHE_FOLDER


class Found(msgspec.Struct):
    calls: int = 0
    not_priced: int = 0
    cost_nanos: int = 0
    in_flight: int = 0
    # The calls of others that have the name in a tag or a session.
    mentions: int = 0
    # The calls in which the word stays, as it may mean something else. None if it goes everywhere.
    spared: int | None = None
    # By budget, this period's spend that leaves its allowance, and that which is newly counted.
    freed: Counter[str] = msgspec.field(default_factory=Counter)
    charged: Counter[str] = msgspec.field(default_factory=Counter)
    # The names of the tags whose values stay on the user's summaries.
    kept_tags: set[str] = set()
    # The files that people write, and that have the name.
    own_files: list[str] = []


def erase(books: AppContext, name: str, forget: list[str], everywhere: bool, apply: bool) -> Found:
    if not name or name in (ERASED, PRUNED):
        raise InputError(f"{name!r} is not a user. `tokenbook report --by user` lists them.")
    erasure, widest = Erasure(name, now_ms(), everywhere), Erasure(name, now_ms(), everywhere=True)
    settings, found = books.prices.settings, Found(spared=None if erasure.everywhere else 0)
    scopes = [BudgetScope(budget, settings.zone) for budget in settings.budgets]
    for mentioning in _batches(books, widest):
        rows = list(filter(erasure.touches, mentioning))
        for row in rows:
            cleared = erasure.cleared(row.call, forget)
            _count(found, erasure.owns(row), row.call, cleared)
            _count_moves(found, scopes, row.call, cleared)
        if found.spared is not None:
            left = (erasure.rewritten(row, forget) for row in mentioning)
            found.spared += sum(row.call.weight for row in left if widest.touches(row))
        if apply and rows:
            with books.store.writing():
                _replace(books, rows, erasure, forget)
    if apply:
        try:
            _sweep(books, erasure)
        except OSError as error:
            raise LedgerError(
                f"{error.filename} may still hold the name: {error.strerror}. Run this again."
            ) from error
    for file in (books.home / SETTINGS_FILE, books.home / KEYS_FILE):
        if file.exists() and erasure.is_in(file.read_text("utf-8")):
            found.own_files.append(str(file))
    return found


def _batches(books: AppContext, erasure: Erasure) -> Iterator[list[Row]]:
    last = None
    while rows := books.store.rows_mentioning(erasure.fragment, last, BATCH_ROWS):
        last = rows[-1].call
        if touched := list(filter(erasure.touches, rows)):
            yield touched


def _count(found: Found, is_own: bool, call: Call, cleared: Call) -> None:
    if not is_own:
        found.mentions += call.weight
    elif call.usage_status != SETTLED:
        found.calls += call.weight
        found.not_priced += call.weight * (call.cost_status != "priced")
        found.in_flight += bool(call.writer)
        found.cost_nanos += call.cost_nanos or 0
        found.kept_tags.update(tag for tag, v in cleared.tags.items() if v not in (ERASED, PRUNED))


def _count_moves(found: Found, scopes: list[BudgetScope], call: Call, cleared: Call) -> None:
    if call.billing != BILLED or not (nanos := (call.cost_nanos or 0) + call.assumed_nanos):
        return
    for scope in scopes:
        old, new = scope.allowance_of(call), scope.allowance_of(cleared)
        if old != new and call.time_ms >= (scope.period_at(now_ms()).starts_ms or 0):
            (found.charged if old is None else found.freed)[scope.budget.name] += nanos


def _replace(books: AppContext, found: list[Row], erasure: Erasure, forget: list[str]) -> None:
    """The user's calls become summaries. Others' calls, and unfinished ones, stay calls."""
    rows, ids = books.store.rows_touched_by(records_of(found)), {row.call.id for row in found}
    going = free_to_go(books, rows.values(), lambda r: r.call.id in ids and erasure.owns(r))
    ids.difference_update(row.call.id for row in going)
    staying = [row for call_id, row in rows.items() if call_id in ids]
    erase_bodies(books, [r.id for r in records_of(going + staying) if r.user == erasure.name])
    new = summarized(books, (Row(erasure.cleared(r.call), r.records) for r in going), forget)
    new += [erasure.rewritten(row, forget) for row in staying]
    books.store.replace_rows(going + staying, new)


def _sweep(books: AppContext, erasure: Erasure) -> None:
    """Everything that is derived from the calls, or holds them on their way in."""
    home, store, settings = books.home, books.store, books.prices.settings
    if erasure.everywhere:
        BodyStore(home, settings.bodies).erase_where(erasure.is_in)
    catch_up(home, store)
    store.purge(erasure.name)
    # After the purge, which waits for every reader that could still see the name.
    blank_journals(home, store, erasure.is_in_record)
    if (home / CACHE_FOLDER).exists():
        shutil.rmtree(home / CACHE_FOLDER)
    with closing(open_counters(home, settings)) as counters:
        counters.purge(erasure.is_in)
    purge_alerts(home, settings, erasure.is_in_alert)
